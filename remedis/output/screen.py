"""What the operator sees: plain lines in a pipe, colour and progress bars in a terminal."""

import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from remedis.core.results import Finding, Report, Result, Table
from remedis.core.text import hide_url_passwords, printable
from remedis.framework.events import Delivery, Notice, Progress
from remedis.framework.views import Layout, Redraw, View
from remedis.output.delivery import ReportSender
from remedis.output.lines import Line, banner, finding_lines, recap_lines, result_lines, table_lines
from remedis.output.overview import folded_lines, view_lines
from remedis.output.streams import write

if TYPE_CHECKING:
    from remedis.output.terminal import Terminal

_HEARTBEAT = 10.0  # seconds between progress lines in a log


class Screen(ReportSender):
    """Shows a run to the operator. With `json`, that goes to standard error, and the report to standard output."""

    def __init__(self, *, json: bool = False) -> None:
        """Set up the output, with colours and progress bars only on a terminal.

        With `json`, lines for people go to standard error, and only if that is a terminal.
        """
        self._json = json
        self._stream = sys.stderr if json else sys.stdout
        self._lock = threading.RLock()
        self._said: dict[str, tuple[str, float]] = {}
        self._layout = Layout.EACH_HOST  # of the task at work
        self._has_overview = False  # it stands for the tables of the task that has just ended
        self._layouts: set[Layout] = set()  # of all tasks so far
        self._terminal: Terminal | None = None
        if self._stream.isatty() and os.environ.get("TERM") != "dumb":
            from remedis.output import terminal

            self._terminal = terminal.Terminal(self._stream)
        self._silent = json and not self._stream.isatty()

    @property
    def can_ask(self) -> bool:
        """Whether there is a terminal at which to ask for confirmation."""
        return sys.stdin is not None and sys.stdin.isatty() and self._stream.isatty()

    def play(self, name: str) -> None:
        """Print the heading PLAY [name], and make sure that the run ends with a recap."""
        self._layouts.add(Layout.EACH_HOST)
        self._banner(f"PLAY [{name}]")

    def task(self, name: str, check: bool, layout: Layout = Layout.EACH_HOST) -> None:
        """Print the heading TASK [name], or PLAN [name] in a check. `layout` sets how its results will be shown."""
        self._layout = layout
        self._layouts.add(layout)
        self._banner(f"{'PLAN' if check else 'TASK'} [{name}]")

    def note(self, text: str) -> None:
        """Print a remark, dimmed."""
        self.say(text, "dim")

    def warning(self, text: str) -> None:
        """Print the text in magenta, after "warning: "."""
        self.show([Line(printable(f"warning: {text}"), "magenta", prose=True)])

    def progress(self, host: str, progress: Progress) -> None:
        """Update the host's progress bar. Without a terminal, log a line of progress every ten seconds instead.

        A Redraw is no bar: its sheet replaces the whole screen, as in `top`.
        """
        if isinstance(progress, Redraw):
            self._redraw(list(view_lines(progress.sheet)))
        elif self._terminal:
            with self._lock:
                self._terminal.progress(host, progress)
        elif time.monotonic() - self._said.setdefault(host, ("", time.monotonic()))[1] > _HEARTBEAT:
            total = f" of {progress.total:,}" if progress.total else ""
            self._log(host, f"{progress.label}: {progress.done:,}{total} {progress.unit}")

    def waiting(self, host: str, reason: str) -> None:
        """Show why a host waits, in place of its progress bar. An empty reason shows nothing.

        Without a terminal, log it to standard error, but a reason of the same kind only every ten seconds.
        """
        if not reason:  # only idle
            return
        if self._terminal:
            with self._lock:
                self._terminal.waiting(host, reason)
            return
        said, when = self._said.get(host, ("", 0.0))
        text = f"waiting: {reason}"
        if said.split()[:2] != text.split()[:2] or time.monotonic() - when > _HEARTBEAT:
            self._log(host, text)

    def news(self, host: str, finding: Finding) -> None:
        """Print a finding and its remedy at once, with the host's name before each line."""
        self.show(Line(f"[{printable(host)}]{line.text}", line.style) for line in finding_lines(finding))

    def result(self, result: Result, shared_tables: bool) -> None:
        """End the host's progress bar, and show its result now if the layout is EACH_HOST.

        With `shared_tables`, leave its tables out, since those of all hosts are shown together at the end.
        """
        with self._lock:
            if self._terminal:
                self._terminal.finished(result.host)
            if self._layout is Layout.EACH_HOST:
                self.show(result_lines(result, tables=not shared_tables))

    def hosts_done(self, results: Sequence[Result]) -> None:
        """Show a task's results once all hosts are done, with equal ones folded together, and reset the layout.

        EACH_HOST shows nothing here, since each result is shown already. OVERVIEW shows only failed or unfinished ones.
        """
        if self._layout is Layout.FOLDED:
            self.show(folded_lines(results))
        elif self._layout is Layout.REPORT:
            is_alone = self._layouts == {Layout.REPORT}  # in a playbook, a step's reply is there to be registered
            self.show(folded_lines([result for result in results if not result.same_as], replies=is_alone))
        elif self._layout is Layout.OVERVIEW:
            self.show(folded_lines([result for result in results if result.failed or result.unfinished]))
        self._has_overview = self._layout is Layout.OVERVIEW
        self._layout = Layout.EACH_HOST

    def table(self, table: Table) -> None:
        """Show a table, unless it is empty or the task's layout is OVERVIEW, whose view replaces its tables."""
        if table.rows and not self._has_overview:
            self.show([Line(""), *table_lines(table)])

    def view(self, view: View) -> None:
        """Print a view: a sheet of sentences and tables, a digest of problems, or a tree."""
        self.show(view_lines(view))

    def deliver(self, delivery: Delivery) -> None:
        """Write the file or post the notice, and say so."""
        super().deliver(delivery)
        self.say("Posted the summary." if isinstance(delivery, Notice) else f"Wrote {delivery.path}", "dim")

    def finish(self, report: Report) -> None:
        """End the run's output with the recap, and a note that this was a check or which run made the changes.

        A run of only reports or only overviews has no recap. With `json`, also print the report on standard output.
        """
        if self._layouts not in ({Layout.OVERVIEW}, {Layout.REPORT}):
            self._banner("RECAP")
            self.show(recap_lines(report, fold=self._layouts == {Layout.FOLDED}))
        if report.check:
            self.show([Line("This was a check: nothing was changed.", "dim")])
        elif report.run and any(result.status == "changed" for result in report.results):
            self.show([Line(f"This was run {report.run}.", "dim")])
        if self._json:
            self.document(report.to_dict())

    def ask(self, prompt: str) -> str | None:
        """Ask at the terminal, and return the answer. Return None where there is no terminal."""
        if not self.can_ask:
            return None
        write(self._stream, f"{printable(prompt)}: ")
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # or Ctrl-C would wait for the line's end
        try:
            return sys.stdin.readline().strip()
        finally:
            signal.signal(signal.SIGINT, before)

    def confirm(self, question: str) -> bool:
        """Ask the question, and return whether the answer is y or yes.

        On Ctrl-C, say that nothing was changed, and raise KeyboardInterrupt.
        """
        write(self._stream, f"\n{question} [y/N] ")
        try:
            return sys.stdin.readline().strip().lower() in ("y", "yes")
        except KeyboardInterrupt:
            self.say("\nNothing was changed.", "dim")
            raise

    def say(self, text: str = "", style: str = "") -> None:
        """Print a text, with its control characters made harmless."""
        self.show(Line(printable(line), style) for line in text.split("\n"))

    def show(self, lines: Iterable[Line]) -> None:
        """Print the lines. With `json`, print nothing unless standard error is a terminal."""
        if not (lines := list(lines)):
            return
        with self._lock:
            if self._terminal:
                self._terminal.show(lines)
            elif not self._silent:
                write(self._stream, "".join(line.text + "\n" for line in lines))

    @staticmethod
    def document(value: object) -> None:
        """Print a value as JSON on the standard output."""
        write(sys.stdout, json.dumps(value, indent=2) + "\n")

    def error(self, message: str, exit_code: int = 2) -> None:
        """Take the progress bars away, and print an error on standard error, with the passwords in URLs hidden.

        With `json`, also print a document with the error and `exit_code`. It does not exit.
        """
        self.close()
        message = hide_url_passwords(message)
        write(sys.stderr, f"remedis: {printable(message)}\n")
        if self._json:
            self.document({"run": None, "check": False, "results": [], "error": message, "exit_code": exit_code})

    def close(self) -> None:
        """Take the progress bars off the terminal, if there is one."""
        if self._terminal:
            self._terminal.close()

    def _redraw(self, lines: Sequence[Line]) -> None:
        """Draw these lines in the place of the last ones, or after them where there is no terminal."""
        if not self._terminal:
            self.show([*lines, Line("")])
            return
        with self._lock:
            self._terminal.redraw(lines)

    def _banner(self, title: str) -> None:
        """Print the heading of a play or a task."""
        self.show(banner(title, min(self._terminal.width, 100) if self._terminal else 0))

    def _log(self, host: str, text: str) -> None:
        """Write a line of progress to standard error, where it cannot spoil --json.

        The text and the time are kept for each host, so that callers can avoid repeating it too soon.
        """
        self._said[host] = text, time.monotonic()
        write(sys.stderr, printable(f"[{host}] {text}") + "\n")
