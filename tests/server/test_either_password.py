"""With redis_old_password, every task logs in wherever a rotation has got to."""

import pytest

from tests.support.cli import remedis
from tests.support.servers import client

pytestmark = pytest.mark.any_server
NEW = "n3w-Password"


def inventory(sandbox, servers, old=None):
    for server in servers:
        server.variables |= {"redis_password": NEW, "redis_old_password": old or sandbox.password}
    return sandbox.inventory(fleet=servers)


def test_slots_move_before_a_rotation_and_after_it(sandbox, cluster):
    client(cluster[2]).mset({f"{{a}}{number}": number for number in range(20)})
    words = ["rebalance", "-i", inventory(sandbox, cluster), "--method", "classic", "--yes", "--drain", "node-3"]
    before = remedis(*words)
    assert before.code == 0, before.text
    assert [client(node).acl_log() for node in cluster] == [[], [], []]
    for node in cluster:
        node.call("CONFIG", "SET", "requirepass", NEW)
        node.password = NEW
    holder, other = sorted(cluster[:2], key=lambda node: -client(node).dbsize())
    after = remedis(*words, "--drain", holder.name)
    assert after.code == 0, after.text
    assert client(other).dbsize() == 20


def test_neither_password_is_shown_when_both_are_wrong(sandbox, server):
    outcome = remedis("hosts", "-i", inventory(sandbox, [server], old="0ld-Password"))
    assert "takes neither redis_password nor redis_old_password" in " ".join(outcome.text.split())
    assert "-Password" not in outcome.text
