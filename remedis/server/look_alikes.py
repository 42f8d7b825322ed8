"""Other databases that speak the protocol of Redis, and the few commands that remedis trusts on them.

Their answers can mean something else. Kvrocks, for one, ignores SELECT and counts no keys in DBSIZE.
"""

import re

import hiredis

from remedis.core.errors import Failure

# Of INFO's fields NAME_version, those that Redis, Valkey and Redis Software have.
_KNOWN = frozenset(["redis", "valkey", "gcc", "rlec"])
_TRUSTED = re.compile(
    r"(time|ping|command|slowlog (get|len)|client (list|id)|config get slowlog-\*"
    r"|info (server|clients|memory|persistence|replication))( .*)?"
)


class LookAlikeError(Failure):
    """A task needs a command that is not known to be safe on this kind of server."""


def look_alike_in(about: dict[str, str]) -> str | None:
    """Return the name and version of a database that only imitates Redis, such as Kvrocks, or else None.

    `about` is the server section of INFO.
    """
    for field, version in about.items():
        if (named := re.fullmatch(r"([a-z]+)_version", field)) and named[1] not in _KNOWN:
            return f"{named[1].title()} {version}"
    return None


def require_trusted(packed: bytes, look_alike: str, address: str) -> None:
    """Raise LookAlikeError unless each packed command is a report that touches no key.

    `look_alike` names the database that answers in the place of Redis, such as Kvrocks.
    """
    reader = hiredis.Reader()
    reader.feed(packed)
    for command in iter(reader.gets, False):
        if not _TRUSTED.fullmatch(b" ".join(command[:3]).decode(errors="replace").lower()):
            raise LookAlikeError(
                f"{address} is {look_alike}, not Redis or Valkey. Only `slowlog` and `clients` work there, and only to "
                "report. remedis neither reads nor changes its keys or settings, since it cannot vouch for the outcome."
            )
