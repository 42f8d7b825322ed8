"""Colour and live progress, by rich."""

from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, ProgressColumn, Task, TaskID, TextColumn
from rich.progress import Progress as Bars
from rich.table import Column
from rich.text import Text

from remedis.operations.events import Progress
from remedis.output.lines import Line
from remedis.text import printable
from remedis.units import format_duration


class _State(ProgressColumn):
    def render(self, task: Task) -> Text:
        if task.fields["waiting"]:
            return Text(f"waiting: {task.fields['waiting']}", "magenta")
        parts = [f"{int(task.completed):,} {task.fields['unit']}"]
        if task.speed:
            parts.append(f"{task.speed:,.0f}/s")
        if task.time_remaining:
            parts.append(f"{format_duration(task.time_remaining)} left")
        return Text("  ".join(parts))


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, highlight=False)
        self._bars = Bars(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=44)),
            BarColumn(bar_width=16),
            _State(),
            console=self._console,
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._tasks: dict[str, tuple[TaskID, str]] = {}

    @property
    def width(self) -> int:
        return self._console.width

    def show(self, lines: Iterable[Line]) -> None:
        text = Text("\n").join(Text(line.text, line.style) for line in lines)
        self._console.print(text, soft_wrap=True)

    def progress(self, host: str, progress: Progress) -> None:
        task, unit = self._task(host)
        if unit != progress.unit:  # the rate of one unit says nothing about another
            self._bars.reset(task, completed=progress.done)
            self._tasks[host] = task, progress.unit
        description = printable(f"{host}  {progress.label}")
        self._bars.update(
            task,
            description=description,
            completed=progress.done,
            total=progress.total,
            unit=progress.unit,
            waiting="",
        )

    def waiting(self, host: str, reason: str) -> None:
        self._bars.update(self._task(host)[0], waiting=printable(reason))

    def finished(self, host: str) -> None:
        if host in self._tasks:
            self._bars.remove_task(self._tasks.pop(host)[0])
        if not self._tasks:
            self.close()

    def close(self) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def _task(self, host: str) -> tuple[TaskID, str]:
        if host not in self._tasks:
            self._tasks[host] = self._bars.add_task(printable(host), total=None, unit="", waiting=""), ""
            self._bars.start()
        return self._tasks[host]
