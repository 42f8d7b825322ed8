"""The step that keeps the target up to date, until it is stopped or the source has been quiet."""

import json
import threading
import time
from collections import ChainMap, Counter, defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from remedis.core.errors import Failure
from remedis.core.globs import covering_glob
from remedis.core.results import Finding
from remedis.core.text import count, first_few, show
from remedis.framework.context import ApplyContext
from remedis.framework.events import Changes, Event, Pause, Progress, Tally
from remedis.framework.operation import PlanAgain
from remedis.operations.data.copy.changes import Flushed, KeyChange, changes_of
from remedis.operations.data.copy.departures import Departures
from remedis.operations.data.copy.drafts import without_drafts
from remedis.operations.data.copy.journal import CopyJournal, open_journal
from remedis.operations.data.copy.lane import Lane, protected_finding
from remedis.operations.data.copy.quiet import QuietSources
from remedis.server.replication_stream import NoStream, StreamPosition, head_of
from remedis.toolkit.groups.replicas import healthy_replica
from remedis.toolkit.keys.transfer.comparison import ONLY_IN_TARGET, Comparison
from remedis.toolkit.keys.transfer.destination import Sides
from remedis.toolkit.keys.transfer.feed import TICK, ChangeFeed, StreamHealth, attach
from remedis.toolkit.keys.transfer.flushes import flushes_of

if TYPE_CHECKING:
    from remedis.operations.data.copy.operation import Copy

_PAGE = 1000  # keys of a pass between two looks at the changes
_TURN = 0.02  # seconds of work on a big key between two such looks
_MOST_WAITING = 1000  # big keys, beyond which a pass waits
_LOOK_AROUND = 15.0  # seconds between two looks at the servers, and for a replica to follow
_MOST_NAMED = 10  # keys in a message
_MOST_REMEMBERED = 10_000  # findings

_Place = tuple[int, bytes]  # a database of the source, and a key


class _Processes(list[str]):
    """The terms of the target's primaries."""


