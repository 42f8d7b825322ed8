"""Reads a playbook and the files that it names, and checks them without looking at any host."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from remedis.core.cron import parse_cron
from remedis.core.documents import Map, parse_yaml, read_text
from remedis.core.errors import UsageError
from remedis.core.options import flag
from remedis.core.text import did_you_mean
from remedis.playbook.keywords import inherit, option_names, require_known, text_of, texts_of, variables_of
from remedis.playbook.model import (
    BLOCK_SECTIONS,
    INCLUDE_KEYS,
    INHERITED_KEYS,
    INVENTORY_ONLY,
    LOCAL_STEPS,
    PLAY_KEYS,
    STEP_KEYS,
    Block,
    Entry,
    Include,
    Inherited,
    Play,
    PlaybookStep,
    step_names,
)
from remedis.runner.settings import Settings

MAX_NESTING = 32  # files within files
MAX_STEPS = 100_000  # with every import expanded
_INCLUDES = ("include_tasks", "import_tasks")
_VARIABLE = re.compile(r"[A-Za-z_]\w*")
_PAIR = re.compile(r"""\s*(\w+)=("[^"]*"|'[^']*'|(?:\{\{.*?\}\}|[^\s"'])+)""")


class Loader:
    """The reader of a playbook's files. It reads each file once."""

    def __init__(self) -> None:
        """Start with no file read, and with only the built-in tags: all, always and never."""
        self.texts: dict[Path, str] = {}
        self.tags = {"all", "always", "never"}
        self._documents: dict[Path, Any] = {}
        self._included: dict[tuple[int, Path], tuple[Include, list[Entry]]] = {}
        self._steps = 0

    @property
    def sha256(self) -> str:
        """The hash of all the files that have been read so far."""
        return hashlib.sha256("\0".join(sorted(self.texts.values())).encode()).hexdigest()

    def playbook(self, path: Path, around: Inherited | None = None) -> list[Play]:
        """Read and check a playbook, and return its plays with each import_playbook expanded.

        `around` is what an imported playbook inherits from the import.
        Raise UsageError, with the file and line, for a mistake in it.
        """
        around = (around or Inherited()).in_file(path)
        document = self._document(path)
        if not isinstance(document, list) or not document or not all(isinstance(play, Map) for play in document):
            raise UsageError(f"{path}:1: a playbook is a list of plays, each starting with `- name:` or `- hosts:`")
        plays = []
        for source in map(_with_short_names, document):
            if "import_playbook" in source:
                require_known(source, ("import_playbook", "name", "tags", "vars", "when"), "an import has no keyword")
                file = self._find(self._static_name(source, "import_playbook"), source.place("import_playbook"), around)
                plays += self.playbook(file, inherit(around, source))
            else:
                plays.append(self._play(source, around))
        return plays

    def included(self, include: Include, name: str) -> list[Entry]:
        """Return the steps of the file that an include names, parsed once for each include and file."""
        path = self._find(name, include.step.source.place(include.step.task), include.around)
        if (id(include), path) not in self._included:
            self._included[id(include), path] = include, self._file_of_steps(path, include.around)
        return self._included[id(include), path][1]

    def _document(self, path: Path) -> Any:
        """Return a YAML file's parsed content, and read it only once."""
        if path not in self._documents:
            self.texts[path] = read_text(path)
            self._documents[path] = parse_yaml(self.texts[path], path)
        return self._documents[path]

    def _find(self, name: str, place: str, around: Inherited) -> Path:
        """Return the path of the file `name`, looked up beside each including file, from the innermost outwards.

        Raise UsageError at `place` (file:line) if it is missing, includes itself, or is nested too deeply.
        """
        candidates = [file.parent / Path(name).expanduser() for file in reversed(around.files)]
        if not (path := next((path for path in candidates if path.is_file()), None)):
            raise UsageError(f"{place}: there is no file {candidates[0]}")
        if any(path.samefile(file) for file in around.files):
            circle = " > ".join(file.name for file in (*around.files, path))
            raise UsageError(f"{place}: the files include each other in a circle: {circle}")
        if len(around.files) >= MAX_NESTING:
            raise UsageError(f"{place}: files are nested deeper than the limit of {MAX_NESTING}")
        return path

    def _static_name(self, source: Map, keyword: str) -> str:
        """Return the name of an import's file. Refuse any template in it but `{{ playbook_dir }}`."""
        name = _file_name(source, keyword).replace("{{ playbook_dir }}", str(source.path.parent.absolute()))
        if "{{" in name:
            raise UsageError(f"{source.place(keyword)}: {keyword} takes no template; include_tasks does")
        return name

    def _file_of_steps(self, path: Path, around: Inherited) -> list[Entry]:
        """Parse an included or imported file, and return its steps, which inherit the keywords in `around`."""
        return self._items(self._document(path) or [], f"{path}:1", "a file of tasks", around.in_file(path))

    def _play(self, source: Map, around: Inherited) -> Play:
        """Parse a play and its steps. Refuse unknown keywords, gather_facts, a bad schedule, and no hosts or tasks."""
        require_known(source, PLAY_KEYS, "a play has no keyword")
        if source.get("gather_facts"):
            raise UsageError(f"{source.place('gather_facts')}: remedis gathers no facts; set gather_facts to false")
        if not source.get("hosts"):
            raise UsageError(f"{source.place('hosts')}: a play needs hosts")
        if source.get("tasks") is None:
            raise UsageError(f"{source.place('tasks')}: a play needs tasks")
        if isinstance(source["hosts"], list) and None in source["hosts"]:
            raise UsageError(f"{source.place('hosts')}: hosts has an empty item; quote a pattern that starts with &")
        hosts = ",".join(texts_of(source, "hosts"))
        schedule = text_of(source, "schedule")
        try:
            if schedule and "{{" not in schedule:
                parse_cron(schedule)
        except ValueError as error:
            raise UsageError(f"{source.place('schedule')}: {error}") from None
        for_steps = replace(inherit(around, source), variables={})
        items = self._items(source["tasks"], source.place("tasks"), "tasks", for_steps)
        variables = variables_of(source) | around.variables
        return Play(source, text_of(source, "name") or hosts, hosts, variables, items, schedule)

    def _items(self, listed: Any, place: str, what: str, around: Inherited) -> list[Entry]:
        """Parse a YAML list of steps, which inherit the keywords in `around`, and return the entries.

        Raise UsageError if `listed` is no such list, or the playbook grows beyond MAX_STEPS.
        `place` (file:line) and `what`, such as "tasks", name the list in the message.
        """
        if not isinstance(listed, list) or not all(isinstance(item, Map) for item in listed):
            raise UsageError(f"{place}: {what} is a list of steps, each starting with `- name:`")
        self._steps += len(listed)
        if self._steps > MAX_STEPS:
            raise UsageError(f"{place}: the playbook has more than the limit of {MAX_STEPS:,} steps")
        return [self._item(_with_short_names(source), around) for source in listed]

    def _item(self, source: Map, around: Inherited) -> Entry:
        """Parse one entry of a list as a block, an include or a step. An import_tasks becomes a block.

        The entry's tags are added to `tags`. Raise UsageError for an unknown keyword.
        """
        inherited = inherit(around, source)
        self.tags |= inherited.tags
        if "block" in source:
            require_known(source, (*BLOCK_SECTIONS, *INHERITED_KEYS), "a block has no keyword")
            return Block(
                *(self._items(source.get(name) or [], source.place(name), name, inherited) for name in BLOCK_SECTIONS)
            )
        if "import_tasks" in source:
            require_known(source, ("import_tasks", *INHERITED_KEYS), "import_tasks has no keyword")
            path = self._find(self._static_name(source, "import_tasks"), source.place("import_tasks"), around)
            return Block(self._file_of_steps(path, inherited))
        if "include_tasks" in source:
            return self._include(source, around, inherited)
        return _step(source, inherited)

    def _include(self, source: Map, around: Inherited, inherited: Inherited) -> Include:
        """Parse an include_tasks step, and read its file at once unless the name is a template.

        The file's steps inherit `around`. `inherited` adds the include's own keywords, and is for the include itself.
        """
        require_known(source, ("include_tasks", *INCLUDE_KEYS), "include_tasks has no keyword")
        options = Map(source.path, source.lines["include_tasks"])
        options["file"] = name = _file_name(source, "include_tasks")
        step = PlaybookStep(source, "include_tasks", options, text_of(source, "name") or "include_tasks", inherited)
        include = Include(step, around)
        if "{{" not in name:
            self.included(include, name)
        return include


