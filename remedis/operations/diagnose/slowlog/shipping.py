"""Appending entries to a file as Elastic Common Schema events, each exactly once."""

import fcntl
import json
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from remedis.core.errors import Failure
from remedis.core.text import show
from remedis.framework.context import ApplyContext, PlanContext
from remedis.operations.diagnose.slowlog import cursors
from remedis.operations.diagnose.slowlog.cursors import SlowlogCursor
from remedis.server.connection import ReadOnlyServer
from remedis.toolkit.activity.slowlog import UNKNOWN_CLIENT, SlowlogEntry

_START = b'{"@timestamp":'
_LONGEST_LINE = 2**16


def ship(
    context: ApplyContext, server: ReadOnlyServer, entries: Sequence[SlowlogEntry], path: Path, *, values: bool
) -> tuple[int, int]:
    """Append the entries that are not shipped yet to the file as JSON lines, and store the cursor.

    Return their number, and how many the server dropped before we saw them. Raise Failure if the write fails.
    With `values`, the lines have the commands' arguments too.
    """
    run_id = server.about.get("run_id", "")
    save_cursor = partial(cursors.save, context.records, server, "shipped")
    try:
        # Opened each time, so that a rotated file is followed. The lock keeps hosts and runs apart.
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            _end_last_line(file)
            cursor = _recovered(cursors.load(context.records, server, "shipped"))
            last = cursor.position(run_id)
            if not (new := [entry for entry in entries if entry.id > last]):
                save_cursor(SlowlogCursor(run_id, last))
                return 0, 0
            save_cursor(SlowlogCursor(run_id, last, str(path.resolve()), file.seek(0, os.SEEK_END)))
            events = (json.dumps(_event(entry, context, server, values), separators=(",", ":")) for entry in new)
            file.write("".join(event + "\n" for event in events).encode())
            file.flush()
            os.fsync(file.fileno())
            save_cursor(SlowlogCursor(run_id, new[-1].id))
    except OSError as error:
        raise Failure(f"cannot write to {path}: {error.strerror}") from None
    return len(new), new[0].id - last - 1 if cursor.run_id else 0


def _end_last_line(file: BinaryIO) -> None:
    """Make the file end with a whole line: drop half an event that a kill left, or end other text with a newline.

    Filebeat ships only whole lines, so the half event has not gone anywhere.
    """
    start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_LINE))
    whole, newline, rest = file.read().rpartition(b"\n")
    if rest and _START.startswith(rest[: len(_START)]):
        file.truncate(start + len(whole + newline))
    elif rest:
        file.write(b"\n")


def _recovered(cursor: SlowlogCursor) -> SlowlogCursor:
    """Return the cursor, moved past the events that an interrupted run wrote to the file but did not record."""
    if not cursor.file or not Path(cursor.file).is_file():
        return cursor
    with Path(cursor.file).open("rb") as file:
        file.seek(cursor.offset or 0)
        ours = re.compile(rb'"event":\{"id":"%b-(\d+)".*\n' % cursor.run_id.encode())
        ids = (int(found[1]) for line in file if (found := ours.search(line)))
        return SlowlogCursor(cursor.run_id, max(cursor.last_id, max(ids, default=-1)))


def _event(entry: SlowlogEntry, context: PlanContext, server: ReadOnlyServer, values: bool) -> dict[str, Any]:
    """Return an entry as an Elastic Common Schema event. With `values`, it has the command's arguments too.

    The redis.slowlog fields are those of Filebeat's own Redis module.
    """
    slowlog: dict[str, Any] = {"id": entry.id, "cmd": entry.command, "duration": {"us": round(entry.seconds * 1e6)}}
    if entry.key is not None:
        slowlog |= {"key": show(entry.key), "family": show(entry.family or b"")}
    if values:
        slowlog["args"] = [show(argument) for argument in entry.arguments]
    return {
        "@timestamp": datetime.fromtimestamp(entry.time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        "event": {
            "id": f"{server.about.get('run_id', '')}-{entry.id}",
            "kind": "event",
            "category": ["database"],
            "dataset": "redis.slowlog",
            "action": entry.command,
            "duration": round(entry.seconds * 1e9),
        },
        "ecs": {"version": "8.11.0"},
        "log": {"level": "critical" if entry.dangerous else "warning"},
        "message": f"{entry.command} {slowlog.get('key', '')}".strip(),
        "host": {"name": context.host.name},
        "service": {
            "type": server.release.engine,
            "version": server.release.number,
            "address": server.endpoint.address,
        },
        "client": _client(entry),
        "labels": {"client_name": entry.client_name},
        "redis": {"slowlog": slowlog},
    }


def _client(entry: SlowlogEntry) -> dict[str, Any]:
    """Return the event's client fields: the address and any port, or nothing for an unknown client."""
    if entry.client == UNKNOWN_CLIENT:
        return {}
    address, _, port = entry.client.rpartition(":")
    return {"address": address.strip("[]"), "port": int(port)} if port.isdigit() else {"address": entry.client}
