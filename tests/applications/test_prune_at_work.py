"""Celery, RQ and django-redis fill a server, and `prune` runs while they work."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import ROOT, remedis, start
from tests.support.servers import client

JOBS = 300
POLICY = """
- delete: {match: "celery*"}  # which would take the queue too, but for redis_protect
- expire: {match: "rq:results:*", ttl: 1h}
- delete: {match: ":1:page:*", no_ttl: true, archive: pages.ndjson}
- delete: {match: ":1:session:*", exclude: ":1:session:admin:*", idle: 14d}
"""

pytestmark = pytest.mark.any_server


def produce(url):
    import celery
    import rq
    from django.conf import settings
    from django_redis.cache import RedisCache
    from redis import Redis

    if not settings.configured:
        settings.configure()
    cache, queue = RedisCache(url, {}), rq.Queue(connection=Redis.from_url(url))
    with celery.Celery(broker=url, set_as_current=False) as application:
        for number in range(JOBS):
            application.send_task("ship", [number])
            queue.enqueue("tests.applications.jobs.note", "rq", number, result_ttl=-1)
            cache.set(f"page:{number}", "<html>" * 100, timeout=None)
            cache.set(f"session:{number}", {"user": number}, timeout=None)
            assert cache.get(f"session:{number // 2}") == {"user": number // 2}


@pytest.mark.slow
def test_no_job_is_lost(server, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.yml").write_text(POLICY)
    (tmp_path / "hosts").write_text(
        f"shop redis_host=127.0.0.1 redis_port={server.port} redis_password={server.password} redis_protect=celery\n"
    )
    options = {"cwd": ROOT, "env": {**os.environ, "SHOP_REDIS": server.url}, "stdout": None, "stderr": None}
    workers = [
        start("-A", "tests.applications.jobs", "worker", "--pool=solo", program=("-m", "celery"), **options),
        start("worker", "-q", "--url", server.url, "-w", "rq.SimpleWorker", program=("-m", "rq.cli"), **options),
    ]
    pruned = [0, 0, 0, 0]

    def prune_and_see_if_all_are_done():
        done = [db.scard(f"done:{queue}") for queue in ("celery", "rq")] == [JOBS, JOBS]
        outcome = remedis("prune", "-i", "hosts", "--policy", "policy.yml", "--yes", "--json")
        assert outcome.code == 0, outcome.text
        pruned[:] = [
            before + row["keys"] for before, row in zip(pruned, outcome.result["tables"]["rules"], strict=True)
        ]
        return done

    try:
        with ThreadPoolExecutor() as pool:
            producer = pool.submit(produce, server.url)
            wait_until(prune_and_see_if_all_are_done, "every job has run", 100)
            producer.result()
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert min(pruned[:3]) >= JOBS - 1
    assert pruned[3] == 0
    assert len(list(client(server).scan_iter(":1:session:*", 1000))) == JOBS
