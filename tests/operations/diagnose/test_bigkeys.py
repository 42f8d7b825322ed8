import csv
import os
import random
import re
import shlex
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remedis.core.globs import compile_glob
from remedis.core.text import parse_name, show
from remedis.output.treemap import tile
from remedis.sandbox.incidents import fill, load_small_keys
from remedis.sandbox.servers import wait_until
from remedis.toolkit.keys.families import MAX_FAMILIES, Families, family_of
from tests.support.cli import finish, remedis, start
from tests.support.proxy import Proxy
from tests.support.servers import calls, client, cluster_client
from tests.support.webhook import webhook

MB = 2**20
AWKWARD = [
    b"=cmd|' /C calc'!A0",
    b"<script>document.title='x'</script>",
    b"a\xff\n\x1b[31m",
    b'"quoted"',
    b"<!channel> $(id)",
]


@pytest.fixture
def bigkeys(server):
    return lambda *flags: remedis("bigkeys", "--url", server.url, "--json", *flags)


def table(outcome, name, by):
    return {row[by]: row for row in outcome.json["tables"][name]}


def test_keys_are_listed_by_bytes_from_every_database(bigkeys, server, db):
    load_small_keys(server, 3000)
    db.setrange("page", 6 * MB, "x")
    db.expire("page", 3600)
    fill(server, ("RPUSH", b"many"), 50_000, lambda number: (b"%030d" % number,))
    client(server, 7).rpush("few", *[b"x" * 4 * MB] * 3)
    outcome = bigkeys("--allow-touch")
    rows = outcome.json["tables"]["keys"]
    assert [(row["key"], row["db"], row["type"], row["elements"], row["severity"]) for row in rows] == [
        ("few", 7, "list", 3, "critical"),
        ("page", 0, "string", 6 * MB + 1, "warning" if rows[1]["size"] < 10 * MB else "critical"),
        ("many", 0, "list", 50_000, None),
    ]
    assert 3500 < rows[1]["ttl"] <= 3600
    assert outcome.code == 3
    assert bigkeys("--warn", "50mb", "--critical", "100mb").code == 0
    assert table(outcome, "families", "family")["session:*"]["keys"] == 3000


def test_a_key_that_is_replaced_during_the_scan_hides_no_other(server, db):
    db.rpush("queue", *[b"x" * MB] * 3)
    db.setrange("page", 20 * MB, "x")
    with Proxy(server) as proxy:
        replaced = proxy.before("LLEN", lambda: db.set("queue", 1))
        outcome = remedis("bigkeys", "--url", proxy.url, "--json", "--allow-touch")
    assert replaced.fired
    assert list(table(outcome, "keys", "key")) == ["page"]


@pytest.mark.parametrize("count", [3000, 60_000])
def test_uneven_collections_are_measured_closely(bigkeys, server, db, count):
    def element(number, heavy):
        return b"%d" % number + b"x" * (2000 if heavy else 0)

    fill(server, ("HSET", b"hash"), count, lambda n: (n, element(n, n % 25 == 0)))
    fill(server, ("SADD", b"set"), count, lambda n: (b"m" + element(n, n % 25 == 0),))
    fill(server, ("ZADD", b"zset"), count, lambda n: (n, element(n, n > count * 0.9)))
    fill(server, ("RPUSH", b"list"), count, lambda n: (element(n, n > count * 0.9),))
    rows = table(bigkeys("--min-size", "200kb", "--budget", "1ms", "--allow-touch"), "keys", "key")
    for key in ("hash", "set", "zset", "list"):
        assert rows[key]["size"] == pytest.approx(db.memory_usage(key, samples=0), rel=0.15), key


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
@pytest.mark.parametrize("task", [["bigkeys"], ["bigkeys", "--check"], ["doctor"]])
def test_a_scan_leaves_idle_times_alone(sandbox, policy, task):
    server = sandbox.server(f"maxmemory-policy {policy}")
    db = client(server)
    db.rpush("big", *[b"x" * 1000] * 6000)
    db.set("small", "text")
    for key in ("big", "small"):
        db.restore(key, 0, db.dump(key), replace=True, idletime=5000)
    assert "big" in remedis(*task, "--url", server.url, "--json").out.split('"')
    assert min(db.object("idletime", key) for key in ("big", "small")) >= 5000
    assert (
        remedis("bigkeys", "--url", server.url, "--json", "--allow-touch").json["tables"]["keys"][0]["elements"] == 6000
    )


