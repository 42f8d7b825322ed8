"""The model of ACL rules, with a real server as the judge."""

import os
import random

import redis

from remedis.toolkit.config.logins import live_users
from remedis.toolkit.config.rights import Rights, Vocabulary
from tests.support.servers import client

ROUNDS = int(os.environ.get("REMEDIS_ACL_ROUNDS", "60"))
COMMANDS = "get set keys client config select acl object xinfo command ping client|id config|get GET".split()  # noqa: SIM905
OTHERS = "~a* ~B allkeys resetkeys &news &* resetchannels allcommands nocommands +select|0 skip-sanitize-payload"
PROBES = ["get a", "set a 1", "keys *", "client id", "client list", "config get x", "select 0", "select 1", "ping"]


def some_rules(choose, vocabulary, version):
    def rule():
        kinds = [
            choose.choice("+-") + choose.choice([*vocabulary.categories, "@all"]),
            choose.choice("+-") + choose.choice(COMMANDS),
            choose.choice(OTHERS.split() + (["%R~a*", "%w~a*", "%RW~c", "%R~*"] if version >= (7,) else [])),
        ]
        return choose.choice(kinds)

    rules = [rule() for _ in range(choose.randint(1, 8))]
    if version >= (7,) and choose.random() < 0.3:
        rules += f"({rule()} {rule()} +get)".split()
    return rules


def accepted_rules(server):
    """Yield rules that the user `u` has just been given."""
    choose, db, vocabulary = random.Random(1), client(server), Vocabulary.of(server.client)
    for _ in range(ROUNDS):
        rules = some_rules(choose, vocabulary, server.client.release.version)
        try:
            db.execute_command("ACL", "SETUSER", "u", "reset", *rules)
        except redis.ResponseError:
            continue
        yield rules, vocabulary


def test_rules_mean_the_same_as_what_the_server_lists_for_them(server):
    tried = 0
    for rules, vocabulary in accepted_rules(server):
        listed = Rights.of(live_users(server.client, "it")["u"].rights, vocabulary)
        assert listed.same_as(Rights.of(rules, vocabulary)), rules
        tried += 1
    assert tried > ROUNDS / 2


def test_rules_allow_the_commands_that_the_server_lets_a_user_run(server):
    for rules, vocabulary in accepted_rules(server):
        if any(rule[0] == "(" for rule in rules):
            continue
        server.call("ACL", "SETUSER", "u", "on", ">pw", "allkeys")
        with client(server, username="u", password="pw") as user:
            for probe in PROBES:
                try:
                    is_allowed = user.execute_command(*probe.split()) or True
                except redis.exceptions.NoPermissionError:
                    is_allowed = False
                assert Rights.of(rules, vocabulary).allows("|".join(probe.split()[:2])) == bool(is_allowed), rules
