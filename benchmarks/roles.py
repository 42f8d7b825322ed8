"""Failovers and restarts under a client that counts its acknowledged writes, beside the usual ways."""

from statistics import median

from benchmarks.harness import Figure, remedis
from remedis.sandbox.servers import Sandbox, wait_until
from tests.support.fleets import Fleet, Supervisor, Writer
from tests.support.servers import client

_FAILOVERS = 5


def _under_writes(kind, change):
    """Return the writes that were lost, those that were acknowledged, and the writer's longest wait."""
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
    """Restart the replica and then the primary, each saving a dump as it stops."""
    for server in reversed(fleet.servers):
        server.call("CONFIG", "SET", "save", "3600 1")
        (flag := server.folder / "restart").touch()
        wait_until(lambda: not flag.exists(), "it has restarted")
        wait_until(lambda: client(fleet.replica).info("replication")["master_link_status"] == "up", "it is in sync")


def _failovers(kind):
    """Return the writes lost in several failovers, and for each the writer's wait and the reported outage."""
    with Sandbox() as sandbox:
        fleet, waits, reported = Fleet(sandbox, kind), [], []
        pair = [fleet.replica, fleet.servers[0]]
        with Writer(fleet) as writer:
            for number in range(_FAILOVERS):
                writer.longest_wait = 0.0
                results = _task("failover", "--to", pair[number % 2].name)(fleet).report["results"]
                writer.await_more(60)
                waits.append(writer.longest_wait)
                reported.append(sum(result["counts"].get("no_primary_ms", 0) for result in results) / 1000)
        return len(writer.lost()), len(writer.acknowledged), waits, reported


def _spread(seconds):
    return f"{median(seconds) * 1000:.0f} ms, at most {max(seconds) * 1000:.0f} ms"


def bench_failover():
    for kind, work in (("sentinel", "under Sentinel"), ("cluster", "in a cluster"), ("plain", "in a plain pair")):
        lost, acknowledged, waits, reported = _failovers(kind)
        measured = (
            f"{lost:,} of {acknowledged:,} writes lost in {_FAILOVERS} failovers; writes stop for {_spread(waits)}; "
            f"remedis reports {_spread(reported)}"
        )
        if kind == "sentinel":
            measured += f"; SENTINEL FAILOVER: {_said(*_under_writes(kind, _sentinel_failover))}"
        limit, said = (1.0, "1 s") if kind == "sentinel" else (0.1, "100 ms")
        yield Figure(f"failover {work}", measured, f"none lost, under {said}", not lost and max(waits) < limit)


def bench_restart():
    ours, plain = (
        _under_writes("sentinel", _task("restart", "--limit", "servers")),
        _under_writes("sentinel", _plain_restart),
    )
    measured = f"{_said(*ours)}; a plain rolling restart: {_said(*plain)}"
    yield Figure("restart a pair under Sentinel", measured, "none lost, under 1 s", not ours[0] and ours[2] < 1)
