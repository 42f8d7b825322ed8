"""What one run is asked to do, beside its tasks."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from remedis.runner.control import Control
from remedis.runner.observer import Observer
from remedis.runner.report_files import ReportFiles
from remedis.runner.rollout import Rollout
from remedis.runner.settings import Settings
from remedis.state.plan import Plan


@dataclass(frozen=True)
class Request:
    """The settings of a run, who hears of it, and the plans that go with it."""

    settings: Settings
    observer: Observer = field(default_factory=Observer)
    control: Control = field(default_factory=Control)
    command: str | None = None  # for the history; without it the run is not recorded
    planned: Plan | None = None  # a check lists in it what it would change
    approved: Plan | None = None  # the most that the run may change
    saved: Plan | None = None  # see `Approval.saved`
    rollout: Rollout | None = None  # for a step of a play with `serial`
    files: ReportFiles | None = None  # for a step that goes through its hosts in parts
    failed_hosts: frozenset[str] = frozenset()  # those that an earlier step has taken out of a playbook

    def with_settings(self, **changed: Any) -> Self:
        """Return the same request with some settings changed."""
        return replace(self, settings=self.settings.model_copy(update=changed))
