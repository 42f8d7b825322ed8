"""A plan cannot write, to a server or to a file."""

from typing import ClassVar

import pytest

import remedis
from tests.support.proxy import Proxy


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
    assert result.status == "failed"
    assert db.dbsize() == 0
    assert server.config_file.exists()


class Asking(remedis.Operation):
    scope: ClassVar = remedis.Scope.SERVER
    impact: ClassVar = remedis.Impact.REPORTS

    words: list[str]

    def plan(self, context):
        context.server.call(*self.words)
        yield remedis.Progress("asked")


@pytest.mark.parametrize(
    "words", ["ACL LOG", "slowlog len", "Client GetName", "zrevrangebylex key + -", "SUBSTR key 0 1"]
)
def test_a_plan_may_send_any_read_in_any_letter_case(server, words):
    assert remedis.run(Asking(words=words.split()), url=server.url).exit_code == 0


@pytest.mark.parametrize("words", ["ACL LOG RESET", "slowlog reset", "set key 1"])
def test_a_write_in_a_plan_is_named_as_the_tasks_mistake(server, words):
    (result,) = remedis.run(Asking(words=words.split()), url=server.url).results
    assert result.message.startswith(
        f"the task's plan sent {words.split()[0].upper()}, which is not known to only read"
    )


@pytest.mark.any_server
def test_a_task_on_each_server_gets_its_work_again_after_a_lost_reply(server, db):
    class Tune(remedis.Operation):
        scope = remedis.Scope.SERVER
        impact = remedis.Impact.CHANGES

        def plan(self, context):
            yield remedis.Step("hz")

        def apply(self, work, context):
            context.server.call("CONFIG", "SET", work, 33)
            yield remedis.Change(work, 10, 33)

    with Proxy(server) as proxy:
        cut = proxy.cut_before("SET")
        report = remedis.run(Tune(), url=proxy.url)
    assert cut.fired == 1
    assert report.exit_code == 0
    assert db.config_get("hz") == {"hz": "33"}
