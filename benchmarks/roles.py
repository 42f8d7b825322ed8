"""Failovers and restarts under a client that counts its acknowledged writes, beside the usual ways."""

from benchmarks.harness import Figure, remedis
from remedis.sandbox.servers import Sandbox, wait_until
from tests.support.fleets import Fleet, Supervisor, Writer
from tests.support.servers import client


def _under_writes(kind, change):
    """The writes that were lost, those that were acknowledged, and the writer's longest wait."""
    with Sandbox() as sandbox:
        fleet = Fleet(sandbox, kind)
        with Supervisor(fleet.servers):
            with Writer(fleet) as writer:
                change(fleet)
                writer.await_more(60)
            return len(writer.lost()), len(writer.acknowledged), writer.longest_wait


def _said(lost, acknowledged, wait):
    return f"{lost:,} of {acknowledged:,} writes lost, longest wait {wait * 1000:.0f} ms"


def _task(task, *flags):
    return lambda fleet: remedis(fleet.sandbox, *(word for word in fleet.words(task, *flags) if word != "--json"))


def _sentinel_failover(fleet):
    fleet.sentinels[0].call("SENTINEL", "FAILOVER", "cache")
    wait_until(lambda: fleet.primaries() == [fleet.replica.name], "Sentinel has demoted the old primary", 60)


def _plain_restart(fleet):
    """The replica and then the primary, each saving a dump as it stops."""
    for server in reversed(fleet.servers):
        server.call("CONFIG", "SET", "save", "3600 1")
        (flag := server.folder / "restart").touch()
        wait_until(lambda: not flag.exists(), "it has restarted")
        wait_until(lambda: client(fleet.replica).info("replication")["master_link_status"] == "up", "it is in sync")


def bench_failover():
    for kind, work in (("sentinel", "under Sentinel"), ("cluster", "in a cluster"), ("plain", "in a plain pair")):
        target = "node-4" if kind == "cluster" else "cache-2"
        lost, _, wait = ours = _under_writes(kind, _task("failover", "--to", target))
        measured = _said(*ours)
        if kind == "sentinel":
            measured += f"; SENTINEL FAILOVER: {_said(*_under_writes(kind, _sentinel_failover))}"
        yield Figure(f"failover {work}", measured, "none lost, under 1 s", not lost and wait < 1)


def bench_restart():
    ours, plain = (
        _under_writes("sentinel", _task("restart", "--limit", "servers")),
        _under_writes("sentinel", _plain_restart),
    )
    measured = f"{_said(*ours)}; a plain rolling restart: {_said(*plain)}"
    yield Figure("restart a pair under Sentinel", measured, "none lost, under 1 s", not ours[0] and ours[2] < 1)
