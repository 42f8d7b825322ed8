"""Each class of client-output-buffer-limit is a setting of its own, though the classes share a name."""

import pytest

from tests.support.cli import remedis
from tests.support.servers import client

pytestmark = pytest.mark.needs_server
NAME = "client-output-buffer-limit"
PUBSUB = f"{NAME}=pubsub 2000000 1000000 60"
REPLICA = f"{NAME}=replica 900000000 800000000 60"


def run(sandbox, server, *words):
    return remedis(*words, "-i", sandbox.inventory(True, cache=[server]), "--json", "--yes")


def hard_limit(server, kind):
    words = client(server).config_get(NAME)[NAME].replace("slave", "replica").split()
    return int(words[words.index(kind) + 1])


@pytest.mark.parametrize("restarts", [False, True])
def test_an_undo_leaves_a_class_that_was_changed_since(sandbox, restarts):
    server = sandbox.server(f"{NAME} pubsub 5000000 4000000 60")
    assert run(sandbox, server, "harden", "--set", PUBSUB).code == 0
    client(server).config_set(*REPLICA.split("="))
    server.config_file.write_text(server.config_file.read_text() + REPLICA.replace("=", " ") + "\n")
    assert run(sandbox, server, "harden", "--undo").code == 0
    if restarts:
        server.restart()
    assert hard_limit(server, "pubsub") == 5000000
    assert hard_limit(server, "replica") == 900000000


def test_an_undo_takes_back_the_classes_of_both_halves_of_a_run(sandbox):
    server = sandbox.server(f"{NAME} pubsub 5000000 4000000 60", f"{NAME} replica 7000000 6000000 60")
    server.config_file.rename(hidden := server.config_file.with_suffix(".hidden"))
    assert run(sandbox, server, "harden", "--set", PUBSUB).code == 1
    hidden.rename(server.config_file)
    assert run(sandbox, server, "harden", "--set", REPLICA).code == 0
    assert run(sandbox, server, "harden", "--undo").code == 0
    assert hard_limit(server, "pubsub") == 5000000
    assert hard_limit(server, "replica") == 7000000


@pytest.mark.parametrize(("first", "second"), [(PUBSUB, REPLICA), ("save=900 1", "save=300 10")])
def test_a_setting_whose_lines_add_up_is_refused_if_given_twice(sandbox, first, second):
    assert run(sandbox, sandbox.server(), "harden", "--set", first, "--set", second).code == 2
