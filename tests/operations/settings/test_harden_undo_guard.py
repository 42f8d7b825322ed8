"""Taking back a guard, after `rotate` or `users` has changed the same user."""

import pytest

from tests.support.cli import remedis
from tests.support.servers import client

pytestmark = pytest.mark.needs_server
APP = "user app on >first-Secret ~* &* +@all"


def run(sandbox, server, *words, files=True):
    return remedis(*words, "-i", sandbox.inventory(files, cache=[server]), "--json", "--yes")


def declare_app(sandbox, server, rules, *, files=True):
    """Give the user `app` a second password in place of its first, and these rules."""
    (folder := sandbox.folder / "group_vars").mkdir()
    (folder / "all.yml").write_text(f"redis_users: {{app: {{passwords: [second-Secret], rules: '{rules}'}}}}\n")
    assert run(sandbox, server, "users", files=files).code == 0


def server_with_app(sandbox, place):
    if place == "config":
        return sandbox.server(APP)
    acl = sandbox.folder / "users.acl"
    acl.write_text(f"user default on >{sandbox.password} ~* &* +@all\n{APP}\n")
    return sandbox.server(f"aclfile {acl}")


def app(server):
    return client(server, username="app", password="second-Secret")


def may_flush(connection):
    try:
        return connection.flushdb()
    except Exception as error:
        assert "permission" in str(error)
        return False


def test_both_passwords_of_a_rotation_outlast_the_undo(sandbox):
    server = sandbox.server()
    assert run(sandbox, server, "harden", "--guard-user", "default").code == 0
    server.variables |= {"redis_password": "new-Secret", "redis_old_password": server.password}
    assert run(sandbox, server, "rotate").code == 0
    assert run(sandbox, server, "harden", "--undo").code == 0
    server.restart()
    assert may_flush(client(server))
    assert may_flush(client(server, password="new-Secret"))


@pytest.mark.parametrize("place", ["config", "ACL file"])
def test_a_new_password_outlasts_the_undo(sandbox, place):
    server = server_with_app(sandbox, place)
    assert run(sandbox, server, "harden", "--guard-user", "app").code == 0
    declare_app(sandbox, server, "~* &* +@all -keys -flushall -flushdb")
    assert run(sandbox, server, "harden", "--undo").code == 0
    assert may_flush(app(server))
    server.restart()
    assert may_flush(app(server))


@pytest.mark.parametrize("files", [True, False], ids=["files", "no files"])
def test_a_user_that_has_become_read_only_gets_no_flush(sandbox, files):
    server = server_with_app(sandbox, "ACL file")
    assert run(sandbox, server, "harden", "--guard-user", "app", files=files).code == 0
    declare_app(sandbox, server, "~* +@read -keys", files=files)
    outcome = run(sandbox, server, "harden", "--undo", files=files)
    assert outcome.code == 1
    assert "changed-since" in outcome.findings
    assert not may_flush(app(server))
    server.restart()
    assert not may_flush(app(server))
