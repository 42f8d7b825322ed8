"""Takes cuts to their end: many small keys in one batch, a big key over many."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from remedis.archive.format import Verifier
from remedis.archive.writer import Writer, check_writable, open_for_writing
from remedis.errors import Disrupted, Failure, Refused
from remedis.fleet.guarded import NoAtomicWrite, write_guarded
from remedis.operations.base import Run, Target
from remedis.operations.measure import Scales
from remedis.operations.removal.cut import Bite, Cut
from remedis.operations.removal.presence import still_there
from remedis.results import Finding, Severity
from remedis.server.wire import Command, ErrorReply
from remedis.text import show

_KEY_COST = 8  # what a key costs beside its elements, in elements
_SMALL_ELEMENT = 1024  # bytes
_MAX_CONFLICTS = 40  # in a row, on one key


def prepare_archive(run: Run, path: Path | None, task: str) -> None:
    if path and not run.check:
        run.shared(open_for_writing, path, task)
    elif path:
        check_writable(path)
        if path.exists():
            with path.open("rb") as file:
                deque(Verifier(file, path), maxlen=0)


class Shredder:
    def __init__(self, target: Target, archive: Path | None, task: str, *, allow_stall: bool = False) -> None:
        self._keyspace = target.keyspace
        self._allow_stall = allow_stall
        self._writer: Writer | None = None
        if archive and not target.run.check:
            self._writer = target.run.shared(open_for_writing, archive, task)
        # A keyspace keeps the name that it has in the archive, whichever member leads to it now.
        self._sources = [*self._keyspace.recognise(self._writer.sources if self._writer else {}), target.host.name]
        # An archived batch travels and is hashed, so a jump in the elements' size costs more.
        # Any batch can meet a table that has begun to shrink, where an element costs three times as much.
        self._size = target.session.batch_size(limit=1024 if archive else 2048)
        self._scales = Scales(self._keyspace)
        self._spent = 0.0
        self.settle_doubts()

    def settle_doubts(self) -> None:
        """Find out what became of the batches that were on their way when a run or a connection was cut."""
        if self._writer:
            doubts = self._writer.in_doubt({*self._sources, *self._keyspace.names}, self._keyspace.db)
            self._writer.settle({n: not still_there(self._keyspace, batch) for n, batch in doubts.items()})

    def rounds(self, cuts: Sequence[Cut]) -> Iterator[Cut]:
        """Yields, after each batch, the first cut in it. While planning it looks and counts, without removing."""
        self.settle_doubts()
        queue = deque(cut for cut in cuts if not cut.done)
        self._weigh([cut for cut in queue if not cut.heft])
        while queue:
            room = self._size.value
            shares: list[tuple[Cut, int]] = []
            while queue and (not shares or room >= _cost(queue[0], room)):
                cut = queue.popleft()
                shares.append((cut, _share(cut, room)))
                room -= _cost(cut, room)
            self._spent = 0.0
            bites = self._look(shares)
            taken = self._take(bites) if self._keyspace.session.may_write else [True] * len(bites)
            for (cut, bite), confirmed in zip(bites, taken, strict=True):
                self._account(cut, bite, confirmed)
            weight = sum(max(bite.count, bite.weight) * cut.heft for cut, bite in bites) + _KEY_COST * len(shares)
            self._size.observe(self._spent, weight)
            queue.extendleft(cut for cut, _ in reversed(shares) if not cut.done)
            yield shares[0][0]

    def _weigh(self, cuts: Sequence[Cut]) -> None:
        """The first bite cannot be sized by an earlier one, and a few elements of megabytes are a stall."""
        keys = [cut.key for cut in cuts if cut.type != "string"]
        sizes = {}
        try:
            sizes = dict(zip(keys, self._scales.screen(keys), strict=True))
        except Refused as refusal:
            if not refusal.forbidden:
                raise
        for cut in cuts:
            cut.heft = 1 + (sizes.get(cut.key) or 0) // max(cut.length, 1) // _SMALL_ELEMENT

    def _look(self, shares: list[tuple[Cut, int]]) -> list[tuple[Cut, Bite]]:
        """Advance the cuts' looks side by side, so that they share their round trips."""
        bites = []
        looking: list[tuple[Cut, Any, Any]] = [(cut, cut.look(most), None) for cut, most in shares]
        while looking:
            asked = []
            commands: list[Command] = []
            for cut, look, replies in looking:
                try:
                    reads = look.send(replies)
                except StopIteration as end:
                    if end.value:
                        bites.append((cut, end.value))
                    else:
                        cut.done = True
                    continue
                asked.append((cut, look, len(commands), len(commands) + len(reads)))
                commands += reads
            answers = self._read(commands)
            looking = []
            for cut, look, start, end_at in asked:
                if any(isinstance(answer, ErrorReply) for answer in answers[start:end_at]):
                    _give_up(cut, "key-replaced", "warning", "it was replaced meanwhile, and is left as it is now")
                else:
                    looking.append((cut, look, answers[start:end_at]))
        return bites

    def _read(self, commands: list[Command]) -> list[Any]:
        try:
            answers = self._keyspace.pipeline(commands, allow=("WRONGTYPE", "NOGROUP"))
        except Refused as refusal:
            if "no such key" not in refusal.reply:
                raise
            raise Disrupted("a stream was deleted while it was being read") from None
        self._spent = max(self._spent, self._keyspace.spent)
        return answers

    def _take(self, bites: list[tuple[Cut, Bite]]) -> list[bool]:
        if not self._writer:
            return self._write(bites)
        saved = [(index, bite.batch) for index, (_, bite) in enumerate(bites) if bite.batch]
        batches = [batch for _, batch in saved]
        for batch, expires_at in zip(batches, self._keyspace.expiries([b.key for b in batches]), strict=True):
            batch.expires_at = expires_at
        numbers = (
            self._writer.save(batches, self._sources[0], self._keyspace.names, self._keyspace.db) if batches else []
        )
        try:
            taken = self._write(bites)
        except (Refused, NoAtomicWrite):
            with suppress(Failure):
                self.settle_doubts()
            raise
        # Else a failover could bring back elements that the archive counts as gone.
        self._keyspace.await_replicas()
        self._writer.settle({number: taken[index] for number, (index, _) in zip(numbers, saved, strict=True)})
        return taken

    def _write(self, bites: list[tuple[Cut, Bite]]) -> list[bool]:
        light = iter(write_guarded(self._keyspace, [bite.unit for _, bite in bites if not bite.unit.heavy]))
        self._spent = max(self._spent, self._keyspace.spent)
        return [self._write_heavy(cut, bite) if bite.unit.heavy else next(light) for cut, bite in bites]

    def _write_heavy(self, cut: Cut, bite: Bite) -> bool:
        try:
            return write_guarded(self._keyspace, [bite.unit])[0]
        except NoAtomicWrite:
            if self._allow_stall:
                return write_guarded(self._keyspace, [replace(bite.unit, heavy=False)])[0]
        message = (
            "left in place: over maxmemory this server has no gentle way to remove a big string only if it is "
            "unchanged. Run again now that there is more room, or add --allow-stall"
        )
        _give_up(cut, "would-stall", "critical", message)
        return False

    def _account(self, cut: Cut, bite: Bite, confirmed: bool) -> None:
        if not confirmed:
            cut.conflict()
            if cut.conflicts >= _MAX_CONFLICTS:
                cure = "pause its writers" + ("" if self._keyspace.scripting else ", or allow EVAL")
                _give_up(cut, "too-busy", "critical", f"it changes faster than it can be removed safely; {cure}")
            return
        cut.removed += bite.count
        cut.worked += max(bite.count, bite.weight, 1)
        cut.length, cut.cursor, cut.conflicts = bite.length - bite.count, bite.cursor, 0
        cut.ramp = min(cut.ramp * 2, 2**16)
        cut.done = bite.last
        if not cut.done and cut.removed > 2 * max(cut.goal, 1000):
            message = "it is written to faster than it shrinks, so this run stops short of the goal"
            _give_up(cut, "outpaced", "critical" if cut.whole and cut.archiving else "warning", message)


def _share(cut: Cut, room: int) -> int:
    return max(1, min(room // cut.heft, cut.ramp))


def _cost(cut: Cut, room: int) -> int:
    if cut.type == "string":
        return cut.goal + _KEY_COST
    return min(_share(cut, room), max(cut.goal - cut.worked, 1)) * cut.heft + _KEY_COST


def _give_up(cut: Cut, code: str, severity: Severity, message: str) -> None:
    cut.done = True
    cut.findings.append(Finding(code, severity, show(cut.key), message))
