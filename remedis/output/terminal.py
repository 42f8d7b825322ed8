"""Colour and live progress, by rich."""

import textwrap
from collections.abc import Iterable
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.progress import Progress as Bars
from rich.progress import ProgressColumn, Task, TaskID
from rich.table import Column
from rich.text import Text

from remedis.core.text import printable
from remedis.core.units import format_duration
from remedis.framework.events import Progress
from remedis.output.lines import Line

_BAR_WIDTH = 12


class _Row(ProgressColumn):
    """One line for a host, whatever the width: a line that wraps is not wiped when the bar ends."""

    def __init__(self, console: Console) -> None:
        """Make a column that never wraps. `console` gives the width to fit."""
        super().__init__(Column(no_wrap=True))
        self._console = console

    def render(self, task: Task) -> Text:
        """Return a host's line: why it waits, or else its bar with the count, the rate and the time left."""
        if task.fields["waiting"]:
            return Text.assemble(task.fields["host"], (f"  waiting: {task.fields['waiting']}", "magenta"))
        parts = [f"{int(task.completed):,} {task.fields['unit']}"]
        if task.speed and task.speed > 0:
            parts.append(f"{task.speed:,.0f}/s")
        if task.time_remaining and task.time_remaining > 0:
            parts.append(f"{format_duration(task.time_remaining)} left")
        filled = round(task.percentage / 100 * _BAR_WIDTH)
        state = Text.assemble(" ", ("━" * filled, "green"), ("─" * (_BAR_WIDTH - filled), "dim"), " ", "  ".join(parts))
        name = Text(task.description)
        name.truncate(max(10, self._console.width - state.cell_len - 1), overflow="ellipsis")
        return name + state


class Terminal:
    """Lines in colour, above a progress bar for each host that is at work."""

    def __init__(self, stream: TextIO) -> None:
        """Set up rich's console and progress bars on `stream`. Nothing is drawn yet."""
        self._console = Console(file=stream, highlight=False)
        self._bars = Bars(
            _Row(self._console),
            console=self._console,
            transient=True,
            refresh_per_second=5,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._tasks: dict[str, tuple[TaskID, str]] = {}
        self._done: dict[str, int] = {}
        self._screen: Live | None = None

    @property
    def width(self) -> int:
        """The terminal's width, in columns."""
        return self._console.width

    def show(self, lines: Iterable[Line]) -> None:
        """Print these lines above the progress bars."""
        self._console.print(self._text(lines), soft_wrap=True)

    def redraw(self, lines: Iterable[Line]) -> None:
        """Show these lines on the terminal's alternate screen, as top does, in place of the last ones.

        The normal screen comes back at `close`.
        """
        if not self._screen:
            self.close()
            self._screen = Live(
                console=self._console, screen=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._screen.start()
        text = self._text(lines)
        text.no_wrap = True
        text.overflow = "ellipsis"
        self._screen.update(text, refresh=True)

    def progress(self, host: str, progress: Progress) -> None:
        """Update a host's progress bar, unless the alternate screen is in use.

        The bar and its rate are reset if the unit has changed or the count has gone down.
        """
        if self._screen:
            return
        task, unit = self._task(host)
        # The rate of one unit says nothing about another, and the next key starts from nought.
        if unit != progress.unit or progress.done < self._done.get(host, 0):
            self._bars.reset(task, completed=progress.done)
            self._tasks[host] = task, progress.unit
        self._done[host] = progress.done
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
        """Show why a host waits, in the place of its bar."""
        if not self._screen:
            self._bars.update(self._task(host)[0], waiting=printable(reason))

    def finished(self, host: str) -> None:
        """Remove the host's progress bar, and end the live display if no bar is left."""
        if host in self._tasks:
            self._bars.remove_task(self._tasks.pop(host)[0])
        if not self._tasks:
            self.close()

    def close(self) -> None:
        """Stop the progress bars, and leave the alternate screen. Lines can still be shown afterwards."""
        if self._bars.live.is_started:
            self._bars.stop()
        if self._screen:
            self._screen.stop()
            self._screen = None

    def _text(self, lines: Iterable[Line]) -> Text:
        """Return the lines as one styled text, with prose folded to the terminal's width."""
        return Text("\n").join(Text(self._folded(line), line.style) for line in lines)

    def _folded(self, line: Line) -> str:
        """Return the line's text, wrapped to the terminal's width if it is prose without quotes."""
        # Inside quotes, a space may be part of a key's name.
        if not line.prose or '"' in line.text or "`" in line.text:
            return line.text
        return textwrap.fill(
            line.text,
            self.width,
            subsequent_indent=" " * min(line.indent, self.width // 2),
            break_long_words=False,
            break_on_hyphens=False,
        )

    def _task(self, host: str) -> tuple[TaskID, str]:
        """Return the id and the unit of the host's progress bar, and start one if it has none."""
        if host not in self._tasks:
            name = printable(host)
            self._tasks[host] = self._bars.add_task(name, total=None, host=name, unit="", waiting=""), ""
            self._bars.start()
        return self._tasks[host]
