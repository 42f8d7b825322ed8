"""Sequences: tasks one after another and two at once, with stops, undo, failovers and an application that writes.

A case is a topology, and then steps. After each step the servers are compared with `sequence_model`.
"""

import itertools
import random
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from remedis.framework import registry
from remedis.sandbox.servers import Sandbox, wait_until
from remedis.toolkit.keys.transfer.builder import DRAFT_SUFFIX
from tests.faults.victim import Victim
from tests.generators.sequence_model import DAY, Dumped, Effect, Model, PastRun, chosen, hz_fact, keys_in, ttl_fact
from tests.generators.words import as_words
from tests.support.cli import remedis
from tests.support.fleets import Fleet, Supervisor
from tests.support.servers import await_replicas, client, quick_snapshot

# For each family of keys: patterns for it, and the keys that the application writes.
_FAMILIES = {
    "log": (["log:*", "log:1"], ["log:1", "log:2"]),
    "rank": (["rank:*", "*:1"], ["rank:1"]),
    "session": (["session:*", "session:1*"], ["session:1", "session:new"]),
    "tags": (["tags:*", "*"], ["tags:1"]),
}
_SECOND_DATABASE = {"to": "cache-1", "to_db": 1}
_NOT_ON_A_CLUSTER = {"copy", "compare", "backup"}  # the one here has no second database, and no replicas
_BACKUP = {"into": "backups", "keep": 1}
_BEFORE_THE_VERDICT = rb"\nSCAN\r|DUMP|RESTORE|RENAME"  # what is written at such a send must still be carried over
_BIG = 1200  # elements, with which a key goes in batches
_COMMANDS = {"log": "RPUSH", "rank": "ZADD", "tags": "SADD", "users": "HSET", "session": "SET"}


class Chance(random.Random):
    """The draws of one case. They keep to one family of keys, so that its steps meet each other's work."""

    def __init__(self, seed):
        super().__init__(f"sequences {seed}")
        (self.family,) = self.choices(list(_FAMILIES), [5, 1, 3, 1])
        self._kept = 60

    def pattern(self):
        return self.choice(_FAMILIES[self.family][0])

    def written_key(self):
        return self.choice(_FAMILIES[self.family][1])

    def fewer(self):
        self._kept = max(1, self._kept - self.randrange(25))
        return self._kept


def _archive(chance):
    return chance.choice([{}, *[{"archive": "A"}, {"archive": "B"}] * 3])


def _trim(chance):
    match, goal = ("rank:*", "keep_highest") if chance.family == "rank" else ("log:*", "keep_last")
    return {"match": match, goal: chance.fewer(), **_archive(chance)}


def _expire(chance):
    return {"match": chance.pattern(), "ttl": f"{chance.choice([1, 1, chance.randrange(2, 999)])}d"}


def _prune(chance):
    return {"rules": [{"trim": _trim(chance)}, {"expire": {**_expire(chance), "match": "session:*"}}]}


def _from_dump(chance):
    replace = chance.choice([{}, {"replace": True}])
    return {chance.choice(["backup", "rdb"]): "backups", "match": chance.pattern(), **replace}


def _follow(chance):
    """Return a step: a pattern, and what happens at some of the run's sends. A run that is stopped is run again."""
    kinds = chance.choices(["add", "delete", "grow", "failover", "kill", "interrupt"], [8, 3, 2, 2, 2, 1], k=4)
    return "follow", chance.pattern(), [(chance.randrange(3), kind, chance.written_key()) for kind in kinds]


