"""Incident A: one DEL stops the shop."""

from remedis.demo.stage import Stage
from remedis.results import Table, Value
from remedis.sandbox.incidents import COUPONS, PROFILES, RANKING, load_incident_a
from remedis.sandbox.pinger import pinging
from remedis.sandbox.servers import LocalServer
from remedis.server.protocol import Command
from remedis.text import count
from remedis.units import format_duration

_KEEP = 10_000
_CLEAN_UP: list[tuple[str, Command, str]] = [
    (
        "trim the leaderboard",
        ("ZREMRANGEBYRANK", RANKING, 0, -_KEEP - 1),
        f"remedis trim --key {RANKING.decode()} --keep-highest {_KEEP} --yes",
    ),
    ("delete the coupons", ("DEL", COUPONS), f"remedis delete --key {COUPONS.decode()} --yes"),
    ("delete the profiles", ("DEL", PROFILES), f"remedis delete --key {PROFILES.decode()} --yes"),
]


def replay(stage: Stage) -> None:
    stage.heading("One DEL stops the shop")
    # Redis's defaults, which Valkey has since changed.
    shop = stage.sandbox.server("lazyfree-lazy-user-del no", "lazyfree-lazy-expire no", name="shop")
    stage.use(stage.sandbox.inventory(shops=[shop]))
    _load(stage, shop)
    stage.say("A clean-up job runs plain commands, while a second client pings:")
    plain = []
    for _, command, _ in _CLEAN_UP:
        with pinging(shop) as pause:
            shop.call(*command)
        plain.append(pause.worst)
        typed = " ".join(word.decode() if isinstance(word, bytes) else str(word) for word in command)
        stage.screen.say(f"  {typed}: the client waited {format_duration(pause.worst)}", "red")

    stage.heading("What the doctor says, its advice followed, and the same clean-up with remedis")
    stage.follow_advice(stage.remedis("remedis doctor"), "not-hardened")
    shop.call("FLUSHALL")
    _load(stage, shop)
    shop.call("SLOWLOG", "RESET")
    rows: list[list[Value]] = []
    for (work, _, cure), before in zip(_CLEAN_UP, plain, strict=True):
        with pinging(shop) as pause:
            stage.remedis(cure)
        rows.append([work, before, pause.worst])
    stage.heading("The longest pause that the pinging client suffered")
    stage.screen.table(Table("pauses", {"work": "text", "plain_command": "seconds", "remedis": "seconds"}, rows))
    left, slow = shop.call("ZCARD", RANKING), shop.call("SLOWLOG", "LEN")
    stage.say(f"\nThe leaderboard has {count(left, 'member')} left, and the 5 ms slowlog has {count(slow, 'entry')}.")
    shop.stop()


def _load(stage: Stage, shop: LocalServer) -> None:
    load_incident_a(shop, stage.scale)
    coupons, ranks, profiles = shop.client.pipeline([("LLEN", COUPONS), ("ZCARD", RANKING), ("HLEN", PROFILES)])
    stage.say(
        f"{shop.client.release} holds a list of {coupons:,}, a sorted set of {ranks:,} and a hash of {profiles:,}."
    )
