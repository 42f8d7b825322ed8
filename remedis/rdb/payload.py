"""Payloads for RESTORE, for the values that only a server can read."""

MODULE_TYPE = 7
_MODULE_VERSION = 9  # a module's data has been framed alike since before this format, and every server takes it
_FOOTER = 10  # bytes: the format's version, and a checksum


def payload_of(value: bytes, version: int) -> bytes:
    """Return a RESTORE payload: `value`, which starts with its type code, then an RDB version and a CRC-64.

    A module's value always gets version 9, which every server accepts. Any other gets `version`.
    """
    import anycrc

    body = value + (_MODULE_VERSION if value[0] == MODULE_TYPE else version).to_bytes(2, "little")
    checksum: int = anycrc.Model("CRC64-REDIS").calc(body)
    return body + checksum.to_bytes(8, "little")


def portable(payload: bytes) -> bytes:
    """Return a DUMP payload, with a module's value marked as RDB version 9 so that older servers accept it.

    The payload of any other type is returned unchanged.
    """
    return payload_of(payload[:-_FOOTER], _MODULE_VERSION) if payload[0] == MODULE_TYPE else payload
