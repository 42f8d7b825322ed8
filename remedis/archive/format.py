"""The lines of an archive: JSON, each with a checksum that also covers the lines before it."""

import base64
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from remedis.core.errors import Failure
from remedis.core.key_page import KeyPage

VERSION = 2
HEADER = {"record": "header", "format": "remedis-archive", "version": VERSION}
_SIGNATURE = re.compile(rb'\{"record":"header","format":"remedis-archive","version":(\d+)')
_CHECKSUM_LENGTH = len(b',"crc":"00000000"}\n')
# A kill leaves the start of a line. A whole line with another byte in place of its newline is damage.
_OVERRUN = re.compile(rb',"crc":"[0-9a-f]{8}"\}[^\0]')

# The type of a batch of pending entries. Its `stream` has their consumer group.
GROUP = "group"

Side = Literal["head", "tail"]


@dataclass(slots=True)
class Batch:
    """Elements that leave one key together. The shape of `items` follows the type."""

    key: bytes
    type: str
    length: int  # of the key, before they left
    items: list[Any]
    expires_at: int | None = None
    side: Side | None = None  # the end of a list that they were at
    repeats: bool = False  # the list goes on as the batch begins, so it looks the same without it
    stream: dict[str, Any] | None = None  # a deleted stream's IDs and groups, in its last batch
    empties: bool = False  # nothing of the key is left afterwards
    # A key that is replaced is saved whole before it goes. Its batches count only once the last is in the file.
    continued: bool = False
    first: int | None = None  # in the last batch: the number of the first
    replaced_by: int | None = None  # in the last batch: the digest of what takes its place

    @property
    def count(self) -> int:
        """The number of elements in it, or of bytes for a string."""
        return self.length if self.type == "string" else len(self.items)


@dataclass(frozen=True)
class ArchiveSource:
    """The keyspace that batches came from."""

    names: frozenset[str] = frozenset()  # of its hosts
    identity: dict[str, Any] | None = None  # a KeyspaceIdentity; the first release wrote none

    @classmethod
    def of(cls, record: dict[str, Any]) -> "ArchiveSource":
        """Return the host names and the keyspace's identity that an archive's `source` record holds."""
        return cls(frozenset(record["names"]), record.get("identity"))

    @property
    def primaries(self) -> dict[str, str]:
        """The run id of each primary, by its address."""
        return dict((self.identity or {}).get("primaries", {}))


def batch_record(batch: Batch, number: int, source: str, db: int) -> dict[str, Any]:
    """Return a batch as the JSON object of an archive's line, without the fields that are empty.

    `number` is its record number. `source` is the archive's name for the keyspace that it came from.
    """
    record = {"record": "batch", "n": number, "source": source, "db": db}
    record |= {"key": batch.key, "type": batch.type, "length": batch.length, "count": batch.count}
    names = ("expires_at", "side", "repeats", "empties", "stream", "continued", "first")
    optional = {name: getattr(batch, name) for name in names}
    if batch.replaced_by is not None:
        optional["replaced_by"] = f"{batch.replaced_by:016x}"
    return record | {name: value for name, value in optional.items() if value} | {"items": batch.items}


def parse_batch(line: bytes) -> Batch:
    """Parse one JSON line of an archive into a Batch, with its key and its items as bytes."""
    record = json.loads(line)
    return Batch(
        to_bytes(record["key"]),
        record["type"],
        record["length"],
        to_bytes(record["items"]),
        record.get("expires_at"),
        record.get("side"),
        record.get("repeats", False),
        to_bytes(record.get("stream")),
        record.get("empties", False),
    )


class SavedPage(NamedTuple):
    """Small keys that left whole. The numbers that follow the page's own are those of its keys."""

    number: int
    page: KeyPage
    replaced_by: list[int] | None = None

    def number_of(self, index: int) -> int:
        """Return the record number of the key at this index. The page's own number comes before those of its keys."""
        return self.number + 1 + index

    def batch(self, index: int) -> Batch:
        """Return the key at this index as a Batch that holds its whole value, and is marked as emptying the key.

        `replaced_by` is set too, if the key was saved because it was overwritten.
        """
        page = self.page
        batch = Batch(page.keys[index], page.type, page.length(index), page.items(index), empties=True)
        batch.expires_at = page.expiries[index] or None
        batch.side = "head" if page.type == "list" else None
        batch.replaced_by = self.replaced_by[index] if self.replaced_by else None
        return batch


