"""A server's configuration on disk: what a restart would give, and the edit that makes it right."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath

from remedis.core.errors import FileAccessError, UnusableConfig
from remedis.framework.context import PlanContext
from remedis.server.conf import Configuration, Directive, directives_in, options_as_text
from remedis.server.connection import ReadOnlyServer
from remedis.server.machine import Machine
from remedis.toolkit.config import guard
from remedis.toolkit.config.edits import Draft, lines_for
from remedis.toolkit.config.goals import Goal, departs_from_baseline, right_by_default
from remedis.toolkit.config.logins import DEFAULT_USER, User, Users
from remedis.toolkit.config.neighbours import is_changed_alike, neighbours_with_file
from remedis.toolkit.config.risks import live_only, module_not_loaded, password_hash, startup_faults

_COMMAND_LINE = "the command line"


@dataclass
class Edit:
    """The text of some files before and after, by path."""

    old: dict[str, str] = field(default_factory=dict)
    new: dict[str, str] = field(default_factory=dict)
    goals: list[Goal] = field(default_factory=list)  # those that it brings about
    obstacles: dict[str, str] = field(default_factory=dict)  # by setting: why it cannot last, and the cure


class ConfigFiles:
    """One server's config files, its ACL file and its command line."""

    def __init__(self, context: PlanContext, server: ReadOnlyServer | None = None) -> None:
        """Prepare to read the files of `server`, by default the context's own, on the machine of the context's host."""
        self.machine = context.machine
        self._context = context
        self._server = server or context.server
        self.main = self._server.about.get("config_file", "")
        self._edited: dict[str, str] = {}

    def after(self, edit: Edit) -> "ConfigFiles":
        """Return the files as they would read after an edit. Nothing is written."""
        files = ConfigFiles(self._context, self._server)
        files._edited = edit.new
        return files

    def read(self, path: str) -> str:
        """Return the text of a file on the server's machine.

        In an object that `after` has made, an edited file gives its new text.
        """
        if path in self._edited:
            return self._edited[path]
        return self.machine.read(path).decode(errors="surrogateescape")

    @staticmethod
    def write(machine: Machine, path: str, text: str, like: str = "", *, expected: str | None) -> None:
        """Replace a file's text. Raise FileChanged unless it still holds the `expected` text, or that is None.

        If `like` names a file, the new one gets its mode and owner.
        """
        old = None if expected is None else expected.encode(errors="surrogateescape")
        machine.replace(path, text.encode(errors="surrogateescape"), like, expected=old)

    def check_editable(self, path: str, *, for_all: bool = True) -> None:
        """Raise FileAccessError if we could not replace a file, or if another server starts from the same file.

        With `for_all`, another server may share the file if this run changes that server in the same way.
        """
        context = self._context
        self.machine.check_replaceable(path)
        for other in neighbours_with_file(context, context.host, self._server, path):
            if not (for_all and is_changed_alike(context, context.host, other)):
                raise UnusableConfig(
                    f"{other.name} starts from {path} too, and would take this change. Give each its own file"
                )

    def load(self) -> Configuration:
        """Read the config file, its includes and the ACL file anew. Raise UnusableConfig on the wrong machine."""
        self._check_machine()
        configuration = Configuration.load(self.main, self.read, self.machine.expand, self._folder)
        if path := self.acl_file(configuration):
            configuration.texts[path] = self.read(path)
            configuration.directives += acl_directives(configuration.texts[path], path)
        return configuration

    @cached_property
    def arguments(self) -> list[str] | None:
        """The server's command line, or None if it cannot be read."""
        pid = self._server.about.get("process_id", "0")
        return self.machine.process(pid).arguments() if self._runs_here else None

    @cached_property
    def command_line(self) -> Configuration:
        """The server's command-line options and the files that they include. They override the config file."""
        text = options_as_text(self.arguments or [])
        return Configuration.load(
            _COMMAND_LINE,
            lambda path: text if path == _COMMAND_LINE else self.read(path),
            self.machine.expand,
            self._folder,
        )

    def saved(self, configuration: Configuration, name: str) -> str | None:
        """Return the value that the configuration gives a setting, or None.

        For a name such as `user app`, the value says which of KEYS, FLUSHALL and FLUSHDB that user may run.
        """
        if not (user := guard.user_of(name)):
            return configuration.value(name)
        if lines := lines_for(name, configuration.directives):
            return guard.allowed(lines[-1].arguments[1:], self._server)
        return guard.allowed(["+@all"], self._server) if user == "default" else None

    def lasts(self, configuration: Configuration, goal: Goal) -> bool:
        """Return whether the goal would hold after a restart: by the command line, the files or the default."""
        value = self.on_command_line(goal.name)
        if value is None:
            value = self.saved(configuration, goal.name)
        return right_by_default(goal, self._server.release) if value is None else goal.met_by(value)

    def on_command_line(self, name: str) -> str | None:
        """Return the value that the server's command line gives a setting, or None."""
        return self.saved(self.command_line, name) if lines_for(name, self.command_line.directives) else None

    def at_start(self, name: str) -> str | None:
        """Return the value that the command line or the files would give a setting, if either names it."""
        value = self.on_command_line(name)
        return self.saved(self.as_first_read, name) if value is None else value

    def users_at_start(self) -> Users:
        """Return the users that the server would have after a restart.

        They come from the ACL file, or else from the `user` lines and requirepass of the files and the command line.
        """
        configuration = self.as_first_read
        password = self.at_start("requirepass")
        lines = [line.arguments for line in (*configuration.all("user"), *self.command_line.all("user"))]
        if password is None and self.arguments is None:
            password = self._server.setting("requirepass")  # which the command line that we cannot read may name
        if acl_file := self.acl_file(configuration):
            text = self.read(acl_file)
            lines = [words[1:] for line in text.splitlines() if (words := line.split())[:1] == ["user"]]
            password = None  # an ACL file makes all users anew
        return {DEFAULT_USER: User.with_password(password)} | {words[0]: User.of(words[1:]) for words in lines if words}

    @cached_property
    def as_first_read(self) -> Configuration:
        """The files, read once. Raises UnusableConfig if there is no file and no readable command line."""
        if self.main:
            return self.load()
        if self.arguments is None:
            raise UnusableConfig("it has no config file, and its command line cannot be read; set ansible_become")
        return Configuration("")

    def plan(self, goals: Sequence[Goal]) -> Edit:
        """Return the edit that makes these goals survive a restart, and why some cannot. Nothing is written.

        The Edit has the files' old and new texts, the goals that it saves, and each other goal's obstacle.
        A goal that would survive already is left out. A file that cannot be read or replaced is an obstacle.
        """
        try:
            configuration = self.load() if self.main else Configuration("")
            _ = self.command_line
        except FileAccessError as error:
            return Edit(obstacles=dict.fromkeys((goal.name for goal in goals), with_cure(error)))
        edit = Edit(configuration.texts)
        draft = Draft(configuration)
        broken = next(startup_faults(configuration, self._server.release), None)
        for goal in goals:
            if broken:
                edit.obstacles[goal.name] = f"the server would not start with its files as they are: {broken}"
            elif self.lasts(configuration, goal) and not self._rests_on_an_include(configuration, goal):
                continue
            elif obstacle := self._obstacle(configuration, goal) or self._draft(draft, configuration, goal):
                edit.obstacles[goal.name] = obstacle
            else:
                edit.goals.append(goal)
        try:
            for path in (texts := draft.texts()):
                self.check_editable(path)
            edit.new = texts
        except FileAccessError as error:
            edit.obstacles |= dict.fromkeys((goal.name for goal in edit.goals), with_cure(error))
            edit.goals = []
        return edit

    def _obstacle(self, configuration: Configuration, goal: Goal) -> str | None:
        """Return why no line in a config file can make the goal survive a restart, or None if one can.

        The setting may be live only, on the command line, or of a module not loaded at the start. Or there is no file.
        """
        if reason := live_only(goal.name, self._server.release):
            return reason
        if self.on_command_line(goal.name) is not None:
            return "the server's command line overrides the file; change it there, in its unit or container"
        if not self.main:
            return NO_FILE
        if guard.user_of(goal.name):
            return None
        return module_not_loaded(goal.name, self._server, configuration, self.command_line)

    def _rests_on_an_include(self, configuration: Configuration, goal: Goal) -> bool:
        """Return whether a goal that is laxer than `harden`'s baseline gets its value from an included file.

        Hardening another server that shares that file would take the value away.
        It is False if the command line sets the value, or if the setting's last line is in the main file.
        """
        lines = configuration.all(goal.name)
        included = bool(lines) and lines[-1].path != self.main
        return included and departs_from_baseline(goal) and self.on_command_line(goal.name) is None

    def _may_edit(self, path: str) -> bool:
        """Return whether we could replace this file."""
        try:
            self.machine.check_replaceable(path)
        except FileAccessError:
            return False
        return True

    def acl_file(self, configuration: Configuration) -> str | None:
        """Return the ACL file's path, by the command line, the files or the live setting, or None.

        The live setting counts since a command line that cannot be read may name the file.
        """
        named = self.on_command_line("aclfile") or configuration.value("aclfile")
        if named is None:
            named = self._server.setting("aclfile")
        return str(PurePosixPath(self._folder) / named) if named else None

    def _draft(self, draft: Draft, configuration: Configuration, goal: Goal) -> str | None:
        """Add a goal to the draft and return None, or return why it cannot be saved.

        A setting gets its line. A --guard-user goal extends its user's line, or adds one for the default user.
        """
        has_acl_file = bool(self.acl_file(configuration))
        if goal.name == "requirepass" and (
            has_acl_file or lines_for(guard.PREFIX + "default", configuration.directives)
        ):
            return "an ACL rule for the default user overrides requirepass at the start; change the password there"
        if not (user := guard.user_of(goal.name)):
            draft.set(goal, self._may_edit)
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
        if {rule for rule in guard.live_rules(self._server)[user] if rule[0] == "#" or rule == "nopass"} != {login}:
            return "the default user's password is not the one in the files; add a `user default` line with it first"
        channels = ["&*"] if self._server.release.version >= (6, 2) else []
        draft.add(["user", "default", "on", login, "~*", *channels, "+@all", *rules])
        return None

    @cached_property
    def _folder(self) -> str:
        """The server's working folder: its `dir`, or else that of its config file."""
        return self._server.setting("dir") or str(PurePosixPath(self.main).parent)

    @cached_property
    def _runs_here(self) -> bool:
        """Whether the server's process is on the machine that we reach."""
        return self.machine.runs(self._server.about)

    def _check_machine(self) -> None:
        """Raise UnusableConfig unless the server's process runs on the machine whose files are read."""
        if not self._runs_here:
            pid = self._server.about.get("process_id", "0")
            raise UnusableConfig(
                f"{self.machine.name} has no server with process id {pid}, so its {self.main} may be another's. "
                "For a server in a container, set ansible_connection=none"
            )


NO_FILE = "the server was started without a config file; give it one, or put the settings on its command line"


def acl_directives(text: str, path: str) -> list[Directive]:
    """Parse an ACL file's text into directives. Such a file has no quoting, so each quote is replaced by `_` first."""
    return list(directives_in(text.replace('"', "_").replace("'", "_"), path))


def with_cure(error: FileAccessError) -> str:
    """Return a file error's message, with what the operator can do about it."""
    if isinstance(error, UnusableConfig):
        return str(error)
    return f"{error}; set ansible_become, or change the file at its source (a ConfigMap, an image)"
