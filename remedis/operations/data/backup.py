"""The `backup` task."""

import fcntl
import os
import re
import shlex
import shutil
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar

from pydantic import Field

from remedis.core.errors import Failure, UsageError
from remedis.core.files import sync_folder
from remedis.core.options import Folder, Positive
from remedis.core.results import ColumnKind, Finding, Table
from remedis.core.text import count
from remedis.core.units import format_size
from remedis.framework.context import ApplyContext, PlanContext, Run, Scope
from remedis.framework.events import Event, Pause, Progress, Step, Summary, Tally
from remedis.framework.operation import Impact, Operation, PlanAgain
from remedis.inventory.host import Host, is_loopback
from remedis.keyspace.replication import catches_up, has_as_many_keys
from remedis.keyspace.topology import Shard
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.groups.replicas import healthy_replica
from remedis.toolkit.keys.dumps import snapshot
from remedis.toolkit.keys.dumps.manifest import MANIFEST, Manifest, ShardDump, backup_folders, checksum_of

_UNFINISHED = ".unfinished-"
_MOST_TRIES = 3
_POLL = 0.1  # seconds
_CATCH_UP = 3  # seconds
_FAR = 2  # times the keys or the bytes
_NO_DETAIL = 2**62
_COLUMNS: dict[str, ColumnKind] = {"file": "text", "server": "text", "keys": "count", "bytes": "bytes"}


@dataclass
class Dumps:
    """The server that is to make each shard's dump."""

    sources: list[tuple[Shard, Host]]


