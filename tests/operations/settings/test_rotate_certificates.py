"""Renewed certificates: doctor sees the one in use, and `rotate --certificates` loads the file."""

import shlex
import shutil
import ssl

import pytest

from remedis.sandbox.certificates import PracticeAuthority
from remedis.sandbox.reported import INCIDENTS
from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.servers import client
from tests.support.tls import _has_tls


@pytest.fixture(autouse=True)
def needs_tls(sandbox):
    if not _has_tls(sandbox.program):
        pytest.skip("this server was built without TLS")


def served(port):
    return ssl.get_server_certificate(("127.0.0.1", port), timeout=30)


def test_doctors_remedy_loads_the_renewed_file(sandbox, monkeypatch):
    def findings():
        return remedis("doctor", "--json", "--sample-for", "10ms").findings

    (server,) = INCIDENTS["cert-expiring"](sandbox)
    monkeypatch.setenv("REMEDIS_INVENTORY", str(sandbox.inventory(True, shop=[server])))
    finding, port = findings()["cert-expiring"], server.variables["redis_port"]
    assert "runs out in 5d" in finding["message"]
    assert "but not loaded" in finding["message"]
    words, old = [*shlex.split(finding["remedy"])[1:], "--json"], served(port)
    planned = remedis(*words, "--check").result["changes"]
    assert served(port) == old
    assert remedis(*words, "--yes").result["changes"] == planned
    assert served(port) == (sandbox.folder / "shop.crt").read_text() != old
    assert remedis(*words, "--yes").result["status"] == "ok"
    assert "cert-expiring" not in findings()


@pytest.mark.any_server
def test_a_bad_file_stops_the_run_at_its_server(sandbox):
    authority, servers = PracticeAuthority(sandbox.folder / "ca.crt"), []
    files = [sandbox.folder / f"{name}.crt" for name in "abc"]
    for file in files:
        authority.issue(file, days_left=5)
        servers.append(server := sandbox.server(*authority.settings(file, port := sandbox.free_port()), name=file.stem))
        server.variables |= {"redis_port": port, "redis_tls": True, "redis_tls_ca": authority.path}
        authority.issue(file, days_left=80)

    def fault(file_access=True):
        outcome = remedis(
            "rotate", "--certificates", "-i", sandbox.inventory(file_access, x=servers), "--yes", "--json"
        )
        loaded = [
            served(each.variables["redis_port"]) == file.read_text() for each, file in zip(servers, files, strict=True)
        ]
        assert outcome.code == 1, outcome.text
        assert loaded == [True, False, False]
        return outcome.results["b"]["message"]

    authority.issue(files[1], days_left=-1)
    assert "ran out on" in fault()
    authority.issue(files[1], days_left=100)
    assert "is not valid before" in fault()
    authority.issue(files[1], days_left=80, address="127.0.0.2")
    assert "lacks the name 127.0.0.1" in fault()
    PracticeAuthority(sandbox.folder / "other.crt").issue(files[1], days_left=80)
    assert "is not signed by a CA in redis_tls_ca" in fault()
    shutil.copy(files[0], files[1])
    assert ("does not belong to the key" if shutil.which("openssl") else "refuses its TLS files") in fault()
    assert "refuses its TLS files" in fault(file_access=False)
    files[1].write_text("half a file")
    assert "holds no certificate" in fault()


@pytest.mark.any_server
def test_a_certificate_that_has_run_out_is_cured_through_the_plain_port(sandbox):
    authority, file = PracticeAuthority(sandbox.folder / "ca.crt"), sandbox.folder / "shop.crt"
    authority.issue(file, days_left=-1)
    server = sandbox.server(*authority.settings(file, port := sandbox.free_port()))
    findings = remedis("doctor", "--url", server.url, "--json", "--sample-for", "10ms").findings
    assert findings["cert-expiring"]["severity"] == "critical"
    words = ["rotate", "--certificates", "--url", server.url, "--yes", "--json"]
    assert "ran out on" in remedis(*words).result["message"]
    authority.issue(file, days_left=80)
    assert remedis(*words).result["status"] == "changed"
    assert served(port) == file.read_text()


@pytest.mark.any_server
@pytest.mark.parametrize("fault", ["ran out", "another CA", None])
def test_a_replica_can_connect_again_with_the_client_certificate_that_it_is_left_with(sandbox, fault):
    authority = PracticeAuthority(sandbox.folder / "ca.crt")
    own, as_client = sandbox.folder / "shop.crt", sandbox.folder / "link.crt"
    authority.issue(own, days_left=80)
    authority.issue(as_client, days_left=5)
    primary = sandbox.server(*authority.settings(own, port := sandbox.free_port()), "tls-auth-clients optional")
    replica = sandbox.server(
        *authority.settings(own, sandbox.free_port()),
        f"tls-client-cert-file {as_client}",
        f"tls-client-key-file {as_client.with_suffix('.key')}",
        "tls-replication yes",
    )
    signer = PracticeAuthority(sandbox.folder / "other.crt") if fault == "another CA" else authority
    signer.issue(as_client, days_left=-1 if fault == "ran out" else 80)
    outcome = remedis("rotate", "--certificates", "-i", sandbox.inventory(True, x=[replica]), "--yes", "--json")
    replica.call("CONFIG", "SET", "masterauth", primary.password)
    replica.call("REPLICAOF", "127.0.0.1", port)
    wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "the replica is linked")
    assert outcome.code == (1 if fault else 0)


@pytest.mark.any_server
def test_a_server_that_hides_config_is_not_taken_for_one_without_tls(sandbox):
    authority, file = PracticeAuthority(sandbox.folder / "ca.crt"), sandbox.folder / "a.crt"
    authority.issue(file, days_left=5)
    server = sandbox.server(*authority.settings(file, sandbox.free_port()), 'rename-command CONFIG ""')
    outcome = remedis("rotate", "--certificates", "--url", server.url, "--yes", "--json")
    assert outcome.code == 1, outcome.text
    assert "hides CONFIG" in outcome.result["message"]


@pytest.mark.any_server
def test_a_server_without_tls_has_no_certificate_to_load(sandbox):
    outcome = remedis("rotate", "--certificates", "--url", sandbox.server().url, "--yes", "--json")
    assert outcome.code == 0, outcome.text
