"""Values that are made at their first use, and then kept."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Memo:
    """Keeps what each factory has returned. Threads may share it."""

    def __init__(self) -> None:
        self._values: dict[object, Any] = {}
        self._lock = threading.RLock()

    def __call__(self, factory: Callable[..., T], *arguments: object) -> T:
        """Return `factory(*arguments)`. The result is kept, so the factory is called once for the same arguments."""
        with self._lock:
            if (factory, arguments) not in self._values:
                self._values[factory, arguments] = factory(*arguments)
            return cast(T, self._values[factory, arguments])
