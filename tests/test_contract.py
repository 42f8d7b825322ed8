"""The promises that every operation keeps, and the servers that it must keep them on."""

import re

import pytest

from remedis import operations
from remedis.fleet.cluster import read_nodes
from remedis.server.commands import only_reads
from tests.support.cli import ROOT, remedis
from tests.support.proxy import Proxy
from tests.support.scenarios import BYSTANDER, SCENARIOS, SIZE
from tests.support.servers import calls, client, snapshot

every_operation = pytest.mark.parametrize("task", operations.CATALOG)
NOT_IN_REDIS_6_0 = (
    "COPY GETDEL GETEX HRANDFIELD ZRANDMEMBER ZMSCORE SMISMEMBER LMOVE ZRANGESTORE XAUTOCLAIM FAILOVER RESET"
)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(task, url, *more, flags=None):
    scenario = SCENARIOS[task]
    outcome = remedis(task, "--url", url, "--yes", "--json", "--duty", 100, *(flags or scenario.flags), *more)
    assert outcome.code in scenario.exits, outcome.text
    return outcome


def life_cycle(task, url, *more):
    return [run(task, url, *more, flags=flags) for flags in (None, *SCENARIOS[task].then)]


def state(servers):
    """The data, the slots and the settings."""
    clustered = len(servers) > 1
    slots = [node.ranges for node in read_nodes(servers[0].client)] if clustered else None
    data = [
        sorted(client(server).scan_iter(count=5000)) if clustered else snapshot(client(server)) for server in servers
    ]
    return data, slots, [server.client.config("slowlog-*") for server in servers]


@every_operation
def test_it_shows_before_it_acts_reports_what_it_did_and_converges(task, sandbox, tmp_path):
    servers = (scenario := SCENARIOS[task]).start(sandbox, tmp_path)
    before, file_before = state(servers), servers[0].config_file.read_text()
    for server in servers:
        server.call("CONFIG", "RESETSTAT")
    plan = run(task, servers[0].url, "--check", "--allow-touch").result
    sent = {tuple(name.upper().split("|")) for server in servers for name in calls(server)}
    handshake = {("CLIENT", "SETNAME"), ("CLIENT", "SETINFO"), ("CONFIG", "RESETSTAT"), ("MONITOR",)}
    # Redis 6 does not count subcommands apart, so there only the state can tell.
    containers = {(name,) for name in ("CLIENT", "CONFIG", "CLUSTER", "MEMORY", "ACL", "SLOWLOG", "LATENCY")}
    containers.add(("CLUSTER", "MIGRATION"))  # nor does any count its STATUS apart
    assert [command for command in sent - handshake - containers if not only_reads(command)] == []
    assert (state(servers), servers[0].config_file.read_text()) == (before, file_before)

    done = run(task, servers[0].url).result
    after = state(servers)
    assert plan["status"] == done["status"] == ("changed" if scenario.changes else "ok")
    assert (after != before) == bool(done["changes"]) == scenario.changes
    for name in ("keys", "elements", "slots", "created"):
        assert plan["counts"].get(name, 0) == done["counts"].get(name, 0) or (task, name) == ("split", "keys")
    assert ("persisted" in done["message"], "not verified" in done["message"]) == (False, task == "harden")

    assert run(task, servers[0].url).result["status"] == "ok"
    assert state(servers) == after


@every_operation
def test_no_command_takes_a_big_key_in_one_go(task, sandbox, tmp_path):
    """With a budget that nothing meets, batches must stay tiny. How long they take is for the benchmarks."""
    servers = SCENARIOS[task].start(sandbox, tmp_path)
    for server in servers:
        server.call("CONFIG", "RESETSTAT")
    small = run(task, servers[0].url, "--budget", "60us").result
    sent = calls(servers[0])
    assert not sent.keys() & {"keys", "hgetall", "smembers", "hkeys", "flushdb", "save"}
    assert "del" not in sent
    if SCENARIOS[task].changes and task != "harden":
        work = max(small["counts"].get(name, 0) for name in ("keys", "elements", "created"))
        batches = sent["time"] / 2
        assert work / batches < SIZE / 50


