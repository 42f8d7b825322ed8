"""The `schedule` command."""

from typing import Any

from remedis.cli.command import CliCommand
from remedis.output.screen import Screen
from remedis.runner.settings import Settings
from remedis.schedule.scheduler import ScheduleOptions, Scheduler


def _schedule(given: dict[str, Any], screen: Screen) -> int:
    """Run `schedule`, print its report, and return the exit code."""
    report = Scheduler(ScheduleOptions.of(given), Settings.of(given), screen).run()
    screen.finish(report)
    return report.exit_code


_EXAMPLE = "remedis schedule playbooks/nightly-trim.yml --duty 20 --max-runtime 30m --install"
COMMAND = CliCommand("schedule", ScheduleOptions, _EXAMPLE, _schedule, positional="file")
