"""A server's configuration on disk: what a restart would give, and the edit that makes it right."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath

from remedis.operations.base import Target
from remedis.operations.harden import guard
from remedis.operations.harden.edits import Draft, lines_for
from remedis.operations.harden.goals import Goal, right_by_default
from remedis.operations.harden.risks import password_hash, startup_faults
from remedis.server.conf import Configuration, canonical, directives_in
from remedis.server.machine import FileTrouble, Machine


@dataclass
class Edit:
    old: dict[str, str] = field(default_factory=dict)
    new: dict[str, str] = field(default_factory=dict)
    goals: list[Goal] = field(default_factory=list)  # those that it brings about
    obstacles: dict[str, str] = field(default_factory=dict)  # by setting: why it cannot last, and the cure


class ConfigFiles:
    def __init__(self, target: Target) -> None:
        access = target.host.file_access
        assert access
        self.machine = Machine(target.session.network, access.ssh, access.become)
        self._server = target.server
        self.main = self._server.about.get("config_file", "")

    def read(self, path: str) -> str:
        return self.machine.read(path).decode(errors="surrogateescape")

    def write(self, path: str, text: str, like: str = "") -> None:
        self.machine.replace(path, text.encode(errors="surrogateescape"), like)

    def load(self) -> Configuration:
        """The files as they are now, the ACL file among them."""
        self._check_machine()
        folder = self._server.config("dir").get("dir") or str(PurePosixPath(self.main).parent)
        configuration = Configuration.load(self.main, self.read, self.machine.expand, folder)
        if acl_file := configuration.value("aclfile"):
            path = str(PurePosixPath(folder) / acl_file)
            configuration.texts[path] = self.read(path)
            # An ACL file has no quoting, so a quote in it is an ordinary character.
            configuration.directives += directives_in(
                configuration.texts[path].replace('"', "_").replace("'", "_"), path
            )
        return configuration

    @cached_property
    def arguments(self) -> list[str] | None:
        return self.machine.arguments(self._server.about["process_id"])

    def saved(self, configuration: Configuration, name: str) -> str | None:
        if not (user := guard.user_of(name)):
            return configuration.value(name)
        if lines := lines_for(name, configuration.directives):
            return guard.allowed(lines[-1].arguments[1:], self._server)
        return guard.allowed(["+@all"], self._server) if user == "default" else None

    def lasts(self, configuration: Configuration, goal: Goal) -> bool:
        value = self.on_command_line(goal.name)
        if value is None:
            value = self.saved(configuration, goal.name)
        return right_by_default(goal, self._server.release) if value is None else goal.met_by(value)

    def on_command_line(self, name: str) -> str | None:
        options: dict[str, list[str]] = {}
        values: list[str] = []
        for word in (part for argument in self.arguments or () for part in (argument.split() or [""])):
            if word.startswith("--"):
                values = options[canonical(word[2:])] = []
            else:
                values.append(word)
        return " ".join(options[canonical(name)]) if canonical(name) in options else None

    def plan(self, goals: Sequence[Goal]) -> Edit:
        try:
            configuration = self.load() if self.main else Configuration("")
        except FileTrouble as trouble:
            return Edit(obstacles=dict.fromkeys((goal.name for goal in goals), _cure(trouble)))
        edit, draft = Edit(configuration.texts), Draft(configuration)
        broken = next(startup_faults(configuration, self._server.release), None)
        for goal in goals:
            if broken:
                edit.obstacles[goal.name] = f"the server would not start with its files as they are: {broken}"
            elif self.lasts(configuration, goal):
                continue
            elif self.on_command_line(goal.name) is not None:
                edit.obstacles[goal.name] = (
                    "the server's command line overrides the file; change it there, in its unit or container"
                )
            elif not self.main:
                edit.obstacles[goal.name] = NO_FILE
            elif obstacle := self._draft(draft, configuration, goal):
                edit.obstacles[goal.name] = obstacle
            else:
                edit.goals.append(goal)
        try:
            for path in (texts := draft.texts()):
                self.machine.check_replaceable(path)
            edit.new = texts
        except FileTrouble as trouble:
            edit.obstacles |= dict.fromkeys((goal.name for goal in edit.goals), _cure(trouble))
            edit.goals = []
        return edit

    def _draft(self, draft: Draft, configuration: Configuration, goal: Goal) -> str | None:
        has_acl_file = bool(configuration.value("aclfile"))
        if goal.name == "requirepass" and (
            has_acl_file or lines_for(guard.PREFIX + "default", configuration.directives)
        ):
            return "an ACL rule for the default user overrides requirepass at the start; change the password there"
        if not (user := guard.user_of(goal.name)):
            draft.set(goal)
            return None
        rules = guard.rules_for(goal.value, self._server)
        if lines := lines_for(goal.name, configuration.directives):
            draft.extend(lines[-1], rules)
            return None
        if user != "default" or has_acl_file:
            return f"no file defines the user {user}; save it first, with ACL SAVE or a `user` line"
        # A `user default` line replaces the stock user, so it must say all that the files implied.
        password = self.on_command_line("requirepass") or configuration.value("requirepass")
        login = "#" + password_hash(password) if password else "nopass"
        channels = ["&*"] * (self._server.release.version >= (6, 2))
        draft.add(["user", "default", "on", login, "~*", *channels, "+@all", *rules])
        return None

    def _check_machine(self) -> None:
        pid = self._server.about.get("process_id", "0")
        program = PurePosixPath(self._server.about.get("executable", "redis")).name
        if not any(name in self.machine.title(pid) for name in (program, "redis", "valkey")):
            raise FileTrouble(
                f"{self.machine.name} has no server with process id {pid}, so its {self.main} may be another's. "
                "For a server in a container, set ansible_connection=none"
            )


NO_FILE = "the server was started without a config file; give it one, or put the settings on its command line"


def _cure(trouble: FileTrouble) -> str:
    if "ansible_connection" in str(trouble) or "could not start" in str(trouble):
        return str(trouble)
    return f"{trouble}; set ansible_become, or change the file at its source (a ConfigMap, an image)"
