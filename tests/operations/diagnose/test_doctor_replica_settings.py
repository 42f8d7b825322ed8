"""`doctor` does not tell a replica to take settings that are its primary's alone."""

import json

import pytest

from tests.support.cli import remedis


@pytest.mark.parametrize("own", [{}, {"appendonly": "yes", "maxmemory": "2gb"}])
def test_the_remedy_copies_nothing_that_the_inventory_sets_apart(sandbox, own):
    primary = sandbox.server("maxmemory 1gb")
    replica = sandbox.replica(primary, "appendonly yes", "maxmemory 2gb", "maxmemory-policy allkeys-lru")
    hosts = {
        primary.name: {"redis_port": primary.port, "redis_config": {"appendonly": "no"}},
        replica.name: {"redis_port": replica.port, "redis_config": own},
    }
    variables = {"ansible_host": "127.0.0.1", "redis_password": sandbox.password}
    (inventory := sandbox.folder / "inventory.yml").write_text(json.dumps({"all": {"hosts": hosts, "vars": variables}}))
    remedy = remedis("doctor", "-i", inventory, "--json", "--sample-for", "10ms").findings["replica-differs"]["remedy"]
    assert "maxmemory-policy=noeviction" in remedy
    assert "appendonly" not in remedy
    assert ("maxmemory=" in remedy) == (not own)