@pytest.mark.parametrize(
    ("task", "write"),
    [("trim", "LTRIM"), ("delete", "UNLINK"), ("expire", "PEXPIRE"), ("restore", "LPUSH"), ("split", "EXEC")],
)
def test_a_lost_reply_removes_nothing_beyond_the_goal(task, write, sandbox, tmp_path):
    (tmp_path / "twin").mkdir()
    (calm,) = SCENARIOS[task].start(sandbox, tmp_path)
    run(task, calm.url)
    (tmp_path / "kept.ndjson").unlink(missing_ok=True)
    (troubled,) = SCENARIOS[task].start(sandbox, tmp_path)
    with Proxy(troubled) as proxy:
        cuts = proxy.cut_after(write, at=[2, 4])
        run(task, proxy.url)
    assert cuts.fired
    assert snapshot(client(troubled)) == snapshot(client(calm))
    assert client(troubled).lrange(BYSTANDER, 0, -1) == [b"1", b"2", b"3"]


def documented_rights(*rows):
    table = re.findall(r"^\| `?([^|`]+?)`? \| ?(?:`(.*)`)? ?\|$", (ROOT / "docs/acl.md").read_text(), re.MULTILINE)
    return [right.replace("\\", "") for row in rows for right in dict(table)[row].split()]


@pytest.mark.parametrize("task", [*operations.CATALOG, "delete --archive"])
def test_it_needs_no_more_than_its_documented_acl(task, sandbox, tmp_path):
    task, _, archive = task.partition(" ")
    servers = SCENARIOS[task].start(sandbox, tmp_path)
    offers, rows = servers[0].client.offers, ["all", task, *[archive] * bool(archive)]
    rows += ["Redis 7.0 and later"] * offers("pexpiretime") + ["servers with TTLs on hash fields"] * offers(
        "hpexpireat"
    )
    for server in servers:
        server.call(
            "ACL", "SETUSER", "ops", "on", ">pw", *documented_rights(*rows, *["a cluster"] * (len(servers) > 1))
        )
    more = ["--persist", "rewrite"] * (task == "harden") + [archive, "new.ndjson"] * bool(archive)
    outcomes = life_cycle(task, f"redis://ops:pw@127.0.0.1:{servers[0].port}", *more)
    assert outcomes[0].result["status"] == ("changed" if SCENARIOS[task].changes else "ok")
    assert not any("ACL right" in outcome.out for outcome in outcomes)


@every_operation
def test_it_keeps_to_what_redis_6_0_offers(task, sandbox, server, tmp_path):
    if server.client.release.version[:2] != (6, 2):
        pytest.skip("Redis 6.0 is stood in for by 6.2 with the newer commands renamed away")
    lines = [f'rename-command {name} ""' for name in NOT_IN_REDIS_6_0.split()]
    servers = SCENARIOS[task].start(sandbox, tmp_path, *lines)
    with Proxy(servers[0]) as proxy:
        options = [
            proxy.before(word, lambda: None) for word in ("MINID", "BYSCORE", "PXAT", "CREATECONSUMER", "NOVALUES")
        ]
        outcomes = life_cycle(task, servers[0].url if len(servers) > 1 else proxy.url)
    assert outcomes[0].result["status"] == ("changed" if SCENARIOS[task].changes else "ok")
    assert [rule.word for rule in options if rule.seen] == []


@pytest.mark.parametrize("task", ["hosts", "harden", "trim", "delete", "expire", "bigkeys", "slowlog", "doctor"])
def test_clean_up_and_reports_work_over_maxmemory(task, sandbox, tmp_path):
    (server,) = SCENARIOS[task].start(sandbox, tmp_path)
    server.call("CONFIG", "SET", "maxmemory", 1)
    outcome = remedis(task, "--url", server.url, "--yes", "--json", *SCENARIOS[task].flags)
    assert outcome.result["status"] == ("changed" if SCENARIOS[task].changes else "ok"), outcome.text
