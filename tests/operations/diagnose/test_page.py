"""The incidents behind a page: each is caused on real servers, and doctor names it."""

import os
import socket
from collections import Counter

import pytest

from remedis.core.errors import TransientError
from remedis.sandbox import paged
from remedis.sandbox.incidents import fill, load_incident_b, load_small_keys
from remedis.sandbox.reported import INCIDENTS
from remedis.sandbox.servers import HOST, wait_until
from tests.operations.diagnose.test_doctor import follow, hold, traffic
from tests.support.cli import remedis
from tests.support.servers import client
from tests.support.webhook import webhook

# For each code, what its finding must say.
NAMED = {
    "saturated": "SMEMBERS on followers:* from feed-builder",
    "connection-storm": "from price-widget",
    "expiry-wave": "expire within the same 10s",
    "long-ttl": "stay for some 29",
    "evicting": "within its limit of 8.0 MB",
    "errors": "1,000 OOM",
    "restarted": "it was killed, or crashed",
    "failed-over": "was promoted to primary",
    "no-password": "only bind keeps the network out",
    "no-maxmemory": "the kernel kills it",
    "no-persistence": "without its 500 keys",
}
BY_VERSION = {"errors", "restarted", "failed-over"}


@pytest.fixture
def doctor(sandbox, monkeypatch):
    def examine(servers, *flags, file_access=True, json=True):
        monkeypatch.setenv("REMEDIS_INVENTORY", str(sandbox.inventory(file_access, fleet=servers)))
        sample_for = [] if "--sample-for" in flags else ["--sample-for", "500ms"]
        return remedis("doctor", *["--json"] * json, *sample_for, "--client-timeout", "1m", *flags)

    return examine


def cause(code, sandbox):
    return paged.expiry_wave(sandbox, 60_000) if code == "expiry-wave" else INCIDENTS[code](sandbox)


@pytest.mark.parametrize(
    "code", [code if code in BY_VERSION else pytest.param(code, marks=pytest.mark.any_server) for code in NAMED]
)
def test_doctor_names_it(code, sandbox, doctor):
    outcome = doctor(cause(code, sandbox))
    assert NAMED[code] in outcome.findings.get(code, {"message": outcome.text})["message"]


def test_a_healthy_busy_fleet_gets_none_of_them(sandbox, doctor):
    primary = sandbox.server("save 3600 1", "maxmemory 200mb")
    fleet = [primary, sandbox.replica(primary)]
    paged.load_with_ttl(primary, "session:", 5000, 100, 600, 0.7)
    assert doctor(fleet, "--sample-for", "10ms").code == 0
    primary.client.pipeline([("EVALSHA", "0" * 40, 0)] * 200, allow=("NOSCRIPT",))
    with traffic(primary, [f"session:{number}" for number in range(40)]):
        assert doctor(fleet).findings.keys() & NAMED.keys() == set()


