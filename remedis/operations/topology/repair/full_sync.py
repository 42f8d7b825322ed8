"""The cure for a replica that has its link, and yet lacks some of its primary's data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remedis.core.errors import Failure
from remedis.core.results import Finding
from remedis.framework.context import ApplyContext
from remedis.framework.events import Event
from remedis.framework.steps import Action, Actions
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import Case
from remedis.operations.topology.repair.stray_data import SaveReplica
from remedis.toolkit.config.live import stops_writes_after_failed_save
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.causes.roles import has_own_keys, is_only_replica_in_a_cluster
from remedis.toolkit.groups.membership import FullSync, note_gaps
from remedis.toolkit.groups.successor import (
    gives_stale_reads,
    refusal_by_settings,
    require_databases,
    require_login,
    require_modules,
)
from remedis.toolkit.groups.survey import look
from remedis.toolkit.groups.versions import can_load
from remedis.toolkit.keys.headroom import check_backlog


def full_sync(cause: Cause, case: Case) -> Actions:
    """Yield the steps that give the cause's replica a full sync, after saving its own keys if --archive is given.

    The sync reaches the replicas below it too, so their own keys are saved as well.
    Raise Failure if the sync would fail or stop writes, or if it needs --archive or --accept-loss.
    Warn of what the sync drops, of a shard that has no copy meanwhile, and of stale reads.
    """
    replica = case.group.member(cause.host)
    primary = case.group.member(case.group.primary_of(replica) or "")
    _require_harmless(case, replica, primary)
    below = [each.name for each in case.group.chain_below(replica) if has_own_keys(each, primary)]
    if case.archive and not replica.node:
        for name in (replica.name, *below):
            yield SaveReplica(name, primary.name, case.archive, case.accept_loss).as_step()
    elif has_own_keys(replica, primary):
        raise Failure("it may have keys of its own, which a sync drops. Add --archive FILE to save them")
    elif below:
        raise Failure(f"its sync would reach {below[0]}, which may have its own keys. Add --archive FILE to save them")
    else:
        yield Finding("replica-replaced", "warning", replica.name, f"the full sync drops whatever {primary.name} lacks")
    if is_only_replica_in_a_cluster(case.group, replica):
        risk = f"is emptied for its sync. If {primary.name} fails before that has ended, the shard has no copy left"
        if not case.accept_loss:
            raise Failure(f"it {risk}. Give the shard another replica first, or add --accept-loss")
        yield Finding("writes-at-risk", "warning", replica.name, risk)
    if replica.node and gives_stale_reads(replica):
        message = "is emptied first, and tells readers that keys are missing until its sync ends. Keep them away"
        yield Finding("stale-reads", "warning", replica.name, message)
    yield from check_sync_from(primary)
    yield _NoteGaps(replica.name).as_step()
    yield FullSync(replica.name).as_step()


def check_sync_from(primary: Member) -> Iterator[Finding]:
    """Raise Failure if this primary lacks the memory for a sync. Warn if a failed dump would stop its writes."""
    yield from check_backlog(primary.name, primary.server)
    settings = primary.server.config("*")
    if stops_writes_after_failed_save(settings) and settings.get("repl-diskless-sync") == "no":
        message = (
            "saves a dump for a full sync. If its disk is full or read-only, it refuses writes from then on. "
            "With CONFIG SET repl-diskless-sync yes there, the sync needs no disk"
        )
        yield Finding("not-checked", "warning", primary.name, message)


def _require_harmless(case: Case, replica: Member, primary: Member) -> None:
    """Raise Failure if a full sync of the replica would fail, or would make its primary refuse writes meanwhile.

    It needs a fitting release, a working login, enough databases and the primary's modules.
    The replica must also allow CONFIG.
    """
    if not replica.server.config("port"):
        raise Failure(
            "CONFIG is hidden there, so its count of errors cannot be reset. Restart it without its data files"
        )
    ours, theirs = replica.server.release, primary.server.release
    if not can_load(ours, theirs):
        raise Failure(f"it runs {ours}, which cannot load the dump of {theirs}. Upgrade it")
    require_login(replica, primary)  # its open link may date from before a change of password
    require_databases(primary, replica)
    require_modules(primary, replica)
    linked = int(primary.info["connected_slaves"])
    if not refusal_by_settings(primary, linked) and (refusal := refusal_by_settings(primary, linked - 1)):
        raise Failure(
            f"{primary.name} would refuse writes during the sync: {refusal}. Add a replica first, or lower that "
            "setting meanwhile"
        )


@dataclass
class _NoteGaps(Action):
    """Records that a replica needs a full sync, and resets its error count, so that an error after the sync shows."""

    replica: str

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, which names the replica that gets a full sync."""
        return [f"{self.replica}: full sync".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Record that the replica needs a full sync, and reset its statistics."""
        group = look(context)
        replica = group.member(self.replica)
        note_gaps(context, replica, group.member(group.primary_of(replica) or ""))
        context.writable(replica.server).call("CONFIG", "RESETSTAT")
        yield from ()
