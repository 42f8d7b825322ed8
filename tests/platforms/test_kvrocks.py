import pytest
import redis

from remedis.sandbox.servers import HOST
from tests.support.cli import remedis

pytestmark = pytest.mark.platform

REFUSED = [
    *([task] for task in ("hosts", "doctor", "bigkeys", "timeline", "harden", "reclaim", "failover", "rebalance")),
    ["top", "--for", "10ms"],
    ["trim", "--key", "log", "--keep-last", 1],
    ["delete", "--match", "*", "--db", 1],
    ["delete", "--match", "*", "--check"],
    ["expire", "--key", "log", "--ttl", "1h"],
    ["split", "--key", "users", "--into", "user:*", "--layout", "string"],
    ["redis", "DBSIZE"],
    ["backup", "--into", "backups", "--allow-fork"],
]


@pytest.fixture
def port(sandbox, launch):
    port = sandbox.free_port()
    launch("kvrocks", "--bind", HOST, "--port", port, "--dir", sandbox.folder / "data", "--workers", 1, port=port)
    return port


def test_kvrocks_is_named_and_left_as_it_is(port, server, db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, kvrocks = f"redis://{HOST}:{port}", redis.Redis(HOST, port, protocol=2)
    kvrocks.rpush("log", 1, 2, 3)
    db.set("other", 1)
    settings = kvrocks.config_get("*")
    runs = [[*words, "--url", url] for words in REFUSED]
    runs += [
        ["copy", "--match", "*", "--url", one, "--to", other] for one, other in ((url, server.url), (server.url, url))
    ]
    for words in runs:
        outcome = remedis(*words, "--yes")
        assert outcome.code == 1, words
        assert f"{HOST}:{port} is Kvrocks 2.14." in outcome.text, words
        assert "4.0.0" not in outcome.text, words
    assert kvrocks.keys() == [b"log"]
    assert kvrocks.lrange("log", 0, -1) == [b"1", b"2", b"3"]
    assert kvrocks.ttl("log") == -1
    assert kvrocks.config_get("*") == settings
    assert db.keys() == [b"other"]


def test_slowlog_and_clients_report_on_kvrocks(port):
    url, kvrocks = f"redis://{HOST}:{port}", redis.Redis(HOST, port, protocol=2, client_name="shop")
    kvrocks.config_set("slowlog-log-slower-than", 0)
    kvrocks.lrange("orders", 0, -1)
    assert "LRANGE" in remedis("slowlog", "--url", url).out
    assert "shop" in remedis("clients", "--url", url).out
