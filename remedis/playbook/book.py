"""A playbook on an inventory: its plays, their hosts, and the steps that the tags choose."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from remedis.core.errors import UsageError
from remedis.core.text import did_you_mean
from remedis.inventory.host import LOCALHOST, Host, localhost
from remedis.inventory.templating import Definition, ValueNotKnown, Variables
from remedis.inventory.vars_files import read_variables
from remedis.playbook.loader import Loader
from remedis.playbook.model import INVENTORY_ONLY, Entry, Include, Play, PlaybookStep
from remedis.playbook.options import PlayOptions, split_tags
from remedis.playbook.rendering import render
from remedis.runner.serial import batch_sizes
from remedis.runner.settings import Settings


class Book:
    """A playbook with its inventory and its flags. Both the validation and the run look things up in it."""

    def __init__(self, options: PlayOptions, settings: Settings) -> None:
        """Load the playbook and its inventory. Raise UsageError if --only names no play."""
        self.options = options
        self.settings = settings
        self.loader = Loader()
        self.plays = self.loader.playbook(options.file)
        if options.only:
            names = [play.name for play in self.plays]
            if options.only not in names:
                raise UsageError(f"{options.file} has no play named {options.only}.{did_you_mean(options.only, names)}")
            self.plays = [play for play in self.plays if play.name == options.only]
        self.tags = split_tags(options.tags)
        self.skipped_tags = split_tags(options.skip_tags)
        self.fleet = settings.fleet(options.file.parent)
        self.vars_files: dict[Path, dict[str, Definition]] = {}
        self.extra = options.definitions(self._read_vars)
        self._localhost = localhost()

    def hosts(self, play: Play) -> list[Host]:
        """Return the hosts that the play's pattern selects within --limit. Raise UsageError for a bad pattern."""
        pattern = self.render(play, "hosts", play.hosts)
        pattern = ",".join(map(str, pattern)) if isinstance(pattern, list) else str(pattern)
        if pattern == LOCALHOST and LOCALHOST not in self.fleet.names:
            return [self._localhost]
        limit = self.settings.limit
        if limit is not None:
            self.fleet.select(limit)  # a mistake in it is not the play's
        try:
            return self.fleet.select(pattern, limit)
        except UsageError as error:
            raise error.at(play.source.place("hosts")) from None

    def render(self, play: Play, keyword: str, value: Any) -> Any:
        """Return the rendered `value` of a play's keyword, such as `hosts`. It sees no host's variables."""
        facts = {"groups": self.fleet.groups, "playbook_dir": str(play.folder.absolute())}
        variables = Variables({**play.variables, **self.extra}, facts, vault=self.fleet.vault)
        if "{" in str(value):
            with suppress(UsageError):  # the name of a file may need a host
                variables = variables.extended(self.from_vars_files(play, variables) | self.extra)
        return variables.render(value, play.source.place(keyword), keyword)

    def batch_sizes(self, play: Play, hosts: int) -> list[int]:
        """Return the sizes of the batches for `hosts` hosts, from --serial or else the play's `serial`.

        The last size is used for all further batches.
        """
        serial = self.settings.serial or self.render(play, "serial", play.source.get("serial", "100%"))
        try:
            return batch_sizes(serial, hosts)
        except UsageError as error:
            raise error.at(play.source.place("serial")) from None

    def is_chosen(self, step: PlaybookStep) -> bool:
        """Return whether --tags and --skip-tags let the step run.

        A step tagged `always` runs whatever --tags says. One tagged `never` runs only if --tags names a tag of it.
        """
        tags = step.inherited.tags
        asked_for = tags & {*self.tags, "always"}
        by_default = "never" not in tags and (not self.tags or "all" in self.tags)
        skipped = tags & self.skipped_tags or ("all" in self.skipped_tags and "always" not in tags)
        return bool((asked_for or by_default) and not skipped)

    def included(self, include: Include, variables: Variables) -> tuple[str, list[Entry]]:
        """Return an include's rendered file name, and the steps in that file.

        Raise UsageError if the name depends on the result of a step that has not run.
        """
        place = include.step.options.place()
        try:
            name = str(render(include.step.options["file"], place, "include_tasks", variables))
        except ValueNotKnown:
            raise UsageError(
                f"{place}: the file's name depends on an earlier step, so it cannot be checked beforehand. Write an "
                "include with a condition for each file"
            ) from None
        return name, self.loader.included(include, name)

    def from_vars_files(self, play: Play, variables: Variables) -> dict[str, Definition]:
        """Return the variables of the play's vars_files. Raise UsageError if an entry has no file that exists."""
        listed = play.source.get("vars_files") or []
        place = play.source.place("vars_files")
        found: dict[str, Definition] = {}
        for entry in _as_list(listed):
            names = variables.extended(found | self.extra).render(entry, place, "vars_files")
            paths = list(_candidates(play.folder, _as_list(names)))
            if not (path := next((path for path in paths if path.is_file()), None)):
                raise UsageError(f"{place}: there is no file {paths[0] if paths else 'in this list'}")
            found |= self._read_vars(path)
        return found

    def _read_vars(self, path: Path) -> dict[str, Definition]:
        """Return the variables in a file, which is read only once.

        Warn of those that work only in the inventory, such as redis_port.
        Raise UsageError if the file has a pattern in redis_protect that the inventory lacks: it would protect nothing.
        """
        if path not in self.vars_files:
            self.vars_files[path] = read_variables(path, self.fleet.vault)
            for name, (value, place) in self.vars_files[path].items():
                if name == "redis_protect" and not self._inventory_protects(value):
                    raise UsageError(f"{place}: redis_protect protects keys only in the inventory; move it there")
                if INVENTORY_ONLY.fullmatch(name):  # such a file often serves Ansible's roles too
                    self.fleet.warnings.append(f"{place}: remedis connects by the inventory's {name}, not by this one")
        return self.vars_files[path]

    def _inventory_protects(self, written: object) -> bool:
        """Return whether each pattern in this value of redis_protect is also in that of some host of the inventory."""
        listed = (host.variables.defined.get("redis_protect") for host in self.fleet.usable)
        known = [pattern for definition in listed if definition for pattern in _as_list(definition.value)]
        return all(pattern in known for pattern in _as_list(written or []))


def _as_list(value: object) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def _candidates(folder: Path, names: Sequence[object]) -> Iterator[Path]:
    """Yield the places where each file of variables may be: beside the playbook, and in its folder `vars`."""
    for name in names:
        path = Path(str(name)).expanduser()
        yield from (folder / path, folder / "vars" / path)
