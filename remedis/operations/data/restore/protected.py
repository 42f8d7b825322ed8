"""The chosen keys that redis_protect covers. A restore never writes them, and fails if they need it."""

from collections.abc import Iterator

from remedis.core.key_page import KeyPage
from remedis.core.results import Finding
from remedis.core.text import show
from remedis.framework.events import Event, Progress
from remedis.toolkit.keys.transfer.sink import Claims, Conflict, KeyspaceSink, Unread, unread
from remedis.toolkit.keys.transfer.whole_key import WholeKey
from remedis.toolkit.keys.transfer.writes import Write


def compare_protected(sink: KeyspaceSink, source: KeyPage | WholeKey) -> Iterator[Event]:
    """Yield a critical finding for each protected key of `source` that the server lacks, or holds with other contents.

    Where a check may not read the keys that exist, they are added to the plan, so that the run compares them.
    """
    protects = sink.context.protects
    if isinstance(source, KeyPage):
        source = source.pick([index for index, key in enumerate(source.keys) if protects(key)])
    elif not protects(source.key):
        return
    for event in sink.compare(source, Claims()) if source else ():
        if isinstance(event, Write | Conflict):
            yield from (not_restored(show(key)) for key in event.keys)
        elif isinstance(event, Unread):
            yield from unread(event.keys, sink.context)
        elif isinstance(event, Finding | Progress):
            yield event


def not_restored(subject: str) -> Finding:
    """Return the critical finding that a protected key is missing or different. `subject` is its name."""
    message = "not restored: it is missing or different, and redis_protect covers it. Leave it out with --exclude"
    return Finding("protected", "critical", subject, message)
