"""The `apply` task."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import Field

from remedis.core.errors import UsageError
from remedis.core.options import File
from remedis.framework import registry
from remedis.framework.composite import Composite, Subtask
from remedis.framework.context import Run
from remedis.state.plan_file import load_plan


class Apply(Composite):
    """Carry out a plan that --save-plan has written, and nothing more.

    It works only on the servers that the plan was made for, and takes no key that the plan does not list.
    The filters are checked again, so a key that has been used since stays.
    """

    positional: ClassVar[str | None] = "file"
    example: ClassVar[str] = "remedis apply sessions.plan"

    file: File = Field(description="The plan.")

    def fleet(self, run: Run) -> Mapping[str, Any]:
        """Return the flags that select the hosts which the plan was made for."""
        return load_plan(self.file)[1].fleet_here

    def subtasks(self, run: Run) -> Iterator[Subtask]:
        """Load the saved plan, mark it as being applied, and yield its task, bound to what the plan lists.

        Raise UsageError for the plan of a playbook, or of a task that is not installed.
        """
        plan, source = load_plan(self.file)
        if source.task == "play":
            raise UsageError(f"{self.file} is the plan of a playbook, which no other playbook can apply")
        if not registry.exists(source.task):
            raise UsageError(f"{self.file} is a plan for the task {source.task}, which is not installed here")
        plan.begin_applying()
        yield Subtask(registry.load(source.task)(**source.options), f"{source.task}, as in {self.file}", plan)
