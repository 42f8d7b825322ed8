"""For a task with several kinds of step: work that knows how to do itself."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import ClassVar

from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Step


class Action(ABC):
    """One step of a plan. The plan makes it from what it has read, and `run` is the only part that writes."""

    idempotent: ClassVar[bool] = False

    def effects(self) -> Sequence[Effect]:
        """Return the changes and counts that a plan shows for this step: each subject, before and after."""
        return ()

    def plan_items(self) -> Sequence[bytes]:
        """Return the items, such as keys, that an approved plan must list for this step to run.

        By default there are none, which suits a step that the task's options describe in full.
        """
        return ()

    def once(self) -> Hashable:
        """Return a name for this step, so that later plans of the job skip it once it is done. None lets it repeat."""
        return None

    @abstractmethod
    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Do the work, and yield what has changed."""

    def as_step(self) -> "Step[Action]":
        """Return this action wrapped in a Step, with its effects, plan items and `once` name, for `plan` to yield."""
        return Step(self, self.effects(), self.idempotent, items=self.plan_items(), once=self.once())


# What the `plan` of such a task yields.
Actions = Iterator[Step[Action] | Event]
