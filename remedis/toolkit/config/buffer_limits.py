"""client-output-buffer-limit, in which each class of client is a setting of its own."""

NAME = "client-output-buffer-limit"
DEFAULT = "normal 0 0 0 replica 256mb 64mb 60 pubsub 32mb 8mb 60"


def by_class(value: str) -> dict[str, list[str]]:
    """Split a value of client-output-buffer-limit into [class, hard, soft, seconds], by client class.

    The words stay as they are written. A later mention of a class wins.
    """
    words = value.split()
    return {words[at].lower().replace("slave", "replica"): words[at : at + 4] for at in range(0, len(words), 4)}


def after_both(name: str, earlier: str | None, later: str) -> str:
    """Return the value that has the effect of setting `name` to `earlier` and then to `later`.

    That is `later`, except that client-output-buffer-limit keeps the client classes which only `earlier` names.
    """
    return _joined(by_class(f"{earlier or ''} {later}")) if name == NAME else later


def taken_back(name: str, before: str, asked: str, now: str) -> str:
    """Return the value that undoes the change of a setting from `before` to `asked`.

    That is `before`, except that in client-output-buffer-limit the classes not in `asked` stay as they are `now`.
    """
    if name != NAME:
        return before
    named = by_class(asked)
    return _joined(by_class(now) | {kind: words for kind, words in by_class(before).items() if kind in named})


def overlap(name: str, one: str, other: str) -> bool:
    """Return whether two values of client-output-buffer-limit share a client class. True for any other setting."""
    return name != NAME or not by_class(one).keys().isdisjoint(by_class(other))


def limits_of_applications(value: str) -> list[str]:
    """Return the hard and the soft limit of normal clients and of subscribers. A class left out has its default."""
    classes = by_class(f"{DEFAULT} {value}")
    return [*classes["normal"][1:3], *classes["pubsub"][1:3]]


def _joined(classes: dict[str, list[str]]) -> str:
    """Return the limits of all client classes as one value of the setting."""
    return " ".join(word for words in classes.values() for word in words)
