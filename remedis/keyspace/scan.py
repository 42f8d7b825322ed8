"""SCAN, in batches that follow the budget."""

from collections.abc import Iterator
from dataclasses import dataclass

from remedis.server.connection import ReadOnlyServer


@dataclass(frozen=True, slots=True)
class Page:
    """Keys from one SCAN, and an estimate of how far the scan has come."""

    keys: list[bytes]
    scanned: int
    total: int


def scan_server(server: ReadOnlyServer, match: bytes, limit: int) -> Iterator[tuple[list[bytes], int]]:
    """Pages of one server's keys, each with about how many keys have been visited so far."""
    batches = server.session.batches(limit=limit)
    count, visited = batches.size, 0
    reply = server.ask_ahead("SCAN", 0, "MATCH", match, "COUNT", count)
    while True:
        with batches.step() as step:
            cursor, keys = reply()
            step.seconds = server.spent  # it was sent ahead, and may have been read during other work
        visited += count
        if cursor != b"0":
            count = batches.size
            reply = server.ask_ahead("SCAN", cursor, "MATCH", match, "COUNT", count)
        yield keys, visited
        if cursor == b"0":
            return