def _with_short_names(source: Map) -> Map:
    """Return the mapping with short names as its keys: debug for ansible.builtin.debug."""
    short = Map(source.path, source.line)
    for key, value in source.items():
        name = key.removeprefix("ansible.builtin.")
        short[name] = value
        short.lines[name] = source.lines[key]
    return short


def _file_name(source: Map, keyword: str) -> str:
    """Return the file that an import or include names, directly or under `file`. Raise UsageError for none."""
    if isinstance(source[keyword], Map):
        require_known(source[keyword], ("file",), f"{keyword} has no option")
        source = source[keyword]
        keyword = "file"
    if not (name := text_of(source, keyword)):
        raise UsageError(f"{source.place(keyword)}: {keyword} needs the name of a file")
    return name


def _step(source: Map, inherited: Inherited) -> PlaybookStep:
    """Parse a step. Raise UsageError unless it has exactly one task, and valid keywords and option names."""
    names = {*step_names(), *LOCAL_STEPS}
    require_known(source, {*STEP_KEYS, *names} | {"block", *_INCLUDES}, "there is no task or keyword")
    tasks = [key for key in source if key in names]
    if len(tasks) != 1:
        raise UsageError(f"{source.place()}: a step runs one task, and this has {' and '.join(tasks) or 'none'}")
    (task,) = tasks
    options = _options(source, task)
    if (register := text_of(source, "register")) and not _VARIABLE.fullmatch(register):
        raise UsageError(f"{source.place('register')}: register takes a variable's name")
    return PlaybookStep(source, task, options, text_of(source, "name") or task, inherited, register)


def _options(source: Map, task: str) -> Map:
    """Return a step's options, not yet rendered. Raise UsageError for a name that its task does not take."""
    options = source[task]
    is_line_of_pairs = isinstance(options, str) and task in LOCAL_STEPS and not _PAIR.sub("", options).strip()
    if options is None or is_line_of_pairs:
        pairs = _PAIR.findall(options or "")
        options = Map(source.path, source.lines[task])
        options.update({name: value[1:-1] if value[0] in "\"'" else value for name, value in pairs})
    if not isinstance(options, Map):
        raise UsageError(f"{source.place(task)}: write the options of {task} as `name: value` lines below it")
    if task == "set_fact":
        for name in options:
            if not _VARIABLE.fullmatch(name) or INVENTORY_ONLY.fullmatch(name):
                raise UsageError(f"{options.place(name)}: {name} is no variable that a step can set")
    elif unknown := options.keys() - (known := option_names(task)):
        name = min(unknown)
        hint = did_you_mean(name, known)
        if name in STEP_KEYS:
            hint = " It belongs to the step: indent it as far as the task's name."
        elif name in Settings.model_fields:
            hint = f" Give {flag(name)} to `remedis play`."
        raise UsageError(f"{options.place(name)}: {task} has no option {name}.{hint}")
    return options
