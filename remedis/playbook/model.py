"""A playbook's structure, read and checked without looking at any host."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remedis.core.cron import parse_cron
from remedis.core.documents import Map, parse_yaml, read_text
from remedis.core.errors import UsageError
from remedis.core.options import as_written, flag
from remedis.core.text import did_you_mean
from remedis.framework import registry
from remedis.framework.operation import Impact, Operation
from remedis.inventory.templating import Definition, definitions
from remedis.runner.settings import Settings

PLAY_KEYS = ("name", "hosts", "vars", "serial", "tasks", "tags", "schedule", "gather_facts")
STEP_KEYS = ("name", "loop", "when", "tags", "register", "ignore_errors", "vars")
INVENTORY_ONLY = re.compile(
    r"ansible_\w+|redis_(host|port|socket|username|password|tls\w*|sentinel\w+|tunnel|config|weight|protect|restart_command|service|replica_of)"
)
_ANSIBLE_KEYWORDS = frozenset(
    """
    action always any_errors_fatal args async become become_exe become_flags become_method become_user block
    changed_when check_mode collections connection debugger delay delegate_facts delegate_to diff environment
    fact_path failed_when force_handlers gather_subset gather_timeout handlers ignore_errors ignore_unreachable
    import_playbook import_role import_tasks include include_role include_tasks include_vars listen local_action
    loop_control max_fail_percentage module_defaults no_log notify order poll port post_tasks pre_tasks remote_user
    rescue retries roles run_once strategy throttle timeout until vars_files vars_prompt when
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class PlaybookStep:
    """One item of `tasks`, before any template in it is rendered."""

    source: Map
    task: str
    options: Map
    name: str
    tags: frozenset[str]
    variables: dict[str, Definition]
    register: str | None

    @property
    def operation(self) -> type[Operation[Any]]:
        return registry.load(step_names()[self.task])

    @property
    def may_remove(self) -> bool:
        """Whether any options could make its task need confirming."""
        return self.operation.impact is Impact.REMOVES

    @property
    def conditions(self) -> list[Any]:
        when = self.source.get("when", [])
        return when if isinstance(when, list) else [when]


@dataclass(frozen=True)
class Play:
    """Steps, and the hosts that they run on."""

    source: Map
    name: str
    hosts: str
    variables: dict[str, Definition]
    steps: list[PlaybookStep]
    schedule: str | None


def step_names() -> dict[str, str]:
    """The task that each step's name stands for. A playbook writes add_node, and may write add-node."""
    return {name: task for task in registry.summaries() for name in (task.replace("-", "_"), task)}


def load_playbook(path: Path) -> list[Play]:
    document = parse_yaml(read_text(path), path)
    if not isinstance(document, list) or not document or not all(isinstance(play, Map) for play in document):
        raise UsageError(f"{path}:1: a playbook is a list of plays, each starting with `- name:` or `- hosts:`")
    return [_play(play) for play in document]


def _play(source: Map) -> Play:
    if unknown := source.keys() - PLAY_KEYS:
        key = min(unknown, key=source.lines.__getitem__)
        raise _unknown(source, key, "a play has no keyword", PLAY_KEYS)
    if source.get("gather_facts"):
        raise UsageError(f"{source.place('gather_facts')}: remedis gathers no facts; set gather_facts to false")
    for key in ("hosts", "tasks"):
        if not source.get(key):
            raise UsageError(f"{source.place(key)}: a play needs {key}")
    if not isinstance(source["tasks"], list) or not all(isinstance(step, Map) for step in source["tasks"]):
        raise UsageError(f"{source.place('tasks')}: tasks is a list of steps, each starting with `- name:`")
    if isinstance(source["hosts"], list) and None in source["hosts"]:
        raise UsageError(f"{source.place('hosts')}: hosts has an empty item; quote a pattern that starts with &")
    hosts, schedule = ",".join(_texts(source, "hosts")), _text(source, "schedule")
    try:
        if schedule and "{{" not in schedule:
            parse_cron(schedule)
    except ValueError as error:
        raise UsageError(f"{source.place('schedule')}: {error}") from None
    steps = [_step(step, _tags(source)) for step in source["tasks"]]
    return Play(source, _text(source, "name") or hosts, hosts, _variables(source), steps, schedule)


