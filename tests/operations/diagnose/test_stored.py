"""The stored forms of counters, reports, posted problems and shortened TTLs stay readable."""

import pytest

from remedis.state.counters import readings_since
from remedis.state.folder import State
from remedis.state.posted import posted_to
from tests.support.cli import remedis
from tests.test_compatibility import run, stored  # noqa: F401

pytestmark = pytest.mark.any_server


def test_counters_open(stored, server, state_dir):  # noqa: F811
    stored("counters-1.sql", server)
    (reading,) = readings_since(State(state_dir), f"127.0.0.1:{server.port}", 0)
    assert reading.keys == 1


def test_posted_problems_open(stored, server, state_dir):  # noqa: F811
    stored("posted-1.sql", server)
    assert posted_to(State(state_dir), "json://chat")[f"127.0.0.1:{server.port}", "not-hardened"] == "warning"


def test_a_series_of_reports_gives_growth(stored, server, db):  # noqa: F811
    db.rpush("log", *[b"x" * 1000] * 100)
    stored("bigkeys-3.sql", server)
    (row,) = run(server, "bigkeys", "--min-size", 0).json["tables"]["keys"]
    assert 0 < row["size"] - row["growth"] < 1000


def test_a_shortened_ttl_is_put_back(stored, server, db):  # noqa: F811
    if not server.client.offers("pexpiretime"):
        pytest.skip("the sample has expiries to the millisecond, which this server cannot tell")
    db.set("a", 1, pxat=3526521803261)
    stored("history-2.sql", server)
    (past,) = remedis("history", "--json").result["tables"]["runs"]
    assert run(server, "undo", past["run"]).code == 0
    assert db.pexpiretime("a") == 4102444800000
