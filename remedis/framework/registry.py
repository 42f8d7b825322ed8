"""The list of tasks: those that are built in, and those that other packages add through an entry point."""

import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from remedis.framework.operation import Operation

ENTRY_POINT_GROUP = "remedis.tasks"

# The summaries are here so that `remedis --help` can answer without importing a task.
BUILT_IN = {
    "hosts": "Show the fleet as a tree, with memory, traffic and lag.",
    "harden": "Turn on lazy freeing and other settings, so that they last.",
    "users": "Give a group its ACL users, so that they last.",
    "rotate": "Change a password or certificate with no failed login.",
    "trim": "Shrink lists, sets, hashes and streams in small batches.",
    "delete": "Remove keys without stalling the server.",
    "expire": "Give a TTL to keys that have none.",
    "prune": "Enforce a retention policy, in one scan.",
    "reclaim": "Give back the memory that deleted keys have left behind.",
    "apply": "Carry out a plan that --save-plan wrote, and nothing more.",
    "history": "List past runs: who, what, the outcome and the changes.",
    "undo": "Take back one run: its archived data, TTLs or settings.",
    "restore": "Put keys back from an archive, a dump or a backup.",
    "copy": "Copy keys to another server or cluster, and keep up with them.",
    "compare": "Find the keys that differ between two keyspaces.",
    "backup": "Save a dump of each shard, and read it back.",
    "bigkeys": "Find big keys and families of keys, live or in a dump file.",
    "split": "Split a big hash into many keys while it is in use.",
    "rebalance": "Even out a cluster by keys, bytes or traffic.",
    "failover": "Hand a primary's role to a replica, with no write lost.",
    "restart": "Restart servers one at a time, with no write lost.",
    "add-node": "Join the selected servers that are empty and in no cluster.",
    "remove-node": "Take nodes out of a cluster.",
    "repair": "Make a broken group serve again.",
    "slowlog": "Digest the fleet's slow commands, and ship them as events.",
    "clients": "Show connections with their memory, and close chosen ones.",
    "doctor": "Say what is wrong with the fleet, and which command cures it.",
    "top": "Show where the servers' time goes: commands, keys, clients.",
    "timeline": "List what has happened in the fleet, in time order.",
    "redis": "Send one command to the fleet, and show the replies.",
}

# Commands that are no tasks on a fleet. A plug-in cannot take their names.
TOOLS = {
    "play": "Run a playbook.",
    "schedule": "Make systemd, cron or Kubernetes jobs from a playbook.",
    "init": "Make a starter folder with an inventory and playbooks.",
    "sandbox": "Start local servers with an inventory, to practise on.",
    "demo": "Replay the incidents on local servers, and cure them.",
    "schema": "Print the JSON Schema of playbooks, for editors.",
    "completion": "Print a completion script for bash, zsh or fish.",
}
# The folders of remedis/operations, and the tasks in each.
SUBJECTS = {
    "diagnose": ("doctor", "top", "timeline", "hosts", "bigkeys", "slowlog", "clients"),
    "cleanup": ("trim", "delete", "expire", "prune", "reclaim"),
    "data": ("split", "copy", "compare", "backup", "restore"),
    "settings": ("harden", "users", "rotate"),
    "topology": ("failover", "restart", "rebalance", "add-node", "remove-node", "repair"),
    "runs": ("apply", "history", "undo", "redis"),
}
# What an operator is trying to do, and the commands for it.
PURPOSES = {
    "Find what is wrong": SUBJECTS["diagnose"],
    "Free memory": SUBJECTS["cleanup"],
    "Move data": SUBJECTS["data"],
    "Change settings": SUBJECTS["settings"],
    "Change servers": SUBJECTS["topology"],
    "Approve, look back, undo, or send one command": SUBJECTS["runs"],
    "Make it routine": ("play", "schedule", "schema"),
    "Get started": ("init", "sandbox", "demo", "completion"),
}
_TASK_NAME = re.compile(r"[a-z][a-z0-9]*(-[a-z][a-z0-9]*)*")


class PlugIns:
    """The tasks that installed packages add, and a warning for each that cannot be used."""

    def __init__(self) -> None:
        """Start with no tasks and no warnings."""
        self.tasks: dict[str, type[Operation[Any]]] = {}
        self.warnings: list[str] = []

    def add(self, entry_point: Any) -> None:
        """Load an entry point's task. If that fails in any way, keep a warning instead."""
        name = entry_point.name.replace("_", "-")
        try:
            self.tasks[name] = self._load(name, entry_point)
        except (Exception, SystemExit) as error:  # whatever another package does, our own tasks must run
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            self.warnings.append(f"the plug-in task {name} ({entry_point.value}) is left out: {cause}")

    def _load(self, name: str, entry_point: Any) -> "type[Operation[Any]]":
        """Return the entry point's class under this name. Raise if the name is bad or taken, or the class unfit."""
        from remedis.framework.operation import Operation

        if not _TASK_NAME.fullmatch(name):
            raise ValueError("a task's name is lower-case words with hyphens")
        if name in BUILT_IN or name in TOOLS or name in self.tasks:
            raise ValueError("another task has this name")
        model = entry_point.load()
        if not (isinstance(model, type) and issubclass(model, Operation)):
            raise TypeError("it does not extend remedis.Operation")
        model.check_definition()
        if model.task() == name:
            return model
        return type(class_name(name), (model,), {"__doc__": model.__doc__, "__module__": model.__module__})


def class_name(task: str) -> str:
    """Return the name of a task's class: AddNode for add-node."""
    return task.title().replace("-", "")


def exists(task: str) -> bool:
    """Return whether a built-in task or a plug-in has this name."""
    return task in BUILT_IN or task in plug_ins().tasks


def summaries() -> dict[str, str]:
    """Return a one-line summary of every task, by the task's name."""
    added = {name: (model.__doc__ or "").strip().partition("\n")[0] for name, model in plug_ins().tasks.items()}
    return BUILT_IN | added


def load(task: str) -> "type[Operation[Any]]":
    """Import a built-in task, or look up a plug-in's, and return its class."""
    if task not in BUILT_IN:
        return plug_ins().tasks[task]
    subject = next(subject for subject, tasks in SUBJECTS.items() if task in tasks)
    module = import_module(f"remedis.operations.{subject}.{task.replace('-', '_')}")
    model: type[Operation[Any]] = getattr(module, class_name(task))
    return model


@cache
def plug_ins() -> PlugIns:
    """Load the tasks of installed packages on the first call, and return them with any warnings."""
    found = PlugIns()
    if _any_package_has_tasks():
        from importlib.metadata import entry_points

        for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
            found.add(entry_point)
    return found


def _any_package_has_tasks() -> bool:
    """Return whether an installed package declares tasks, by a look at its files.

    Importing importlib.metadata takes as long as all the rest of --help.
    """
    files = (file for folder in sys.path for file in Path(folder).glob("*-info/entry_points.txt"))
    return any(ENTRY_POINT_GROUP.encode() in file.read_bytes() for file in files)