def _step(source: Map, play_tags: frozenset[str]) -> PlaybookStep:
    if unknown := source.keys() - {*STEP_KEYS, *step_names()}:
        key = min(unknown)
        raise _unknown(source, key, "there is no task or keyword", (*registry.summaries(), *STEP_KEYS))
    tasks = [key for key in source if key in step_names()]
    if len(tasks) != 1:
        raise UsageError(f"{source.place()}: a step runs one task, and this has {' and '.join(tasks) or 'none'}")
    (task,) = tasks
    options = Map(source.path, source.lines[task]) if source[task] is None else source[task]
    if not isinstance(options, Map):
        raise UsageError(f"{source.place(task)}: write the options of {task} as `name: value` lines below it")
    known = registry.load(step_names()[task]).model_fields
    if unknown := options.keys() - known.keys():
        name = min(unknown)
        hint = did_you_mean(name, known)
        if name in STEP_KEYS:
            hint = " It belongs to the step: indent it as far as the task's name."
        elif name in Settings.model_fields:
            hint = f" Give {flag(name)} to `remedis play`."
        raise UsageError(f"{options.place(name)}: {task} has no option {name}.{hint}")
    if (register := _text(source, "register")) and not re.fullmatch(r"[A-Za-z_]\w*", register):
        raise UsageError(f"{source.place('register')}: register takes a variable's name")
    return PlaybookStep(
        source, task, options, _text(source, "name") or task, play_tags | _tags(source), _variables(source), register
    )


def _unknown(source: Map, key: str, complaint: str, known: tuple[str, ...]) -> UsageError:
    task = next((name for name in source if name in step_names()), None)
    if task and key in registry.load(step_names()[task]).model_fields:
        return UsageError(f"{source.place(key)}: {key} is an option of {task}: indent it further than {task}")
    if key in _ANSIBLE_KEYWORDS or key.startswith("with_"):
        cure = "; use loop" if key.startswith("with_") else " here"
        return UsageError(f"{source.place(key)}: remedis does not support Ansible's {key}{cure}")
    return UsageError(f"{source.place(key)}: {complaint} {key}.{did_you_mean(key, known)}")


def _texts(source: Map, key: str) -> list[str]:
    value = source.get(key)
    try:
        return [as_written(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
    except ValueError as error:
        raise UsageError(f"{source.place(key)}: {key}: {error}") from None


def _text(source: Map, key: str) -> str | None:
    if isinstance(source.get(key), list):
        raise UsageError(f"{source.place(key)}: {key} takes one value, not a list")
    return next(iter(_texts(source, key)), None)


def _tags(source: Map) -> frozenset[str]:
    tags = frozenset(tag.strip() for listed in _texts(source, "tags") for tag in listed.split(","))
    # Either would let a step run that was meant to be held back.
    for tag in sorted(tags):
        if "{{" in tag or "{%" in tag:
            raise UsageError(f"{source.place('tags')}: a tag cannot be a template; use when")
        if tag.lower() in ("always", "never") and not tag.islower():
            raise UsageError(f"{source.place('tags')}: write the tag {tag} as {tag.lower()}")
    return tags


def _variables(source: Map) -> dict[str, Definition]:
    if not isinstance(variables := source.get("vars"), Map | None):
        raise UsageError(f"{source.place('vars')}: vars takes `name: value` lines")
    for name in variables or ():
        if INVENTORY_ONLY.fullmatch(name):
            raise UsageError(f"{source.place('vars')}: {name} has an effect only in the inventory; move it there")
    return definitions(variables) if variables else {}