# For each task: how often it is drawn, and its options. A task that only reports needs no entry.
TASKS = {
    "trim": (10, _trim),
    "delete": (4, lambda chance: {"match": chance.pattern(), **_archive(chance)}),
    "expire": (5, _expire),
    "prune": (2, _prune),
    "undo": (12, lambda chance: {"run": chance.choice([1, 1, 2, 3])}),  # counted back from the last run
    "restore": (3, lambda chance: {"archive": chance.choice("AB"), "unfinished": True}),
    "copy": (2, lambda chance: {"match": chance.pattern(), **_SECOND_DATABASE, "replace": True}),
    "compare": (1, lambda chance: {"match": chance.pattern(), **_SECOND_DATABASE}),
    "backup": (1, lambda chance: _BACKUP),
    "apply": (2, lambda chance: {}),
    "split": (1, lambda chance: {"key": "users", "phase": "copy", "into": "user:*", "layout": "string"}),
    "harden": (2, lambda chance: {"set": {"hz": chance.randrange(11, 99)}, "only": True, "persist": "none"}),
    "top": (0.1, lambda chance: {"for": "20ms"}),
    "redis": (0.1, lambda chance: {"command": ["CONFIG", "RESETSTAT"]}),
    "reclaim": (0.3, lambda chance: {}),
    "clients": (0.3, lambda chance: {"name": "nobody", "kill": True}),
    "failover": (2, lambda chance: {}),
    "restart": (0.3, lambda chance: {}),
    "rebalance": (3, lambda chance: {"by": chance.choice(["keys", "slots"]), "method": "classic"}),
}
ONLY_ON = {"failover": "plain", "restart": "plain", "rebalance": "cluster"}
# These change which servers there are, so the Routes generator has them, on a new fleet each time.
LEFT_OUT = {"add-node", "remove-node", "repair"}
LEFT_OUT |= {"rotate"}  # the Rotations generator is its own
LEFT_OUT |= {"users"}  # the model knows keys and one setting, and no users


def _draw(chance, topology, among=None):
    reports = [task for task in registry.summaries() if registry.load(task).impact.name == "REPORTS"]
    table = dict.fromkeys(reports, (0.1, lambda chance: {})) | TASKS
    names = [task for task in among or table if ONLY_ON.get(task, topology) == topology]
    names = [task for task in names if topology != "cluster" or task not in _NOT_ON_A_CLUSTER]
    (task,) = chance.choices(names, [table[name][0] for name in names])
    return task, table[task][1](chance)


def generate(seed):
    chance = Chance(seed)
    topology = "cluster" if chance.random() < 0.1 else "plain"
    changing = ["delete", "expire"] if chance.family in ("session", "tags") else ["trim", "delete", "expire"]
    case, task = [topology], _draw(chance, topology, changing)
    follows, has_backup = (topology == "plain" and chance.random() < share for share in (0.3, 0.2))
    case += [("run", ("backup", _BACKUP))] * has_backup
    for number in range(chance.randrange(4, 9)):
        send, key = int(24 * chance.random() ** 2), chance.written_key()
        steps = [
            ("run", task),
            ("stop", task, chance.choice(["kill", "interrupt"]), send),
            ("write during", task, send, key),
            ("together", task, send, _draw(chance, topology)),
            ("save plan", _draw(chance, topology, changing)),
            ("write", key, chance.choice(["add", "add", "delete"])),
        ]
        case += chance.choices(steps, [10, 4, 2, 2, 1, 3])
        if follows and chance.random() < 0.4:
            case.append(_follow(chance))
        stopped = [step[1] for step in case[1:] if step[0] == "stop"]
        if stopped and chance.random() < 0.3:
            task = chance.choice(stopped)
        elif has_backup and chance.random() < 0.3:
            task = "restore", _from_dump(chance)
        else:
            task = _draw(chance, topology, changing if number < 1 else None)
    return case


class Bench(ExitStack):
    """Runs cases. It keeps its fleets from one to the next, unless a case has failed."""

    fixed_items = 1

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self._fleets = {}

    def check(self, case):
        topology, *steps = case
        resources, fleet = self._fleets.pop(topology, None) or self._start(topology)
        folder = Path(tempfile.mkdtemp(prefix="sequences-"))
        sequence = Sequence(fleet, folder)
        try:
            for step in steps:
                sequence.take(*step)
            self.counts += sequence.counts
        except BaseException as failure:
            resources.close()
            if isinstance(failure, AssertionError):
                raise AssertionError("\n".join([*sequence.story, str(failure)])) from None
            raise
        finally:
            shutil.rmtree(folder)
        self._fleets[topology] = resources, fleet

    def _start(self, topology):
        resources = self.enter_context(ExitStack())
        sandbox = resources.enter_context(Sandbox(password="s3cret-Pw"))
        fleet = Fleet(sandbox, topology, replicas=int(topology == "plain"))
        resources.enter_context(Supervisor(fleet.servers))
        return resources, fleet


