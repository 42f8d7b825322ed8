"""Giving memory back."""

import pytest

from remedis.operations.cleanup.reclaim.patience import DefragWork, Patience
from remedis.sandbox.incidents import fragment
from remedis.sandbox.servers import wait_until
from remedis.toolkit.keys.allocator import Footprint
from tests.support.cleanup import launch, run
from tests.support.cli import remedis


@pytest.fixture
def fragmented(server, db):
    if not db.info("memory")["mem_allocator"].startswith("jemalloc"):
        pytest.skip("needs jemalloc")
    fragment(server, 250_000)
    return db.config_get("*")


@pytest.mark.slow
def test_the_process_shrinks_and_every_setting_is_back(server, db, fragmented):
    before = db.info("memory")["used_memory_rss"]
    result = run("reclaim", server).result
    if "cannot-defragment" in str(result["findings"]):
        pytest.skip("needs the server's own jemalloc")
    assert result["counts"]["process_after"] == pytest.approx(db.info("memory")["used_memory_rss"], rel=0.1)
    assert result["counts"]["process_after"] < before / 2
    assert db.config_get("*") == fragmented
    assert db.dbsize() == 50_000
    assert run("reclaim", server).result["status"] == "ok"


@pytest.mark.slow
def test_after_a_kill_the_next_run_puts_the_settings_back(server, db, fragmented):
    process = launch("reclaim", server, "--duty", 1)
    wait_until(lambda: db.config_get("active-defrag-cycle-max")["active-defrag-cycle-max"] == "1", "it has begun")
    process.kill()
    process.communicate()
    assert db.config_get("*") != fragmented
    wait_until(lambda: not db.pubsub_channels(), "its lock is gone")
    assert run("reclaim", server).code == 0
    assert db.config_get("*") == fragmented


def test_scripts_go_only_when_confirmed(server, db):
    digest = db.script_load("return 1")
    assert remedis("reclaim", "--url", server.url).code == 0
    assert db.script_exists(digest) == [True]
    assert remedis("reclaim", "--url", server.url, "--scripts").code == 2
    assert run("reclaim", server, "--scripts").result["counts"]["scripts"] == 1
    assert db.script_exists(digest) == [False]


@pytest.mark.parametrize(
    ("each_second", "seconds"),
    [
        pytest.param(DefragWork(0, 0, 0), 3, id="it stands still"),
        pytest.param(DefragWork(50_000, 150_000, 0), 40, id="two slow passes over the keys"),
        pytest.param(DefragWork(10**6, 3 * 10**6, 0), 3, id="quick passes that move nothing"),
        pytest.param(DefragWork(10**6, 10**6, 500), 20, id="it moves data in vain"),
    ],
)
def test_without_a_gain_it_waits_for_as_long_as_the_server_has_work(each_second, seconds):
    before = Footprint.of({"used_memory": "320000000", "allocator_frag_bytes": "700000000"})
    patience, waited = Patience(before, 10**6, DefragWork(0, 0, 0)), 0
    while patience.lasts:
        waited += 1
        patience.note(before.fragmented, DefragWork(*(waited * number for number in each_second)), 1)
    assert waited == seconds