@pytest.mark.parametrize("task", ["bigkeys", "doctor", "slowlog"])
def test_a_report_evicts_nothing_from_a_nearly_full_cache(sandbox, task):
    server = sandbox.server("maxmemory-policy allkeys-lru", "slowlog-log-slower-than 0", "slowlog-max-len 1000")
    db = client(server)
    fill(server, ("ZADD", b"uneven"), 20_000, lambda n: (n, b"%d" % n + b"x" * (200_000 if n >= 19_950 else 0)))
    server.client.pipeline([("EXISTS", *[b"x" * 200] * 32)] * 1000)
    db.config_set("slowlog-log-slower-than", 10**9)
    server.client.close()
    db.config_set("maxmemory", db.info("memory")["used_memory"] + MB)
    outcome = remedis(task, "--url", server.url, "--json", "--allow-touch")
    assert outcome.code in (0, 3)
    assert db.info("stats")["evicted_keys"] == 0
    assert db.exists("uneven") == 1
    assert ("slowlog-cut" in outcome.findings) == (task != "bigkeys")


def test_a_snapshot_leaves_no_dump_on_a_server_that_saves_none(sandbox):
    server = sandbox.server("repl-diskless-sync no")
    flags = ["bigkeys", "--url", server.url, "--snapshot", "--allow-fork"]
    refused = remedis(*flags)
    assert refused.code == 1
    assert "rdb-del-sync-files" in refused.text
    assert "sync" not in calls(server)
    server.call("CONFIG", "SET", "rdb-del-sync-files", "yes")
    assert remedis(*flags).code == 0
    wait_until(lambda: not (server.folder / "dump.rdb").exists(), "the dump is gone")