class Follow:
    """Follows a replica of each shard by its stream. Where one has none, it scans whenever the source is written."""

    def __init__(self, options: "Copy") -> None:
        self._options = options

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Keep the target up to date until stopped, or until --until-quiet ends it. Yield each finding only once.

        If the source is flushed, clear the journal and raise Failure. The target keeps its keys.
        """
        reported: set[Finding] = context.job.kept(set)
        if context.job.plans > 1:
            context.keyspace.router.refresh()
            context.job.kept(Sides).refresh()
        with open_journal(context, self._options.target(context, context.db)) as journal, ExitStack() as resources:
            try:
                for event in _Follower(self._options, context, journal, resources).run():
                    if not isinstance(event, Finding) or event not in reported:
                        yield event
                    if isinstance(event, Finding) and len(reported) < _MOST_REMEMBERED:
                        reported.add(event)
            except Flushed as cause:
                journal.disown()
                raise Failure(
                    f"stopped, since the source has lost its data ({cause}). The target keeps its keys, and no later "
                    "run removes them. To fill the source again, copy the other way."
                ) from None


class _Follower:
    """One stretch of following, between two changes of the servers.

    Three kinds of work take turns: the changes that have arrived, a pass over all keys, and copying a big key whole.
    So a small key's lag does not grow with the data.
    """

    def __init__(self, options: "Copy", context: ApplyContext, journal: CopyJournal, resources: ExitStack) -> None:
        """Start with nothing attached. The caller closes `resources` to end the streams and any unfinished big key.

        The job's first follower also notes the run ids of the target's primaries, to notice a later restart.
        """
        self._options = options
        self._context = context
        self._journal = journal
        self._resources = resources
        self._sides = context.job.kept(Sides)
        self._lanes: dict[tuple[int, str], Lane] = {}
        self._feeds: list[ChangeFeed[Any]] = []
        self._healths: list[StreamHealth] = []
        self._positions: list[StreamPosition] = []
        self._arrived = threading.Event()
        self._named = options.named()
        self._chosen = options.followed()
        self._changed: dict[_Place, set[bytes] | None] = {}
        self._carrying: list[_Place] = []  # those just taken from `_changed`
        self._pass: Iterator[Event | None] | None = None
        self._big_keys: dict[_Place, float] = {}  # each with the time before which it is not tried
        self._big_work: tuple[_Place, Generator[Event, None, None]] | None = None
        self._changed_at = self._looked_around_at = time.monotonic()
        self._sources = context.run.shared(QuietSources)
        self._looked_at = 0.0
        self._scanned: object = None  # the source's count of writes when the last pass began
        self._has_repaired = False
        self._first_processes: _Processes = context.job.kept(_Processes)
        self._first_processes.extend(() if self._first_processes else self._target_processes())

    def run(self) -> Iterator[Event]:
        """Carry over changes until stopped, or with --until-quiet until all sources are quiet and compared.

        Yield the events of the copies, a note when it has first caught up, and its state after each round.
        """
        self._resources.callback(self._drop_big_key)
        self._context.job.left_by_stop = self._behind
        name = self._context.host.name
        self._resources.callback(self._sources.compared_after.pop, name, None)
        self._note_change()
        yield from self._begin()
        has_caught_up = False
        verdict: list[Event] = []
        while True:
            self._take_changes()
            if self._pass and len(self._big_keys) < _MOST_WAITING:
                yield from self._go_on_with_pass(self._pass)
            yield from self._carry_changes()
            yield from self._go_on_with_big_key()
            yield from self._look_around()
            if self._is_in_sync and not has_caught_up:
                has_caught_up = True
                yield Finding("caught-up", "info", name, "from here on it copies only new changes")
            if self._is_in_sync and self._is_quiet and not self._sources.are_compared([name]):
                last_change = self._sources.changed_at
                if verdict := (yield from self._conclude()):
                    self._sources.compared_after[name] = last_change
            if self._is_in_sync and self._sources.are_compared([name, *self._context.run.overlapping_jobs]):
                self._require_same_servers()  # once it has ended, it is not begun again
                yield from verdict
                return
            yield Pause(0, self._state_in_words)

    @property
    def _is_in_sync(self) -> bool:
        """Whether no changed key, scan or big key is waiting."""
        return not (self._changed or self._pass or self._big_keys or self._big_work)

    @property
    def _is_quiet(self) -> bool:
        """Whether no source has changed for the time of --until-quiet. It is False without that flag."""
        quiet_for = self._options.until_quiet
        return quiet_for is not None and time.monotonic() - self._sources.changed_at >= quiet_for

    @property
    def _state_in_words(self) -> str:
        """The text that says that the copy is in sync, or '' while it is not, or has just changed."""
        if not self._is_in_sync or time.monotonic() - self._changed_at < TICK:
            return ""
        return "in sync, by the replica's stream" if self._feeds else "in sync, by the last scan"

    def _behind(self) -> Finding | None:
        """Return a warning that names the keys still waiting to be copied, or None if no work is waiting.

        The big keys come first, since they lag the most.
        """
        at_work = [self._big_work[0]] if self._big_work else []
        places = dict.fromkeys([*at_work, *self._big_keys, *self._carrying, *self._changed])
        left = [first_few([show(key) for _, key in places], _MOST_NAMED)] if places else []
        if self._pass:
            left.append("the keys that its pass had not reached")
        if not left:
            return None
        message = f"stopped with keys that may be behind or missing on the target: {'; '.join(left)}. Run it again"
        return Finding("behind", "warning", self._context.host.name, message)

    def _begin(self) -> Iterator[Event]:
        """Attach to the replicas' streams or fall back to scans, and begin a pass unless all streams resume.

        Yield a warning if it falls back to scans.
        """
        context, state = self._context, self._journal.state
        valid_for = self._valid_for()
        saved = state.positions if state.valid_for == valid_for else []
        is_resumed = False
        try:
            is_resumed = self._attach([StreamPosition(*position) for position in saved])
        except NoStream as obstacle:
            message = f"following by scans, whose lag grows with the data: {obstacle}"
            yield Finding("following-by-scan", "warning", context.host.name, message)
        state.valid_for = valid_for
        if not is_resumed:
            self._begin_pass()

    def _valid_for(self) -> str:
        """Return the options, and the term and number of flushes of each of the target's primaries, as one text.

        A saved stream position holds only while that text stays the same, since the target has then lost no write.
        """
        target = self._options.target(self._context, self._context.db)
        chosen = {name: value for name, value in self._options.as_given().items() if name != "until_quiet"}
        flushes = [flushes_of(primary).total() for primary in target.keyspace.primaries]
        primaries = list(zip(target.keyspace.router.terms, flushes, strict=True))
        return json.dumps([chosen, self._context.db, primaries])

    def _target_processes(self) -> list[str]:
        """Return the terms of the target's primaries, sorted. A restart or a change of role ends a term."""
        target = self._options.target(self._context, self._context.db)
        return sorted(target.keyspace.router.terms)

    def _attach(self, saved: list[StreamPosition]) -> bool:
        """Open a replica's stream for every shard. Return whether all go on from a saved position without a gap.

        If any shard has no stream, raise NoStream and leave none open.
        """
        keyspace = self._context.keyspace
        resumed = []
        sort = partial(changes_of, covers=self._covers, chosen=self._chosen)
        with ExitStack() as opened:
            feeds = []
            for shard, primary in zip(keyspace.topology.shards, keyspace.primaries, strict=True):
                stream, is_resumed = attach(primary, healthy_replica(self._context, shard), saved)
                feeds.append(opened.enter_context(closing(ChangeFeed(stream, sort, self._arrived))))
                resumed.append(is_resumed)
            self._resources.push(opened.pop_all())
        self._feeds = feeds
        self._healths = list(map(StreamHealth, keyspace.primaries, feeds))
        return all(resumed)

    def _catch_up(self) -> None:
        """Wait until the streams have shown all that the source has done. Raise Flushed if that includes a flush.

        A stream lags, so this comes between reading the source and writing the target.
        Raise PlanAgain if a stream has ended, or a primary's replication id has changed.
        """
        for feed, primary in zip(self._feeds, self._context.keyspace.primaries, strict=False):
            head = head_of(primary.info("replication"))
            if head.replication_id != feed.position.replication_id:
                raise PlanAgain
            try:
                feed.catch_up(primary, head.offset)
            except Failure:
                raise PlanAgain("the replica's stream keeps ending") from None

    def _take_changes(self) -> None:
        """Queue the changes that the streams have shown, waiting briefly if idle. Raise Flushed after a flush.

        Also note how far each stream has been read. Begin a pass over all keys if a stream says that any may differ.
        """
        now = time.monotonic()
        has_work = self._pass or self._big_work or any(due <= now for due in self._big_keys.values())
        self._arrived.wait(0 if has_work or self._changed else TICK / 2)
        self._arrived.clear()
        taken = [feed.take(0) for feed in self._feeds]
        self._positions = [pending.position for pending in taken]
        for feed in self._feeds:
            if isinstance(feed.fault, Flushed):
                raise feed.fault
        if any(pending.everything for pending in taken):
            self._begin_pass()
        changes: list[KeyChange] = [change for pending in taken for change in pending.changes]
        everywhere = self._databases() if any(change.db is None for change in changes) else []
        for db, key, is_whole, name in changes:
            for place in ((each, key) for each in (everywhere if db is None else [db])):
                names = self._changed.setdefault(place, set())
                if is_whole:
                    self._changed[place] = None
                elif names is not None and name is not None:
                    names.add(name)
        if changes:
            self._note_change()

    def _note_change(self) -> None:
        """Note that a chosen key has just changed, which restarts the --until-quiet wait for all sources of the run."""
        self._changed_at = time.monotonic()
        self._sources.note_change()

    def _carry_changes(self) -> Iterator[Event]:
        """Carry the queued changes to the target, except those of the big key that is being copied."""
        by_db: dict[int, dict[bytes, set[bytes] | None]] = defaultdict(dict)
        # What has changed in a key that is being copied whole comes after that copy.
        self._carrying = [place for place in self._changed if not (self._big_work and self._big_work[0] == place)]
        for place in self._carrying:
            names = self._changed.pop(place)
            by_db[place[0]][place[1]] = None if place in self._big_keys else names
        for db, changed in by_db.items():
            yield from _without_present(self._carry(db, changed, removes=bool(self._feeds)))
        self._carrying = []

    def _carry(self, db: int, changed: dict[bytes, set[bytes] | None], *, removes: bool = False) -> Iterator[Event]:
        """Copy these changed keys to the target, and queue those that are too big or too busy for later.

        `changed` has the names of each key's changed elements, or None if any part of it may have changed.
        `removes` also deletes our copies of absent keys. Pass it only for keys from a stream or from `Departures`.
        Yield the events of the writes.
        """
        for key in (yield from self._noting_writes(self._lane(db).carry_over(changed, removes=removes))):
            self._big_keys.setdefault((db, key), 0.0)

    def _noting_writes(self, events: Generator[Event, None, list[bytes]]) -> Generator[Event, None, list[bytes]]:
        """Pass the events on, note the time of each write among them, and return the generator's own result.

        Without a stream, only our own writes show that chosen keys have changed.
        """
        with closing(events):
            while True:
                try:
                    event = next(events)
                except StopIteration as end:
                    return list(end.value)
                if isinstance(event, Changes):
                    self._note_change()
                yield event

    def _begin_pass(self) -> None:
        """Set up a pass that copies all chosen keys that differ, and erase the stream positions in the journal."""
        is_first = self._scanned is None
        self._scanned = self._writes_so_far()
        self._pass = self._all_keys() if is_first else _without_present(self._all_keys())
        self._journal.state.positions = []
        self._journal.save()

    def _all_keys(self) -> Iterator[Event | None]:
        """Remove from the target the copied keys that have left the source, then copy all chosen keys that differ.

        Yield None after each page. If too many keys have left, raise Failure before anything is written.
        """
        with closing(Departures()) as departures:
            for db in self._databases():  # without a None, so that nothing is written before the verdict
                yield from departures.find(self._lane(db), self._chosen)
            self._require_few(departures)
            for db in self._databases():
                for keys in departures.pages(db):
                    yield from self._carry(db, dict.fromkeys(self._not_at_work(db, keys)), removes=True)
                    yield None
        for db in self._databases():
            for names, progress in self._names(db):
                keys = yield from without_drafts(self._lane(db).source.keyspace, names)
                yield from self._carry(db, dict.fromkeys(self._not_at_work(db, keys)))
                yield progress
                yield None

    def _require_few(self, departures: Departures) -> None:
        """Raise Failure if the source lacks many copied keys, after saving their names in a CSV file."""
        if excess := departures.excess():
            departures.save(path := self._context.run.state.folder / f"{self._journal.name}-missing.csv")
            raise Failure(
                f"stopped, since the source may have lost its data: {excess}. None is removed from the target. "
                "To fill the source again, copy the other way. If they were deleted on purpose, run "
                f"`remedis delete --keys-from {path}` on the target, and then this command again."
            )

    def _names(self, db: int) -> Iterator[tuple[list[bytes], Progress]]:
        """Yield the chosen key names of a database as (page of names, progress), from --key or a scan of the source."""
        if self._options.key:
            yield self._named(list(self._options.key)), Progress("copying")
            return
        scanning = self._sides.source(self._context, db, "scan").keyspace
        for page in scanning.scan(covering_glob(list(self._options.match)), _PAGE):
            yield self._named(page.keys), Progress("copying", page.scanned, page.total)

    def _not_at_work(self, db: int, keys: list[bytes]) -> list[bytes]:
        """Return the keys without the big key that is being copied. If it is among them, queue it for another copy."""
        if not self._big_work or self._big_work[0][0] != db or (key := self._big_work[0][1]) not in keys:
            return keys
        self._changed[db, key] = None
        return [other for other in keys if other != key]

    def _go_on_with_pass(self, events: Iterator[Event | None]) -> Iterator[Event]:
        """Yield the events of the pass over all keys, up to the None that ends its next page.

        If `events` ends instead, note that no pass is under way.
        """
        for event in events:
            if event is None:
                return
            yield event
        self._pass = None

    def _go_on_with_big_key(self) -> Iterator[Event]:
        """Go on copying the queued big keys whole for about 20 ms, and yield the events. The next call resumes."""
        deadline = time.monotonic() + _TURN
        while time.monotonic() < deadline:
            if not self._big_work:
                if not (place := next((each for each, due in self._big_keys.items() if due <= deadline), None)):
                    return
                del self._big_keys[place]
                self._big_work = place, self._copy_whole(place)
            if (event := next(self._big_work[1], None)) is None:
                self._big_work = None
            else:
                yield event

    def _drop_big_key(self) -> None:
        """Stop the copy of a big key, if one is under way."""
        if self._big_work:
            self._big_work[1].close()

    def _copy_whole(self, place: _Place) -> Generator[Event, None, None]:
        """Copy one big key in full, and queue it for a later try if it is written too often to be copied.

        `place` is the source's database and the key.
        """
        # Its WATCHes must outlast the other work, so it has connections of its own.
        lane = self._lane(place[0], "big keys")
        started = time.monotonic()
        if (yield from self._noting_writes(lane.carry_over({place[1]: None}, with_big_keys=True))):
            self._big_keys[place] = time.monotonic() + max(TICK, time.monotonic() - started)

    def _look_around(self) -> Iterator[Finding]:
        """Save the stream positions, and raise PlanAgain if a stream has failed or the servers have changed.

        Begin a new pass if the target has been flushed (with a warning), or without streams if the source was written.
        Calls within TICK of the last do nothing.
        """
        now = time.monotonic()
        if now - self._looked_at < TICK:
            return
        self._looked_at = now
        if self._is_in_sync:
            self._journal.state.positions = list(map(list, self._positions))
        self._journal.save()
        for health, position in zip(self._healths, self._positions, strict=False):
            health.behind_since(position)
        if any(feed.fault for feed in self._feeds) or not all(health.is_good() for health in self._healths):
            self._take_changes()  # for a flush among them
            raise PlanAgain("the replica's stream keeps ending")
        target = self._options.target(self._context, self._context.db)
        for primary in (*self._context.keyspace.primaries, *target.keyspace.primaries):
            if primary.info("replication")["role"] != "master":
                raise PlanAgain
        if not self._pass and (valid_for := self._valid_for()) != self._journal.state.valid_for:
            self._journal.state.valid_for = valid_for
            self._begin_pass()
            message = "may have lost keys, as by a flush or a swap, so all keys are passed over again"
            yield Finding("flushed", "warning", target.host.name, message)
        if not self._feeds and self._is_in_sync and self._scanned != self._writes_so_far():
            self._begin_pass()
        if now - self._looked_around_at > _LOOK_AROUND:
            self._look_at_servers()
            self._looked_around_at = time.monotonic()

    def _require_same_servers(self) -> None:
        """Read both topologies. Raise PlanAgain if one has changed, or TransientError during a Sentinel's failover."""
        keyspace = self._context.keyspace
        before = keyspace.router.fingerprint
        keyspace.router.refresh()
        if self._sides.refresh() or keyspace.router.fingerprint != before:
            raise PlanAgain
        self._context.job.require_primary(self._context)  # a replaced source looks quiet

    def _look_at_servers(self) -> None:
        """Raise PlanAgain if either side's servers have changed. Switch from scans to streams if that works now."""
        self._require_same_servers()
        if not (self._feeds or self._pass):
            try:
                self._attach([])
            except NoStream:
                return
            self._begin_pass()

    def _conclude(self) -> Generator[Event, None, list[Event]]:
        """Compare the source with the target, and return the final findings and the count of equal keys.

        Return an empty list if following must go on: chosen keys changed meanwhile, or it has found differences
        for the first time, and has begun one more pass to repair them.
        """
        self._look_at_servers()
        found: dict[_Place, Finding] = {}
        counts = Counter[str]()
        changed_at = self._changed_at
        for db in self._databases():
            for event in self._compare(db, found, counts):
                if isinstance(event, Tally):
                    counts.update(event)
                elif not isinstance(event, Finding) or event.severity == "critical":
                    yield event
        self._catch_up()
        self._take_changes()
        if not self._feeds and self._scanned != self._writes_so_far():
            self._begin_pass()
            while self._pass:
                yield from self._go_on_with_pass(self._pass)
        if self._changed_at != changed_at or counts["unsettled_keys"]:
            self._has_repaired = False
            return []
        if counts["different_keys"] and not self._has_repaired:  # someone may have removed keys from the target
            self._has_repaired = True
            self._begin_pass()
            return []
        target = self._options.target_host(self._context.fleet).name
        return list(_verdict(found, counts, target, is_replaced=self._first_processes != self._target_processes()))

    def _compare(self, db: int, found: dict[_Place, Finding], counts: Counter[str]) -> Iterator[Event]:
        """Compare the chosen keys of one database with the target, and yield the progress, counts and findings.

        `found` gets a finding for each key that differs. `counts` gets the different, extra and protected keys.
        """
        lane = self._lane(db)

        def report(key: bytes, what: str) -> None:
            """Count a differing key as protected, extra (only in the target, and not our copy) or different.

            Unless it is only the target's own, also keep a finding in `found`. `what` describes the difference.
            """
            is_extra = what == ONLY_IN_TARGET and not lane.claims.of([key])
            name = "protected" if lane.sink.context.protects(key) else "extra_keys" if is_extra else "different_keys"
            counts[name] += 1
            if not is_extra and len(found) < _MOST_REMEMBERED:
                different = Finding("different", "critical", show(key), f"at the last comparison: {what}")
                found[db, key] = protected_finding(key) if name == "protected" else different

        comparison = Comparison(lane.source, lane.sink.context, report, allow_stall=self._options.allow_stall)
        for names, progress in self._names(db):
            keys = yield from without_drafts(lane.source.keyspace, names)
            yield from comparison.add(keys)
            yield Progress("comparing", progress.done, progress.total)
        if not self._options.key:
            yield from comparison.add_keys_of_target(self._options)
        yield from comparison.finish()

    def _lane(self, db: int, purpose: str = "") -> Lane:
        """Return the Lane that copies the source's database `db`, and make it at the first call.

        Each `purpose`, which is only a label, gets a Lane with connections of its own.
        """
        if (db, purpose) not in self._lanes:
            source = self._sides.source(self._context, db, purpose)
            target = self._options.target(self._context, db, purpose)
            sink, claims = self._options.sink(source, target), self._journal.claims(db, target.db)
            self._lanes[db, purpose] = Lane(source, sink, claims, self._catch_up)
        return self._lanes[db, purpose]

    def _databases(self) -> list[int]:
        """Return the numbers of the databases that are followed."""
        return self._options.followed_databases(self._context, self._journal)

    def _covers(self, db: int) -> bool:
        """Return whether a database is followed."""
        return self._options.db == "all" or db == self._context.db

    def _writes_so_far(self) -> object:
        """Return the source's write counters, which compare unequal to an earlier result if it was written since.

        If a server does not report them, no two results are equal.
        """
        counters = ("rdb_changes_since_last_save", "rdb_last_save_time", "master_replid")
        sections = ("persistence", "replication")
        infos = [ChainMap(*map(primary.info, sections)) for primary in self._context.keyspace.primaries]
        return [info.get(name) or time.monotonic() for info in infos for name in counters]


