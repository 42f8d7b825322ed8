"""Checks of the ACL users, which do not replicate."""

from collections.abc import Iterator
from contextlib import suppress

from remedis.core.errors import FileAccessError, UsageError
from remedis.core.results import Finding
from remedis.core.text import first_few
from remedis.framework.events import Event
from remedis.keyspace.members import Member, replicas_in
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.logins import unsaved_logins
from remedis.toolkit.groups.successor import missing_logins, users_from


def in_the_group(check: CheckContext) -> Iterator[Event]:
    """Yield a warning for each server of the group that lacks ACL logins which the primary has.

    If there is none, yield one warning if the primary lacks another server's logins.
    Only a primary with replicas, or one node of a cluster, makes this check.
    """
    is_examiner = check.examines_cluster if check.member.nodes else check.is_primary and replicas_in(check.member.info)
    if not is_examiner:
        raise NotApplicable
    model = next(member for member in (*check.group.primaries, *check.group.live))
    others = [member for member in check.group.live if member is not model]
    # What the primary lacks comes second: the cure of the first kind may take it away from the replica.
    found = [finding for other in others for finding in _lacking(check, model, other)]
    yield from found or [finding for other in others for finding in _lacking(check, other, model)][:1]


def in_the_files(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if a restart would lose logins, because the server's files lack them.

    Without file access, raise NotApplicable.
    Files that cannot be read give no finding.
    """
    context = check.context
    if not context.host.file_access:
        raise NotApplicable
    with suppress(FileAccessError):  # which the check of the settings reports
        files = ConfigFiles(context)
        if lost := unsaved_logins(check.server, context.host.name, files.users_at_start()):
            message = f"a restart would lose {first_few(lost)}, which its files lack"
            own = check.group.member(context.host.name)
            remedy = users_from(own, next(iter(check.group.primaries), None))
            yield Finding("users-differ", "warning", "saved users", message, remedy)


def _lacking(check: CheckContext, holder: Member, other: Member) -> Iterator[Finding]:
    """Yield a warning if `other` lacks logins that `holder` has.

    The remedy copies the users from `holder`, or applies redis_users if that declares all the missing ones.
    """
    if lost := missing_logins(holder, other):
        remedy = users_from(holder)
        with suppress(UsageError):  # its passwords may be in a vault that this run cannot open
            if (declared := holder.host.get("redis_users", _names)) and not missing_logins(holder, other, but=declared):
                remedy = check.context.command("users")
        message = f"lacks {first_few(lost)}, which {holder.name} has, so its clients would be locked out there"
        yield Finding("users-differ", "warning", other.name, message, remedy)


def _names(users: object) -> list[str]:
    """Return the names in a value of redis_users, or none if it is no mapping."""
    return [str(name) for name in users] if isinstance(users, dict) else []
