"""The ids of stream entries."""

_MAX_PART = 2**64 - 1
MAX_ID = b"%d-%d" % (_MAX_PART, _MAX_PART)


def id_order(entry_id: bytes) -> tuple[int, int]:
    """Return a stream id as two numbers, by which ids sort."""
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds), int(sequence)


def id_after(entry_id: bytes) -> bytes:
    """Return the stream id that follows this one.

    Redis 6.0 has no exclusive ranges. After MAX_ID the result still sorts last, but no server takes it.
    """
    milliseconds, sequence = id_order(entry_id)
    return b"%d-%d" % ((milliseconds, sequence + 1) if sequence < _MAX_PART else (milliseconds + 1, 0))
