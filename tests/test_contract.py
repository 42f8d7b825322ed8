"""The five promises, which every task in the registry keeps on uneven data, and the servers it must keep them on."""

import hashlib
import re
from dataclasses import dataclass

import pytest
import redis

from remedis.framework import registry
from tests.faults.model import assert_same
from tests.faults.victim import Victim
from tests.support.cli import ROOT, remedis
from tests.support.fleets import ROLE_SCENARIOS
from tests.support.meter import metered
from tests.support.proxy import Proxy
from tests.support.scenarios import ARCHIVE, LARGE, LEAKED, OWN_URL, SCENARIOS, SCRIPT, SIZE, evicted_keys, fill_cache
from tests.support.servers import calls, client, quick_snapshot

every_scenario = pytest.mark.parametrize("task", [name for name in SCENARIOS if SCENARIOS[name].uses_server])
# A batch stops once it has passed 256 KB, so it may end with a few large elements more.
MOST_BYTES = 256 * 1024 + 5 * LARGE
IDLE_SECONDS = 100_000
# Of the commands that servers flag as administrative, those that change nothing. Redis 6 names no subcommands.
HARMLESS_ADMIN = re.compile(
    r"acl|client|cluster|config|latency|module|slowlog|monitor|role|(acl|client|module)\|list|config\|(get|resetstat)"
    r"|acl\|getuser|slowlog\|(get|len)|latency\|(latest|history)|cluster\|(migration|getslotmigrations)"
)
_TASKS_WITHIN = {"prune": "trim expire", "apply": "delete", "undo": "restore", "restore --rdb": "copy"}
NOT_IN_REDIS_6_0 = (
    "COPY GETDEL GETEX HRANDFIELD ZRANDMEMBER ZMSCORE SMISMEMBER LMOVE ZRANGESTORE XAUTOCLAIM FAILOVER RESET"
)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class State:
    """What the servers hold, as the test's own client sees it."""

    data: dict  # each key's value, and whether it has a TTL
    homes: dict  # the server of each key
    slots: set  # each slot, with the port of its owner
    settings: list
    config_files: list
    has_script: bool
    leaked_connections: int

    @classmethod
    def of(cls, servers):
        held = [quick_snapshot(client(server)) for server in servers]
        ranges = servers[0].call("CLUSTER", "SLOTS") if len(servers) > 1 else []
        return cls(
            data={key: value for keys in held for key, value in keys.items()},
            homes={key: index for index, keys in enumerate(held) for key in keys},
            slots={(slot, owner[1]) for first, last, owner, *_ in ranges for slot in range(first, last + 1)},
            settings=[client(server).config_get("*") for server in servers],
            config_files=[server.config_file.read_text() for server in servers],
            has_script=client(servers[0]).script_exists(hashlib.sha1(SCRIPT).hexdigest())[0],
            leaked_connections=sum(each["name"] == LEAKED for each in client(servers[0]).client_list()),
        )

    def counts_since(self, before):
        keys = self.data.keys() | before.data.keys()
        changed = [key for key in keys if self._about(key) != before._about(key)]
        return {
            "keys": len(changed),
            "created": len(self.data.keys() - before.data.keys()),
            "elements": sum(abs(self._length(key) - before._length(key)) for key in changed),
            "slots": len(self.slots - before.slots),
        }

    def _about(self, key):
        return self.data.get(key), self.homes.get(key)

    def _length(self, key):
        return len(self.data[key][0]) if key in self.data else 0


def words(task, url, *more, flags=None):
    return [
        task.split()[0],
        "--url",
        url,
        "--yes",
        "--json",
        "--duty",
        100,
        *(url if flag is OWN_URL else str(flag) for flag in flags or SCENARIOS[task].flags),
        *more,
    ]


def run(task, url, *more, flags=None):
    outcome = remedis(*words(task, url, *more, flags=flags))
    assert outcome.code in SCENARIOS[task].exits, outcome.text
    return outcome


def life_cycle(task, url, *more):
    return [run(task, url, *more, flags=flags) for flags in (None, *SCENARIOS[task].then)]


def test_every_task_has_a_scenario():
    assert {name.split()[0] for name in SCENARIOS} | ROLE_SCENARIOS.keys() == set(registry.summaries())


def test_every_task_that_can_write_does_so_in_its_scenario():
    writing = {task for task in registry.summaries() if registry.load(task).impact.name != "REPORTS"}
    changing = {name.split()[0] for name, scenario in SCENARIOS.items() if scenario.changes}
    assert writing <= changing | ROLE_SCENARIOS.keys()


# 1. It never causes the stall that it came to cure.


