"""SCAN, in batches that follow the budget."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from remedis.server.connection import ReadOnlyServer


@dataclass(frozen=True, slots=True)
class Page:
    """Keys from one SCAN, and an estimate of how far the scan has come."""

    keys: list[bytes]
    scanned: int
    total: int
    position: tuple[int, ...] = ()  # from which a later scan can go on after these keys


class ScanReply(NamedTuple):
    """One server's answer to one SCAN, and about how many keys have been visited so far."""

    keys: list[bytes]
    visited: int
    cursor: int


def scan_server(server: ReadOnlyServer, match: bytes, limit: int, start: int = 0) -> Iterator[ScanReply]:
    """Scan one server for the glob `match` from the cursor `start` on, and yield each SCAN's reply.

    A reply has a page of keys, about how many keys were visited so far, and the next cursor, which is 0 at the end.
    COUNT adapts to keep within --budget, up to `limit`.
    """
    batches = server.session.batches(limit=limit)
    count = batches.size
    visited = 0
    reply = server.ask_ahead("SCAN", start, "MATCH", match, "COUNT", count)
    while True:
        with batches.batch() as batch:
            cursor, keys = reply()
            batch.seconds = server.spent  # it was sent ahead, and may have been read during other work
        visited += count
        if cursor != b"0":
            count = batches.size
            reply = server.ask_ahead("SCAN", cursor, "MATCH", match, "COUNT", count)
        yield ScanReply(keys, visited, int(cursor))
        if cursor == b"0":
            return
