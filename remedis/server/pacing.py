"""Batch sizes that follow the time a server really spends."""

# Aim below the budget: the next batch is an estimate, and servers are noisy.
_AIM = 0.6


class BatchSize:
    """Starts small, doubles while there is room, and shrinks at once after a slow batch."""

    def __init__(self, budget: float, start: int = 16, limit: int = 4096) -> None:
        self._aim = budget * _AIM
        self._limit = limit
        self.value = min(start, limit)

    def observe(self, seconds: float, items: int) -> None:
        fitting = int(max(min(items, self.value), 1) * self._aim / max(seconds, 1e-6))
        if seconds > self._aim:
            self.value = max(1, fitting)
        elif items * 2 >= self.value:  # a batch that was far from full says little about a full one
            self.value = max(self.value, min(fitting, self.value * 2, self._limit))
