"""The problems that have been posted to a chat, so that each is posted once, and its end too."""

import hashlib
from collections.abc import Mapping

from remedis.state.folder import State

_MIGRATIONS = (
    "CREATE TABLE posted (chat TEXT, server TEXT, code TEXT, severity TEXT, PRIMARY KEY (chat, server, code));",
)

# The severity of each problem, by its server and its code.
Problems = Mapping[tuple[str, str], str]


def posted_to(state: State, url: str) -> Problems:
    """Return the unresolved problems that have been posted to this chat: the severity, by (server, code)."""
    with state.database("posted", _MIGRATIONS, create=False) as database:
        rows = database.execute("SELECT server, code, severity FROM posted WHERE chat = ?", [_chat(url)])
        return {(server, code): severity for server, code, severity in rows}


def note_posted(state: State, url: str, new: Problems, resolved: Problems) -> None:
    """Record the new problems as posted to this chat, and forget the resolved ones."""
    chat = _chat(url)
    with state.database("posted", _MIGRATIONS) as database, database:
        database.executemany(
            "DELETE FROM posted WHERE (chat, server, code) = (?, ?, ?)", [(chat, *at) for at in resolved]
        )
        database.executemany("REPLACE INTO posted VALUES (?, ?, ?, ?)", [(chat, *at, new[at]) for at in new])


def _chat(url: str) -> str:
    """Return five hex digits of the SHA-256 of a chat's URL, to store in place of the URL.

    A URL holds a token. Twenty bits of its hash tell a team's chats apart, and are too few to confirm a guess.
    """
    return hashlib.sha256(url.encode(errors="surrogateescape")).hexdigest()[:5]