@every_scenario
def test_no_reply_and_no_write_is_large(task, sandbox, tmp_path):
    servers = SCENARIOS[task].start(sandbox, tmp_path)
    with metered() as meter:
        run(task, servers[0].url, "--check", "--budget", "50ms")
        life_cycle(task, servers[0].url, "--budget", "50ms")  # so that time does not bound the batches
    is_dump = b"\nSYNC\r" in meter.largest_reply.request  # which a child process sends
    assert is_dump or 0 < meter.largest_reply.size <= MOST_BYTES, meter.largest_reply
    assert 0 < meter.largest_request.size <= MOST_BYTES, meter.largest_request


@every_scenario
def test_a_nearly_full_cache_evicts_nothing(task, sandbox, tmp_path):
    servers = (scenario := SCENARIOS[task]).start(sandbox, tmp_path)
    for server in servers:
        fill_cache(server)
    for more in (["--check"], []):
        outcome = remedis(*words(task, servers[0].url, *more))
        assert [evicted_keys(server) for server in servers] == [0] * len(servers), more
        refused = scenario.adds_data and outcome.code == 1 and "maxmemory" in outcome.text
        assert refused or outcome.code in (0, 3), outcome.text


@pytest.mark.slow
@every_scenario
@pytest.mark.any_server
def test_no_command_takes_a_big_key_in_one_go(task, sandbox, tmp_path):
    """With a budget that nothing meets, batches must stay tiny. How long they take is for the benchmarks."""
    servers = SCENARIOS[task].start(sandbox, tmp_path)
    for server in servers:
        server.call("CONFIG", "RESETSTAT")
    small = run(task, servers[0].url, "--budget", "60us").result
    sent = calls(servers[0])
    assert not sent.keys() & {"keys", "hgetall", "smembers", "hkeys", "flushdb", "save", "del"}
    if SCENARIOS[task].counts:
        work = max(small["counts"].get(name, 0) for name in ("keys", "elements", "created"))
        batches = sent["time"] / 2
        assert work / batches < SIZE / 50


# 2. It shows before it acts.


def make_idle(server):
    db = client(server)
    keys = list(db.scan_iter(count=5000))
    ttls, dumps = (server.client.pipeline([(command, key) for key in keys]) for command in ("PTTL", "DUMP"))
    pipeline = db.pipeline(transaction=False)
    for key, ttl, dump in zip(keys, ttls, dumps, strict=True):
        pipeline.restore(key, max(0, ttl), dump, replace=True, idletime=IDLE_SECONDS)
    pipeline.execute()
    return keys


def may_change_something(server, command):
    (about,) = server.call("COMMAND", "INFO", command)
    flags = about[2]
    return b"write" in flags or (b"admin" in flags and not HARMLESS_ADMIN.fullmatch(command))


@every_scenario
def test_check_leaves_no_trace(task, sandbox, tmp_path):
    servers = SCENARIOS[task].start(sandbox, tmp_path)
    before = State.of(servers)
    idle_keys = {server: make_idle(server) for server in servers}
    for server in servers:
        server.call("CONFIG", "RESETSTAT")
    run(task, servers[0].url, "--check")
    for server, keys in idle_keys.items():
        # The statistics include the commands that a script has called.
        assert [command for command in calls(server) if may_change_something(server, command)] == []
        idle_times = server.client.pipeline([("OBJECT", "IDLETIME", key) for key in keys])
        assert [key for key, idle in zip(keys, idle_times, strict=True) if idle < IDLE_SECONDS] == []
    assert State.of(servers) == before
    assert not (tmp_path / ARCHIVE).exists()


# 3. It converges. 4. It removes nothing beyond the goal. 5. It reports what it verified.


def flags_for_an_exact_plan(server):
    try:
        client(server).execute_command("CLIENT", "NO-TOUCH", "ON")
    except redis.ResponseError:
        return ["--allow-touch"]
    return []


def assert_nothing_left_to_do(task, servers):
    assert run(task, servers[0].url).result["status"] == ("changed" if SCENARIOS[task].sent_each_time else "ok")


@every_scenario
def test_it_does_what_it_planned_reports_what_it_did_and_converges(task, sandbox, tmp_path):
    servers = (scenario := SCENARIOS[task]).start(sandbox, tmp_path)
    before = State.of(servers)
    plan = run(task, servers[0].url, "--check", *flags_for_an_exact_plan(servers[0])).result
    done = run(task, servers[0].url).result
    after = State.of(servers)
    assert plan["status"] == done["status"] == ("changed" if scenario.changes else "ok")
    assert (after != before) == bool(done["changes"]) == scenario.changes
    for name in ("keys", "elements", "slots", "created"):
        assert plan["counts"].get(name, 0) == done["counts"].get(name, 0) or (task, name) == ("split", "keys")
    seen = after.counts_since(before)
    assert {name: done["counts"][name] for name in scenario.counts} == {name: seen[name] for name in scenario.counts}
    is_counted = scenario.counts or scenario.sent_each_time
    assert is_counted or after.data == before.data, "a task that changes data must name its counts"
    if after.settings != before.settings:
        reported = {change["subject"]: str(change["after"]) for change in done["changes"] if change["before"]}
        assert reported.items() <= after.settings[0].items()
    assert "persisted" not in done["message"]
    assert ("not verified" in done["message"]) == (task == "harden")

    assert_nothing_left_to_do(task, servers)
    assert State.of(servers) == after


