"""What remedis last wrote for each field of one split, and which phase the split is in."""

import json
import sqlite3
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from itertools import accumulate, compress, pairwise
from typing import Any, Literal, NamedTuple

from remedis.framework.context import PlanContext
from remedis.keyspace.identity import KeyspaceIdentity, Match
from remedis.operations.data.split.marks import Marks
from remedis.operations.data.split.rules import UNKNOWN, Row, Status
from remedis.state.folder import Migration, State

# A first copy appends a row to `pages` for each page of fields. Those are sorted into `fields` in one go, when they
# are first needed. Inserting at random into an index would cost a page of disk for each field.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS split (about TEXT);
CREATE TABLE IF NOT EXISTS fields (
    id INTEGER PRIMARY KEY, field BLOB UNIQUE, source INTEGER, expires_at INTEGER, written INTEGER,
    previous INTEGER, status INTEGER
);
CREATE TABLE IF NOT EXISTS fresh (field BLOB, source INTEGER, expires_at INTEGER, written INTEGER);
CREATE TABLE IF NOT EXISTS owned (key BLOB PRIMARY KEY) WITHOUT ROWID;
"""
_AT_ONCE = 500
_ROW_BYTES = 32  # in the numbers of a page
_UPTIME_ERROR = 2  # seconds

Stage = Literal["new", "copying", "cutting", "cut", "cleaning", "rolling-back", "rolled-back", "closed"]


@dataclass
class SplitState:
    """What the journal knows of the split as a whole."""

    stage: Stage = "new"
    options: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)  # the keyspace's, when it was last written to
    restarted: bool = False  # if so, a target that differs may have lost our write
    most_fields: int = 0  # the source's greatest length since a mass deletion was last approved
    expires_at: int | None = None  # the source's
    copied: bool = False  # a pass has come to its end
    stream: list[Any] | None = None  # the replication id and the offset up to which every change is carried over

    @property
    def dual_write(self) -> bool:
        """Whether the split was begun with --deploy dual-write."""
        return self.options.get("deploy") == "dual-write"


class FreshRows(NamedTuple):
    """The rows of a page of new fields, in columns."""

    names: list[bytes]
    sources: list[int]
    expiries: list[int]  # 0 without a TTL
    written: list[int]

    def only(self, chosen: Sequence[bool]) -> "FreshRows":
        """Return the rows for which `chosen` is true."""
        numbers = (list(compress(column, chosen)) for column in (self.sources, self.expiries, self.written))
        return FreshRows(list(compress(self.names, chosen)), *numbers)

    def packed(self) -> tuple[bytes, bytes]:
        """Return the rows as two byte strings: the names, and all their numbers."""
        numbers = [*map(len, self.names), *self.sources, *self.expiries, *self.written]
        return b"".join(self.names), struct.pack(f">{len(numbers)}q", *numbers)

    @classmethod
    def unpacked(cls, names: bytes, numbers: bytes) -> "FreshRows":
        """Return the rows from the two byte strings that `packed` has returned."""
        count = len(numbers) // _ROW_BYTES
        lengths, *others = (list(struct.unpack_from(f">{count}q", numbers, 8 * count * column)) for column in range(4))
        return cls([names[start:end] for start, end in pairwise([0, *accumulate(lengths)])], *others)


class SplitJournal:
    """The SQLite file of one split. It is a hint: what counts as verified is read from the servers."""

    def __init__(self, database: sqlite3.Connection, marks: Marks | None = None) -> None:
        """Load the split's stored state, if any.

        If `database` is only a copy of the journal's file, `marks` are the real file's, which other runs share.
        """
        self._database = database
        self.marks = marks or Marks(database)
        stored = database.execute("SELECT about FROM split").fetchone()
        self.about = SplitState(**json.loads(stored[0])) if stored else SplitState()

    def commit(self) -> None:
        """Write the split's state, and commit all that is pending."""
        self._database.execute("REPLACE INTO split (rowid, about) VALUES (1, ?)", [json.dumps(asdict(self.about))])
        self._database.commit()

    def enter(self, stage: Stage) -> None:
        """Commit a new stage. Entering "closed" also erases all that is recorded of the fields, keys and marks."""
        self.about.stage = stage
        if stage == "closed":
            for table in ("fields", "pages", "owned", "earlier", "marks"):
                self._database.execute(f"DELETE FROM {table}")
        self.commit()
        if stage == "closed":
            self._database.execute("VACUUM")

    def empty_copy(self) -> "SplitJournal":
        """Return a new, empty journal in memory, with the same tables as this one."""
        database = sqlite3.connect(":memory:")
        for (statement,) in self._database.execute("SELECT sql FROM sqlite_master WHERE type = 'table'").fetchall():
            database.execute(statement)
        return SplitJournal(database)

    def __len__(self) -> int:
        """Return the number of fields in the journal, including the rows that `merge` has not moved yet."""
        query = "SELECT (SELECT count(*) FROM fields) + (SELECT total(length(numbers)) FROM pages) / ?"
        return int(self._database.execute(query, [_ROW_BYTES]).fetchone()[0])

    @property
    def last_id(self) -> int:
        """The id of the newest row in the table of fields, or 0. Rows that `merge` has not moved yet do not count."""
        return int(self._database.execute("SELECT coalesce(max(id), 0) FROM fields").fetchone()[0])

    def sources(self, fields: Sequence[bytes]) -> Iterator[tuple[bytes, int, int | None, int | None, int]]:
        """Yield (name, row id, value's fingerprint, expiry, status) for those of these fields that the journal has.

        That is enough to skip a field that has not changed.
        """
        return self._where_in("SELECT field, id, source, expires_at, status FROM fields WHERE field", fields)

    def rows(self, fields: Sequence[bytes]) -> dict[bytes, Row]:
        """Return {name: Row} for those of these fields that the journal has."""
        query = "SELECT field, source, expires_at, written, previous, status FROM fields WHERE field"
        return {name: Row(*row) for name, *row in self._where_in(query, fields)}

    def fields_with(self, ids: Sequence[int]) -> list[bytes]:
        """Return the names of the fields in the rows with these ids."""
        return [name for (name,) in self._where_in("SELECT field FROM fields WHERE id", ids)]

    def sample(self, count: int) -> list[bytes]:
        """Return the names of about `count` fields, evenly spread over the journal."""
        last = self.last_id
        return self.fields_with(range(1, last + 1, 1 + last // count))

    def put(self, rows: dict[bytes, Row | None]) -> None:
        """Store these fields' rows and commit. A row of None deletes its field."""
        self._database.executemany("DELETE FROM fields WHERE field = ?", [[n] for n, row in rows.items() if not row])
        self._database.executemany(
            "INSERT INTO fields VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (field) DO UPDATE "
            "SET source = ?2, expires_at = ?3, written = ?4, previous = ?5, status = ?6",
            [(name, *row) for name, row in rows.items() if row],
        )
        self._database.commit()

    def intend(self, rows: FreshRows) -> None:
        """Commit these new fields as unconfirmed, before their targets are created. `confirm` follows the write."""
        self._database.execute("INSERT INTO pages VALUES (?, ?, 0)", rows.packed())
        self.commit()

    def confirm(self, rows: FreshRows, failed: Collection[int]) -> None:
        """Mark the rows of the last `intend` as copied, and drop those at the indexes in `failed`.

        Call it once the targets are written.
        """
        self._database.execute("PRAGMA synchronous=NORMAL")  # if a power cut loses this, the rows are only in doubt
        last = "rowid = (SELECT max(rowid) FROM pages)"
        if failed:
            made = rows.only([index not in failed for index in range(len(rows.names))])
            self._database.execute(f"UPDATE pages SET names = ?, numbers = ? WHERE {last}", made.packed())
        self._database.execute(f"UPDATE pages SET confirmed = 1 WHERE {last}")
        self.commit()
        self._database.execute("PRAGMA synchronous=FULL")

    @property
    def has_fresh_rows(self) -> bool:
        """Whether the first copy has left pages of rows that are not yet in the table of fields."""
        return bool(self._database.execute("SELECT 1 FROM pages").fetchone())

    def merge(self) -> None:
        """Move the rows that a first copy has saved in pages into the table of fields, and commit.

        Until then, no lookup of a field finds them.
        """
        if not self.has_fresh_rows:
            return
        database = self._database
        database.execute("CREATE TEMP TABLE IF NOT EXISTS unsorted (field, source, expires_at, written, status)")
        for names, numbers, confirmed in database.execute("SELECT * FROM pages ORDER BY rowid"):
            rows = FreshRows.unpacked(names, numbers)
            status = Status.OURS if confirmed else Status.IN_DOUBT
            # sqlite3 looks for an adapter for each bytes and None, which takes longer than the insert.
            native = zip(map(bytearray, rows.names), rows.sources, rows.expiries, rows.written, strict=True)
            database.executemany(f"INSERT INTO unsorted VALUES (?, ?, nullif(?, 0), ?, {status:d})", native)
        database.execute(
            "REPLACE INTO fields SELECT NULL, field, source, expires_at, written, NULL, status FROM unsorted "
            "ORDER BY field, rowid"
        )
        database.execute("DELETE FROM unsorted")
        database.execute("DELETE FROM pages")
        self.commit()

    def owned(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return those of these target keys, each shared by several fields, that the split has recorded as its own."""
        return {key for (key,) in self._where_in("SELECT key FROM owned WHERE key", keys)}

    def own(self, keys: Iterable[bytes]) -> None:
        """Record these shared target keys as the split's own, without committing."""
        self._database.executemany("INSERT OR IGNORE INTO owned VALUES (?)", zip(keys))

    def earlier(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return those of these keys that existed before the split, and have not turned out to be dual writes."""
        return {key for (key,) in self._where_in("SELECT key FROM earlier WHERE key", keys)} - self.owned(keys)

    def add_earlier(self, keys: Iterable[bytes]) -> None:
        """Note that these keys matched the targets' pattern before the split began."""
        with self._database:
            self._database.executemany("INSERT OR IGNORE INTO earlier VALUES (?)", zip(keys))

    def remove_earlier(self, keys: Iterable[bytes]) -> None:
        """Take these keys off the list of those that were there before the split, without committing."""
        self._database.executemany("DELETE FROM earlier WHERE key = ?", zip(keys))

    def _where_in(self, query: str, values: Sequence[object]) -> Iterator[Any]:
        """Run a query with `IN (values)` appended, a few hundred values at a time, and yield its rows."""
        for start in range(0, len(values), _AT_ONCE):
            some = values[start : start + _AT_ONCE]
            yield from self._database.execute(f"{query} IN ({','.join('?' * len(some))})", some).fetchall()


class SeenRows:
    """Which of the journal's rows a pass has met. The others have left the source."""

    def __init__(self, journal: SplitJournal) -> None:
        """Start with none of the journal's present rows marked. `any` says whether it has rows at all."""
        self._journal = journal
        self._last = journal.last_id
        self._bits = bytearray(self._last // 8 + 1)
        self.any = self._last > 0

    def mark(self, row_id: int) -> None:
        """Note that a row has been seen, unless it is newer than this pass."""
        if row_id <= self._last:
            self._bits[row_id >> 3] |= 1 << (row_id & 7)

    def unseen(self) -> Iterator[list[bytes]]:
        """Yield, in batches, the names of the journal's fields that `mark` was not called for, which is all at first.

        Rows that were added after this object was made are left out.
        """
        for start in range(0, len(self._bits), 512):
            gaps = ((at, byte) for at, byte in enumerate(self._bits[start : start + 512], start) if byte != 0xFF)
            ids = [at * 8 + bit for at, byte in gaps for bit in range(8) if not byte >> bit & 1]
            if names := self._journal.fields_with([row_id for row_id in ids if row_id <= self._last]):
                yield names


def _identify_by_servers(database: sqlite3.Connection) -> None:
    """Migrate a journal to version 2, which knows its keyspace by the identity of the servers alone.

    Version 1 forgot which targets it had rewritten, so each of ours gets an unknown previous value.
    """
    database.execute("UPDATE fields SET previous = ? WHERE status = ?", (UNKNOWN, Status.OURS))
    for (stored,) in database.execute("SELECT about FROM split").fetchall():
        about = json.loads(stored)
        about["identity"] = KeyspaceIdentity.from_version_1(about.pop("servers"), about.pop("run_ids")).to_json()
        database.execute("UPDATE split SET about = ?", [json.dumps(about)])


def _keep_fresh_rows_by_pages(database: sqlite3.Connection) -> None:
    """Migrate a journal to version 5: move the rows of the table `fresh` into `fields`, and add the table `pages`.

    Up to version 4 each new field had a row in `fresh`, and those up to the row `confirmed` were on the server.
    """
    for (stored,) in database.execute("SELECT about FROM split").fetchall():
        about = json.loads(stored)
        database.execute(
            "REPLACE INTO fields SELECT NULL, field, source, expires_at, written, NULL, "
            "CASE WHEN rowid > ? THEN ? ELSE ? END FROM fresh ORDER BY field, rowid",
            (about.pop("confirmed", 0), Status.IN_DOUBT, Status.OURS),
        )
        database.execute("UPDATE split SET about = ?", [json.dumps(about)])
    database.execute("DROP TABLE fresh")
    database.execute("CREATE TABLE pages (names BLOB, numbers BLOB, confirmed INTEGER)")


_MIGRATIONS: list[Migration] = [
    _SCHEMA,
    _identify_by_servers,
    "CREATE TABLE marks (name TEXT PRIMARY KEY, value TEXT);",
    "CREATE TABLE earlier (key BLOB PRIMARY KEY) WITHOUT ROWID;",
    _keep_fresh_rows_by_pages,
]


class JournalFile:
    """The journal of one key on one keyspace, under whichever of its members it was begun."""

    def __init__(self, context: PlanContext, source: bytes) -> None:
        """Find the journal file whose stored identity matches this keyspace, or else choose the name of a new one.

        Also note whether a primary has restarted since that journal was written.
        """
        self._state = state = context.run.state
        self._identity = identity = KeyspaceIdentity.of(context.keyspace)
        stem = _stem(context, source)
        recorded = {}
        for path in sorted(state.folder.glob(f"{stem}-*.sqlite")):
            with state.database(f"split/{path.stem}", _MIGRATIONS, create=False) as database:
                if stored := SplitJournal(database).about.identity:
                    recorded[f"split/{path.stem}"] = KeyspaceIdentity.from_json(stored)
        found, match = identity.find(recorded, context.keyspace)
        self._name = found or f"{stem}-{_file_suffix(identity)}"
        self._restarted = bool(found and _has_restarted(identity, recorded[found], match))

    def prepare(self, *, create: bool) -> None:
        """Migrate the journal's file, and merge the rows left by a first copy. With `create`, make a missing file."""
        with self._state.database(self._name, _MIGRATIONS, create=create) as database:
            SplitJournal(database).merge()

    @contextmanager
    def open(self) -> Iterator[SplitJournal]:
        """Open the journal for the block. Opening it writes nothing to the file.

        If a first copy has left unmerged rows, the block gets a temporary copy, and only its marks reach the file.
        The state in memory gets the keyspace's present identity, and `restarted` if a primary has restarted.
        """
        with ExitStack() as stack:
            database = stack.enter_context(self._state.database(self._name, _MIGRATIONS, create=False))
            marks = Marks(database)
            if SplitJournal(database).has_fresh_rows:
                # Merging them is a write, and another run may be in the middle of adding them.
                database.backup(copy := stack.enter_context(closing(sqlite3.connect(""))))
                database = copy
            database.execute("PRAGMA cache_size=-16000")
            journal = SplitJournal(database, marks)
            journal.about.restarted |= self._restarted
            journal.about.identity = self._identity.to_json()
            journal.merge()
            yield journal


def other_splits(context: PlanContext, source: bytes) -> Iterator[SplitState]:
    """Yield the journal's state for each split on this keyspace of another key than `source`, finished or not."""
    state = context.run.state
    identity = context.identity()
    for path in sorted(state.folder.glob("split/*.sqlite")):
        if not (name := f"split/{path.stem}").startswith(_stem(context, source)):
            with State(state.folder, check=True).database(name, _MIGRATIONS) as database:
                about = SplitJournal(database).about
            if about.identity and identity.match(KeyspaceIdentity.from_json(about.identity), context.keyspace):
                yield about


def _stem(context: PlanContext, source: bytes) -> str:
    """Return the start of the journal's file name: "split/" and a hash of the database and the source's name."""
    return "split/" + sha256(b"%d:%b" % (context.keyspace.db, source)).hexdigest()[:16]


def _file_suffix(identity: KeyspaceIdentity) -> str:
    """Return the end of the journal's file name: a hash of the ids and addresses of the keyspace's servers."""
    servers = sorted([*identity.primaries.items(), *zip(identity.replication_ids), *zip(identity.node_ids)])
    return sha256(json.dumps(servers).encode()).hexdigest()[:16]


def _has_restarted(now: KeyspaceIdentity, before: KeyspaceIdentity, match: Match) -> bool:
    """Return whether a primary has restarted since the journal was written.

    Writes that the replicas confirmed survive a failover. A primary that restarts may have lost some.
    `before` is the journal's identity of the keyspace, and `match` says by what `now` was matched to it.
    """
    if now.primaries == before.primaries:
        return False
    replaced = any(before.primaries.get(address, run_id) != run_id for address, run_id in now.primaries.items())
    started_since = now.run_ids != before.run_ids and 0 < before.seen_at < now.running_since - _UPTIME_ERROR
    return replaced or started_since or match is Match.ADDRESS
