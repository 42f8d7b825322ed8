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


@pytest.mark.slow
def test_slots_move_before_the_nodes_have_the_new_password(sandbox, cluster):
    client(cluster[2]).mset({f"{{a}}{number}": number for number in range(20)})
    outcome = remedis(
        "rebalance", "-i", inventory(sandbox, cluster), "--method", "classic", "--yes", "--drain", "node-3"
    )
    assert outcome.code == 0, outcome.text
    assert sum(client(node).dbsize() for node in cluster[:2]) == 20
    assert [client(node).acl_log() for node in cluster] == [[], [], []]


def test_the_new_password_is_tried_once_the_old_is_gone(sandbox, server):
    server.call("CONFIG", "SET", "requirepass", NEW)
    assert remedis("hosts", "-i", inventory(sandbox, [server])).code == 0
    assert server.call("ACL", "LOG")[0][:2] == [b"count", 1]


def test_neither_password_is_shown_when_both_are_wrong(sandbox, server):
    outcome = remedis("hosts", "-i", inventory(sandbox, [server], old="0ld-Password"))
    assert "takes neither redis_password nor redis_old_password" in " ".join(outcome.text.split())
    assert "-Password" not in outcome.text
