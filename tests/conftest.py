import os
import zlib

import pytest
from hypothesis import HealthCheck, settings

from remedis.core.secrets import forget_secrets
from remedis.sandbox.servers import Sandbox
from tests.support.servers import client

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def state_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("REMEDIS_STATE_DIR", str(tmp_path / "state"))
    for name in ("REDISCLI_AUTH", "REMEDIS_INVENTORY", "REMEDIS_NOTIFY", *(n for n in os.environ if "ANSIBLE_" in n)):
        monkeypatch.delenv(name, raising=False)
    forget_secrets()
    return tmp_path / "state"


@pytest.fixture
def sandbox():
    """Every server has a password, so that every task is tested as a password user."""
    with Sandbox(password="s3cret-Pw") as sandbox:
        yield sandbox


@pytest.fixture
def server(sandbox):
    return sandbox.server()


@pytest.fixture
def db(server):
    return client(server)


@pytest.fixture
def cluster(sandbox):
    return sandbox.cluster()


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", help="run one share of the tests, such as 2/4, which is always the same")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    share, shares = map(int, config.getoption("share").split("/"))
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % shares == share - 1]
    for item in items:
        if "sandbox" not in item.fixturenames and not item.get_closest_marker("needs_server"):
            item.add_marker(pytest.mark.no_server)


@pytest.fixture(autouse=True)
def no_server_means_none(request, monkeypatch):
    """A test that starts a server without saying so fails, and is not quietly left out of the matrix."""
    if request.node.get_closest_marker("no_server"):
        monkeypatch.setenv("REMEDIS_SERVER", "this test is marked no_server")
