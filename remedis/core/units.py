"""Durations and sizes, as operators and redis.conf write them."""

import re
from decimal import Decimal

_SECONDS = {"us": "0.000001", "ms": "0.001", "s": "1", "m": "60", "h": "3600", "d": "86400", "w": "604800"}
_BYTES = {"": 1, "b": 1, "k": 10**3, "kb": 2**10, "m": 10**6, "mb": 2**20, "g": 10**9, "gb": 2**30}
_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*([a-zA-Z]*)\s*")


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as 5m. Raise ValueError unless it is a number and a unit.

    A capital M is refused, since people write it for months.
    """
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _SECONDS or match[2] == "M":
        raise ValueError(f"{text!r} is not a duration; write a number and a unit: 500ms, 5s, 30m, 2h or 7d")
    return float(Decimal(match[1]) * Decimal(_SECONDS[match[2].lower()]))


def parse_size(text: str) -> int:
    """Return the bytes in a size, or raise ValueError. As in redis.conf, 1mb is 2^20 and 1m is 10^6."""
    match = _QUANTITY.fullmatch(text)
    if not match or match[2].lower() not in _BYTES:
        raise ValueError(f"{text!r} is not a size; write it as in redis.conf: 4096, 512kb, 10mb or 1gb")
    return int(Decimal(match[1]) * _BYTES[match[2].lower()])


def format_size(size: float) -> str:
    """Return a number of bytes for people, such as '1.5 MB'. The units are powers of two."""
    for unit, factor in (("GB", 2**30), ("MB", 2**20), ("KB", 2**10)):
        if abs(size) >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    """Return seconds for people, in the largest unit that fits, such as '1.5m' or '20ms'."""
    for unit, factor in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        if abs(seconds) >= factor:
            return f"{round(seconds / factor, 1):g}{unit}"
    if 0 < abs(seconds) < 0.00005:  # as most commands take
        return f"{round(seconds * 1e6, 1):g}us"
    return f"{round(seconds * 1000, 1):g}ms"


def short_size(size: float) -> str:
    """Return a size in at most five characters, as INFO writes it: 1.5G."""
    return _shortened(size, (("T", 2**40), ("G", 2**30), ("M", 2**20), ("K", 2**10)))


def short_number(number: float) -> str:
    """Return a number for a narrow column, such as '12k'."""
    return _shortened(number, (("G", 10**9), ("M", 10**6), ("k", 10**3)))


def short_duration(seconds: float) -> str:
    """Return seconds for a narrow column, such as '3h'."""
    return _shortened(seconds, (("d", 86400), ("h", 3600), ("m", 60)), "s")


def _shortened(value: float, units: tuple[tuple[str, int], ...], least_unit: str = "") -> str:
    """Return a value as text in the first of `units` that it reaches, with one decimal below ten: '1.5k', '12k'.

    `units` are (suffix, size) pairs, the largest first. A value below them all gets the suffix `least_unit`.
    """
    for unit, factor in units:
        if value >= factor:
            return f"{value / factor:.{1 if value < 9.95 * factor else 0}f}{unit}"
    return f"{value:.0f}{least_unit}"


def exact_duration(seconds: float) -> str:
    """Return seconds as text without rounding, in the largest unit that divides them, such as '90s' or '2h'."""
    value = Decimal(repr(seconds))
    unit = next((unit for unit in ("d", "h", "m", "s", "ms") if not value % Decimal(_SECONDS[unit])), "us")
    return f"{(value / Decimal(_SECONDS[unit])).normalize():f}{unit}"


def exact_size(size: int) -> str:
    """Return a size as Redis reads it, in the largest unit that divides it, such as '64mb'."""
    unit = next((unit for unit in ("gb", "mb", "kb") if size and not size % _BYTES[unit]), "")
    return f"{size // _BYTES[unit]}{unit}"
