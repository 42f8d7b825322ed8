"""Giving memory back."""

import pytest

from remedis.sandbox.incidents import fragment
from remedis.sandbox.servers import wait_until
from tests.support.cleanup import launch, run
from tests.support.cli import remedis


@pytest.fixture
def fragmented(server, db):
    if not db.info("memory")["mem_allocator"].startswith("jemalloc"):
        pytest.skip("needs jemalloc")
    fragment(server, 250_000)
    return db.config_get("*")


def test_the_process_shrinks_and_every_setting_is_back(server, db, fragmented):
    before = db.info("memory")["used_memory_rss"]
    result = run("reclaim", server).result
    if "cannot-defragment" in str(result["findings"]):
        pytest.skip("needs the server's own jemalloc")
    assert result["counts"]["process_after"] == pytest.approx(db.info("memory")["used_memory_rss"], rel=0.1)
    assert result["counts"]["process_after"] < before / 2
    assert (db.config_get("*"), db.dbsize()) == (fragmented, 50_000)
    assert run("reclaim", server).result["status"] == "ok"


def test_after_a_kill_the_next_run_puts_the_settings_back(server, db, fragmented):
    process = launch("reclaim", server, "--duty", 1)
    wait_until(lambda: db.config_get("active-defrag-cycle-max")["active-defrag-cycle-max"] == "1", "it has begun")
    process.kill()
    process.communicate()
    assert db.config_get("*") != fragmented
    wait_until(lambda: not db.pubsub_channels(), "its lock is gone")
    assert (run("reclaim", server).code, db.config_get("*")) == (0, fragmented)


def test_scripts_go_only_when_confirmed(server, db):
    digest = db.script_load("return 1")
    assert (remedis("reclaim", "--url", server.url).code, db.script_exists(digest)) == (0, [True])
    assert remedis("reclaim", "--url", server.url, "--scripts").code == 2
    assert (run("reclaim", server, "--scripts").result["counts"]["scripts"], db.script_exists(digest)) == (1, [False])
