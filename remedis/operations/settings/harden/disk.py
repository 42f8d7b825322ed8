"""The settings that depend on what a server has on its disk."""

from collections.abc import Iterator, Sequence

from remedis.core.errors import Failure
from remedis.core.results import Change, Finding
from remedis.framework.events import Pause
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config import guard
from remedis.toolkit.config.live import read_live, stops_writes_after_failed_save
from remedis.toolkit.config.logins import DEFAULT_USER, User
from remedis.toolkit.config.rights import Rights, Vocabulary

_SETTINGS = ("save", "stop-writes-on-bgsave-error")
_POLL = 0.05  # seconds; a failed rewrite is tried again a tenth of a second later


def require_working_snapshots(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure if the last snapshot has failed, and the changes would make the server refuse writes for that."""
    new = {change.subject: str(change.after) for change in changes if change.subject in _SETTINGS}
    if not new or server.info("persistence").get("rdb_last_bgsave_status") != "err":
        return
    now = read_live(server, _SETTINGS)
    if stops_writes_after_failed_save(now | new) and not stops_writes_after_failed_save(now):
        raise Failure(
            "its last snapshot failed, so with save points and stop-writes-on-bgsave-error it would refuse all writes; "
            "nothing was changed. Its log has the cause. Cure that, and let a BGSAVE succeed first."
        )


def warn_of_first_snapshots(server: ReadOnlyServer, changes: Sequence[Change]) -> Iterator[Finding]:
    """Yield a warning if a server without save points gets some, and would refuse writes after a failed snapshot."""
    new = {change.subject: str(change.after) for change in changes if change.subject in _SETTINGS}
    if (
        "save" in new
        and not (now := read_live(server, _SETTINGS))["save"]
        and stops_writes_after_failed_save(now | new)
    ):
        message = (
            "the server refuses all writes once a snapshot fails, as it does in a dir that is read-only or full. "
            "Let a BGSAVE succeed first"
        )
        yield Finding("side-effect", "warning", "save", message)


def require_loadable_aof(server: ReadOnlyServer, changes: Sequence[Change]) -> None:
    """Raise Failure if the changes turn on an AOF from which a restart would skip ordinary transactions.

    Some releases load the AOF as the default user, so that user must be allowed to write every key.
    """
    if _would_skip(server, changes, "~* +@write -@dangerous", if_hidden="~* +@all"):
        raise Failure(
            f"{server.release} loads its AOF as the user default, which may not write every key, so a restart would "
            "skip transactions and scripts; nothing was changed. Run ACL SETUSER default ~* +@write +select (and "
            "alldbs, if it has a db= rule), and save that. The user can stay off"
        )


def warn_of_skipped_writes(server: ReadOnlyServer, changes: Sequence[Change]) -> Iterator[Finding]:
    """Yield a warning if the changes turn on an AOF that the default user may be unable to load in full.

    Some releases load it as that user, and skip the transactions that it may not run.
    """
    if _would_skip(server, changes, "~* +@write +select", if_hidden="-@all"):
        message = (
            f"{server.release} loads its AOF as the user default, and skips what that user may not do in a transaction "
            "or a script, such as a flush. Make sure that it has ~* +@write +select"
        )
        yield Finding("side-effect", "warning", "appendonly", message)


def _would_skip(server: ReadOnlyServer, changes: Sequence[Change], needed: str, *, if_hidden: str) -> bool:
    """Return whether the changes turn on an AOF that is loaded by a default user without the `needed` ACL rules.

    Where ACL LIST is not allowed, that user is taken to have the rules `if_hidden`.
    """
    if not any(change.subject == "appendonly" and str(change.after).lower() == "yes" for change in changes):
        return False
    rules = guard.live_rules(server)[DEFAULT_USER] if server.attempt("ACL", "LIST") else if_hidden.split()
    vocabulary = Vocabulary.of(server)
    given = Rights.of(User.of(rules).rights, vocabulary)
    return guard.skips_writes_in_its_aof(server, Rights.of(needed.split(), vocabulary), given, turns_aof_on=True)


def wait_for_aof(server: ReadOnlyServer) -> Iterator[Pause]:
    """Wait until a server whose AOF is on has written it. Raise Failure if it could not.

    This comes before `appendonly yes` is saved. A server that starts with that line ignores its dump, and so comes
    back empty or stale until its first AOF is whole. Until then a rewrite is always running or scheduled.
    While it waits, this yields a pause between two looks at INFO.
    """
    was_ok = False
    while True:
        info = server.info("persistence")
        if info["aof_enabled"] != "1" or "1" not in (info["aof_rewrite_in_progress"], info["aof_rewrite_scheduled"]):
            return
        is_ok = info["aof_last_bgrewrite_status"] == "ok"
        # A failure from before our first look does not count while a child may still make up for it.
        has_child = "1" in (info["aof_rewrite_in_progress"], info["rdb_bgsave_in_progress"])
        if not is_ok and (was_ok or not has_child):
            raise Failure(
                "it could not write its AOF, so nothing was saved: with `appendonly yes` it would start empty or "
                "stale. Its log has the cause. It keeps trying; cure that and run again, or set appendonly=no."
            )
        was_ok = is_ok
        yield Pause(_POLL, "the server is writing its AOF")
