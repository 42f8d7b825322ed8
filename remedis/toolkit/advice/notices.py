"""What tasks with --notify share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remedis.core.errors import UsageError
from remedis.core.text import parse_name, quote
from remedis.framework.events import Notice

HELP = "Post a summary to this Apprise URL: Slack, DingTalk, Feishu, WeCom, mail, a webhook. Repeatable."
MAX_LINES = 10
_MARKUP = b"<>&@`[]"
_LOOK_ALIKES = str.maketrans(_MARKUP.decode(), "\u2039\u203a\uff06\uff20'()")


@dataclass(frozen=True)
class TrackedNotice(Notice):
    """A notice for one of several URLs, with what to do once the service has taken it."""

    number: int  # of its --notify
    on_posted: Callable[[], None]


def check_urls(urls: Sequence[str]) -> None:
    """Raise UsageError unless Apprise knows each of these URLs. Nothing is sent."""
    if not urls:
        return
    import apprise

    for number, url in enumerate(urls, 1):
        if not apprise.Apprise().add(url):  # the URL is not repeated, since it holds a token
            raise UsageError(
                f"--notify number {number} is not a URL that Apprise knows. "
                "A plain webhook is json://host/path, or jsons:// for HTTPS."
            )


def escape_markup_in_line(text: str) -> str:
    """Return the text with look-alikes in place of the characters that a chat takes for a mention, a link or code."""
    return text.translate(_LOOK_ALIKES)


def escape_markup(shown: str) -> str:
    """Return a key's name in a form that no chat takes for a mention or a link, and that --key still accepts.

    `shown` is the name as `show` prints it.
    """
    name = parse_name(shown)
    return quote(name, also=_MARKUP) if set(name) & set(_MARKUP) else shown


def abridged(lines: Sequence[str]) -> list[str]:
    """Return the lines, or if there are more than `MAX_LINES`, that many and one more that counts the rest."""
    if len(lines) <= MAX_LINES:
        return list(lines)
    return [*lines[:MAX_LINES], f"... and {len(lines) - MAX_LINES:,} more"]
