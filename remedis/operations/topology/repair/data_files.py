"""Keeps a stopped server's data, where a start may end in a full sync over it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from remedis.core.errors import Failure
from remedis.core.results import Change, Finding
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event
from remedis.framework.steps import Action
from remedis.inventory.host import Host
from remedis.toolkit.config.stopped import StoppedServer

# The folder gets its name only once it is complete, and on the disk.
_COPY = """
set -e
cd -- "$1"; backup=$2; shift 2
trap 'rm -rf -- "$backup.part"' EXIT
for file; do
    mkdir -p -- "$backup.part/$(dirname -- "$file")"
    cp -pL -- "$file" "$backup.part/$file"
    cmp -s -- "$file" "$backup.part/$file" || { echo "$file has changed during its backup" >&2; exit 1; }
done
find "$backup.part" -exec sync {} + 2>/dev/null || sync
mv -- "$backup.part" "$backup"
sync . 2>/dev/null || sync
"""
_COPY_TIMEOUT = 3600.0  # seconds
_NEEDED_TO_LOAD = ("appendonly", "appendfilename", "appenddirname", "dbfilename", "databases")


@dataclass
class BackUpData(Action):
    """Copy a stopped server's AOF and dump to a folder from which another server can start."""

    host: Host

    def effects(self) -> Sequence[Effect]:
        """Return one change, which says that the host's data files are backed up."""
        return [Change(f"data files of {self.host.name}", None, "backed up")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Copy the stopped server's AOF and dump to a new folder in its `dir`. Raise Failure if there is no room.

        Yield the change, and a warning that says how to get keys back from that folder.
        """
        machine, stopped = context.machine_of(self.host), StoppedServer(context, self.host)
        if not (files := stopped.data_files()):
            return
        paths = [str(stopped.folder / file) for file in files]
        if machine.free_space(str(stopped.folder)) < sum(machine.sizes(path).get(path, 0) for path in paths):
            raise Failure(f"there is no room for a backup of the data of {self.host.name}, so nothing is started")
        backup = stopped.folder / f"remedis-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.bak"
        machine.run(_COPY, stopped.folder, backup.name, *files, timeout=_COPY_TIMEOUT)
        yield from self.effects()
        settings = {"dir": str(backup)} | {name: stopped.configuration.value(name) for name in _NEEDED_TO_LOAD}
        flags = shlex.join(word for name, value in settings.items() if value for word in (f"--{name}", value))
        message = (
            f"a full sync drops the keys that only it holds, so its data files are kept in {backup}. To get keys back, "
            f"start a spare server there with `{flags}` and a free --port, and use `remedis compare` and `remedis copy`"
        )
        yield Finding("data-backup", "warning", self.host.name, message)
