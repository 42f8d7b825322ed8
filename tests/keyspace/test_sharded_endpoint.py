"""An endpoint that poses as one server and refuses keys of two slots, as a sharded one of Redis Cloud does.

The mock is a cluster node that has every slot, behind a proxy that hides that it is in a cluster.
"""

import pytest

from remedis.sandbox.incidents import fill
from tests.support.cleanup import NO_SCRIPTS, run
from tests.support.proxy import Proxy
from tests.support.servers import client, snapshot

pytestmark = pytest.mark.any_server


@pytest.fixture(params=[(), (NO_SCRIPTS,)], ids=["scripts", "no scripts"])
def node(request, sandbox):
    (node,) = sandbox.cluster(*request.param, primaries=1)
    return node


@pytest.fixture
def endpoint(node):
    with Proxy(node) as endpoint:
        endpoint.rewrite(b"_mode:cluster", b"_mode:sharded")
        yield endpoint


def test_each_clean_up_works_and_is_undone(node, endpoint, tmp_path):
    for command, key in (("SADD", "set"), ("HSET", "hash"), ("RPUSH", "list")):
        node.call(command, key, *(f"m{number}" for number in range(600)))
    node.client.pipeline([("SET", f"item:m{number}", 1) for number in range(40)])
    db = client(node)
    before = snapshot(db)
    for number, (task, *flags) in enumerate(
        [
            ("delete", "--match", "*"),
            ("delete", "--match", "*", "--no-ttl"),
            ("trim", "--key", "list", "--keep-last", 5),
            ("trim", "--key", "set", "--key", "hash", "--drop-missing", "item:*"),
            ("expire", "--match", "*", "--ttl", "1h"),
        ]
    ):
        archive = ["--archive", tmp_path / str(number)] * (task != "expire")
        outcome = run(task, endpoint, *flags, *archive, "--duty", 100)
        assert outcome.code == 0, outcome.text
        assert snapshot(db) != before
        undone = run("undo", endpoint, outcome.json["run"], "--duty", 100)
        assert undone.code == 0, undone.text
        assert snapshot(db) == before


def test_a_big_key_can_be_the_first_that_is_copied_there(server, db, node, endpoint):
    fill(server, ("RPUSH", b"big"), 5000, lambda number: (b"%100d" % number,))
    outcome = run("copy", server, "--key", "big", "--to", endpoint.url, "--duty", 100)
    assert outcome.code == 0, outcome.text
    assert snapshot(client(node)) == snapshot(db)


def test_a_hash_is_split(node, endpoint):
    fill(node, ("HSET", b"users"), 50, lambda number: (number, number))
    for phase in (["copy", "--into", "user:*", "--layout", "string"], ["verify"], ["cutover"]):
        outcome = run("split", endpoint, "--key", "users", "--quiet-for", "1ms", "--phase", *phase)
        assert outcome.code == 0, outcome.text
    assert client(node).get("user:49") == b"49"
    assert not client(node).exists("users")
