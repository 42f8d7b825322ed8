"""top on real servers, with clients whose true shares the test knows."""

import hashlib
import signal
import threading
from contextlib import contextmanager

import pytest

import remedis as package
from remedis.sandbox.incidents import fill, load_small_keys
from remedis.sandbox.paged import keep_sending
from tests.support.cli import finish, remedis, start
from tests.support.servers import calls, client

SCRIPT = "for n = 1, 300 do redis.call('GET', KEYS[1]) end -- s3cret-text"


@pytest.fixture
def server(sandbox):
    server = sandbox.server()
    load_small_keys(server, 100, b"order:%d")
    for number in range(5):
        fill(server, ("SADD", f"followers:{number}"), 5000, lambda member: (b"user:%d" % member,))
        fill(server, ("ZADD", f"rank:{number}"), 3000, lambda member: (member, b"user:%d" % member))
        server.call("SADD", f"roles:{number}", "admin")
        server.call("ZADD", f"recent:{number}", 1, "page")
    return server


def top(url, seconds="600ms"):
    outcome = remedis("top", "--url", url, "--for", seconds, "--json")
    assert outcome.code == 0, outcome.text
    return outcome


def first(outcome):
    tables = outcome.json["tables"]
    return tables["commands"][0]["command"], tables["families"][0]["family"], tables["clients"][0]["client"]


def share(outcome, table, name):
    return next(row["share"] for row in outcome.json["tables"][table] if name in row.values())


def five(*command):
    return [tuple(str(word).replace("#", str(number)) for word in command) for number in range(5)]


def test_the_shares_are_those_of_the_time_and_not_of_the_calls(sandbox, server, db):
    keep_sending(sandbox, server, "feed", five("SMEMBERS", "followers:#") * 2, 0.002)
    keep_sending(sandbox, server, "shop", five("ZRANGE", "rank:#", 0, 200) * 20, 0.002)
    db.config_resetstat()
    outcome = top(server.url, "1s")
    times = {name: db.info("commandstats")[f"cmdstat_{name}"]["usec"] for name in ("smembers", "zrange")}
    truth = 100 * times["smembers"] / sum(times.values())
    assert first(outcome) == ("SMEMBERS", "followers:*", "feed")
    for table, name in (("commands", "SMEMBERS"), ("families", "followers:*"), ("clients", "feed")):
        assert share(outcome, table, name) == pytest.approx(truth, abs=10)


@pytest.mark.parametrize(
    ("heavy", "light"),
    [
        (("SMEMBERS", "followers:#"), ("SMEMBERS", "roles:#")),
        (("ZRANGE", "rank:#", 0, -1, "WITHSCORES"), ("ZRANGE", "recent:#", 0, -1)),
    ],
    ids=["by size", "by gaps"],
)
def test_a_heavy_and_a_light_client_with_the_same_command(sandbox, server, heavy, light):
    for number in range(5):  # on a quick machine, reading 3,000 members is lost in the noise of the gaps
        fill(server, ("ZADD", f"rank:{number}"), 20_000, lambda member: (member, b"user:%d" % member))
    keep_sending(sandbox, server, "heavy", five(*heavy) * 4)
    keep_sending(sandbox, server, "light", five(*light) * 10, 0.002)
    outcome = top(server.url)
    assert first(outcome) == (heavy[0], heavy[1].replace("#", "*"), "heavy")
    assert share(outcome, "clients", "heavy") > 85


def test_a_script_goes_by_its_sha_and_no_value_is_shown(sandbox, server):
    keep_sending(sandbox, server, "worker", [("EVAL", SCRIPT, 1, "order:1", "4111-1111"), ("ECHO", "4111-1111")], 0.01)
    outcome = top(server.url)
    assert first(outcome) == (f"EVAL {hashlib.sha1(SCRIPT.encode()).hexdigest()}", "order:*", "worker")
    assert "GET" not in [row["command"] for row in outcome.json["tables"]["commands"]]
    assert not any(secret in outcome.text for secret in ("4111", "s3cret"))


@pytest.mark.any_server
def test_a_key_stays_text(sandbox, server):
    keep_sending(sandbox, server, "odd", [("GET", b'\x1b[2J"\n\xff')] * 20, 0.005)
    said = remedis("top", "--url", server.url, "--for", "300ms").out
    assert '"\\x1b' in said
    assert "\x1b" not in said


@pytest.mark.any_server
@pytest.mark.parametrize("obstacle", ["forbidden", "no memory"])
def test_without_monitor_it_still_has_the_command_and_the_client(sandbox, server, db, obstacle):
    url = server.url
    if obstacle == "forbidden":
        server.call("ACL", "SETUSER", "ops", "on", ">pw", "~*", "+@all", "-monitor")
        url = f"redis://ops:pw@127.0.0.1:{server.port}"
    else:
        db.config_set("maxmemory", db.info("memory")["used_memory"] + 8 * 2**20)
    reader = client(server, client_name="feed")
    with traffic_of(lambda: reader.smembers("followers:1")):
        outcome = top(url)
    assert first(outcome)[::2] == ("SMEMBERS", "feed")
    assert "MONITOR" in outcome.findings["not-sampled"]["message"]
    assert not calls(server).get("monitor")


@contextmanager
def traffic_of(request):
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.005):
            request()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_hotkeys_is_used_and_put_back_but_never_taken_from_someone(sandbox, server):
    if not server.client.offers("hotkeys"):
        pytest.skip("this server has no HOTKEYS")
    keep_sending(sandbox, server, "feed", five("SMEMBERS", "followers:#"), 0.01)
    assert "HOTKEYS" in remedis("top", "--url", server.url, "--for", "300ms").out
    assert server.call("HOTKEYS", "GET") is None
    remedis("top", "--url", server.url, "--for", "1m", "--max-runtime", "500ms")
    assert server.call("HOTKEYS", "GET") is None
    server.call("HOTKEYS", "START", "METRICS", 1, "NET")
    assert "HOTKEYS" not in remedis("top", "--url", server.url, "--for", "300ms").out
    assert server.call("HOTKEYS", "GET")[0][:2] == [b"tracking-active", 1]


@pytest.mark.any_server
def test_a_fleet_has_its_busiest_server_first(sandbox, server):
    fleet = [sandbox.server(name="quiet"), server, sandbox.replica(server)]
    keep_sending(sandbox, server, "feed", five("SMEMBERS", "followers:#") * 4)
    report = package.run(package.Top(for_="500ms"), inventory=sandbox.inventory(fleet=fleet)).to_dict()
    assert report["tables"]["servers"][0]["host"] == server.name
    assert report["tables"]["commands"][0]["mostly_on"] == server.name


@pytest.mark.slow
def test_follow_redraws_through_a_restart_until_it_is_stopped(server):
    process = start("top", "--url", server.url, "--for", "100ms", "--follow")

    def read_until(words):
        assert any(words in line for line in process.stdout)

    try:
        read_until("% busy")
        server.stop()
        read_until("does not answer")
        server.start()
        read_until("% busy")
    finally:
        process.send_signal(signal.SIGINT)
    assert finish(process).code == 130
