"""Managed services, which lack commands or answer them in ways of their own."""

import json

import pytest

from remedis.sandbox.incidents import fill
from remedis.server.connection import ReadOnlyServer
from tests.support.cli import remedis
from tests.support.servers import client

MB = 2**20


@pytest.fixture(params=["renamed away", "another error"])
def managed(request, sandbox):
    def without(*commands, lines=()):
        renames = [f'rename-command {command} ""' for command in commands]
        if request.param == "another error":  # these refuse the arguments
            stand_ins = ["LASTSAVE", "RANDOMKEY", "UNWATCH", "DISCARD", "READWRITE"]
            renames += [f"rename-command {other} {name}" for other, name in zip(stand_ins, commands, strict=False)]
        server = sandbox.server(*renames, *lines)
        fill(server, ("HSET", b"big"), 6000, lambda number: (number, b"x" * 1000))
        return server

    return without


def test_every_report_works_and_says_what_it_could_not_know(managed):
    server = managed("CONFIG", "MEMORY", "COMMAND", "SLOWLOG", "OBJECT")

    def run(task, *flags):
        return remedis(task, "--url", server.url, "--json", *flags)

    hosts, bigkeys, slowlog, doctor = run("hosts"), run("bigkeys"), run("slowlog"), run("doctor", "--allow-touch")
    assert [outcome.code for outcome in (hosts, bigkeys, slowlog, doctor)] == [0, 0, 0, 0]
    (row,) = bigkeys.json["tables"]["keys"]
    assert row["elements"] == 6000
    assert row["size"] == pytest.approx(6.3 * MB, rel=0.15)
    assert "sizes-estimated" in bigkeys.findings
    assert "slowlog-hidden" in slowlog.findings
    assert {"big-key", "sizes-estimated", "not-checked"} <= doctor.findings.keys()
    assert "lazyfree-lazy-expire=yes" in run("harden").findings["config-hidden"]["message"]


def test_slow_commands_have_their_keys_without_command(managed):
    server = managed("CONFIG", "COMMAND", lines=["slowlog-log-slower-than 0"])
    client(server).hkeys("big")
    assert remedis("slowlog", "--url", server.url, "--json").findings["slow-hkeys"]["subject"] == "big"


@pytest.mark.parametrize("extra", [[], [b"Complexity info: N:1"]])
def test_slowlog_entries_may_name_no_client(sandbox, monkeypatch, tmp_path, extra):
    server, call = sandbox.server("slowlog-log-slower-than 0"), ReadOnlyServer.call

    def as_redis_cloud(self, *command):
        reply = call(self, *command)
        return [entry[:4] + extra for entry in reply] if command[:2] == ("SLOWLOG", "GET") else reply

    monkeypatch.setattr(ReadOnlyServer, "call", as_redis_cloud)
    client(server).delete("old")
    outcome = remedis("slowlog", "--url", server.url, "--json", "--ndjson", tmp_path / "log")
    assert "DEL from an unknown client" in outcome.findings["slow-del"]["message"]
    assert json.loads((tmp_path / "log").read_text().splitlines()[0])["client"] == {}
    assert "slow commands" not in remedis("doctor", "--url", server.url).text
