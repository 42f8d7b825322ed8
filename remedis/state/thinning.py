"""Keeps a series of records within a bound: the older they are, the fewer of them stay."""

from collections.abc import Iterable, Sequence

MINUTE, HOUR, DAY = 60, 3600, 86_400

# Pairs of an age and a spacing, in seconds. Up to that age, one record stays in each such stretch of time.
Spacings = Sequence[tuple[float, float]]


def surplus(times: Iterable[float], now: float, spacings: Spacings) -> list[float]:
    """Return the times of the records to delete, so that only the oldest in each interval remains.

    `spacings` has (greatest age, interval) pairs. Records beyond the last age all go, but the newest always stays.
    """
    taken: set[tuple[float, float]] = set()
    found = []
    for time in sorted(times)[:-1]:
        spacing = next((spacing for age, spacing in spacings if now - time <= age), None)
        if spacing is None or (spacing, time // spacing) in taken:
            found.append(time)
        else:
            taken.add((spacing, time // spacing))
    return found
