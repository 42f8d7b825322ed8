"""`play --notify`: word of a failed run, for a job that nobody watches."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from remedis.core.errors import Failure, UsageError
from remedis.core.text import hide_url_passwords
from remedis.framework.events import Notice
from remedis.playbook.options import PlayOptions
from remedis.runner.engine import Engine
from remedis.toolkit.advice.notices import abridged, check_urls, escape_markup_in_line

_NO_FAILURE = (0, 3, 4)  # exit codes: done, a report's finding, and work left for the next run


@contextmanager
def notifying_of_failure(options: PlayOptions, engine: Engine) -> Iterator[None]:
    """Post a notice to the --notify URLs if the block raises UsageError or Failure, or its report shows a failure.

    The exception is raised again afterwards. A check posts nothing.
    The URLs are checked before the block runs, and a bad one raises UsageError.
    """
    check_urls(_urls(options))
    try:
        yield
    except (UsageError, Failure) as error:
        _post(options, engine, [str(error)])
        raise
    report = engine.report
    if report.exit_code not in _NO_FAILURE:
        failed = [result for result in report.results if result.failed and not (result.ignored or result.rescued)]
        lines = [f"{result.host}: {result.task}: {result.message}" for result in failed]
        _post(options, engine, lines or [f"stopped by {report.stopped}"])


def _urls(options: PlayOptions) -> Sequence[str]:
    """Return the --notify URLs, or else those in $REMEDIS_NOTIFY.

    A scheduled job has them in its environment, since they hold tokens.
    """
    return options.notify or os.environ.get("REMEDIS_NOTIFY", "").split()


def _post(options: PlayOptions, engine: Engine, lines: list[str]) -> None:
    """Post these lines as a notice of failure, if there is a URL and this is no check. Warn if that fails."""
    if not _urls(options) or engine.settings.check:
        return
    lines = abridged([escape_markup_in_line(hide_url_passwords(line)) for line in lines])
    if engine.report.run:
        lines.append(f"More: remedis history {engine.report.run}")
    title = escape_markup_in_line(f"{options.file.name} failed on {socket.gethostname()}")
    try:
        engine.observer.deliver(Notice(_urls(options), title, lines, critical=True))
    except Failure as failure:
        engine.warn(str(failure))
