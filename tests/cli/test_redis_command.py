"""`remedis redis WORD...`, `history` in a terminal, and --yes on every command."""

import pytest

from remedis.cli import catalog
from tests.support.cli import remedis

pytestmark = pytest.mark.any_server


def test_it_asks_the_fleet_one_thing_and_folds_equal_replies(sandbox):
    fleet = [sandbox.server(f"maxmemory {size}") for size in (10**8, 10**8, 2 * 10**8)]
    said = remedis("redis", "-i", sandbox.inventory(cache=fleet), "CONFIG", "GET", "maxmemory").out
    assert said.strip().splitlines()[1:] == [
        'ok: [server-1, server-2] CONFIG GET: ["maxmemory", "100000000"]',
        'ok: [server-3] CONFIG GET: ["maxmemory", "200000000"]',
    ]


def test_a_long_reply_is_shown_whole_and_a_word_may_start_with_a_dash(server, db):
    db.rpush("log", *(f"entry-{number}" for number in range(100)))
    assert remedis("redis", "LRANGE", "log", "0", "-1", "--url", server.url).out.endswith("  entry-99\n")


def test_a_write_needs_confirming_and_a_stall_is_refused(server, db):
    assert remedis("redis", "--url", server.url, "SET", "key", "1").code == 2
    assert remedis("redis", "--url", server.url, "KEYS", "*", "--yes").code == 2
    assert remedis("redis", "--url", server.url).code == 2
    assert db.dbsize() == 0


def test_no_value_reaches_the_state_folder_or_a_plan(server, db, state_dir, tmp_path):
    remedis("redis", "--url", server.url, "SET", "card", "4111-1111", "--yes")
    assert "4111-1111" in remedis("redis", "--url", server.url, "GET", "card").out
    assert remedis("redis", "--url", server.url, "SET", "card", "4111-1111", "--save-plan", tmp_path / "p").code == 2
    assert not (tmp_path / "p").exists()
    assert [file.name for file in state_dir.iterdir() if b"4111-1111" in file.read_bytes()] == []
    assert "remedis redis SET card '********'" in remedis("history").out


def test_history_leaves_out_reports_and_hides_no_row_in_its_middle(server, db):
    for number in range(23):
        db.set(f"key-{number}.", 1)
        remedis("delete", "--url", server.url, "--key", f"key-{number}.", "--yes")
    remedis("hosts", "--url", server.url)
    said = remedis("history").out
    assert [number for number in range(23) if f"key-{number}." in said] == list(range(3, 23))
    assert "1 only read; --all shows them. 3 are older" in said
    assert "remedis hosts" not in said
    assert remedis("history", "--all").out.count("$ remedis ") == 24
    assert len(remedis("history", "--json").result["tables"]["runs"]) == 24


@pytest.mark.parametrize("name", sorted(catalog.summaries()))
def test_every_command_takes_yes(name):
    command = catalog.load(name)
    assert command.parse([*["word"] * bool(command.positional), "--yes"])["yes"]
