"""The phases that write. Each can be run again, from wherever it was cut off."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

from remedis.errors import Failure, Refused
from remedis.globs import escape_glob
from remedis.operations.base import Target
from remedis.operations.events import Event, Pause, Progress, Summary, Tally
from remedis.operations.keys import scanning
from remedis.operations.removal.scanned import ScanCut
from remedis.operations.removal.shredder import Shredder
from remedis.operations.split import survey
from remedis.operations.split.reconciler import Case, Reconciler, Seen
from remedis.operations.split.rules import Verdict
from remedis.operations.split.source import Source, Watch
from remedis.results import Change, Finding
from remedis.text import count, show
from remedis.units import format_duration

_POLL = 0.05
_PASS_ANYWAY = 60.0  # seconds; a write can fall between one WATCH and the next
_FEW = 100


class Phases:
    def __init__(self, target: Target, reconciler: Reconciler, *, trust_emptiness: bool) -> None:
        self._target = target
        self._keyspace = target.keyspace
        self._reconciler = reconciler
        self._journal = reconciler.journal
        self._key, self._retired = reconciler.layout.source, reconciler.layout.retired
        self._trust_emptiness = trust_emptiness
        self._told: set[Finding] = set()

    @property
    def retired(self) -> bool:
        """Whether the source has been renamed aside. A kill can leave the journal one step behind the server."""
        stage = self._journal.about.stage
        return stage in ("cutting", "cut", "rolling-back") and bool(self._keyspace.call("EXISTS", self._retired))

    def source(self) -> Source:
        source = self._reconciler.open(self._retired if self.retired else self._key)
        if not source.length and len(self._journal) > _FEW and not self._trust_emptiness:
            raise Failure(
                f"{show(source.key)} is gone, and carrying that over would delete "
                f"{count(len(self._journal), 'target')}. "
                "If that is right, add --prefer source."
            )
        return source

    def copy(self, label: str = "copying") -> Iterator[Event]:
        if self._journal.about.stage not in ("cutting", "cut"):
            self._journal.enter("copying")
        for event in self._reconciler.run(self.source(), label):
            if not isinstance(event, Finding) or event not in self._told:
                yield event
            if isinstance(event, Finding) and len(self._told) < 10_000:
                self._told.add(event)

    def follow(self) -> Iterator[Event]:
        with closing(Watch(self._keyspace, self._key)) as watch:
            label = "copying"
            while True:
                started = time.monotonic()
                yield from self.copy(label)
                # A write just after the scan passed its field waits for the rest of this pass, and then the next.
                label = f"following, lag {format_duration(time.monotonic() - started)}"
                left = self._reconciler.problems.total()
                while not watch.changed() and not self._reconciler.problems["raced"]:
                    if time.monotonic() - started > _PASS_ANYWAY:
                        break
                    yield Pause(_POLL, "in sync, lag 0s" + f", but for {count(left, 'field')}" * bool(left))

    def cutover(self, quiet_for: float) -> Iterator[Event]:
        if not self.retired:
            if self._keyspace.call("EXISTS", self._retired):
                raise Failure(f"{show(self._retired)} exists, and is not from this split; rename or delete it first")
            with closing(Watch(self._keyspace, self._key)) as watch:
                yield from self._rename_when_quiet(watch, quiet_for)
            yield Change(show(self._key), "the source", f"renamed to {show(self._retired)}")
            self._keyspace.await_replicas()
        # Where the rename could not be made conditional, a write may have slipped in before it.
        yield from self.copy("checking for late writes")
        self._journal.enter("cut")
        if late := self._reconciler.problems.total():
            raise Failure(
                f"the source is retired, but {count(late, 'late write')} could not be carried over; see the findings"
            )
        yield Summary(f"{count(len(self._journal), 'field')} verified; the source is retired as {show(self._retired)}")

    def rollback(self) -> Iterator[Event]:
        if self.retired:
            self._journal.enter("rolling-back")
            if not self._keyspace.call("RENAMENX", self._retired, self._key):
                self._journal.enter("cut")
                aside = self._target.command(
                    "delete", key=self._key, archive="recreated.ndjson", db=self._keyspace.db or None
                )
                raise Failure(
                    f"old code has created {show(self._key)} again, and a rollback would overwrite it. Save it with "
                    f"`{aside}`, roll back, and then `restore --merge` that file."
                )
            self._keyspace.await_replicas()
            yield Change(show(self._key), f"retired as {show(self._retired)}", "the source")
        elif self._journal.about.stage != "rolled-back":
            yield Change(f"split of {show(self._key)}", "under way", "rolled back")
        self._journal.enter("rolled-back")
        yield from self.written_since()

    def written_since(self) -> Iterator[Event]:
        """The targets that hold something which the source lacks."""
        layout, written = self._reconciler.layout, 0
        for case in self._journalled("looking at the targets"):
            if not isinstance(case, Case):
                yield case
            elif case.row and case.verdict is not Verdict.WRITE:
                written += 1
                message = (
                    f"the application has {'deleted' if case.held is None else 'written'} it; the source lacks that"
                )
                yield Finding("written-since", "warning", show(case.cell.place.key), message)
        for page in self._keyspace.scan(escape_glob(layout.head) + b"*" + escape_glob(layout.tail)):
            for key in self._not_only_ours([key for key in page.keys if key not in (self._key, self._retired)]):
                written += 1
                yield Finding("written-since", "warning", show(key), "it holds data that remedis did not write")
            yield scanning(page)
        yield Summary(f"the source is in place; {count(written, 'target')} written by others")

    def cleanup(self) -> Iterator[Event]:
        keyspace = self._keyspace
        if self._journal.about.stage == "cut" and (length := keyspace.call("HLEN", self._retired)):
            if not keyspace.offers("unlink"):
                for cut in Shredder(self._target).rounds([ScanCut(self._retired, "hash", length, length, keyspace)]):
                    yield Progress("removing the retired source", cut.removed, length, "fields")
            keyspace.call(*keyspace.unlink(self._retired))
            yield Change(show(self._retired), f"hash of {length:,} fields", None)
        elif self._journal.about.stage == "rolled-back":
            ours: list[Case] = []
            for case in self._journalled("removing our targets"):
                if isinstance(case, Progress):
                    yield from self._reconciler.write(ours, case)
                    ours = []
                    yield case
                elif isinstance(case, Case) and case.verdict is Verdict.WRITE:
                    ours.append(case)
                elif isinstance(case, Case) and case.held is not None:
                    yield Tally(left_to_the_application=1)
        keyspace.await_replicas()
        self._journal.enter("closed")
        yield Change(f"journal of {show(self._key)}", "open", "closed")

    def _rename_when_quiet(self, watch: Watch, quiet_for: float) -> Iterator[Event]:
        self._journal.enter("copying")
        while True:
            quiet_since = time.monotonic()
            yield from self.copy("reconciling")
            while not (changed := watch.changed()) and (left := quiet_since + quiet_for - time.monotonic()) > 0:
                yield Pause(min(_POLL, left), f"until the source has been unchanged for {format_duration(quiet_for)}")
            if changed:
                yield Pause(_POLL, "until old code stops writing to the source")
                continue
            counts: Counter[str] = Counter()
            differences: list[Finding] = []
            for event in survey.verify(self._reconciler, self.source(), counts):
                if not isinstance(event, Finding):
                    yield event
                elif len(differences) < 1000:
                    differences.append(event)
            if watch.changed():
                continue
            yield from differences
            if counts["differences"]:
                raise Failure(f"the source stays in place, because of {count(counts['differences'], 'difference')}")
            self._journal.enter("cutting")
            if self._rename(watch):
                return
            self._journal.enter("copying")

    def _rename(self, watch: Watch) -> bool:
        if not self._keyspace.call("EXISTS", self._key):
            raise Failure(f"{show(self._key)} is gone, so there is nothing to cut over from")
        try:
            return watch.unless_changed(("RENAMENX", self._key, self._retired))
        except Refused as refusal:
            if refusal.code != "OOM":
                raise
        # Over maxmemory, Redis 7.0 and earlier refuse a transaction.
        return bool(self._keyspace.call("RENAMENX", self._key, self._retired))

    def _journalled(self, label: str) -> Iterator[Case | Event]:
        """Each field of the journal as if it had left the source: WRITE then means that its target is untouched."""
        self._journal.merge()
        done, total = 0, len(self._journal)
        for names in Seen(self._journal).unseen():
            for batch in self._reconciler.batches(names):
                yield from self._reconciler.examine(batch, {})
                done += len(batch)
                yield Progress(label, done, total, "fields")

    def _not_only_ours(self, keys: list[bytes]) -> Iterator[bytes]:
        layout = self._reconciler.layout
        if not layout.shares_keys:
            names = {key[len(layout.head) : len(key) - len(layout.tail)]: key for key in keys}
            known = self._journal.rows(list(names))
            yield from (key for name, key in names.items() if name not in known)
            return
        owned = self._journal.owned(keys)
        for key in keys:
            if key not in owned or self._has_other_fields(key):
                yield key

    def _has_other_fields(self, key: bytes) -> bool:
        layout = self._reconciler.layout
        prefix = key[len(layout.head) : len(key) - len(layout.tail)] + layout.separator
        if self._keyspace.call("TYPE", key) != b"hash":
            return True
        for page in Source(self._keyspace, key, None).pages():
            names = [prefix + inner if layout.kind == "prefix" else inner for inner in page]
            if len(self._journal.rows(names)) < len(names):
                return True
        return False
