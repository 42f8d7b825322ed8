"""The plan of a restore from dumps or from a backup."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remedis.core.errors import Failure, NoSuchDatabase, UsageError
from remedis.core.key_page import KeyPage
from remedis.core.results import Finding
from remedis.core.text import count, first_few, show
from remedis.framework.context import PlanContext, Run
from remedis.framework.events import Event, Progress, Step, Tally
from remedis.keyspace.cluster import slot_of
from remedis.operations.data.restore.protected import compare_protected
from remedis.toolkit.keys.dumps.manifest import MANIFEST, Manifest, Unreadable, backup_folders
from remedis.toolkit.keys.dumps.source import DumpSource, open_dump
from remedis.toolkit.keys.removal.archive_sources import selects_other_keyspaces
from remedis.toolkit.keys.removal.archiving import undo_by_archive
from remedis.toolkit.keys.transfer.recheck import outside_the_plan, plan_found_keys_there
from remedis.toolkit.keys.transfer.sink import KeyspaceSink, as_steps
from remedis.toolkit.keys.transfer.whole_key import WholeKey

if TYPE_CHECKING:
    from remedis.operations.data.restore.operation import Restore

_ENDS = 4096  # bytes


def _backups(folder: Path) -> tuple[list[Manifest], list[Unreadable]]:
    """Return the manifests of the readable backups in a folder, the newest first, and the unreadable backups.

    The folder may be one backup itself. Raise UsageError if it has none, or an unreadable one may be the newest.
    """
    if (folder / MANIFEST).exists():
        return [Manifest.read(folder)], []
    if not (folders := backup_folders(folder)):
        cause = "holds no backup" if folder.is_dir() else "is not a folder; a single dump goes with --rdb"
        raise UsageError(f"{folder} {cause}")
    manifests: list[Manifest] = []
    unreadable: list[Unreadable] = []
    for each in reversed(folders):
        try:
            manifests.append(Manifest.read(each))
        except UsageError as error:
            unreadable.append(Unreadable(each, str(error)))
    manifests.sort(key=lambda manifest: manifest.started, reverse=True)
    _refuse_unreadable_backups([each for each in unreadable if not manifests or each.may_be_newer_than(manifests[0])])
    return manifests, unreadable


def _refuse_unreadable_backups(in_the_way: list[Unreadable]) -> None:
    """Raise UsageError unless `in_the_way` is empty. It lists unreadable backups that the operator may mean."""
    if in_the_way:
        raise UsageError(
            f"{in_the_way[0].cause}. That may be the backup that is meant. "
            "Give its dumps with --rdb, or name another backup's own folder."
        )


def candidates(folder: Path) -> list[Manifest]:
    """Return the manifest of each keyspace's newest backup in a folder. The folder may be one backup itself.

    Raise UsageError if it has none, or an unreadable one may be the newest.
    """
    newest: list[Manifest] = []
    for manifest in _backups(folder)[0]:
        if not any(later.keyspace.continues(manifest.keyspace) for later in newest):
            newest.append(manifest)
    return newest


def dumps_of(run: Run, backup: Path) -> list[DumpSource]:
    """Open the dumps of a backup, once their checksums are verified. They stay open for the run."""
    return [run.opened(open_dump, path) for path in run.shared(_verified_files, backup)]


def _verified_files(backup: Path) -> list[Path]:
    """Return the paths of a backup's dumps, after checking them against the checksums in its manifest."""
    return Manifest.read(backup).verified_files()


def fingerprints(dumps: Sequence[Path]) -> list[str]:
    """Return a fingerprint for each dump file: its size, and a CRC of its first and last bytes.

    That tells it from a later dump, since a dump begins with its time and ends with a checksum.
    """
    found = []
    for path in dumps:
        with path.open("rb") as file:
            start = file.read(_ENDS)
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - _ENDS))
            found.append(f"{size} {zlib.crc32(start + file.read()):08x}")
    return found