def _without_present(events: Iterator[Any]) -> Iterator[Any]:
    """Pass the events on, without the counts of keys that were present, in conflict, protected or expired.

    Only the first pass counts those, so that each key is counted once.
    """
    counted_once = {"present_keys", "conflicts", "protected_keys", "expired_keys"}
    return (event for event in events if not (isinstance(event, Tally) and counted_once & event.keys()))


def _verdict(found: dict[_Place, Finding], counts: Counter[str], target: str, *, is_replaced: bool) -> Iterator[Event]:
    """Yield a finding for each key that still differs, one for the target's extra keys, and the count of equal keys.

    `found` has those keys' findings, and `counts` has the comparison's totals. `target` is the target host's name.
    `is_replaced` says that it has restarted or failed over, which can bring removed copies back: extras are critical.
    """
    yield from found.values()
    if counts["extra_keys"]:
        message = (
            f"has {count(counts['extra_keys'], 'chosen key')} that the source lacks: its own, another source's, or "
            "removed copies that a restart or a failover has brought back. `compare` lists them"
        )
        yield Finding("extra-keys", "critical" if is_replaced else "warning", target, message)
    others = sum(counts[name] for name in ("different_keys", "extra_keys", "protected", "unread_keys"))
    yield Tally(verified_keys=counts["keys"] - others)
