"""A plan cannot write, to a server or to a file."""

import pytest

import remedis


@pytest.mark.parametrize(
    "write",
    [
        lambda context: context.server.call("SET", b"key", 1),
        lambda context: context.keyspace.each(("INCR",), [b"key"]),
        lambda context: context.keyspace.call("EVAL", "return redis.call('SET', KEYS[1], 1)", 1, b"key"),
        lambda context: context.keyspace.primaries[0].wire().send(b"SET key 1\r\n"),
        lambda context: context.machine.remove(context.server.about["config_file"]),
    ],
    ids=["server", "keyspace", "script", "raw", "file"],
)
def test_a_plan_that_writes_fails_its_host(write, sandbox, server, db):
    class Careless(remedis.Operation):
        scope = remedis.Scope.KEYSPACE
        impact = remedis.Impact.CHANGES

        def plan(self, context):
            write(context)
            yield remedis.Progress("written")

    (result,) = remedis.run(Careless(), inventory=sandbox.inventory(file_access=True, all=[server])).results
    assert (result.status, db.dbsize(), server.config_file.exists()) == ("failed", 0, True)