def choose_backup(folder: Path, context: PlanContext) -> Path | None:
    """Return the folder of the backup to restore into this keyspace: its own newest, if it has one.

    If it has none and several keyspaces are selected, return None. If it is selected alone, return the newest
    backup of the only keyspace that has any, or raise Failure if several have.
    """
    identity = context.identity()
    readable, unreadable = context.run.shared(_backups, folder)
    for manifest in readable:
        if identity.match(manifest.keyspace, context.keyspace):
            _refuse_unreadable_backups([each for each in unreadable if each.may_be_newer_than(manifest)])
            return manifest.folder
    if selects_other_keyspaces(context):
        return None
    if len(manifests := context.run.shared(candidates, folder)) > 1:
        names = first_few([str(manifest.folder) for manifest in manifests])
        raise Failure(f"{folder} has backups of several keyspaces, and none of this one. Name one of {names}")
    _refuse_unreadable_backups([each for each in unreadable if not each.has_the_host_of(manifests[0])])
    return manifests[0].folder


class DumpPlan:
    """Takes the chosen keys of some dumps to one keyspace."""

    def __init__(self, options: "Restore", context: PlanContext) -> None:
        """Choose where the keys go: to the database of --db or of the host, or else each to its own."""
        self._options = options
        self._context = context
        self._into = context.db if options.db is not None or context.host.db is not None else None
        self._undo_by = undo_by_archive(options.archive) if options.archive else None
        self._not_found = set(options.key)
        self._chosen = self._expired = 0
        self._slots: dict[Path, set[int]] = {}  # those that each dump's shard owned, in a cluster's backup
        self._stranded = Counter[Path]()

    def events(self) -> Iterator[Step[Any] | Event]:
        """Read the dumps, and yield the steps that restore the chosen keys, then findings on those not restored.

        It switches the keyspace to the database that each key goes into.
        """
        context = self._context
        dumps = yield from self._dumps()
        self._require_place(dumps)
        total = sum(dump.size for dump in dumps)
        done = 0
        sink = KeyspaceSink(context, self._options.sink_options)
        for dump in dumps:
            if dump.warnings:
                yield Finding("dump", "warning", str(dump.path), "; ".join(dump.warnings))
            for its_db, found, position in dump.keys(self._key_filter(dump)):
                yield Progress("reading the dump", done + position, total, "bytes")
                if not found:
                    continue
                if (db := its_db if self._into is None else self._into) != context.keyspace.db:
                    context.keyspace.use(db)
                    sink = KeyspaceSink(context, self._options.sink_options)
                yield from self._plan(sink, found)
            done += dump.size
        yield from self._findings(dumps)

    def _dumps(self) -> Generator[Finding, None, list[DumpSource]]:
        """Open and return the dumps. Raise Failure if they changed since the plan, or may be another keyspace's.

        For a backup, yield a note that says which one is used.
        Also keep the slots that each of its shards owned, for `_key_filter`.
        """
        options, context = self._options, self._context
        if options.rdb:
            if selects_other_keyspaces(context):
                raise Failure(
                    "several keyspaces are selected, and a dump does not say whose it is; choose one with --limit"
                )
            if context.goal and context.goal != fingerprints(options.rdb):
                raise Failure("the dump has changed since the plan was made. Make a new plan.")
            return [context.run.opened(open_dump, path) for path in options.rdb]
        if not context.goal:
            raise Failure(f"{options.backup} has no backup of this keyspace; to take another's, select this one alone")
        manifest = Manifest.read(Path(context.goal["backup"]))
        if manifest.started != context.goal["started"]:
            raise Failure(f"{manifest.folder} is no longer the backup that was planned with. Make a new plan.")
        for shard in manifest.shards:
            owned = {slot for first, last in shard.slots for slot in range(first, last + 1)}
            self._slots[manifest.folder / shard.file] = owned
        instant = "" if manifest.one_instant else "; its shards are not of one instant"
        yield Finding(
            "backup", "info", str(manifest.folder), f"of {manifest.name}, begun at {manifest.started}{instant}"
        )
        return dumps_of(context.run, manifest.folder)

    def _require_place(self, dumps: Sequence[DumpSource]) -> None:
        """Raise Failure if several of the dumps' databases would go into one, or the keyspace lacks one of them.

        This comes before any write. It may switch the keyspace to the dumps' highest database.
        """
        keyspace = self._context.keyspace
        databases = {db for dump in dumps for db in dump.databases if self._options.from_db in (None, db)}
        if len(databases) > 1 and self._into is not None:
            listed = ", ".join(map(str, sorted(databases)))
            raise Failure(f"the dump holds databases {listed}, which cannot all go into one; choose one with --from-db")
        if self._into is None and (highest := max(databases, default=0)) != keyspace.db:
            try:
                keyspace.use(highest)
            except NoSuchDatabase:
                cure = "choose one with --from-db, and its place with --db"
                raise Failure(f"the dump holds database {highest}, which this keyspace lacks; {cure}") from None

    def _key_filter(self, dump: DumpSource) -> Callable[[int, bytes], object]:
        """Return a function of (database, key) that tells whether the options choose that key of this dump.

        It rejects and counts a key outside the slots of the dump's shard. Clients did not see it, so it may be old.
        """
        chooses = self._options.name_filter()
        from_db = self._options.from_db
        slots = self._slots.get(dump.path)

        def is_wanted(db: int, key: bytes) -> bool:
            """Return whether the options choose this key. Count and reject a chosen one outside the shard's slots."""
            if from_db not in (None, db) or (chooses and not chooses(key)):
                return False
            if slots and slot_of(key) not in slots:
                self._stranded[dump.path] += 1
                return False
            return True

        return is_wanted

    def _plan(self, sink: KeyspaceSink, found: KeyPage | WholeKey) -> Iterator[Step[Any] | Event]:
        """Count the keys in `found` as chosen, and yield the steps and findings for restoring them through `sink`.

        Under an approved plan, only the keys that it lists get steps. A protected key is only compared.
        """
        context = self._context
        keys = found.keys if isinstance(found, KeyPage) else [found.key]
        self._chosen += len(keys)
        if self._not_found:
            self._not_found.difference_update(keys)
        if context.protected:
            yield from compare_protected(sink, found)
        if context.approved:
            listed = context.approved.listed(keys, context.database)
            if plan_found_keys_there(context) and (others := [at for at, key in enumerate(keys) if key not in listed]):
                rest = found.pick(others) if isinstance(found, KeyPage) else found
                yield from outside_the_plan(as_steps(sink.plan(rest), sink, context, None), context)
            if not listed:
                return
            if isinstance(found, KeyPage):
                found = found.pick([index for index, key in enumerate(keys) if key in listed])
        for event in as_steps(sink.plan(found), sink, context, self._undo_by):
            self._expired += event.get("expired_keys", 0) if isinstance(event, Tally) else 0
            yield event

    def _findings(self, dumps: Sequence[DumpSource]) -> Iterator[Finding]:
        """Yield the closing findings on what was not restored.

        They are for keys outside their shard's slots, --key names that the dumps lack, expired keys, and no key chosen.
        """
        name = self._context.host.name
        for path, stranded in self._stranded.items():
            message = (
                f"left out {count(stranded, 'key')} in slots that this shard did not own. Clients did not see those "
                "copies. To restore them, give this file with --rdb"
            )
            yield Finding("keys-stranded", "warning", str(path), message)
        for key in sorted(self._not_found):
            yield Finding("no-such-key", "critical", show(key), "not restored: the dump has no such key")
        if not (self._chosen or self._not_found):
            cause = (
                "none of the dump's keys is chosen" if any(dump.databases for dump in dumps) else "the dump is empty"
            )
            yield Finding("nothing-chosen", "warning", name, cause)
        if self._expired:
            message = (
                f"left out {count(self._expired, 'key')} whose TTL has run out; --ignore-ttl restores without TTLs"
            )
            yield Finding("expired", "warning", name, message)
