"""bigkeys against its earlier reports."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from remedis.sandbox.incidents import load_small_keys
from remedis.sandbox.paged import load_with_ttl
from tests.support.cli import remedis
from tests.support.webhook import webhook

pytestmark = pytest.mark.any_server
MB = 2**20


@pytest.fixture
def bigkeys(server, tmp_path):
    (tmp_path / "owners.txt").write_text("promo:* marketing\nimage:* media\nimage:7 legal\n")
    return lambda *flags: remedis("bigkeys", "--url", server.url, "--owners", tmp_path / "owners.txt", *flags)


@pytest.fixture
def let_days_pass(state_dir):
    def shift(days):
        with closing(sqlite3.connect(state_dir / "bigkeys.sqlite")) as database, database:
            database.execute("UPDATE series SET taken = taken - ?", [days * 86_400])

    return shift


@pytest.fixture
def grown(server, bigkeys, let_days_pass):
    """Reports of 10, 5 and 2 days ago, with 1, 2 and 3 MB in one family, which has 4 now."""
    for number, days in enumerate((5, 3, 2)):
        server.call("SET", f"promo:{number}", b"x" * (MB - 100))
        bigkeys()
        let_days_pass(days)
    server.call("SET", "promo:3", b"x" * (MB - 100))


@pytest.mark.parametrize(("flags", "megabytes"), [([], 1), (["--since", "7d"], 2), (["--since", "30d"], 3)])
def test_growth_is_against_the_oldest_report_within_the_time(grown, bigkeys, flags, megabytes):
    tables = bigkeys("--json", *flags).json["tables"]
    assert tables["families"][0]["growth"] == pytest.approx(megabytes * MB, rel=0.3)
    assert tables["owners"][0]["growth"] == tables["families"][0]["growth"]


def test_it_says_when_it_has_no_report_in_that_time(grown, bigkeys):
    assert "needs an earlier report within 1d" in bigkeys("--since", "1d").out


def test_the_day_that_memory_is_full_is_forecast_and_posted(grown, bigkeys, server, db):
    load_with_ttl(server, "session:", 100, 10, 7200)
    db.config_set("maxmemory", db.info("memory")["used_memory"] + 40 * MB)
    with webhook() as (url, posts):
        (row,) = bigkeys("--since", "7d", "--json", "--notify", url).json["tables"]["forecast"]
    assert row["days_left"] == pytest.approx(100, rel=0.3)
    expected = datetime.now(UTC) + timedelta(days=row["days_left"])
    assert abs(datetime.fromisoformat(row["full_on"]).replace(tzinfo=UTC) - expected) < timedelta(days=1.1)
    for words in (f"is full on {row['full_on']}", "5d ago", "marketing: ", "TTLs of about 2h"):
        assert words in posts[0]["message"]


def test_owners_sum_all_keys_and_a_big_key_goes_by_its_own_name(server, bigkeys):
    load_small_keys(server, 300, b"promo:%d")
    load_small_keys(server, 20, b"other:%d")
    for number in (5, 6, 7):
        server.call("SETRANGE", f"image:{number}", 2 * MB, "x")
    tables = bigkeys("--json").json["tables"]
    keys = {row["owner"]: row["keys"] for row in tables["owners"]}
    assert keys == {"marketing": 300, "(no owner)": 20, "media": 2, "legal": 1}
    assert sum(row["size"] for row in tables["owners"]) == sum(row["size"] for row in tables["families"])


def test_each_family_has_its_ttls(server, bigkeys):
    load_with_ttl(server, "session:", 150, 10, 1000, 10)
    load_small_keys(server, 20, b"user:%d")
    families = {row["family"]: row for row in bigkeys("--json").json["tables"]["families"]}
    assert families["session:*"]["median_ttl"] == pytest.approx(1740, abs=120)
    assert families["session:*"]["longest_ttl"] == pytest.approx(2490, abs=120)
    assert families["user:*"]["median_ttl"] is None


def test_a_report_has_the_answer_first_and_no_recap(sandbox, server):
    server.call("SETRANGE", "image:1", 6 * MB, "x")
    inventory = sandbox.inventory(cache=[server, sandbox.replica(server)])
    said = remedis("bigkeys", "-i", inventory).out
    assert said.strip().splitlines()[1].startswith("0 critical and 1 warning among 1 key")
    assert not any(word in said for word in ("skipped", "RECAP"))