class Backup(Operation[Dumps]):
    """Save a dump of each shard, from a replica where there is one, and read it back.

    One server forks at a time on a machine. `restore --backup` gets keys back from it.
    """

    scope: ClassVar[Scope] = Scope.KEYSPACE
    impact: ClassVar[Impact] = Impact.REPORTS
    once_per_keyspace: ClassVar[bool] = True  # or its repeats would push the older backups out of --keep
    example: ClassVar[str] = "remedis backup --into /var/backups/redis --keep 7"

    into: Folder = Field(description="The folder for backups. Each keyspace gets a new folder in it.")
    keep: Positive | None = Field(None, description="After a good backup, remove all but the keyspace's newest N.")
    allow_fork: bool = Field(False, description="Let a primary make the dump, where it has no healthy replica.")

    def lock_name(self) -> str:
        """Return the task's name as its lock, so that two backups of one keyspace cannot run at once."""
        return self.task()

    def prepare(self, run: Run, hosts: Sequence[Host]) -> None:
        """Raise UsageError if --into cannot be written to, or is a backup itself."""
        nearest = next(path for path in (self.into, *self.into.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UsageError(f"--into: {nearest} is not a folder that can be written to")
        if (self.into / MANIFEST).exists():
            raise UsageError(f"--into: {self.into} is a backup itself; name the folder that holds it")

    def plan(self, context: PlanContext) -> Iterator[Step[Dumps] | Event]:
        """Yield one step that saves a dump of each shard, and notes on the forks that it will cause.

        Raise Failure if slots are moving, earlier tries kept failing, or a primary would fork without --allow-fork.
        Also raise it if a disk or a server's memory is too small for a dump.
        Yield nothing if this job has made its backup already.
        """
        if "backup" in context.job.finished:
            return
        if context.job.plans > _MOST_TRIES:  # each makes a server fork
            raise Failure(
                "no backup is made: the dump keeps breaking off, or slots or roles keep moving. See the logs."
            )
        shards = [shard for shard in context.keyspace.topology.shards if not shard.node or shard.node.ranges]
        if context.keyspace.has_open_slots:
            raise Failure("slots are on the move, so a key could be in no shard's dump. Finish that first (rebalance).")
        sources = []
        for shard in shards:
            sources.append((shard, (yield from self._source(context, shard))))
        for _, host in sources:
            yield from snapshot.announce(context, host, context.keyspace.server(host), self.into)
        if len(sources) > 1:
            message = "a cluster's shards are saved one after another, so they are not of one instant"
            yield Finding("not-one-instant", "info", context.host.name, message)
        if context.run.check:
            old = len(self._earlier(context)[self.keep - 1 :]) if self.keep else 0
            removal = f", and remove {count(old, 'old backup')}" if old else ""
            yield Summary(f"would save {count(len(sources), 'dump')} in {self.into}{removal}")
        yield Step(Dumps(sources), idempotent=False, once="backup")

    def apply(self, work: Dumps, context: ApplyContext) -> Iterator[Event]:
        """Save the dumps and their manifest in a new folder, then remove the backups beyond --keep.

        Yield progress, the counts and a table of the dumps. Raise PlanAgain if slots or roles moved meanwhile.
        """
        router = context.keyspace.router
        started = datetime.now(UTC)
        before = router.fingerprint
        name = f"{started:%Y%m%d-%H%M%S-%f}"[:-3] + "-" + re.sub(r"[^\w.-]", "_", context.host.name)
        try:
            with _unfinished_folder(self.into, name) as folder:
                dumps = []
                for number, (shard, host) in enumerate(work.sources, 1):
                    dumps.append((yield from _save(context, shard, host, folder / f"shard-{number}.rdb")))
                router.refresh()
                if router.fingerprint != before or router.has_open_slots:
                    raise PlanAgain
                identity = context.identity().to_json()
                manifest = Manifest(folder, _stamp(started), context.host.name, identity, len(dumps) == 1, dumps)
                manifest.write()
                sync_folder(folder.rename(self.into / name))
        except OSError as error:
            raise Failure(f"cannot keep the backup in {self.into}: {error.strerror}") from None
        size = manifest.size
        yield Tally(dumps=len(dumps), saved_keys=manifest.keys, bytes=size)
        yield Table("dumps", _COLUMNS, [[str(self.into / name / d.file), d.server, d.keys, d.bytes] for d in dumps])
        removed = yield from self._remove_old(context, manifest, self.into / name)
        said = f"saved and read back {count(manifest.keys, 'key')} ({format_size(size)}) in {self.into / name}"
        yield Summary(said + (f"; removed {count(removed, 'old backup')}" if removed else ""))

    def _source(self, context: PlanContext, shard: Shard) -> Generator[Finding, None, Host]:
        """Return the server that is to make this shard's dump: a replica that is up to date and has all keys.

        Without one, return the primary if --allow-fork is given, or else raise Failure.
        Yield a warning for each replica that lacks keys.
        """
        damaged = []
        for replica in shard.replicas:
            if not _is_current(context, shard, replica):
                continue
            if _is_whole(context, shard, replica):
                return replica
            damaged.append(replica.name)
            message = f"makes no dump: it has fewer keys than {shard.primary.name}. Does it evict, or take writes?"
            yield Finding("replica-lacks-keys", "warning", replica.name, message)
        if not self.allow_fork:
            lack = "no healthy replica"
            if damaged:
                lack = f"no healthy replica ({damaged[0]} lacks keys)"
            elif healthy_replica(context, shard):
                lack = f"no replica that catches up with it within {_CATCH_UP} seconds"
            raise Failure(f"{shard.primary.name} has {lack}, and a dump makes the primary fork. Add --allow-fork.")
        return shard.primary

    def _earlier(self, context: PlanContext) -> list[Manifest]:
        """Return this keyspace's backups in --into, the newest first. One with an unreadable manifest is left out."""
        identity = context.identity()
        own = []
        for folder in backup_folders(self.into):
            with suppress(UsageError):
                if identity.match((manifest := Manifest.read(folder)).keyspace, context.keyspace):
                    own.append(manifest)
        return sorted(own, key=lambda manifest: manifest.started, reverse=True)

    def _remove_old(self, context: PlanContext, new: Manifest, place: Path) -> Generator[Event, None, int]:
        """Remove this keyspace's backups beyond --keep, and return how many. `place` is the folder of `new`.

        A backup that is far bigger than all that stay is kept, with a warning.
        If `new` is empty, every backup that has keys is kept.
        Raise Failure if a backup's files cannot be removed, and warn if only its folder stays.
        Without --keep, nothing is removed.
        """
        if not self.keep:
            return 0
        earlier = [manifest for manifest in self._earlier(context) if manifest.folder != place]
        staying, old = [new, *earlier[: self.keep - 1]], earlier[self.keep - 1 :]
        if not new.keys and any(manifest.keys for manifest in old):
            message = "this backup is empty, so the earlier ones that hold keys stay"
            yield Finding("empty-backup", "warning", context.host.name, message)
            old = [manifest for manifest in old if not manifest.keys]
        for manifest in old:
            if all(_is_far_fuller(manifest, newer) for newer in staying):
                staying.append(manifest)
                yield _kept_for_its_size(manifest, new)
        old = [manifest for manifest in old if manifest not in staying]
        for manifest in old:
            try:
                for file in (MANIFEST, *(shard.file for shard in manifest.shards)):
                    (manifest.folder / file).unlink(missing_ok=True)
            except OSError as error:
                raise Failure(f"saved {place}, but cannot remove {manifest.folder}: {error.strerror}") from None
            try:
                manifest.folder.rmdir()
            except OSError as error:  # as when someone has put files of their own there
                message = f"its dumps and its manifest are removed, but the folder stays: {error.strerror}"
                yield Finding("folder-stays", "warning", str(manifest.folder), message)
            yield Tally(removed_backups=1)
        return len(old)


def _is_far_fuller(one: Manifest, other: Manifest) -> bool:
    """Return whether `one` has more than twice the keys, or twice the bytes, of `other`.

    It may then hold data that was lost since. Bytes count too, because a few keys can hold most of them.
    """
    return one.keys > _FAR * other.keys or one.size > _FAR * other.size


def _kept_for_its_size(old: Manifest, new: Manifest) -> Finding:
    """Return the warning that an old backup stays in spite of --keep, since it is far bigger than the new one."""
    then, now = (f"{count(each.keys, 'key')} ({format_size(each.size)})" for each in (old, new))
    message = (
        f"stays in spite of --keep: it holds {then}, and the new backup only {now}. "
        f"If that data is meant to be gone, remove it with `rm -r {shlex.quote(str(old.folder))}`"
    )
    return Finding("fuller-backup", "warning", str(old.folder), message)


def _save(context: ApplyContext, shard: Shard, host: Host, path: Path) -> Generator[Event, None, ShardDump]:
    """Fetch a shard's dump into `path`, read it back, and return its entry for the manifest.

    It first waits until no other fork runs on the machine. Raise Failure if the dump is damaged,
    and PlanAgain if the replica has fallen behind or lacks keys.
    """
    from remedis.rdb.dump import Dump

    server = context.session.connect(host.endpoint)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+b") as file:
        lock = context.run.shared(_machine_lock, _machine_of(host))
        while not lock.acquire(blocking=False):
            yield Pause(_POLL, f"for another fork on the machine of {host.name}")
        try:
            with context.turn("fork", [server]):
                yield from _await_no_fork(context, host)
                if host != shard.primary and not (
                    _is_current(context, shard, host) and _is_whole(context, shard, host)
                ):
                    raise PlanAgain("its replicas keep changing, or falling behind")
                saved_at = datetime.now(UTC)
                yield from snapshot.fetch(context.writable(server), file, path.parent.parent)
        finally:
            lock.release()
        os.fsync(file.fileno())
        keys = 0
        try:
            for page in (dump := Dump(file, f"the dump of {host.name}")).pages(_NO_DETAIL):
                keys += len(page.names)
                yield Progress("reading the dump back", dump.position, dump.size, "bytes")
        except UsageError as damage:
            raise Failure(f"no backup is made: {damage}") from None
    if dump.warnings:
        yield Finding("dump", "warning", host.name, "; ".join(dump.warnings))
    slots = [list(span) for span in shard.node.ranges] if shard.node else []
    return ShardDump(path.name, host.name, slots, _stamp(saved_at), keys, dump.size, checksum_of(path))


def _is_current(context: PlanContext, shard: Shard, replica: Host) -> bool:
    """Wait up to 3 seconds for a healthy replica to catch up with its primary, and return whether it did.

    An unhealthy or unreachable replica gives False. The link's state is not enough: a stalled replica keeps its link.
    """
    if healthy_replica(context, replace(shard, replicas=[replica])):
        with suppress(Failure), context.session.connect_briefly(replica.endpoint) as server:
            return catches_up(context.keyspace.server(shard.primary), server, _CATCH_UP)
    return False


def _is_whole(context: PlanContext, shard: Shard, replica: Host) -> bool:
    """Return whether a replica has as many keys as its primary, waiting a few seconds for that."""
    with context.session.connect_briefly(replica.endpoint) as server:
        return has_as_many_keys(context.keyspace.server(shard.primary), server, _CATCH_UP)


def _await_no_fork(context: PlanContext, host: Host) -> Iterator[Pause]:
    """Wait while any known server on the host's machine runs a BGSAVE or an AOF rewrite, our last dump included."""
    known = {each.name: each for each in (*context.selected.values(), *context.member_hosts)}.values()
    neighbours = [each for each in known if _machine_of(each) == _machine_of(host) and not each.sentinel_service]
    for neighbour in neighbours:
        with suppress(Failure), context.session.connect_briefly(neighbour.endpoint) as server:
            while _is_saving(server):
                yield Pause(_POLL, f"for the fork of {neighbour.name} to end")


def _is_saving(server: ReadOnlyServer) -> bool:
    """Return whether a BGSAVE or an AOF rewrite is running."""
    persistence = server.info("persistence")
    return "1" in (persistence.get("rdb_bgsave_in_progress"), persistence.get("aof_rewrite_in_progress"))


def _machine_of(host: Host) -> str:
    """Return the host's machine. For a socket or a loopback address, that is the tunnel's host, or localhost."""
    endpoint = host.endpoint
    if endpoint.socket or is_loopback(endpoint.host):
        return endpoint.tunnel.host if endpoint.tunnel else "localhost"
    return endpoint.host


def _machine_lock(machine: str) -> threading.Lock:
    """Return a lock for one machine. `Run.shared` keeps it, so that its servers fork one at a time."""
    return threading.Lock()


def _stamp(time: datetime) -> str:
    """Return a time in ISO 8601, with milliseconds."""
    return time.isoformat(timespec="milliseconds")


@contextmanager
def _unfinished_folder(into: Path, name: str) -> Iterator[Path]:
    """Create a temporary folder in `into` for the block, and remove it afterwards unless it has been renamed.

    First remove the temporary folders that killed runs have left. A running backup's is locked, and stays.
    """
    into.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _locked(into, fcntl.LOCK_EX):
        for left in into.glob(f"{_UNFINISHED}*"):
            with suppress(OSError), _locked(left, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(left)
        (folder := into / f"{_UNFINISHED}{name}").mkdir(mode=0o700)
        fcntl.flock(descriptor := os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Hold a file lock on a folder for the block. `mode` has the flags for `fcntl.flock`."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