def test_a_snapshot_leaves_no_replica_in_sentinel(sandbox):
    server = sandbox.server("repl-diskless-sync yes", "repl-diskless-sync-delay 60")
    run = start("bigkeys", "--url", server.url, "--snapshot", "--allow-fork")
    wait_until(lambda: run.poll() is not None or "slave0" in server.client.info("replication"), "the dump is asked for")
    sentinel = sandbox.sentinel(server, "shop", replicas=0)
    run_id = server.client.about["run_id"].encode()
    wait_until(lambda: run_id in sentinel.call("SENTINEL", "MASTER", "shop"), "Sentinel has read INFO")
    server.call("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    outcome = finish(run)
    assert outcome.code == 0, outcome.text
    assert sentinel.call("SENTINEL", "SLAVES", "shop") == []


def test_accented_names_work_under_an_ascii_locale(server, db, tmp_path):
    db.set("café:1", 1)
    (owners := tmp_path / "owners.csv").write_text("café:*,équipe\n", encoding="utf-8")
    ascii_locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = ["--url", server.url, "--owners", owners, "--min-size", 0, "--json"]
    (row,) = finish(start("bigkeys", *flags, env=ascii_locale)).json["tables"]["keys"]
    assert row["key"] == "café:1"
    assert row["owner"] == "équipe"


def test_a_healthy_replica_does_the_work(sandbox, server, db):
    db.setrange("big", 2 * MB, "x")
    replica = sandbox.replica(server)
    outcome = remedis("bigkeys", "-i", sandbox.inventory(all=[server, replica]), "--json")
    assert [row["host"] for row in outcome.json["tables"]["keys"]] == [server.name]
    assert "scan" in calls(replica)
    assert "scan" not in calls(server)
    replica.stop()
    assert len(remedis("bigkeys", "--url", server.url, "--json").json["tables"]["keys"]) == 1


@pytest.mark.parametrize("how", [[], ["--snapshot"]])
def test_every_node_of_a_cluster_is_covered_once(sandbox, how):
    nodes = sandbox.cluster(replicas=1)
    everything = cluster_client(nodes)
    for number in range(12):
        everything.set(f"blob:{number}", b"x" * MB)
    for node in nodes[:3]:
        node.call("SET", b"{%s}" % node.call("RANDOMKEY"), 1)
        node.call("WAIT", 1, 5000)
    outcome = remedis("bigkeys", "--url", nodes[4].url, "--url", nodes[0].url, "--json", *how)
    assert sorted(row["key"] for row in outcome.json["tables"]["keys"]) == sorted(f"blob:{n}" for n in range(12))
    assert sum("read from" in result["message"] for result in outcome.json["results"]) == 3, outcome.text


@pytest.mark.parametrize("diskless", ["yes", "no"])
def test_a_snapshot_comes_from_a_replica_and_says_what_it_costs(sandbox, server, db, bigkeys, diskless, state_dir):
    db.rpush("big", *[b"x" * 1000] * 2000)
    refused = bigkeys("--snapshot")
    assert refused.code == 1
    assert "sync" not in calls(server)
    assert "--allow-fork" in refused.result["message"]
    replica = sandbox.replica(server, f"repl-diskless-sync {diskless}")
    assert bigkeys("--snapshot", "--check").code == 0
    assert "sync" not in calls(replica)
    outcome = bigkeys("--snapshot")
    assert table(outcome, "keys", "key")["big"]["elements"] == 2000
    assert ("its own disk" in outcome.findings["snapshot"]["message"]) == (diskless == "no")
    assert "sync" in calls(replica)
    assert "sync" not in calls(server)
    assert sum(path.stat().st_size for path in state_dir.iterdir()) < MB


def test_families_show_their_ttls_owners_and_growth(bigkeys, server, db, tmp_path):
    server.client.pipeline([("SET", b"user:profile:%d" % n, 1, *("EX", 999) * (n % 4 > 0)) for n in range(400)])
    server.client.pipeline([("SET", b"token:" + random.randbytes(16).hex().encode() + b"1", 1) for _ in range(300)])
    db.rpush("queue", *[b"x" * 1000] * 2000)
    (owners := tmp_path / "owners.txt").write_text("* platform\nuser:*  Accounts team  # since May\n")
    first = bigkeys("--owners", owners)
    families = table(first, "families", "family")
    assert {name: (row["keys"], row["without_ttl"], row["owner"]) for name, row in families.items()} == {
        "user:profile:*": (400, 25, "Accounts team"),
        "token:*": (300, 100, "platform"),
        "queue": (1, 100, "platform"),
    }
    assert table(first, "keys", "key")["queue"]["growth"] is None
    db.rpush("queue", *[b"x" * 1000] * 1000)
    second = bigkeys()
    assert table(second, "keys", "key")["queue"]["growth"] == pytest.approx(MB, rel=0.1)
    assert table(second, "families", "family")["token:*"]["growth"] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("owners", "\ufeff# who\r\n\r\npromo:*\tsales\r\n"),
        ("owners.txt", "promo:*: sales\n"),
        ("owners.txt", '"promo:*" = sales\n'),
        ("owners.csv", 'Pattern;Team\r\n"promo:*";sales\r\n;\r\n'),
        ("owners.csv", "Who owns what,,\nExported 2025-01-02,by,ops\n\npattern,,team\npromo:*,,sales\n"),
        ("owners.csv", ",team,pattern,\n,sales,promo:*,\n"),
        ("owners.csv", "```csv\npromo:*,,sales\n```\n"),
        ("owners.txt", ",promo:*,,sales,\n"),
        ("owners.yml", "promo:*: sales\n"),
        ("owners.yml", "sales:\n  - promo:*\n"),
    ],
)
def test_an_owners_file_is_read_as_people_write_it(bigkeys, db, tmp_path, name, content):
    db.set("promo:1", 1)
    (tmp_path / name).write_text(content, newline="")
    assert bigkeys("--owners", tmp_path / name, "--min-size", 0).json["tables"]["keys"][0]["owner"] == "sales"


@pytest.mark.parametrize("content", ["promo:*\n", "promo:* a\npromo:* b\n", "team,pattern\n", ""])
def test_a_bad_owners_file_is_refused_with_its_place(bigkeys, tmp_path, content):
    (tmp_path / "owners").write_text(content)
    outcome = bigkeys("--owners", tmp_path / "owners")
    assert outcome.code == 2
    assert str(tmp_path / "owners") in outcome.err


