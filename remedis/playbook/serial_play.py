"""A play that goes through its hosts in several batches."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from remedis.inventory.host import Host
from remedis.runner.rollout import Rollout


class SerialPlay:
    """The hosts that are still to come, and a rollout for each step and each item of its loop."""

    def __init__(self) -> None:
        """Start before the first batch of hosts, with no rollout yet."""
        self.later: Sequence[Host] = ()
        self.rollouts: dict[Hashable, Rollout] = defaultdict(Rollout)
        self.times: dict[Hashable, list[float]] = defaultdict(list)  # of now(), whenever a rollout's step has run
        self.from_keyspaces: set[str] = set()  # the variables that hold a keyspace's result, or are made from one

    def begin_batch(self, later: Sequence[Host]) -> None:
        """Tell each step's rollout that a new batch of hosts begins, and keep `later`, the hosts after this batch."""
        self.later = later
        for rollout in self.rollouts.values():
            rollout.begin_batch()
