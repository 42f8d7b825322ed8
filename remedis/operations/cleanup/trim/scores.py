"""Whether a sorted set's scores are times in the unit that the operator has named, and a stream's ids are times."""

from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.server.pacing import Batches
from remedis.toolkit.keys.reading.round_trips import ask_each

# Scores that pass for a time between the 1970s and 5138. A date as YYYYMMDDHHMM falls between the two.
_PLAUSIBLE = {"s": (1e8, 1e11), "ms": (3e11, 1e14)}
# +inf is how applications say "never".
_ENDS = (("ZRANGEBYSCORE", ("-inf", "(+inf")), ("ZREVRANGEBYSCORE", ("(+inf", "-inf")))
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds"}


def implausible_scores(
    score_unit: str, keyspace: ReadOnlyKeyspace, lookups: Batches, keys: list[bytes]
) -> dict[bytes, str]:
    """Return a message for each sorted set whose lowest or highest score cannot be a time in this unit.

    Seconds taken for milliseconds are all in 1970, and would all be dropped.
    """
    problems: dict[bytes, str] = {}
    for command, span in _ENDS:
        ends = ask_each(keyspace, lookups, (command,), keys, (*span, "WITHSCORES", "LIMIT", 0, 1))
        for key, end in zip(keys, ends, strict=True):
            if not isinstance(end, list) or not end:
                continue
            score = float(end[1])
            unit = next((unit for unit, (low, high) in _PLAUSIBLE.items() if low <= score < high), None)
            if unit != score_unit:
                seems = f"looks like {_UNIT_NAMES[unit]} (--score-unit {unit})" if unit else "does not look like a time"
                problems.setdefault(
                    key, f"refused, since the score {score:.15g} {seems}; --drop-below takes a score as it is"
                )
    return problems


def implausible_ids(keyspace: ReadOnlyKeyspace, lookups: Batches, keys: list[bytes]) -> dict[bytes, str]:
    """Return a message for each stream that has entries, but no id that can be a time in milliseconds.

    Ids that an application counts up are all in 1970.
    """
    low, high = map(int, _PLAUSIBLE["ms"])
    timed = ask_each(keyspace, lookups, ("XRANGE",), keys, (low, high, "COUNT", 1))
    suspects = [key for key, entries in zip(keys, timed, strict=True) if not entries]
    oldest = ask_each(keyspace, lookups, ("XRANGE",), suspects, ("-", "+", "COUNT", 1))
    return {
        key: f"refused, since its ids, such as {entries[0][0].decode()}, are no times in milliseconds; use --keep-last"
        for key, entries in zip(suspects, oldest, strict=True)
        if entries
    }
