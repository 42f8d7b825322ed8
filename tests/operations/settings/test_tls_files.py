"""TLS files that would cut a server off: `rotate --certificates` and `restart` leave them unloaded."""

import shutil
from itertools import permutations

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from remedis.keyspace.cluster import SLOTS, read_nodes
from remedis.sandbox.certificates import PracticeAuthority
from remedis.sandbox.servers import wait_until
from tests.support.cli import remedis
from tests.support.fleets import Supervisor
from tests.support.servers import client
from tests.support.tls import _has_tls

TASKS = pytest.mark.parametrize("task", [("rotate", "--certificates"), ("restart",)], ids=lambda words: words[0])


class Pki:
    """An old CA and a new one. Each server has files of its own, and starts with only the old CA."""

    def __init__(self, sandbox):
        self.sandbox, self.folder = sandbox, sandbox.folder
        self.old, self.new = (PracticeAuthority(self.folder / f"{name}.crt") for name in ("old", "new"))
        self.old.issue(self.folder / "operator.crt", days_left=80)
        self.trust("operator", self.old, self.new)

    def trust(self, name, *authorities):
        (self.folder / f"{name}-ca.crt").write_text("".join(each.path.read_text() for each in authorities))

    def issue(self, name, authority, **options):
        authority.issue(self.folder / f"{name}.crt", days_left=80, **options)

    def lines(self, name, port):
        self.issue(name, self.old)
        self.trust(name, self.old)
        files = {"cert": f"{name}.crt", "key": f"{name}.key", "ca-cert": f"{name}-ca.crt"}
        return [f"tls-port {port}", *(f"tls-{kind}-file {self.folder / file}" for kind, file in files.items())]

    def server(self, name, *lines, by_tls=True):
        port = self.sandbox.free_port()
        server = self.sandbox.server(*self.lines(name, port), "save 3600 1", *lines, name=name)
        server.tls_port = port
        if by_tls:
            server.variables |= {
                "redis_port": port,
                "redis_tls": True,
                "redis_tls_ca": self.folder / "operator-ca.crt",
                "redis_tls_cert": self.folder / "operator.crt",
                "redis_tls_key": self.folder / "operator.key",
            }
        return server

    def pair(self):
        primary = self.server("a", "tls-replication yes")
        replica = self.server("b", "tls-replication yes", f"replicaof 127.0.0.1 {primary.tls_port}")
        wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "the replica is linked")
        return [primary, replica]

    def cluster(self):
        """Three primaries that speak TLS on their bus alone. The timeout is too long for one to be seen as failing."""
        lines = ["cluster-enabled yes", "tls-cluster yes", "tls-auth-clients no", "cluster-node-timeout 60000"]
        nodes = [self.server(name, *lines) for name in "abc"]
        for index, node in enumerate(nodes):
            node.call("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            node.call("CLUSTER", "ADDSLOTS", *range(SLOTS * index // 3, SLOTS * (index + 1) // 3))
        for node, other in permutations(nodes, 2):
            node.call("CLUSTER", "MEET", "127.0.0.1", other.tls_port)

        def has_settled(node):
            is_linked = [each.linked for each in read_nodes(node.client)] == [True] * 3
            return is_linked and b"cluster_state:ok" in node.call("CLUSTER", "INFO")

        wait_until(lambda: all(map(has_settled, nodes)), "the cluster is up", 120)
        return nodes

    def run(self, task, limit, servers, file_access=True):
        with Supervisor(servers) as supervisor:
            inventory = self.sandbox.inventory(file_access, x=servers)
            outcome = remedis(*task, "-i", inventory, "--limit", limit, "--yes", "--json")
        self.restarts = supervisor.restarts
        return outcome


@pytest.fixture
def pki(sandbox):
    if not _has_tls(sandbox.program):
        pytest.skip("this server was built without TLS")
    return Pki(sandbox)


@TASKS
def test_a_ca_file_that_would_shut_out_the_clients_is_refused(pki, task):
    server = pki.server("a")
    pki.trust("a", pki.new)
    outcome = pki.run(task, "a", [server])
    assert outcome.code == 1, outcome.text
    assert "has signed redis_tls_cert" in outcome.result["message"]
    assert remedis("hosts", "-i", pki.sandbox.inventory(x=[server])).code == 0


def test_without_file_access_a_ca_file_that_has_shut_out_the_clients_is_a_failure(pki):
    server = pki.server("a")
    pki.trust("a", pki.new)
    outcome = pki.run(("rotate", "--certificates"), "a", [server], file_access=False)
    assert outcome.code == 1, outcome.text
    assert "put the old ones back" in outcome.result["message"]


@TASKS
def test_a_certificate_that_the_primary_would_not_trust_is_refused(pki, task):
    servers = pki.pair()
    pki.trust("b", pki.old, pki.new)
    pki.issue("b", pki.new)
    outcome = pki.run(task, "b", servers)
    assert outcome.code == 1, outcome.text
    assert "a-ca.crt has signed" in outcome.result["message"]


@TASKS
def test_a_new_ca_that_both_ends_trust_is_loaded(pki, task):
    servers = pki.pair()
    for name in "ab":
        pki.trust(name, pki.old, pki.new)
    assert pki.run(("rotate", "--certificates"), "x", servers).code == 0
    pki.issue("b", pki.new)
    outcome = pki.run(task, "b", servers)
    assert outcome.code == 0, outcome.text


@TASKS
def test_a_certificate_that_another_node_of_the_cluster_would_not_trust_is_refused(pki, task):
    nodes = pki.cluster()
    pki.trust("b", pki.old, pki.new)
    pki.issue("b", pki.new)
    outcome = pki.run(task, "b", nodes)
    assert outcome.code == 1, outcome.text
    assert "a-ca.crt has signed" in outcome.result["message"]
    assert pki.restarts == []


def test_a_cluster_loads_renewed_certificates(pki):
    nodes = pki.cluster()
    for name in "abc":
        pki.issue(name, pki.old)
    outcome = pki.run(("rotate", "--certificates"), "x", nodes)
    assert outcome.code == 0, outcome.text
    assert outcome.text.count("serves a new certificate") == 3
    assert "links-not-checked" not in outcome.text


@TASKS
def test_a_peer_whose_files_cannot_be_read_gets_a_warning(pki, task):
    servers = pki.pair()
    (pki.folder / "a-ca.crt").unlink()
    outcome = pki.run((*task, "--check"), "b", servers)
    assert outcome.code == 0, outcome.text
    assert "not compared with those of a," in outcome.findings["links-not-checked"]["message"]


def test_a_node_that_is_down_gets_a_warning(pki):
    nodes = pki.cluster()
    nodes[0].stop()
    outcome = pki.run(("rotate", "--certificates"), "b", nodes)
    assert outcome.code == 0, outcome.text
    assert "a: it does not answer" in outcome.findings["links-not-checked"]["message"]


def test_a_certificate_that_a_sentinel_would_not_trust_is_refused(pki, sandbox):
    server = pki.server("a", "tls-replication yes")
    lines = [*pki.lines("watcher", port := sandbox.free_port()), "tls-replication yes"]
    lines += [f"sentinel monitor cache 127.0.0.1 {server.tls_port} 1", "sentinel down-after-milliseconds cache 60000"]
    lines += [f"sentinel auth-pass cache {server.password}"] if server.password else []
    sentinel = sandbox.server(*lines, name="watcher", arguments=["--sentinel"], start=False)
    sentinel.config_file.write_text(sentinel.config_file.read_text().replace('save ""\n', ""))
    sentinel.start()
    sentinel.variables |= {**server.variables, "redis_port": port, "redis_sentinel_master": "cache"}
    wait_until(lambda: client(sentinel).sentinel_master("cache")["runid"], "Sentinel has met the primary")
    pki.trust("a", pki.old, pki.new)
    pki.issue("a", pki.new)
    outcome = pki.run(("rotate", "--certificates"), "x", [server, sentinel])
    assert outcome.code == 1, outcome.text
    assert "watcher could not connect to it again" in outcome.results["a"]["message"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize("key", ["another", "damaged"])
def test_a_server_that_could_not_start_with_its_key_is_not_restarted(pki, key):
    server = pki.server("a")
    (pki.folder / "a.key").write_text((pki.folder / "operator.key").read_text() if key == "another" else "half a key")
    outcome = pki.run(("restart",), "a", [server])
    assert outcome.code == 1, outcome.text
    assert pki.restarts == []
    assert "a.key" in outcome.result["message"]


def test_a_dropped_name_and_another_issuer_get_warnings(pki):
    server = pki.server("a", "tls-auth-clients no", by_tls=False)
    pki.issue("a", pki.new, address="127.0.0.2")
    outcome = pki.run(("rotate", "--certificates"), "a", [server])
    assert "lacks 127.0.0.1" in outcome.findings["names-dropped"]["message"]
    assert "CN=new" in outcome.findings["new-issuer"]["message"]


def intermediate_of(root, path):
    """A CA that `root` has signed."""
    authority = PracticeAuthority(path)
    own, signer = (x509.load_pem_x509_certificate(each.path.read_bytes()) for each in (authority, root))
    dates = own.not_valid_before_utc, own.not_valid_after_utc
    builder = x509.CertificateBuilder(signer.subject, own.subject, own.public_key(), 1, *dates, list(own.extensions))
    path.write_bytes(builder.sign(root._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    return authority


@pytest.mark.parametrize("has_root", [False, True], ids=["without its root", "with its root"])
def test_an_intermediate_ca_is_trusted_only_with_its_root(pki, has_root):
    servers = pki.pair()
    intermediate = intermediate_of(pki.new, pki.folder / "intermediate.crt")
    pki.trust("operator", pki.old, pki.new, intermediate)
    for name in "ab":
        pki.trust(name, pki.old, intermediate, *[pki.new] * has_root)
        pki.issue(name, intermediate)
    outcome = pki.run(("rotate", "--certificates"), "x", servers)
    assert outcome.code == (0 if has_root else 1), outcome.text
    assert_links_again(servers[1])


def test_a_ca_that_has_run_out_is_not_trusted(pki):
    servers = pki.pair()
    lapsed = PracticeAuthority(pki.folder / "lapsed.crt")
    lapsed.issue(lapsed.path, days_left=-1)
    for name in "ab":
        pki.trust(name, pki.old, lapsed)
        pki.issue(name, lapsed)
    pki.trust("operator", pki.old, lapsed)
    outcome = pki.run(("rotate", "--certificates"), "x", servers)
    assert_links_again(servers[1])
    assert outcome.code == 1, outcome.text


def assert_links_again(replica):
    replica.call("CLIENT", "KILL", "TYPE", "master")
    wait_until(lambda: client(replica).info("replication")["master_link_status"] == "up", "the replica is linked")