@pytest.fixture(scope="module")
def calm_endings():
    return {}


@pytest.fixture
def calm_ending(task, calm_endings, sandbox, tmp_path):
    """The data after a run that nothing disturbs. It is kept, since a second test needs it."""
    if task not in calm_endings:
        servers = SCENARIOS[task].start(sandbox, tmp_path)
        run(task, servers[0].url)
        calm_endings[task] = State.of(servers).data
        for archive in tmp_path.glob("*.ndjson"):
            archive.unlink()
    return calm_endings[task]


def run_through(fault, task, url, state_dir, halt_at):
    """Run the task, and call `fault` after each of these sends, before the reply is read."""
    victim = Victim(words(task, url, "--state-dir", state_dir), halt_at, writes=SCENARIOS[task].changes)
    struck = 0
    while victim.halts():
        victim.send()
        fault(victim)
        struck += 1
    return victim.outcome(), struck


def assert_finished(task, servers, before, calm_ending):
    assert_nothing_left_to_do(task, servers)
    assert_same(State.of(servers).data, calm_ending)
    if ARCHIVE in SCENARIOS[task].flags:
        restored = remedis("restore", "--url", servers[0].url, "--archive", ARCHIVE, "--yes", "--db", 1)
        assert restored.code == 0, restored.text
        left, saved = calm_ending, quick_snapshot(client(servers[0], db=1))
        for key, (value, _) in before.items():
            if key not in left:
                assert saved[key][0] == value, key
            elif key in saved or left[key][0] != value:
                assert saved[key][0] + left[key][0] == value, key


@pytest.mark.slow
@every_scenario
@pytest.mark.any_server
def test_a_killed_run_is_finished_by_running_it_again(task, calm_ending, sandbox, tmp_path, state_dir):
    servers = SCENARIOS[task].start(sandbox, tmp_path)
    before = State.of(servers).data
    kills = sum(run_through(Victim.kill, task, servers[0].url, state_dir, {send})[1] for send in (0, 2, 7))
    assert kills
    run(task, servers[0].url)
    assert_finished(task, servers, before, calm_ending)


@every_scenario
def test_a_lost_reply_removes_nothing_beyond_the_goal(task, calm_ending, sandbox, tmp_path, state_dir):
    servers = (scenario := SCENARIOS[task]).start(sandbox, tmp_path)
    before = State.of(servers).data
    outcome, cuts = run_through(lambda victim: victim.resume("cut"), task, servers[0].url, state_dir, {0, 9, 20})
    assert cuts
    if scenario.counts:  # work on data recovers within the run
        assert outcome.code == 0, outcome.text
    else:
        assert outcome.code in (1, *scenario.exits), outcome.text
        run(task, servers[0].url)
    assert_finished(task, servers, before, calm_ending)


# The servers that it must keep them on.


def documented_rights(*rows):
    table = re.findall(r"^\| `?([^|`]+?)`? \| ?(?:`(.*)`)? ?\|$", (ROOT / "docs/acl.md").read_text(), re.MULTILINE)
    return [right.replace("\\", "") for row in rows for right in dict(table)[row].split()]


@every_scenario
def test_it_needs_no_more_than_its_documented_acl(task, sandbox, tmp_path):
    servers = SCENARIOS[task].start(sandbox, tmp_path)
    offers, rows = servers[0].client.offers, ["all", *_TASKS_WITHIN.get(task, task).split()]
    rows += ["Redis 7.0 and later"] * offers("pexpiretime") + ["servers with TTLs on hash fields"] * offers(
        "hpexpireat"
    )
    for server in servers:
        server.call(
            "ACL", "SETUSER", "ops", "on", ">pw", *documented_rights(*rows, *["a cluster"] * (len(servers) > 1))
        )
    # Without TIME, a busy machine's delays count as the server's, and would shrink each batch to one element.
    more = ["--budget", "100ms", *["--persist", "rewrite"] * (task == "harden")]
    outcomes = life_cycle(task, f"redis://ops:pw@127.0.0.1:{servers[0].port}", *more)
    assert outcomes[0].result["status"] == ("changed" if SCENARIOS[task].changes else "ok")
    assert not any("ACL right" in outcome.out for outcome in outcomes)


@every_scenario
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


@pytest.mark.parametrize("task", [name for name, scenario in SCENARIOS.items() if not scenario.adds_data])
def test_clean_up_and_reports_work_over_maxmemory(task, sandbox, tmp_path):
    (server,) = SCENARIOS[task].start(sandbox, tmp_path)
    server.call("CONFIG", "SET", "maxmemory", 1)
    outcome = remedis(*words(task, server.url))
    assert outcome.result["status"] == ("changed" if SCENARIOS[task].changes else "ok"), outcome.text