def page_record(saved: SavedPage, source: str, db: int) -> dict[str, Any]:
    """Return a page of small keys as the JSON object of an archive's line.

    `source` is the archive's name for the keyspace that they came from.
    """
    number, page, replaced_by = saved
    record = {"record": "page", "n": number, "source": source, "db": db, "type": page.type, "count": len(page)}
    record["keys"] = _as_text(page.keys)
    if replaced_by:
        record["replaced_by"] = [f"{digest:016x}" for digest in replaced_by]
    record["items"] = _as_text(page.values) if page.type == "string" else list(map(_as_text, page.values))
    return record | ({"expires_at": page.expiries} if any(page.expiries) else {})


def parse_page(line: bytes) -> SavedPage:
    """Return the page of small keys in a line of an archive."""
    record = json.loads(line)
    keys = as_bytes(record["keys"])
    items = record["items"]
    values = as_bytes(items) if record["type"] == "string" else list(map(as_bytes, items))
    page = KeyPage(record["type"], keys, values, record.get("expires_at") or [0] * len(keys))
    return SavedPage(record["n"], page, [int(digest, 16) for digest in record.get("replaced_by", ())] or None)


def as_bytes(words: list[Any]) -> list[bytes]:
    """Return a flat list from parsed JSON as bytes. It does what `to_bytes` does, but faster for plain text."""
    try:
        return list(map(str.encode, words))
    except TypeError:
        return list(map(to_bytes, words))


def _as_text(words: Sequence[bytes]) -> Sequence[object]:
    """Return the words decoded as UTF-8, or all unchanged if one of them is not UTF-8."""
    try:
        return list(map(bytes.decode, words))
    except UnicodeDecodeError:
        return words  # the encoder takes them one by one


def seal(record: dict[str, Any], checksum: int) -> tuple[bytes, int]:
    """Return a record as a JSON line that ends with a CRC, and that CRC. `checksum` is the previous line's CRC."""
    body = _ENCODER.encode(record)[:-1].encode()
    checksum = zlib.crc32(body, checksum)
    return body + b',"crc":"%08x"}\n' % checksum, checksum


def to_bytes(value: Any) -> Any:
    """Turn the strings and {"base64": ...} objects in parsed JSON back into bytes, at any depth."""
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, list):
        return [item.encode() if type(item) is str else to_bytes(item) for item in value]
    if isinstance(value, dict):
        if "base64" in value:
            return base64.b64decode(value["base64"])
        return {name: to_bytes(item) for name, item in value.items()}
    return value


def _to_json(data: bytes) -> object:
    """Return bytes as text if they are UTF-8, and otherwise as {"base64": ...}."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}


_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, default=_to_json, check_circular=False)


class Verifier:
    """Reads an archive from the start, and refuses one that is damaged."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        """Start before the first line of `file`, with a checksum and a size of 0. `path` names it in errors."""
        self._file = file
        self._path = path
        self.version = VERSION
        self.checksum = 0
        self.size = 0  # of the whole lines; a run that was killed can leave half a line after them
        self.line_size = 0
        self.finished = False  # whether the last run closed it

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield (offset, record) for each line, without the record's items. Raise Failure if the file is damaged.

        An incomplete last line, as a killed run leaves it, is ignored, and `finished` is then False.
        `checksum`, `size` and `line_size` follow the lines, so that a writer can go on where they end.
        """
        self._check_signature()
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and not _OVERRUN.fullmatch(line[-_CHECKSUM_LENGTH:]):
                self.finished = False
                return
            body = memoryview(line)[:-_CHECKSUM_LENGTH]
            self.checksum = zlib.crc32(body, self.checksum)
            if line[-_CHECKSUM_LENGTH:] != b',"crc":"%08x"}\n' % self.checksum:
                cause = "its line endings were changed" if line.endswith(b"\r\n") else "its checksum is wrong"
                raise Failure(f"{self._path} is damaged at line {number:,} (byte {self.size:,}): {cause}")
            items = line.find(b',"items":')
            record = json.loads(line if items < 0 else line[:items] + b"}")
            self.finished = record["record"] == "end"
            self.line_size = len(line)
            yield self.size, record
            self.size += len(line)

    def _check_signature(self) -> None:
        """Read the format's version from the file's first line into `version`.

        Raise Failure if the file is no archive, or is from a newer remedis. An empty file or half a header passes.
        """
        self._file.seek(0)
        start = self._file.read(200)
        self._file.seek(0)
        # A kill can leave a part of the first line.
        if any(seal({**HEADER, "version": version}, 0)[0][:-1].startswith(start) for version in (1, VERSION)):
            return
        if not (signature := _SIGNATURE.match(start)):
            raise Failure(f"{self._path} is not a remedis archive")
        self.version = int(signature[1])
        if self.version > VERSION:
            raise Failure(f"{self._path} was written by a newer remedis (format {self.version}); upgrade this one")
