"""A dump as a source of keys."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from remedis.core.errors import UsageError
from remedis.core.key_page import KeyPage
from remedis.toolkit.keys.transfer.whole_key import WholeKey

if TYPE_CHECKING:
    from remedis.rdb.contents import DumpContents, DumpedKey

_NO_DETAIL = 2**62


class DumpSource:
    """A dump that has been read to its end and found sound. It stays open, so a later save cannot take its place."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        """Read the dump to its end, and note its databases, size, time and warnings. Raise Damaged if it is damaged.

        If no checksum vouches for it, every value is unpacked too, since only that can show damage.
        """
        from remedis.rdb.dump import Dump

        self.path = path
        self._file = file
        dump = Dump(file, str(path))
        self.databases = sorted({page.db for page in dump.pages(_NO_DETAIL) if page.names})
        self.size = dump.size
        self.warnings = dump.warnings
        self.saved_at_ms = dump.saved_at_ms
        if not dump.is_checksummed:  # so only reading every value can show damage
            for _, found, _ in self.keys(lambda db, key: True):
                if isinstance(found, WholeKey):
                    found.stream_state()
                    deque(found.batches(), maxlen=0)

    def keys(self, wanted: Callable[[int, bytes], object]) -> Iterator[tuple[int, KeyPage | WholeKey | None, int]]:
        """Yield (database, item, bytes read so far) for the keys that `wanted(db, name)` accepts.

        The item is a KeyPage of small keys, a WholeKey for any other key, or None, which only shows progress.
        """
        from remedis.rdb.contents import DumpContents, DumpedKey

        contents = DumpContents(self._file, str(self.path))
        for db, found in contents.keys(wanted):
            yield db, _KeyInDump(contents, found) if isinstance(found, DumpedKey) else found, contents.position


class _KeyInDump(WholeKey):
    """A key whose value is read from the file each time that it is needed."""

    def __init__(self, contents: "DumpContents", dumped: "DumpedKey") -> None:
        """Stand for the key `dumped`. Its elements are read from `contents` only when they are asked for."""
        super().__init__(dumped.key, dumped.type, dumped.expires_at)
        self._contents = contents
        self._dumped = dumped

    def batches(self) -> Iterator[list[Any]]:
        """Yield the key's items in batches, read from the dump file."""
        return self._contents.batches(self._dumped)

    def stream_state(self) -> dict[str, Any] | None:
        """Read a stream's IDs and consumer groups from the dump file. Return None for any other type."""
        return self._contents.stream_state(self._dumped) if self.type == "stream" else None


@contextmanager
def open_dump(path: Path) -> Iterator[DumpSource]:
    """Open and check a dump file, and give it to the block. Raise UsageError if it is not a sound dump."""
    if path.exists() and not path.is_file():  # opening a pipe would wait for its writer
        hint = "; a backup's folder goes with --backup" if path.is_dir() else "; save the dump to one first"
        raise UsageError(f"{path} is not a plain file{hint}")
    try:
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield DumpSource(file, path)
