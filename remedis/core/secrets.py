"""The values that this process has taken from a vault, so that nothing which it writes can show them."""

from typing import Any

HIDDEN = "********"
_SHORTEST = 4  # characters; a shorter value would turn up by chance, in words and numbers of every kind
_NAMES = ("task", "host", "status", "code", "severity", "same_as", "run")  # fields that never come from a variable
_known: list[str] = []


def remember_secret(value: str) -> None:
    for part in (value.strip(), *value.splitlines()):
        if len(part) >= _SHORTEST and part not in _known:
            _known[:] = sorted([*_known, part], key=len, reverse=True)


def forget_secrets() -> None:
    _known.clear()


def hide_secrets(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    return text


def without_secrets(document: Any) -> Any:
    """For what is to become JSON."""
    if not _known:
        return document
    if isinstance(document, dict):
        return {name: value if name in _NAMES else without_secrets(value) for name, value in document.items()}
    if isinstance(document, list | tuple):
        return [without_secrets(item) for item in document]
    return hide_secrets(document) if isinstance(document, str) else document
