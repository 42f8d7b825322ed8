"""What a run did to each TTL in all, where one step of a playbook has shortened what another gave."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing

from remedis.state.history import GivenTtls

EXACT_MS = 1000  # a record with more slack than this holds only what the run intended

Records = Iterator[tuple[int, GivenTtls]]


def net_ttls(read: Callable[[], Records], drift_ms: int) -> Records:
    """Yield a run's (database, TTLs) records, with several changes to one key's TTL merged into a single change.

    `read` returns the records, and is called twice.
    `drift_ms` is how far an expiry may have shifted by itself between two changes, as after MIGRATE.
    """
    # A database without a name spills to a temporary file, so any number of keys fits.
    with closing(sqlite3.connect("")) as scratch:
        scratch.execute("CREATE TABLE caps (db, key, record, earlier, at, slack_ms, PRIMARY KEY (db, key, record))")
        for number, (db, given) in enumerate(read()):
            if given.slack_ms <= EXACT_MS:
                rows = ((db, key, number, at, given.expiries[key], given.slack_ms) for key, at in given.earlier.items())
                scratch.executemany("INSERT INTO caps VALUES (?, ?, ?, ?, ?, ?)", rows)
        for number, (db, given) in enumerate(read()):
            yield db, _with_later_caps(scratch, number, db, given, drift_ms) if given.slack_ms <= EXACT_MS else given


def _with_later_caps(scratch: sqlite3.Connection, number: int, db: int, given: GivenTtls, drift_ms: int) -> GivenTtls:
    """Return `given`, the run's TTL record number `number`, with each key's expiry as later records last shortened it.

    `scratch` has all shortenings. Those merged here are deleted from it, and so are left out of their own records.
    A key's merging stops where its expiry moved by more than `drift_ms` between records: someone else has set it.
    """
    query = "SELECT record, earlier, at, slack_ms FROM caps WHERE db = ? AND key = ? AND record >= ? ORDER BY record"
    expiries = {}
    most_slack = given.slack_ms
    for key, at in given.expiries.items():
        caps = scratch.execute(query, (db, key, number)).fetchall()
        if key in given.earlier and not (caps and caps.pop(0)[0] == number):
            continue
        expiries[key] = at
        for record, earlier, shortened, slack_ms in caps:
            if abs(earlier - expiries[key]) > given.slack_ms + slack_ms + drift_ms:
                break  # someone else set a TTL between the two steps
            expiries[key] = shortened
            most_slack = max(most_slack, slack_ms)
            scratch.execute("DELETE FROM caps WHERE db = ? AND key = ? AND record = ?", (db, key, record))
    return GivenTtls(expiries, most_slack, given.earlier)
