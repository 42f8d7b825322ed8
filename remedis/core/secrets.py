"""Passwords and values from vaults that this process has seen, so that nothing which it writes shows them."""

import json
from typing import Any

HIDDEN = "********"
_SHORTEST = 4  # characters; a shorter value would turn up by chance, in words and numbers of every kind
_SHORTEST_PASSWORD = 8
_NAMES = ("task", "host", "status", "code", "severity", "same_as", "run")  # fields that never come from a variable
_known: list[str] = []


def remember_secret(value: str) -> None:
    """Register a value, and each of its lines, to be hidden in all output, unless shorter than four characters.

    Its JSON-escaped, Python-escaped and upper-case forms are hidden too.
    """
    for part in (value.strip(), *value.splitlines()):
        if len(part) >= _SHORTEST and part not in _known:
            forms = {
                part,
                part.upper(),
                json.dumps(part)[1:-1],
                json.dumps(part, ensure_ascii=False)[1:-1],
                repr(part)[1:-1],
            }
            _known[:] = sorted({*_known, *forms}, key=len, reverse=True)


def remember_password(password: str) -> None:
    """Hide a server's password from all output, unless it has under eight characters or only lower-case letters.

    A password such as "redis" would turn up in the names of hosts and keys.
    """
    if len(password) >= _SHORTEST_PASSWORD and not (password.isalpha() and password.islower()):
        remember_secret(password)


def forget_secrets() -> None:
    """Empty the list of passwords that are hidden in all output."""
    _known.clear()


def hide_secrets(text: str) -> str:
    """Return the text with stars in place of every password and vault value that has been registered as a secret."""
    for secret in _known:
        text = text.replace(secret, HIDDEN)
    return text


def without_secrets(document: Any) -> Any:
    """Return a document with stars for the known secrets in its values, except in fields such as `host` and `task`."""
    if not _known:
        return document
    if isinstance(document, dict):
        return {name: value if name in _NAMES else without_secrets(value) for name, value in document.items()}
    if isinstance(document, list | tuple):
        # One look is enough for a page of key names, which seldom holds a secret.
        if set(map(type, document)) == {str} and hide_secrets(joined := "".join(document)) == joined:
            return list(document)
        return [without_secrets(item) for item in document]
    return hide_secrets(document) if isinstance(document, str) else document