@pytest.mark.slow
@pytest.mark.any_server
def test_the_remedy_spreads_a_wave_out(sandbox, doctor):
    (server,) = cause("expiry-wave", sandbox)
    follow(doctor([server]).findings["expiry-wave"])
    ttls = server.client.each(("TTL",), [b"price:%d" % number for number in range(2000)])
    assert max(Counter(ttl // 10 for ttl in ttls).values()) < 100
    assert client(server).ttl("order:1") == -1


@pytest.mark.any_server
@pytest.mark.parametrize("code", ["long-ttl", "no-maxmemory", "no-persistence"])
def test_the_remedy_cures_it(code, sandbox, doctor):
    servers = cause(code, sandbox)
    follow(doctor(servers).findings[code])
    assert code not in doctor(servers).findings


@pytest.mark.any_server
def test_a_storm_that_is_over_is_known_by_the_counters(sandbox, doctor):
    server = sandbox.server()
    for _ in range(26):
        for connection in [socket.create_connection((HOST, server.port)) for _ in range(200)]:
            connection.close()
        server.call("PING")
    wait_until(lambda: server.client.info("clients")["connected_clients"] == "1", "they are gone")
    assert "were opened within" in doctor([server]).findings["connection-storm"]["message"]


@pytest.mark.any_server
def test_a_server_that_would_listen_outside_without_a_password_is_a_warning(sandbox, doctor):
    sandbox.password = None
    # The dash makes the address optional, and no machine has this one: nothing is opened.
    exposed = sandbox.server("bind 127.0.0.1 -192.0.2.1", "protected-mode no")
    assert doctor([exposed]).findings["no-password"]["severity"] == "warning"
    assert "no-password" not in doctor([sandbox.server()]).findings


def test_counters_tell_of_a_restart_and_a_failover_without_the_log(sandbox, server, doctor):
    load_small_keys(server, 500)
    fleet = [server, replica := sandbox.replica(server)]
    assert not doctor(fleet, "--sample-for", "10ms", file_access=False).findings.keys() & {"restarted", "failed-over"}
    replica.call("REPLICAOF", "NO", "ONE")
    (server.folder / "dump.rdb").unlink(missing_ok=True)
    server.restart()
    findings = doctor(fleet, file_access=False).findings
    assert "It had 500 keys, and has 0" in findings["restarted"]["message"]
    assert findings["failed-over"]["severity"] == "warning"


def test_a_primary_that_has_loaded_a_dump_has_not_failed_over(sandbox, server, doctor):
    sandbox.replica(server).stop()
    server.call("SET", "key", 1)
    wait_until(lambda: server.call("SAVE"), "the fork for the sync has ended")
    server.restart()
    assert "failed-over" not in doctor([server], file_access=False).findings


@pytest.mark.any_server
def test_a_notice_has_what_is_new_and_what_is_resolved_once_each(server, db, doctor):
    quick = "--sample-for", "10ms", "--since", "1ms"
    with webhook(500) as (url, _):
        assert doctor([server], *quick, "--notify", url).code == 1
    with webhook() as (url, posts):
        for setting in (0, 0, 1, 1, 0, 0):
            db.config_set("min-replicas-to-write", setting)
            doctor([server], *quick, "--notify", url, file_access=False)
    first, second, third = (post["message"] for post in posts)
    assert first.startswith("Warning: not-hardened on server-1: ")
    assert second.startswith("Critical: writes-refused on server-1: ")
    assert "not-hardened" not in second
    assert third == "Resolved: writes-refused on server-1"


@pytest.mark.any_server
def test_a_problem_on_a_host_that_is_down_is_not_resolved(server, doctor):
    with webhook() as (url, posts):
        doctor([server], "--notify", url)
        server.stop()
        doctor([server], "--notify", url)
    assert posts[1]["message"].startswith("Critical: server-1 cannot be examined")
    assert "Resolved" not in posts[1]["message"]


@pytest.mark.any_server
def test_a_notice_is_readable_and_mentions_nobody(sandbox, doctor):
    fleet = [sandbox.server(name=f"jobs-{number}") for number in (1, 2)]
    fleet[0].call("CLIENT", "SETNAME", "<!channel>@here")
    hold(fleet[0], 40)
    with webhook() as (url, posts):
        doctor(fleet, "--notify", url)
    assert "stall on jobs-1" in posts[0]["message"]
    assert not any(text in posts[0]["message"] for text in ("\\x", "?:0", "<!channel>", "@here"))


@pytest.mark.any_server
def test_one_cause_is_one_finding(sandbox, doctor):
    server = sandbox.server("slowlog-log-slower-than 10000000")
    for number in range(3):
        server.call("SETRANGE", f"image:{number}", 6 * 2**20, "x")
    fill(server, ("MSET",), 30, lambda number: (b"cart:%d" % number, 1))
    server.call("CONFIG", "SET", "slowlog-log-slower-than", 0)
    server.client.pipeline([("DEL", f"cart:{number}") for number in range(22)])
    server.call("CONFIG", "SET", "slowlog-log-slower-than", 10**7)
    assert [finding["code"] for finding in doctor([server]).result["findings"]].count("big-key") == 1
    assert [f["subject"] for f in remedis("slowlog", "--json", "--check").result["findings"]] == ["cart:*"]
    lines = remedis("slowlog").out.strip().splitlines()
    assert " slow commands on 1 server, " in lines[1]
    assert len(lines) < 12


@pytest.mark.any_server
def test_a_finding_is_headed_by_the_host_that_has_the_problem(cluster, doctor):
    load_incident_b(cluster[::-1], 6000)
    assert "warning: skew-keys on node-3\n" in doctor(cluster, "--sample-for", "10ms", json=False).out


@pytest.mark.any_server
def test_a_cause_stands_for_the_symptoms_that_it_explains(server, db, doctor):
    db.config_set("min-replicas-to-write", 1)
    server.client.pipeline([("SET", "key", 1)], allow=("NOREPLICAS",))
    said = doctor([server], json=False).out
    assert "This explains: errors" in said
    assert "errors on" not in said
    assert "errors" in doctor([server]).findings


@pytest.mark.any_server
def test_a_remedy_that_would_change_nothing_is_not_given(sandbox, doctor):
    server = sandbox.server("lazyfree-lazy-user-del yes", "slowlog-log-slower-than 0")
    server.call("DEL", "key")
    assert remedis("slowlog", "--url", server.url, "--json").findings["slow-del"]["remedy"] == ""


@pytest.mark.any_server
def test_a_step_with_a_condition_keeps_its_digest(server, tmp_path):
    (tmp_path / "book.yml").write_text("[{hosts: all, tasks: [{doctor: {sample_for: 10ms}, failed_when: false}]}]")
    assert "Do first: " in remedis("play", tmp_path / "book.yml", "--url", server.url).out


@pytest.mark.any_server
def test_a_state_folder_that_cannot_be_written_costs_only_the_record(server, doctor):
    outcome = doctor([server], "--state-dir", os.devnull + "/state")
    assert outcome.code == 0
    assert "not-recorded" in outcome.findings


@pytest.mark.any_server
def test_the_remedy_of_a_large_buffer_closes_no_other_client_after_a_restart(sandbox, doctor):
    (server,) = INCIDENTS["client-buffer"](sandbox)
    finding = doctor([server]).findings["client-buffer"]
    server.restart()
    held = [client(server) for _ in range(int(finding["subject"].split()[1]))]
    ids = [connection.client_id() for connection in held]
    follow(finding)
    assert [connection.client_id() for connection in held] == ids


@pytest.mark.any_server
def test_a_cause_is_resolved_only_once_its_group_has_been_examined(cluster, doctor, monkeypatch):
    def cut_off(_):
        raise TransientError("connection lost")

    cluster[1].call("CLUSTER", "SETSLOT", 7, "IMPORTING", cluster[0].call("CLUSTER", "MYID"))
    with webhook() as (url, posts):
        doctor(cluster, "--sample-for", "10ms", "--notify", url)
        with monkeypatch.context() as patch:
            patch.setattr("remedis.operations.diagnose.doctor.groups.look", cut_off)
            doctor(cluster, "--sample-for", "10ms", "--notify", url)
        assert not any("Resolved: open-slots" in post["message"] for post in posts)
        cluster[1].call("CLUSTER", "SETSLOT", 7, "STABLE")
        doctor(cluster, "--sample-for", "10ms", "--notify", url)
    assert "Resolved: open-slots" in posts[-1]["message"]
