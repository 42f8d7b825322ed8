"""`harden` with values that can cut clients off, or cost data."""

import pytest

from tests.support.cli import remedis

pytestmark = pytest.mark.any_server


def harden(server, setting, *flags):
    return remedis("harden", "--url", server.url, "--only", "--persist", "none", "--set", setting, "--json", *flags)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("replica-read-only=no", "takes writes"),
        ("maxmemory-policy=allkeys-lru", "evicts any key"),
        ("lua-time-limit=1", "BUSY"),
        ("repl-ping-replica-period=600", "cannot tell"),
    ],
)
def test_a_check_says_what_a_value_can_do(server, setting, said):
    assert said in harden(server, setting, "--check").findings["side-effect"]["message"]


@pytest.mark.parametrize("setting", ["hz=20", "maxmemory=1gb", "maxmemory-policy=volatile-lru"])
def test_a_harmless_value_gets_no_warning(server, setting):
    assert "side-effect" not in harden(server, setting).findings


def test_a_buffer_limit_without_its_unit_is_refused(server):
    outcome = harden(server, "client-output-buffer-limit=normal 256 64 60")
    assert outcome.code == 1
    assert server.client.setting("client-output-buffer-limit").startswith("normal 0 0 0")


def test_the_dir_of_a_server_with_an_aof_stays(sandbox, tmp_path):
    server = sandbox.server("appendonly yes")
    assert harden(server, f"dir={tmp_path}").code == 1
    assert server.client.setting("dir") == str(server.folder)


def test_an_aof_that_is_turned_on_with_a_new_dir_is_written_there(sandbox, tmp_path):
    is_protected = sandbox.server().client.setting("enable-protected-configs")
    server = sandbox.server(*["enable-protected-configs yes"] * bool(is_protected))
    server.call("SET", "order", "paid")
    settings = "--set", "appendonly=yes", "--set", f"dir={tmp_path}"
    outcome = remedis("harden", "-i", sandbox.inventory(True, shop=[server]), "--only", *settings)
    assert outcome.code == 0, outcome.text
    assert list(server.folder.glob("**/*.aof*")) == []
    server.restart()
    assert server.call("GET", "order") == b"paid"
