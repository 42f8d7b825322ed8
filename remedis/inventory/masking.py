"""Rendering templates with stars in place of secrets."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from remedis.core.text import is_secret

_masking: ContextVar[bool] = ContextVar("masking", default=False)


@contextmanager
def secrets_masked() -> Iterator[None]:
    """Within the block, give templates stars in place of each secret, so that nothing made from one can show it."""
    outer = _masking.set(True)
    try:
        yield
    finally:
        _masking.reset(outer)


def is_masking() -> bool:
    """Return whether templates are being rendered for display, with passwords hidden."""
    return _masking.get()


def is_masked(name: str) -> bool:
    """Return whether templates are being rendered for display, and this variable's name suggests a password."""
    return _masking.get() and is_secret(name)
