"""What each task of a sequence may do, and must have done when it exits 0.

The servers are a set of facts, each a pair: a key with one of its elements, a key with its TTL, or a server with its
hz. Every element is a number that is used once, and every run gives a TTL of its own, so a fact tells where it is from.
"""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

DAY = 86_400


@dataclass
class Effect:
    """Facts that go, and facts that come."""

    gone: set = field(default_factory=set)
    new: set = field(default_factory=set)

    def __or__(self, other):
        return Effect(self.gone | other.gone, self.new | other.new)


def ttl_fact(key, days):
    return key, ("ttl", days)


def hz_fact(server, value):
    return f"@{server}", ("hz", value)


def keys_in(facts, pattern="*"):
    return {key for key, _ in facts if not key.startswith("@") and fnmatchcase(key, pattern)}


def _delete(facts, options):
    return Effect(gone=chosen(facts, options["match"]))


def _trim(facts, options):
    gone = set()
    for key in keys_in(facts, options["match"]):
        elements = sorted(item for name, item in facts if name == key and isinstance(item, int))
        gone |= {(key, element) for element in elements[: -(options.get("keep_last") or options["keep_highest"])]}
    return Effect(gone)


def _expire(facts, options):
    lasting = keys_in(facts, options["match"]) - {key for key, item in facts if isinstance(item, tuple)}
    return Effect(new={ttl_fact(key, int(options["ttl"].removesuffix("d"))) for key in lasting})


def _prune(facts, options):
    effect = Effect()
    for rule in options["rules"]:  # their patterns do not overlap
        ((task, given),) = rule.items()
        effect |= GOALS[task](facts, given)
    return effect


def _harden(facts, options):
    now = {fact for fact in facts if fact[0].startswith("@")}
    wanted = {hz_fact(server[1:], options["set"]["hz"]) for server, _ in now}
    return Effect(now - wanted, wanted - now)


def _split(facts, _options):
    held = {item for key, item in facts if key == "users"}
    fields = {item for item in held if isinstance(item, int)}
    ttls = held - fields  # each new target gets the source's
    new_fields = {field for field in fields if (f"user:{field}", field) not in facts}
    return Effect(new={(f"user:{field}", item) for field in new_fields for item in (field, *ttls)})


# The difference between the facts and a task's goal. A task that is not here changes no fact.
GOALS = {"delete": _delete, "trim": _trim, "expire": _expire, "prune": _prune, "harden": _harden, "split": _split}


@dataclass
class PastRun:
    """A run that `undo` can be asked about."""

    id: str
    task: str
    archives: set
    certain: Effect  # what it did, less what has been taken back
    possible: Effect  # the same with what a run beside it may have done


@dataclass
class Dumped:
    """The facts in a backup. The two differ where something was written while it was made."""

    certain: set
    possible: set


def _from_dump(facts, options, brought, spared):
    """A key that is there is left alone, unless it is to be replaced."""
    keys = keys_in(brought, options["match"]) - (set() if options.get("replace") else keys_in(facts))
    return Effect({f for f in facts - spared if f[0] in keys}, {f for f in brought - facts if f[0] in keys})


def chosen(facts, pattern):
    keys = keys_in(facts, pattern)
    return {fact for fact in facts if fact[0] in keys}


class Model:
    """The runs so far, the backups, and the plan that was saved last."""

    def __init__(self):
        self.runs = []
        self.saved = None  # its task, its options and its keys
        self.backups = {}  # by folder
        self.followed = set()  # the target's keys that are surely as a `copy --follow` has left them

    def required(self, task, options, facts):
        """Return what must have happened to these facts when the task exits 0."""
        if task == "undo":
            done = self._run(options).certain
            return Effect(gone=done.new & facts, new=done.gone - facts)
        if task == "apply":
            planned, given, keys = self.saved
            return GOALS[planned]({fact for fact in facts if fact[0] in keys}, given)
        if dumped := self._dumped(task, options):
            return _from_dump(facts, options, dumped.certain, dumped.possible)
        return GOALS[task](facts, options) if task in GOALS else Effect()

    def allowed(self, task, options, facts):
        """Return the most that the task may do to these facts, however it ends."""
        if dumped := self._dumped(task, options):
            return _from_dump(facts, options, dumped.possible, dumped.certain)
        if task == "restore":
            runs = [run for run in self.runs if options["archive"] in run.archives]
            return Effect(new={fact for run in runs for fact in run.possible.gone})
        if task == "restart":  # a setting that is in no file goes back to the file's
            return _harden(facts, {"set": {"hz": 10}})
        if task != "undo":
            return self.required(task, options, facts)
        run = self._run(options)
        # A harden that finishes a killed one shares its undo record.
        alike = [other for other in self.runs if other is run or other.task == run.task == "harden"]
        return Effect(
            gone={fact for other in alike for fact in other.possible.new},
            new={fact for other in alike for fact in other.possible.gone},
        )

    def note_restored(self, facts):
        """What is back need not come back again, should a later run take it."""
        for run in self.runs:
            run.certain = Effect(run.certain.gone - facts, run.certain.new & facts)

    def note_undone(self, options):
        """Two runs may give a key the same TTL. Once one is undone, that TTL is the other's."""
        self._run(options).certain = Effect()

    def _dumped(self, task, options):
        if task != "restore" or "archive" in options:
            return None
        return self.backups[options["rdb"].parent if "rdb" in options else max(self.backups)]

    def _run(self, options):
        return next(run for run in self.runs if run.id == options["run"])
