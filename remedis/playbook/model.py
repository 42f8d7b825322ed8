"""A playbook's structure, before any template in it is rendered."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from remedis.core.documents import Map
from remedis.framework import registry
from remedis.framework.operation import Impact, Operation
from remedis.inventory.templating import Definition

PLAY_KEYS = (
    "name",
    "hosts",
    "vars",
    "vars_files",
    "serial",
    "tasks",
    "tags",
    "schedule",
    "gather_facts",
    "check_mode",
    "run_once",
    "ignore_errors",
)
# What a block or an import hands down to its steps.
INHERITED_KEYS = ("name", "when", "tags", "vars", "ignore_errors", "check_mode", "run_once")
STEP_KEYS = (*INHERITED_KEYS, "loop", "register", "failed_when", "until", "retries", "delay")
INCLUDE_KEYS = ("name", "when", "tags", "vars", "loop")
BLOCK_SECTIONS = ("block", "rescue", "always")
# The steps that need no server, with their options. set_fact takes any.
LOCAL_STEPS: dict[str, tuple[str, ...]] = {
    "debug": ("msg", "var", "verbosity"),
    "assert": ("that", "fail_msg", "msg", "success_msg", "quiet"),
    "fail": ("msg",),
    "pause": ("seconds", "minutes", "prompt"),
    "set_fact": (),
}
INVENTORY_ONLY = re.compile(
    r"ansible_\w+|redis_(host|port|socket|username|password|requirepass|tls\w*|sentinel\w+|tunnel|config|weight|protect"
    r"|old_password|restart_command|service|replica_of|config_file|check_aof|users)"
)


class Condition(NamedTuple):
    """An expression that must be true or false, and where it was written."""

    expression: Any
    place: str


def conditions_of(source: Map, keyword: str) -> tuple[Condition, ...]:
    """Return the conditions under a keyword such as `when`, which may be one or a list."""
    written = source.get(keyword, [])
    return tuple(
        Condition(each, source.place(keyword)) for each in (written if isinstance(written, list) else [written])
    )


@dataclass(frozen=True)
class Inherited:
    """What a step has from the play, the blocks and the imports around it, and from itself."""

    tags: frozenset[str] = frozenset()
    conditions: tuple[Condition, ...] = ()
    variables: dict[str, Definition] = field(default_factory=dict)
    switches: dict[str, Definition] = field(default_factory=dict)  # ignore_errors, check_mode and run_once
    files: tuple[Path, ...] = ()  # from the playbook down to the file that it is in

    def in_file(self, path: Path) -> "Inherited":
        """Return a copy with `path` added to `files`, the chain of files that include one another."""
        return replace(self, files=(*self.files, path))


@dataclass(frozen=True)
class PlaybookStep:
    """One item of `tasks` that does something."""

    source: Map
    task: str
    options: Map
    name: str
    inherited: Inherited
    register: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether it runs without a server, as `debug` does."""
        return self.task in LOCAL_STEPS

    @property
    def operation(self) -> type[Operation[Any]]:
        """The class of its task."""
        return operation_of(self.task)

    @property
    def may_remove(self) -> bool:
        """Whether its task can remove data, and so may need confirmation, depending on the options."""
        return not self.is_local and self.operation.impact is Impact.REMOVES

    @property
    def repeats(self) -> bool:
        """Whether it has `until` or `retries`."""
        return "until" in self.source or "retries" in self.source


@dataclass(frozen=True)
class Include:
    """An include_tasks step. Its file gets what is around it and its variables, but not its tags or its condition."""

    step: PlaybookStep
    around: Inherited


@dataclass(frozen=True)
class Block:
    """Steps, those for the hosts that fail in them, and those for all hosts afterwards."""

    steps: "list[Entry]"
    rescue: "list[Entry]" = field(default_factory=list)
    always: "list[Entry]" = field(default_factory=list)


Entry = PlaybookStep | Include | Block


@dataclass(frozen=True)
class Play:
    """Steps, and the hosts that they run on."""

    source: Map
    name: str
    hosts: str
    variables: dict[str, Definition]
    items: list[Entry]
    schedule: str | None

    @property
    def folder(self) -> Path:
        """The folder of its playbook."""
        return self.source.path.parent


def steps_in(items: Sequence[Entry]) -> Iterator[PlaybookStep]:
    """Yield every step, with those in blocks, `rescue` and `always`. Yield an include itself, not its file's steps."""
    for item in items:
        if isinstance(item, Block):
            yield from steps_in([*item.steps, *item.rescue, *item.always])
        else:
            yield item.step if isinstance(item, Include) else item


def step_names() -> dict[str, str]:
    """Return a mapping from each name that a step may use to its task: add_node and add-node both give add-node."""
    return {name: task for task in registry.summaries() for name in (task.replace("-", "_"), task)}


def operation_of(step_name: str) -> type[Operation[Any]]:
    """Return the class of the task that a step names."""
    return registry.load(step_names()[step_name])
