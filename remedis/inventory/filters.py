"""The filters and tests that Ansible adds to Jinja2, as far as remedis has them. Each gives Ansible's result."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from jinja2 import StrictUndefined

from remedis.core.options import to_bool
from remedis.inventory.template_limits import as_plain_value

# Ansible's sizes go by 1024, where 4g in redis.conf is 4,000,000,000.
_FACTORS = {letter: 1 << 10 * power for power, letter in enumerate("BKMGTPEZY")}
_SIZE = re.compile(
    r"\s*([0-9]*\.?[0-9]+)\s*(b|byte|[kmgtpezy]b?|(?:kilo|mega|giga|tera|peta|exa|zeta|yotta)byte)?\s*", re.IGNORECASE
)


def _human_to_bytes(size: object, default_unit: str | None = None) -> int:
    """Return a size such as '4G' in bytes, in powers of two. `default_unit` is the unit of a bare number."""
    match = _SIZE.fullmatch(str(size))
    if match and not match[2] and default_unit:
        match = _SIZE.fullmatch(f"{size} {default_unit}")
    if not match:
        raise ValueError(f"{size!r} is not a size, such as 512M or 4GB")
    return round(float(match[1]) * _FACTORS[(match[2] or "B")[0].upper()])


def _human_readable(size: float, isbits: bool = False, unit: str | None = None) -> str:
    """Return a number as a size such as '4.00 GB', as Ansible's filter does.

    `unit`, such as 'M', forces that unit. `isbits` labels the number as bits, without converting it.
    """
    fitting = [letter for letter, factor in _FACTORS.items() if size >= factor]
    letter = unit.upper() if unit else (fitting or ["B"])[-1]
    if letter not in _FACTORS:
        raise ValueError(f"the unit is one of {', '.join(_FACTORS)}, not {unit!r}")
    word = "bits" if isbits else "Bytes"
    return f"{size / _FACTORS[letter]:.2f} {word if letter == 'B' else letter + word[0]}"


def _difference(items: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """Return the items that `others` lacks, each once. They keep their order, which Ansible leaves open."""
    try:
        unwanted = set(others)
        return [item for item in dict.fromkeys(items) if item not in unwanted]
    except TypeError:  # a list or a mapping is among them
        kept: list[Any] = []
        for item in items:
            if item not in others and item not in kept:
                kept.append(item)
        return kept


def _combine(*given: Any, recursive: bool = False) -> dict[str, Any]:
    """Merge mappings, or lists of them, so that later ones win. With `recursive`, merge nested mappings too."""
    mappings = [each for one in given for each in (one if isinstance(one, list) else [one]) if each is not None]
    combined: dict[str, Any] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            merges = recursive and isinstance(value, Mapping) and isinstance(combined.get(key), Mapping)
            combined[key] = _combine(combined[key], value, recursive=True) if merges else value
    return combined


def _dict2items(mapping: Mapping[str, Any], key_name: str = "key", value_name: str = "value") -> list[dict[str, Any]]:
    """Return a mapping as a list with one {key_name: key, value_name: value} for each entry."""
    return [{key_name: key, value_name: value} for key, value in mapping.items()]


def _mandatory(value: Any, msg: str | None = None) -> Any:
    """Return the value, and raise ValueError if it is undefined."""
    if isinstance(value, StrictUndefined):
        raise ValueError(msg or value._undefined_message)
    return value


def _ternary(value: Any, true_val: Any, false_val: Any, none_val: Any = None) -> Any:
    """Return `true_val` or `false_val` by the truth of `value`. For None, return `none_val` if that is given."""
    if value is None and none_val is not None:
        return none_val
    return true_val if value else false_val


def _compile(pattern: str, ignorecase: bool, multiline: bool) -> re.Pattern[str]:
    """Compile a regular expression with the flags that Ansible's filters take."""
    return re.compile(pattern, (re.IGNORECASE if ignorecase else 0) | (re.MULTILINE if multiline else 0))


def _regex_replace(
    text: object, pattern: str, replacement: str = "", ignorecase: bool = False, multiline: bool = False, count: int = 0
) -> str:
    """Replace the matches of a regular expression, as Ansible's filter does."""
    return _compile(pattern, ignorecase, multiline).sub(replacement, str(text), count)


def _matches(
    how: Callable[..., Any], text: object, pattern: str, ignorecase: bool = False, multiline: bool = False
) -> bool:
    """Return whether a regular expression fits the text. `how` is the way to match, such as `re.search`."""
    return bool(how(_compile(pattern, ignorecase, multiline), str(text)))


def _has_succeeded(result: Mapping[str, Any]) -> bool:
    """Return whether a step's registered result has not failed. A skipped step counts as a success."""
    return not result.get("failed")


FILTERS: dict[str, Callable[..., Any]] = {
    "b64decode": lambda text, encoding="utf-8": base64.b64decode(str(text)).decode(encoding),
    "b64encode": lambda text, encoding="utf-8": base64.b64encode(str(text).encode(encoding)).decode(),
    "bool": to_bool,
    "combine": _combine,
    "dict2items": _dict2items,
    "difference": _difference,
    "from_json": json.loads,
    "human_readable": _human_readable,
    "human_to_bytes": _human_to_bytes,
    "mandatory": _mandatory,
    "regex_replace": _regex_replace,
    "split": lambda text, sep=None, maxsplit=-1: text.split(sep, maxsplit),
    "ternary": _ternary,
    "to_json": lambda value, **options: json.dumps(as_plain_value(value), **options),
}
TESTS: dict[str, Callable[..., bool]] = {
    "changed": lambda result: bool(result["changed"]),
    "failed": lambda result: bool(result.get("failed")),
    "match": partial(_matches, re.match),
    "search": partial(_matches, re.search),
    "skipped": lambda result: bool(result.get("skipped")),
    "succeeded": _has_succeeded,
    "success": _has_succeeded,
}
