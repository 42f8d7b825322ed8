"""harden and the settings that depend on what a server has on its disk."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from remedis.sandbox.servers import wait_until
from tests.operations.settings.test_harden import setting
from tests.support.cli import finish, remedis, start
from tests.support.servers import client

AOF_ON = ["--only", "--set", "appendonly=yes"]


def children(server):
    pid = client(server).info("server")["process_id"]
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def persistence(server):
    return client(server).info("persistence")


def fill(server):
    client(server).mset({f"order:{n}": n for n in range(200)})


@pytest.mark.parametrize("files", [True, False], ids=["files", "no files"])
def test_the_aof_is_whole_when_it_is_reported_as_on(sandbox, server, db, files):
    fill(server)
    db.config_set("rdb-key-save-delay", 10_000)
    assert remedis("harden", "-i", sandbox.inventory(files, cache=[server]), *AOF_ON).code == 0
    assert not persistence(server)["aof_rewrite_in_progress"]
    assert "appendonly yes" in server.config_file.read_text()


def run_with_failing_rewrites(server, *words):
    """Run remedis while every child that writes the AOF is killed, and return how it ended."""
    client(server).config_set("rdb-key-save-delay", 100_000)
    process = start(*words)

    def has_ended():
        for child in children(server):
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        return process.poll() is not None

    wait_until(has_ended, "the run to end")
    client(server).config_set("rdb-key-save-delay", 0)
    return finish(process)


@pytest.mark.parametrize("files", [True, False], ids=["files", "no files"])
def test_an_aof_that_could_not_be_written_stays_out_of_the_file(sandbox, server, files):
    fill(server)
    failed = run_with_failing_rewrites(server, "harden", "-i", sandbox.inventory(files, cache=[server]), *AOF_ON)
    assert failed.code == 1
    assert "appendonly yes" not in server.config_file.read_text()


def test_undo_does_not_save_an_aof_that_could_not_be_written(sandbox):
    server = sandbox.server("appendonly yes")
    fill(server)
    words = ["harden", "-i", sandbox.inventory(True, cache=[server])]
    assert remedis(*words, "--only", "--set", "appendonly=no").code == 0
    assert run_with_failing_rewrites(server, *words, "--undo").code == 1
    assert "appendonly yes" not in server.config_file.read_text()


def fail_a_snapshot(server):
    db = client(server)
    Path(setting(server, "dir"), setting(server, "dbfilename")).mkdir()
    db.bgsave()
    wait_until(lambda: persistence(server)["rdb_last_bgsave_status"] == "err", "the snapshot to fail")


@pytest.mark.parametrize(
    ("lines", "change"),
    [
        (["save 3600 1", "stop-writes-on-bgsave-error no"], "stop-writes-on-bgsave-error=yes"),
        (['save ""'], "save=3600 1"),
    ],
    ids=["stop writes", "save"],
)
def test_a_failed_snapshot_is_not_made_to_stop_writes(sandbox, lines, change):
    fail_a_snapshot(server := sandbox.server(*lines))
    refused = remedis("harden", "--url", server.url, "--only", "--set", change)
    assert refused.code == 1
    assert "would refuse all writes" in refused.text
    assert client(server).set("order", 1)


def test_undo_does_not_stop_writes_while_the_snapshot_still_fails(sandbox):
    fail_a_snapshot(server := sandbox.server("save 3600 1"))
    words = ["harden", "--url", server.url]
    assert remedis(*words, "--only", "--set", "stop-writes-on-bgsave-error=no", "--persist", "none").code == 0
    assert remedis(*words, "--undo").code == 1
    assert client(server).set("order", 1)


@pytest.mark.parametrize(
    ("line", "is_warned"), [('save ""', True), ("save 7200 1", False), ("stop-writes-on-bgsave-error no", False)]
)
def test_first_save_points_get_a_warning_if_a_failed_snapshot_would_stop_writes(sandbox, line, is_warned):
    plan = remedis("harden", "--url", sandbox.server(line).url, "--only", "--set", "save=3600 1", "--check")
    assert ("refuses all writes" in " ".join(plan.text.split())) == is_warned


def test_a_mistyped_no_does_not_let_save_points_stop_writes(sandbox):
    fail_a_snapshot(server := sandbox.server('save ""'))
    settings = ["--set", "stop-writes-on-bgsave-error=false", "--set", "save=3600 1"]
    assert remedis("harden", "--url", server.url, "--only", *settings).code == 1
    assert client(server).set("order", 1)