def test_any_name_stays_text_and_its_remedy_can_be_pasted(bigkeys, server, db, tmp_path, monkeypatch):
    for key in AWKWARD:
        db.set(key, b"x" * 2 * MB)
    with webhook() as (url, posts):
        outcome = bigkeys("--csv", tmp_path / "keys.csv", "--html", tmp_path / "page.html", "--notify", url)
    header, *rows = csv.reader((tmp_path / "keys.csv").read_text().splitlines())
    assert (
        ",".join(header)
        == "database,type,key,size_in_bytes,encoding,num_elements,len_largest_element,expiry,host,owner"
    )
    assert sorted(parse_name(row[2]) for row in rows) == sorted(AWKWARD)
    assert not any(cell.startswith("=") for row in rows for cell in row)
    assert "<script>document" not in (tmp_path / "page.html").read_text()
    assert "<" not in posts[0]["message"]
    assert "channel" in posts[0]["message"]
    assert "\x1b" not in remedis("bigkeys", "--url", server.url).out
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REDISCLI_AUTH", server.password)
    for row in outcome.json["tables"]["keys"]:
        words = [word for word in shlex.split(row["remedy"])[1:] if word != "--check"]
        assert remedis(*words, "--yes").code == 0
    assert db.dbsize() == 0


def test_a_failed_notification_fails_the_run_and_keeps_the_files(bigkeys, db, tmp_path):
    db.set("key", 1)
    with webhook(status=500) as (url, _):
        outcome = bigkeys("--csv", tmp_path / "keys.csv", "--notify", url)
    assert outcome.code == 1
    assert (tmp_path / "keys.csv").exists()
    assert "t0ken" not in outcome.text
    assert bigkeys("--notify", "nonsense://x").code == 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_draws_its_treemap_and_sorts_in_a_browser(bigkeys, db, tmp_path):
    for key, megabytes, elements in (("b", 3, 1), ("a", 2, 300), (AWKWARD[1], 1, 20)):
        db.rpush(key, *[b"x" * (megabytes * MB // elements)] * elements)
    bigkeys("--html", page := tmp_path / "page.html")
    script = """<script>
        [...document.querySelectorAll("#keys th")].find(th => th.textContent == "elements").click();
        const whole = treemap.offsetWidth * treemap.offsetHeight;
        const covered = [...treemap.children].reduce((sum, box) => sum + box.offsetWidth * box.offsetHeight, 0);
        document.body.textContent = `covered=${Math.round(covered / whole * 20) * 5} ` +
            `title=${document.title.length > 1} ` +
            [...document.querySelectorAll("#keys tbody td:first-child")].map(td => td.dataset.sort[0]).join("");
    </script>"""
    page.write_text(page.read_text().replace("</body>", script))
    quiet = [f"--disable-{what}" for what in ("gpu", "quic", "background-networking", "component-update", "sync")]
    command = ["chromium", "--headless", "--no-first-run", *quiet, *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert re.search(r"<body>(.*)", dom)[1].startswith("covered=100 title=true a&lt;b")


class TestProperties:
    @given(st.binary(max_size=40) | st.text("ab1:-*[\\", max_size=300).map(str.encode))
    def test_a_key_belongs_to_its_family_and_reads_back_from_its_text(self, key):
        assert compile_glob(family_of(key)).fullmatch(key)
        assert parse_name(show(key)) == key
        assert show(key).isprintable()

    def test_families_are_bounded_and_lose_no_bytes(self):
        chance, families = random.Random(1), Families()

        def word():
            return bytes(chance.choices(b"ghijklmnopqrstuvwxyz", k=9))

        for _ in range(15):
            families.add(
                [b"user:%s:cart" % word() for _ in range(1000)] + [word() for _ in range(1000)], [10] * 2000, []
            )
        largest = dict(families.largest())
        assert len(largest) <= MAX_FAMILIES
        assert largest[b"user:*:cart"].keys == 15_000
        assert sum(family.size for family in largest.values()) == 300_000

    @given(st.lists(st.integers(1, 10**6), min_size=1, max_size=30))
    def test_a_tile_has_its_share_of_the_treemap(self, sizes):
        sizes.sort(reverse=True)
        for size, box in zip(sizes, tile(sizes, 2.8), strict=True):
            assert box.width * box.height / 100**2 == pytest.approx(size / sum(sizes))
            assert max(box.left + box.width, box.top + box.height) < 100.01


def test_a_dead_cluster_node_is_one_result_and_the_others_are_scanned(sandbox):
    nodes = sandbox.cluster("cluster-node-timeout 60000")
    nodes[2].stop()
    outcome = remedis("bigkeys", "-i", sandbox.inventory(all=nodes), "--json")
    assert [result["status"] for result in outcome.json["results"]] == ["ok", "ok", "unreachable"]
