"""Someone empties the target while keys are written to it."""

import pytest

from remedis.sandbox.incidents import load_small_keys
from tests.support.cli import remedis
from tests.support.proxy import EVERY, Proxy
from tests.support.servers import client

pytestmark = pytest.mark.any_server


@pytest.mark.parametrize("task", ["copy", "restore"])
def test_a_flush_in_mid_run_fails_it(sandbox, server, task):
    load_small_keys(server, 3000)
    server.call("SAVE")
    target = sandbox.server()
    flushes = []

    def flush_once_it_has_keys():
        if not flushes and client(target).dbsize():
            flushes.append(client(target).flushall())

    with Proxy(target) as proxy:
        proxy.before("INFO", flush_once_it_has_keys, at=EVERY)
        sides = {
            "copy": ["--url", server.url, "--to", proxy.url, "--match", "*"],
            "restore": ["--url", proxy.url, "--rdb", server.folder / "dump.rdb"],
        }
        outcome = remedis(task, *sides[task], "--yes", "--json")
    assert flushes
    assert outcome.findings["flushed"]["severity"] == "critical"
    assert outcome.code == 1
