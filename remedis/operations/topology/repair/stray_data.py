"""Saves the keys that a server alone holds, or holds otherwise than the primary, for `restore`."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from remedis.core.errors import CommandError, Failure
from remedis.core.key_page import KeyPage
from remedis.core.results import Change, Finding
from remedis.core.text import count, show
from remedis.framework.context import ApplyContext, PlanContext, Scope
from remedis.framework.events import Effect, Event, Progress, Tally
from remedis.framework.steps import Action, Actions
from remedis.keyspace.keyspace import ReadOnlyKeyspace
from remedis.keyspace.members import Member
from remedis.keyspace.routing import Router
from remedis.operations.topology.repair.case import UNSAVED_COPY, Case
from remedis.toolkit.config.borrowed import borrowing
from remedis.toolkit.groups.picture import takes_own_writes
from remedis.toolkit.groups.survey import look
from remedis.toolkit.keys.reading.byte_budget import ElementTooLarge
from remedis.toolkit.keys.removal.archiving import Archiver
from remedis.toolkit.keys.transfer.differences import Clocks, compare_keys, differing
from remedis.toolkit.keys.transfer.flushes import FLUSHES
from remedis.toolkit.keys.transfer.reader import KeyReader, LiveKey
from remedis.toolkit.keys.transfer.writes import is_key_change

# An archive keeps a digest of what has replaced each key, for `undo`. No digest means that nothing can be undone.
_NO_DIGEST = 0


@dataclass
class SaveReplica(Action):
    """Save what a full sync would take from a replica."""

    replica: str
    primary: str
    archive: Path
    accept_loss: bool

    def effects(self) -> Sequence[Effect]:
        """Return one change, which says that the replica's keys that differ from the primary's go to the archive."""
        return [archived_keys(self.replica, self.primary, self.archive)]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Archive what differs from the primary. Raise Failure if the replica has synchronised meanwhile."""
        group = look(context)
        replica, primary = group.member(self.replica), group.member(self.primary)
        yield from save_copy(context, replica, primary, self.archive, accept_loss=self.accept_loss)
        if look(context).member(self.replica).replication_id != replica.replication_id:
            raise Failure(f"{self.replica} has synchronised before all its data was saved")
        yield from self.effects()


def interrupted_saves(case: Case) -> Actions:
    """Yield a critical finding for each stray that something else has repointed before its keys were all saved.

    Also yield a step that drops the record of each such save, and of a stray that is a primary again. It clears
    `job.outage`, which an earlier plan's steps may have set.
    """
    context, erased = case.context, case.context.job.kept(_Erased)
    context.job.outage = None  # an earlier plan's; this one says anew whether a stray is at risk
    moved_on = [each for each in case.group.live if not each.is_detached]
    moved_on = [each for each in moved_on if context.records.get(each.server, UNSAVED_COPY)]
    erased.update(each.name for each in moved_on if not each.is_primary)
    for name in sorted(erased):
        message = "was given a primary before all its keys were saved. Its own keys are lost, unless they are archived"
        yield Finding("stray-erased", "critical", name, message)
    yield from (_DropRecord(each).as_step() for each in moved_on)


class _Erased(set[str]):
    """The names of the strays that a job has found repointed, in any of its plans."""


