"""Taking back a guard. Only a user that still has the rights which the guard left it gets the commands back."""

from collections.abc import Sequence

from remedis.framework.context import ApplyContext
from remedis.server.conf import Directive
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.config import guard, ledger
from remedis.toolkit.config.edits import lines_for
from remedis.toolkit.config.goals import Goal
from remedis.toolkit.config.ledger import HardenRecord, Undo
from remedis.toolkit.config.logins import DEFAULT_USER, User
from remedis.toolkit.config.rights import Rights, Vocabulary


def note_guard(context: ApplyContext, record: HardenRecord, name: str) -> None:
    """Store a user's live rights in the undo record, if `name` is that of a --guard-user goal, such as `user app`."""
    if record.undo and (user := guard.user_of(name)):
        record.undo.guarded[name] = _live_rights(context.server, user)
        ledger.save(context.records, context.server, record)


def has_other_rights(server: ReadOnlyServer, undo: Undo, name: str) -> bool:
    """Return whether `name` is that of a --guard-user goal, and someone has changed its user's rights since the run."""
    user = guard.user_of(name)
    if not user or name not in undo.guarded:
        return False
    return not _same_rights(server, undo.guarded[name], _live_rights(server, user))


def rules_to_lift(server: ReadOnlyServer, goal: Goal, line: Directive, backup: Sequence[Directive]) -> list[str] | None:
    """Return the ACL rules to append to a user's `line` to undo --guard-user. `backup` has the file's old lines.

    The list is empty if the line has its old rights already. Return None if someone has changed its rights otherwise.
    """
    if old_lines := lines_for(goal.name, backup):
        before = User.of(old_lines[-1].arguments[1:]).rights
    elif guard.user_of(goal.name) == DEFAULT_USER:
        before = User.with_password(None).rights
    else:
        return None
    now = User.of(line.arguments[1:]).rights
    if _same_rights(server, now, before):
        return []
    if not _same_rights(server, now, [*before, *guard.rules_for(goal.value, server)]):
        return None
    return [rule for rule in guard.rules_for(guard.allowed(before, server), server) if rule.startswith("+")]


def _live_rights(server: ReadOnlyServer, user: str) -> list[str]:
    """Return the rules that give a user its rights on the running server."""
    return User.of(guard.live_rules(server).get(user, [])).rights


def _same_rights(server: ReadOnlyServer, one: list[str], other: list[str]) -> bool:
    """Return whether two lists of ACL rules allow the same on this server."""
    if one == other:
        return True
    vocabulary = Vocabulary.of(server)
    return Rights.of(one, vocabulary).same_as(Rights.of(other, vocabulary))
