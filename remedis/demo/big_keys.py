"""Incident A: one DEL stops the shop."""

from remedis.core.results import Table, Value
from remedis.core.text import count
from remedis.core.units import format_duration
from remedis.demo.presenter import Presenter
from remedis.sandbox.incidents import COUPONS, PROFILE_COUNT, PROFILES, RANKING, load_incident_a, load_profiles
from remedis.sandbox.pinger import pinging
from remedis.sandbox.servers import LocalServer
from remedis.server.protocol import Command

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


def replay(presenter: Presenter) -> None:
    """Clean up big keys with plain commands and then with remedis, compare the pauses, and split a hash.

    It starts a server of its own and stops it at the end. Between the two clean-ups, `doctor` and `harden` run.
    """
    presenter.heading("One DEL stops the shop")
    # Redis's defaults, which Valkey has since changed.
    shop = presenter.sandbox.server("lazyfree-lazy-user-del no", "lazyfree-lazy-expire no", name="shop")
    presenter.use(presenter.sandbox.inventory(shops=[shop]))
    _load(presenter, shop)
    presenter.say("A clean-up job runs plain commands, while a second client pings:")
    plain = []
    for _, command, _ in _CLEAN_UP:
        with pinging(shop) as pause:
            shop.call(*command)
        plain.append(pause.worst)
        typed = " ".join(word.decode() if isinstance(word, bytes) else str(word) for word in command)
        presenter.screen.say(f"  {typed}: the client waited {format_duration(pause.worst)}", "red")

    presenter.heading("What the doctor says, its advice followed, and the same clean-up with remedis")
    presenter.follow_advice(presenter.remedis("remedis doctor"), "not-hardened")
    shop.call("FLUSHALL")
    _load(presenter, shop)
    shop.call("SLOWLOG", "RESET")
    rows: list[list[Value]] = []
    for (work, _, cure), before in zip(_CLEAN_UP, plain, strict=True):
        with pinging(shop) as pause:
            presenter.remedis(cure)
        rows.append([work, before, pause.worst])
    presenter.heading("The longest pause that the pinging client suffered")
    presenter.screen.table(Table("pauses", {"work": "text", "plain_command": "seconds", "remedis": "seconds"}, rows))
    left, slow = shop.call("ZCARD", RANKING), shop.call("SLOWLOG", "LEN")
    presenter.say(
        f"\nThe leaderboard has {count(left, 'member')} left, and the 5 ms slowlog has {count(slow, 'entry')}."
    )
    _split_instead(presenter, shop)
    shop.stop()


def _split_instead(presenter: Presenter, shop: LocalServer) -> None:
    """Load a tenth of the profiles again, and demonstrate each phase of `remedis split` on their hash.

    In between, it writes one profile in both forms, as the application would.
    """
    presenter.heading("The profiles are still needed after all: give each user a key")
    load_profiles(shop, profiles := int(PROFILE_COUNT * presenter.scale / 10))
    split = f"remedis split --key {PROFILES.decode()}"
    presenter.remedis(f"{split} --into 'user:profile:*' --layout json --deploy dual-write --yes")
    presenter.say("\nThe first deploy writes both forms:")
    for command in (
        ("HSET", PROFILES.decode(), "7", '{"name":"Ann"}'),
        ("UNLINK", "user:profile:7"),
        ("HSET", "user:profile:7", "name", "Ann"),
    ):
        shop.call(*command)
        presenter.say(f"  {' '.join(command)}")
    presenter.remedis(f"{split} --phase verify --quiet-for 200ms --yes")
    presenter.say("\nThe second deploy reads the new keys, and the third stops writing the big hash.")
    presenter.remedis(f"{split} --phase cutover --quiet-for 200ms --yes")
    presenter.remedis(f"{split} --phase cleanup --yes")
    name = shop.call("HGET", "user:profile:7", "name").decode()
    presenter.say(f"\n{profiles:,} profiles have a key each, and user 7 is called {name}.")


def _load(presenter: Presenter, shop: LocalServer) -> None:
    """Load the incident's big keys, and say how large they are."""
    load_incident_a(shop, presenter.scale)
    coupons, ranks, profiles = shop.client.pipeline([("LLEN", COUPONS), ("ZCARD", RANKING), ("HLEN", PROFILES)])
    presenter.say(
        f"{shop.client.release} holds a list of {coupons:,}, a sorted set of {ranks:,} and a hash of {profiles:,}."
    )