@dataclass
class _DropRecord(Action):
    """Forget that a former stray's keys were being saved."""

    member: Member

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Remove the record from the state folder. Nothing is yielded."""
        context.records.remove(self.member.server, UNSAVED_COPY)
        yield from ()


def archived_keys(server: str, primary: str, archive: Path) -> Change:
    """Return the change which says that a server's keys that differ from the primary's go to the archive."""
    return Change(f"keys of {server} that {primary} lacks or holds otherwise", None, f"in {archive}")


def unsaved_copy(replica: str, primary: str) -> Finding:
    """Return the warning that a replica will lose keys, with no archive, by following a primary that is ahead."""
    message = f"loses the keys that {primary} has deleted or changed without its knowing, and they are not saved"
    return Finding("replica-replaced", "warning", replica, message)


def save_copy(
    context: ApplyContext, stray: Member, primary: Member, archive: Path, *, accept_loss: bool
) -> Generator[Event, None, None]:
    """Archive the keys of `stray` that the primary lacks or holds otherwise, and yield the command to restore them.

    replica-serve-stale-data is turned on for the read. Raise Failure if the primary may have lost its data meanwhile.
    Also raise it for a key that an archive cannot hold, unless `accept_loss` is set.
    Do nothing if this job has saved the same data of `stray` already, and the primary was not emptied since.
    """
    saves = context.job.kept(_Saves)
    # No offset counts the writes to a writable replica, so that one is always compared anew.
    compared = None if takes_own_writes(stray) else (primary.run_id, stray.run_id, stray.replication_id, stray.offset)
    if compared and compared in saves and not _what_may_have_emptied(primary, saves[compared]):
        return
    is_mute, saved = stray.server.setting("replica-serve-stale-data") == "no", 0
    calls = primary.server.command_calls()
    with borrowing(context, stray.server, {"replica-serve-stale-data": "yes"}) if is_mute else nullcontext():
        for event in _save_differences(context, stray, primary, archive, accept_loss=accept_loss):
            saved += event["archived_keys"] if isinstance(event, Tally) else 0
            yield event
    if doubt := _what_may_have_emptied(primary, calls):
        raise Failure(
            f"{primary.name} {doubt} while {stray.name} was compared with it, so {stray.name} keeps its data. "
            f"Run again to save what {primary.name} lacks now, or give --to {stray.name}"
        )
    if compared:
        saves[compared] = calls
    if saved:
        message = (
            f"{count(saved, 'key')} that {primary.name} lacks or holds otherwise, saved in {archive}. "
            "`restore` puts back those that it lacks, and lists the others as conflicts"
        )
        remedy = context.on(primary.host).command("restore", archive=archive, source=stray.name, check=True)
        yield Finding("stray-data", "warning", stray.name, message, remedy)


class _Saves(dict[tuple[str, str, str, int], Mapping[str, int]]):
    """The saves that a job has finished, each with the primary's numbers of calls at its start.

    The key is the primary's run id, and the saved server's run id, replication id and offset.
    """


def _what_may_have_emptied(primary: Member, before: Mapping[str, int]) -> str | None:
    """Return a phrase such as "was flushed" if the primary may have lost its data, and else None.

    `before` is an earlier reading of its calls, by command. The signs are a flush, a REPLICAOF or a reset of its
    statistics since then. Its number of keys does not tell, as it refills.
    """
    now = primary.server.command_calls()
    if any(now.get(command, 0) < calls for command, calls in before.items()):
        return "had its statistics reset, which would hide a flush,"
    ran = {command for command, calls in now.items() if calls > before.get(command, 0)}
    if ran.intersection(FLUSHES):
        return "was flushed"
    return "was given another role" if ran & {"replicaof", "slaveof"} else None


def _save_differences(
    context: PlanContext, stray: Member, primary: Member, archive: Path, *, accept_loss: bool
) -> Iterator[Event]:
    """Archive the stray's keys that the primary lacks or holds otherwise, in every database, and yield the counts.

    The stray must take no writes. The keys go under its name, since two strays can hold one key in two ways.
    """
    for db in stray.server.databases():
        # No client writes to the stray, so a long read there is better than a key that is left behind.
        source = KeyReader(_alone(context, stray, db).keyspace, allow_stall=True)
        home = _alone(context, primary, db)
        target, archiver = KeyReader(home.keyspace), Archiver(home, archive, "repair", stray.name)
        clocks = Clocks.between(source.keyspace, target.keyspace)
        for page in source.keyspace.scan(b"*"):
            for read in source.read(page.keys):
                if isinstance(read, KeyPage):
                    if lacking := _lacking(read, target, clocks):
                        archiver.save_page(lacking, [_NO_DIGEST] * len(lacking))
                        yield Tally(archived_keys=len(lacking))
                elif (yield from _differs(read, target, clocks)):
                    yield from _save_whole(read, archiver, accept_loss=accept_loss)
            yield Progress(f"saving what only {stray.name} holds", page.scanned, page.total)


def _alone(context: PlanContext, member: Member, db: int) -> PlanContext:
    """Return a context whose keyspace is one database of just this server, whatever its role."""
    side = PlanContext(context.run, context.fleet, context.session, member.host, [member], {}, Scope.KEYSPACE, db)
    side.keyspace = ReadOnlyKeyspace(Router([member], context.fleet, context.session, db, pinned=True))
    return side


def _lacking(page: KeyPage, target: KeyReader, clocks: Clocks) -> KeyPage:
    """Return the keys of `page` that the server of `target` lacks, or is not seen to hold with the same content.

    `clocks` relates the two servers' clocks, for the comparison of expiry times.
    """
    places = dict(zip(page.keys, range(len(page)), strict=True))
    for held in target.read(page.keys):
        if isinstance(held, KeyPage):
            others = set(differing(page.pick(map(places.__getitem__, held.keys)), held, clocks))
            for key in (key for index, key in enumerate(held.keys) if index not in others):
                del places[key]
    return page.pick(places.values())


def _differs(key: LiveKey, target: KeyReader, clocks: Clocks) -> Generator[Progress, None, bool]:
    """Return whether a key is absent or different on the primary that `target` reads, or cannot be compared there.

    `clocks` relates the two servers' clocks, for the comparison of expiry times. Progress is yielded meanwhile.
    """
    try:
        return bool((yield from compare_keys(key, target.whole_key(key.key), clocks)))
    except ElementTooLarge:
        return True
    except CommandError as refusal:
        if not is_key_change(refusal):
            raise
        return True


def _save_whole(key: LiveKey, archiver: Archiver, *, accept_loss: bool) -> Iterator[Event]:
    """Archive one key. If an archive cannot hold its type, raise Failure, or only warn with `accept_loss`."""
    if not key.is_opaque:
        yield from archiver.save_replaced(key, _NO_DIGEST)
        yield Tally(archived_keys=1)
    elif accept_loss:
        yield Finding(
            "cannot-archive", "warning", show(key.key), f"is lost: an archive cannot hold its type, {key.type}"
        )
    else:
        raise Failure(
            f"{show(key.key)} differs, and an archive cannot hold its type, {key.type}. There may be more such keys, "
            "and --accept-loss gives up all of them. So first SAVE on that server, and keep its dump"
        )