class Sequence:
    """One case on its way."""

    def __init__(self, fleet, folder):
        self.story = []
        self._fleet, self._folder = fleet, folder
        self._model = Model()
        self._numbers = itertools.count(1)
        self.counts = Counter()
        self._inventory = fleet.sandbox.inventory(True, cache=fleet.servers)
        for server in fleet.servers:
            client(server).config_set("hz", 10)
        for primary in self._primaries():
            client(primary).flushall()
        sizes = {"log:1": 70, "log:2": 20, "rank:1": 60, "tags:1": 40, "users": 5}
        self._add(*(key for key, size in sizes.items() for _ in range(size)), *(f"session:{n}" for n in range(70)))
        self._facts = self._look()

    def take(self, kind, *arguments):
        getattr(self, "_" + kind.replace(" ", "_"))(*arguments)

    def _run(self, drawn):
        if task := self._resolve(*drawn):
            self._judge([(task, remedis(*self._words(*task)))])

    def _stop(self, drawn, how, send):
        if task := self._resolve(*drawn):
            victim = Victim(self._words(*task), {send})
            if victim.halts():
                victim.send()
                getattr(victim, how)()
            outcome = _ended(victim)
            self._await_quiet()
            if task[0] in ONLY_ON and outcome.code:
                again = remedis(*self._words(*task))  # it may have left no primary, and this is the operator's cure
                assert again.code == 0, f"a stopped run is not finished by running it again: {again.text[:2000]}"
            self._judge([(task, outcome)], stopped=True)

    def _write_during(self, drawn, send, key):
        if (task := self._resolve(*drawn)) and task[0] not in ONLY_ON:
            victim, written = Victim(self._words(*task), {send}), set()
            if victim.halts():
                written = self._add(f"session:1-{next(self._numbers)}" if key.startswith("session") else key)
                victim.resume()
            self._judge([(task, _ended(victim))], written=written)

    def _together(self, one, send, other):
        tasks = [self._resolve(*one), self._resolve(*other)]
        if not all(tasks) or tasks[0][0] in ONLY_ON:  # it would be halted while the clients wait
            return
        if all(options.keys() & {"backup", "rdb"} or task == "backup" for task, options in tasks):
            return  # which backup is the newest would be left to chance
        first = Victim(self._words(*tasks[0]), {send})
        is_halted = first.halts()
        second = Victim(self._words(*tasks[1]), set())
        second.ends_within(0.3)  # unless it waits for its turn
        if is_halted:
            first.resume()
        self._judge(list(zip(tasks, map(_ended, (first, second)), strict=True)))

    def _follow(self, pattern, happenings):
        task = "copy", {"match": pattern, **_SECOND_DATABASE, "replace": True, "follow": True, "until_quiet": "100ms"}
        before, waiting = self._copies(), list(happenings)
        while (outcome := self._follow_until_stopped(task, waiting)).code in (130, -9):
            self._await_quiet()
        assert self._look() == self._facts, "a copy has changed its source"
        after, source = self._copies(), chosen(self._facts, pattern)
        others = (before ^ after) - chosen(before ^ after, pattern)
        _require_none(others, "changed in the target, of keys that are not chosen")
        left = keys_in(after, pattern) - keys_in(source)
        if outcome.code:
            assert "may have lost its data" in outcome.text, outcome.text[:2000]
            assert left, "it stops for keys that have left the source, and the target has none"
            return
        self._require_copied(pattern, source, set())
        _require_none(left - (keys_in(before) - self._model.followed), "(keys) that have left the source, and stay")
        self._model.followed = (self._model.followed & keys_in(after)) | keys_in(source)

    def _follow_until_stopped(self, task, waiting):
        """Run it once, and take from `waiting` what happens meanwhile: each after a number of further sends."""
        sends = {total - 1 for total in itertools.accumulate(gap + 1 for gap, _, _ in waiting)}
        victim = Victim(self._words(*task), sends, writes=False, only=_BEFORE_THE_VERDICT)
        while victim.halts():
            _, kind, key = waiting.pop(0)
            self.story.append(f"during the next copy: {kind} {key}")
            self.counts[f"{kind}s while following"] += 1
            if kind in ("kill", "interrupt"):
                victim.send()
                getattr(victim, kind)()
                break
            if kind == "failover":
                self._run(("failover", {}))
            else:
                self._write(key, kind)
            victim.resume()
        self._tell(task, outcome := _ended(victim))
        return outcome

    def _save_plan(self, drawn):
        task, options = self._resolve(*drawn)
        outcome = remedis(*self._words(task, options), "--allow-touch", "--save-plan", self._folder / "saved.plan")
        assert outcome.code == 0, outcome.text
        assert self._look() == self._facts, "a plan has changed the servers"
        effect = self._model.required(task, options, self._facts)
        self._model.saved = task, options, keys_in(effect.gone | effect.new)

    def _write(self, key, how):
        if how == "delete":
            self._fleet.connect().delete(key)
        else:
            self._add(*[key] * (_BIG if how == "grow" else 1))
        self._facts = self._look()

    def _resolve(self, task, options):
        """Return the task with the options that depend on the run so far, or None if there is nothing to run."""
        model, options = self._model, dict(options)
        if options.keys() & {"backup", "rdb"}:
            return (task, self._with_newest_backup(options)) if model.backups else None
        if task == "undo":
            if not model.runs:
                return None
            options["run"] = model.runs[-min(options["run"], len(model.runs))].id
        elif task == "apply":
            if not model.saved:
                return None
            options["file"] = self._folder / "saved.plan"
        elif task == "failover":
            options["to"] = next(each.name for each in self._fleet.servers if each not in self._primaries())
        if "rules" in options:
            options["rules"] = [dict([self._resolve(*next(iter(rule.items())))]) for rule in options["rules"]]
        if task == "backup":
            options["into"] = str(self._folder / options["into"])
        if "archive" in options:
            options["archive"] = str(self._folder / options["archive"])
        return None if task == "restore" and not Path(options["archive"]).exists() else (task, options)

    def _with_newest_backup(self, options):
        sources = {"rdb": max(self._model.backups) / "shard-1.rdb", "backup": self._folder / "backups"}
        return options | {name: sources[name] for name in sources.keys() & options}

    def _words(self, task, options):
        shared = ["-i", self._inventory, "--state-dir", self._folder / "state", "--duty", 100, "--budget", "150us"]
        return [*as_words(task, options), *shared, "--yes", "--json"]

    def _judge(self, ended, *, written=frozenset(), stopped=False):
        """Compare the servers with the model, after one run or after two at once."""
        for task, outcome in ended:
            self._tell(task, outcome)
            is_turned_away = len(ended) > 1 and "another remedis run" in outcome.text
            assert is_turned_away or outcome.code in ((0, 1, 3, 130, -9) if stopped else (0, 1, 3)), outcome.text[:2000]
            assert "report this as a bug" not in outcome.text
        model, before, after = self._model, self._facts | written, self._look()
        done = Effect(before - after, after - before)
        # A run may meet the facts before or after what happens beside it.
        effects = [model.allowed(*task, before) for task, _ in ended]
        views = [self._facts, before, after, *((before - each.gone) | each.new for each in effects if len(ended) > 1)]
        allowed = [_union(model.allowed(*task, view) for view in views) for task, _ in ended]
        _require_none(done.gone - _union(allowed).gone, "removed beyond the goal")
        _require_none(done.new - _union(allowed).new, "added beyond the goal")
        for position, (task, outcome) in enumerate(ended):
            beside = _union(allowed[:position] + allowed[position + 1 :])
            if outcome.code == 0:
                required = model.required(*task, self._facts)
                busy = keys_in(beside.gone | beside.new) | {key for key, _ in beside.new}
                _require_none({f for f in required.gone & after if f[0] not in busy}, f"left by {task[0]} with exit 0")
                _require_none({f for f in required.new - after if f[0] not in busy}, f"missing after {task[0]} exits 0")
                if task[0] == "undo":
                    model.note_undone(task[1])
            elif len(ended) == 1 and not (stopped or written):
                assert task[0] in ("undo", "restore", "apply", "split", "restart") or outcome.code == 3, (
                    "it should have succeeded"
                )
            if task[0] == "copy" and outcome.code == 0 and len(ended) == 1:
                self._require_copied(task[1]["match"], self._facts, written)
            if task[0] == "copy":
                model.followed -= keys_in(self._copies(), task[1]["match"])
            if task[0] == "compare" and outcome.code in (0, 3) and len(ended) == 1 and not written:
                self._require_verdict(task[1]["match"], outcome.code)
            if task[0] == "backup":
                dumped = Dumped(set.intersection(*views), set.union(*views))
                manifests = self._folder.glob("backups/[0-9]*/manifest.json")
                model.backups = {path.parent: model.backups.get(path.parent, dumped) for path in manifests}
            self._remember(task, outcome, done, allowed[position], beside)
        model.note_restored(after)
        self._facts = after

    def _copies(self):
        return _facts_of(client(self._primaries()[0], 1))

    def _require_verdict(self, pattern, code):
        ours, theirs = chosen(self._facts, pattern), chosen(self._copies(), pattern)
        if ours != theirs:
            assert code == 3, "compare misses a difference"
        elif all(isinstance(item, int) for _, item in ours):  # TTLs of the same day may still differ
            assert code == 0, "compare finds a difference where there is none"

    def _require_copied(self, pattern, facts, written):
        copied, keys = self._copies(), keys_in(facts, pattern)
        _require_none({fact for fact in facts - copied if fact[0] in keys}, "missing from a copy that exits 0")
        _require_none(
            {fact for fact in copied - facts - written if fact[0] in keys}, "in a copy, and not in its source"
        )

    def _remember(self, task, outcome, done, allowed, beside):
        name, options = task if task[0] != "apply" else self._model.saved[:2]
        if name not in ("trim", "delete", "expire", "prune", "harden") or not (run_id := self._run_id(outcome)):
            return
        certain = Effect((done.gone & allowed.gone) - beside.gone, (done.new & allowed.new) - beside.new)
        rules = [given for rule in options.get("rules", ()) for given in rule.values()]
        archives = {given["archive"] for given in (options, *rules) if "archive" in given}
        # A key that is made again from trimmed elements gets the TTL that it had then.
        ttls = {
            fact for fact in self._facts | done.new if isinstance(fact[1], tuple) and fact[0] in keys_in(allowed.gone)
        }
        if done != Effect():
            self._model.runs.append(PastRun(run_id, name, archives, certain, allowed | Effect(ttls)))

    def _run_id(self, outcome):
        if outcome.out:
            return outcome.json["run"]
        runs = remedis("history", "--state-dir", self._folder / "state", "--json").result["tables"]["runs"]
        return [run["run"] for run in runs if run["outcome"] == "killed"][-1]

    def _tell(self, task, outcome):
        self.counts.update({"runs": 1, "stopped runs": outcome.code in (130, -9), "undos": task[0] == "undo"})
        self.counts["restores from a dump"] += bool(task[1].keys() & {"backup", "rdb"})
        self.story.append(f"{' '.join(map(str, as_words(*task)))}: exit {outcome.code}")
        for result in outcome.json.get("results", ()) if outcome.out else ():
            if result["status"] != "skipped":
                self.story.append(f"    {result['host']}: {result['message'][:300]}")

    def _primaries(self):
        names = self._fleet.primaries()
        return [server for server in self._fleet.servers if server.name in names]

    def _await_quiet(self):
        def is_quiet():
            return all(
                not each["name"].startswith("remedis") for s in self._fleet.servers for each in client(s).client_list()
            )

        wait_until(is_quiet, "the stopped run's connections are closed")

    def _add(self, *keys):
        """Write a new element to each key, as the application. Return the new facts."""
        pipeline, written = self._fleet.connect().pipeline(transaction=False), set()
        for key, number in zip(keys, self._numbers, strict=False):
            command = _COMMANDS[key.partition(":")[0]]
            pipeline.execute_command(command, key, *[number] * (2 if command in ("ZADD", "HSET") else 1))
            written.add((key, number))
        pipeline.execute()
        return written

    def _look(self):
        primaries = self._primaries()
        assert self._fleet.kind == "cluster" or len(primaries) == 1, f"{len(primaries)} primaries"
        facts = {hz_fact(server.name, int(client(server).config_get("hz")["hz"])) for server in self._fleet.servers}
        for primary in primaries:
            facts |= _facts_of(client(primary))
        if self._fleet.kind == "plain":
            await_replicas(primaries[0])
        return facts


def _facts_of(connection):
    facts, held, ttls = set(), quick_snapshot(connection), connection.pipeline(transaction=False)
    held = {key: contents for key, contents in held.items() if not key.endswith(DRAFT_SUFFIX)}  # of a killed run
    for key, (value, _) in held.items():
        elements = [value] if isinstance(value, bytes) else value
        numbers = [int(element[0] if isinstance(element, tuple | list) else element) for element in elements]
        if key.startswith(b"log:"):
            assert numbers == sorted(set(numbers)), f"{key.decode()} is out of order: {numbers}"
        facts |= {(key.decode(), number) for number in numbers}
    expiring = [key for key, (_, has_ttl) in held.items() if has_ttl]
    for key in expiring:
        ttls.ttl(key)
    return facts | {ttl_fact(key.decode(), round(ttl / DAY)) for key, ttl in zip(expiring, ttls.execute(), strict=True)}


def _ended(victim):
    while victim.halts():
        victim.resume()
    return victim.outcome()


def _union(effects):
    total = Effect()
    for effect in effects:
        total |= effect
    return total


def _require_none(facts, what):
    assert not facts, f"{len(facts)} facts {what}: {sorted(facts, key=str)[:6]}"
