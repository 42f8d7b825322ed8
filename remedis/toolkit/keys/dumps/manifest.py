"""A backup: a folder with a dump of each shard, and a manifest that is written last."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.files import replacing_text
from remedis.keyspace.identity import KeyspaceIdentity

MANIFEST = "manifest.json"
VERSION = 1
_TIME_DIGITS = 17  # from the year to the millisecond
_FORMAT = "remedis-backup"
_FOLDER_NAME = re.compile(r"(?P<time>\d{8}-\d{6}-\d{3})-(?P<host>.+)")


@dataclass(frozen=True)
class ShardDump:
    """One dump of a backup."""

    file: str
    server: str  # the host that made it
    slots: list[list[int]]  # empty outside a cluster
    saved_at: str
    keys: int
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """What a backup holds, and which keyspace it is of."""

    folder: Path
    started: str  # in UTC, so that the text sorts by time
    name: str  # of the host through which the keyspace was reached
    identity: dict[str, Any]
    one_instant: bool  # false where there are several shards
    shards: list[ShardDump]

    @property
    def keyspace(self) -> KeyspaceIdentity:
        """The identity of the keyspace that was backed up."""
        return KeyspaceIdentity.from_json(self.identity)

    @property
    def keys(self) -> int:
        """The number of keys in all its dumps."""
        return sum(shard.keys for shard in self.shards)

    @property
    def size(self) -> int:
        """The bytes of all its dumps."""
        return sum(shard.bytes for shard in self.shards)

    def write(self) -> None:
        """Write the manifest into the backup's folder in one atomic step, for its owner alone."""
        fields = {name: value for name, value in asdict(self).items() if name != "folder"}
        with replacing_text(self.folder / MANIFEST, 0o600) as file:
            file.write(json.dumps({"format": _FORMAT, "version": VERSION, **fields}, indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Return the manifest in a folder. Raise UsageError if it is unreadable, damaged or of a newer format."""
        path = folder / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != _FORMAT:
                raise KeyError
            if stored["version"] > VERSION:
                raise UsageError(
                    f"{path} was written by a newer remedis (format {stored['version']}); upgrade this one"
                )
            shards = [ShardDump(**shard) for shard in stored["shards"]]
            manifest = cls(
                folder, str(stored["started"]), stored["name"], stored["identity"], stored["one_instant"], shards
            )
            _ = manifest.keyspace, manifest.keys
            if not shards or any(Path(shard.file).name != shard.file for shard in shards):
                raise KeyError
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{path} is damaged, or is not the manifest of a remedis backup") from None
        return manifest

    def verified_files(self) -> list[Path]:
        """Return the paths of the dumps. Raise UsageError if one is missing, unreadable or fails its checksum."""
        for shard in self.shards:
            path = self.folder / shard.file
            try:
                is_same = path.is_file() and checksum_of(path) == shard.sha256
            except OSError as error:
                raise UsageError(f"cannot read {path}: {error.strerror}") from None
            if not is_same:
                raise UsageError(f"{path} is {'not the dump that was saved' if path.exists() else 'missing'}")
        return [self.folder / shard.file for shard in self.shards]


@dataclass(frozen=True)
class Unreadable:
    """A backup whose manifest is missing or damaged. Only its folder's name tells its time and its host."""

    folder: Path
    cause: str

    def may_be_newer_than(self, other: Manifest) -> bool:
        """Return whether its folder's name shows no time, or one that is not before the other backup's."""
        name = _FOLDER_NAME.fullmatch(self.folder.name)
        return not name or re.sub(r"\D", "", name["time"]) >= re.sub(r"\D", "", other.started)[:_TIME_DIGITS]

    def has_the_host_of(self, other: Manifest) -> bool:
        """Return whether the names of both folders have the same host."""
        own, theirs = (_FOLDER_NAME.fullmatch(folder.name) for folder in (self.folder, other.folder))
        return bool(own and theirs and own["host"] == theirs["host"])


def checksum_of(path: Path) -> str:
    """Return the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def backup_folders(folder: Path) -> list[Path]:
    """Return the finished backups that lie directly in a folder, also those that have lost their manifest."""
    found = {path.parent for path in folder.glob(f"*/{MANIFEST}")}
    found |= {path.parent for path in folder.glob("*/shard-*.rdb") if _FOLDER_NAME.fullmatch(path.parent.name)}
    return sorted(path for path in found if not path.name.startswith(".") and not path.is_symlink())
