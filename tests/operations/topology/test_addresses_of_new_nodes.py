"""`add-node` tells the nodes where to meet, also behind an SSH alias and where they have two ports."""

import pytest

from remedis.keyspace.cluster import SLOTS, read_nodes
from remedis.sandbox.servers import HOST, wait_until
from tests.support.cli import remedis
from tests.support.sshd import home, sshd  # noqa: F401
from tests.support.tls import Authority

ALIAS = "box.invalid"
# No node times out on a busy machine. With much more, Valkey would be slow to reopen a link after two MEETs cross.
NODE = ("cluster-enabled yes", "cluster-node-timeout 60000")


def add_node(sandbox, nodes, *flags):
    return remedis("add-node", "-i", sandbox.inventory(x=nodes), *flags, "--yes", "--json")


def by_socket(sandbox, *lines):
    """A node whose machine has a name that does not resolve."""
    node = sandbox.server(*NODE, f"unixsocket {sandbox.folder}/socket", *lines)
    node.variables |= {"ansible_host": ALIAS, "ansible_connection": "local", "redis_socket": sandbox.folder / "socket"}
    return node


def test_a_cluster_is_created_through_a_tunnel_to_an_alias(sandbox, sshd, home):  # noqa: F811
    (home / ".ssh/config").write_text(f"Host {ALIAS}\n  HostName {HOST}\n")
    nodes = [sandbox.server(*NODE) for _ in range(2)]
    for node in nodes:
        node.variables |= {**sshd.variables, "ansible_host": ALIAS, "redis_host": HOST, "redis_tunnel": True}
    outcome = add_node(sandbox, nodes, "--create")
    assert outcome.code == 0, outcome.text
    assert len(read_nodes(nodes[0].client)) == 2


def test_a_name_that_does_not_resolve_gets_advice(sandbox):
    outcome = add_node(sandbox, [by_socket(sandbox)], "--create", "--check")
    assert outcome.code == 1, outcome.text
    assert "Set its cluster-announce-ip" in outcome.result["message"]


def test_a_node_that_announces_its_address_needs_no_name_that_resolves(sandbox):
    outcome = add_node(sandbox, [by_socket(sandbox, f"cluster-announce-ip {HOST}")], "--create", "--check")
    assert outcome.code == 0, outcome.text


@pytest.mark.parametrize("by_tls", [True, False], ids=["tls", "plain"])
def test_a_node_joins_a_lone_one_that_has_two_ports(sandbox, tmp_path, by_tls):
    authority = Authority(tmp_path / "tls")
    lone, new = nodes = [authority.serve(sandbox, *NODE, "tls-cluster yes", "tls-replication yes") for _ in range(2)]
    lone.call("CLUSTER", "ADDSLOTS", *range(SLOTS))
    wait_until(lambda: b"cluster_state:ok" in lone.call("CLUSTER", "INFO"), "it serves", 120)
    for node in nodes if by_tls else ():
        node.variables |= {**authority.variables, "redis_port": node.tls_port}
    outcome = add_node(sandbox, nodes, "--limit", new.name)
    assert outcome.code == 0, outcome.text
    assert len(read_nodes(lone.client)) == 2
