"""Changes a server's ACL users, and makes that last through a restart. Passwords travel and are saved as hashes.

Say what each user is to be, or None to remove it. To add a password, for example:

    users = ServerUsers(context, member)
    user = users.live["default"]
    wanted = replace(user, passwords=user.passwords - {"nopass"} | {password_hash(new)})
    change = users.plan({"default": wanted}, clear_text=[new])
    if change.obstacle:  # why it would not survive a restart: refuse, or go on and the step reports it
        ...
    if change.is_needed:
        yield change.as_step()

With file access, the user's line is edited where it is: in the ACL file, the config file or an include. A default user
that only `requirepass` defines gets a `user default` line, which overrides that. Without file access, ACL SAVE is sent
to a server that has an ACL file, and CONFIG REWRITE to any other only if `persist` is "rewrite".
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from remedis.core.errors import CommandError, Failure, FileAccessError, FileChanged, UnusableConfig
from remedis.core.results import Change, Diff, Finding
from remedis.core.text import HIDDEN, count
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Effect, Event
from remedis.framework.steps import Action
from remedis.keyspace.members import Member
from remedis.server.conf import Configuration, lines_of
from remedis.toolkit.config import guard
from remedis.toolkit.config.borrowed import SETTINGS_TURN, rewrite_config
from remedis.toolkit.config.edits import Draft, diff, lines_for, managed_file_warning
from remedis.toolkit.config.files import NO_FILE, ConfigFiles, Edit, with_cure
from remedis.toolkit.config.live import set_live
from remedis.toolkit.config.logins import DEFAULT_USER, User, Users, live_users
from remedis.toolkit.config.rights import Rights, Vocabulary
from remedis.toolkit.config.risks import password_hash, startup_faults

Persist = Literal["auto", "rewrite", "none"]
Wanted = Mapping[str, User | None]
_UNSAVED = "unsaved-users"  # the record of a change that files which we cannot see may lack
_EDIT_ATTEMPTS = 5  # Sentinel has the servers rewrite their files at any time
_UNSEEN = (
    "remedis cannot see its files, and after CONFIG REWRITE a user from an include is defined twice, which stops the "
    "start. Set ansible_connection, or check the files and use --persist rewrite"
)
_SAYS_NOTHING = ("sanitize-payload", "resetchannels", "alldbs")  # in the place where a server lists it


class ServerUsers:
    """One server's users at one moment: the live ones, and those that its files would give it."""

    def __init__(self, context: PlanContext, member: Member, persist: Persist = "auto") -> None:
        """Read the server's live users. `persist` is how changes are to be saved, as in --persist."""
        self.member = member
        self.persist = persist
        self.found: Users = live_users(member.server, member.name)
        self.live = self.found  # or what `plan_live` leaves
        self._context = context

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The server's ACL categories and their commands."""
        return Vocabulary.of(self.member.server)

    def rights(self, user: User) -> Rights:
        """Return what a user may do on this server."""
        return Rights.of(user.rights, self.vocabulary)

    def same(self, one: User | None, other: User | None) -> bool:
        """Return whether two users have the same state, passwords and rights. None stands for an absent user."""
        if not (one and other):
            return one is other
        return (one.enabled, one.passwords) == (other.enabled, other.passwords) and self.same_rights(one, other)

    def same_rights(self, one: User, other: User) -> bool:
        """Return whether two users have the same rights here, however their rules are spelt. Ignore passwords."""
        return one.rights == other.rights or self.rights(one).same_as(self.rights(other))

    def plan_live(self, first: Wanted, wanted: Wanted) -> "ChangeUsers":
        """Return the step that sets the users in `first` live, and saves nothing. `wanted` is their final state.

        It updates `self.live`, so that `plan` goes on from there.
        The step leaves out the users that are live in that form already.
        """
        change = ChangeUsers(self, unmet := self._unmet(first), unmet)
        change.halfway = [name for name, user in unmet.items() if not self.same(user, wanted[name])]
        self.live = {name: user for name, user in {**self.live, **unmet}.items() if user}
        return change

    def _unmet(self, wanted: Wanted) -> Wanted:
        """Return the wanted users that the running server does not have in that form."""
        return {name: user for name, user in wanted.items() if not self.same(self.live.get(name), user)}

    def plan(self, wanted: Wanted, clear_text: Sequence[str] = ()) -> "ChangeUsers":
        """Return the step that sets and saves the wanted users. Its `obstacle` says if they cannot be saved.

        If `clear_text` has the default user's only password, a `requirepass` is kept up to date too.
        """
        change = ChangeUsers(self, wanted, self._unmet(wanted))
        default = wanted.get(DEFAULT_USER)
        change.password = next(
            (each for each in clear_text if default and default.passwords == {password_hash(each)}), ""
        )
        if self.persist == "none":
            return change
        try:
            if self.edits_files:
                edit = self.edit(self.files(), wanted, change.password)
                change.saving = [diff(path, edit.old[path], text) for path, text in edit.new.items()]
            elif change.unmet or self.persist == "rewrite" or self._is_unsaved():
                change.saving = [self._blind_save()]
        except FileAccessError as error:
            change.obstacle = with_cure(error)
        return change

    @property
    def edits_files(self) -> bool:
        """Whether remedis saves the users in the server's files: it can reach them, and --persist is not none."""
        return bool(self.member.host.file_access) and self.persist != "none"

    def files(self) -> ConfigFiles:
        """Return the server's config files."""
        return ConfigFiles(self._context.on(self.member.host), self.member.server)

    def edit(self, files: ConfigFiles, wanted: Wanted, password: str) -> Edit:
        """Return the file edit that saves these users; write nothing. Raise FileAccessError if it is impossible.

        Unless `password` is empty, it also replaces the value of a `requirepass` line in the main config file.
        """
        configuration = files.as_first_read
        saved = files.users_at_start()
        lines: dict[str, list[str] | None] = {}
        for name, user in wanted.items():
            if self.same(old := saved.get(name), user):
                continue
            if lines_for(guard.PREFIX + name, files.command_line.directives):
                raise UnusableConfig(f"its command line defines the user {name}; change it there")
            is_written = lines_for(guard.PREFIX + name, configuration.directives)
            if user and old and is_written and self.same_rights(old, user):
                user = replace(user, rights=old.rights)  # as its author wrote them
            lines[name] = user.rules() if user else None
        if lines and (fault := next(startup_faults(configuration, self.member.server.release), None)):
            raise UnusableConfig(f"the server would not start with its files as they are: {fault}")
        acl_file = files.acl_file(configuration)
        if lines and not (files.main or acl_file):
            raise UnusableConfig(NO_FILE)
        edit = Edit(dict(configuration.texts), _edit_config(configuration, {} if acl_file else lines, password))
        if acl_file and lines:
            edit.old[acl_file] = files.read(acl_file)
            edit.new[acl_file] = _edit_acl_file(edit.old[acl_file], lines)
        for path in edit.new:
            files.check_editable(path)
        return edit

    def _is_unsaved(self) -> bool:
        """Return whether this run, or an unfinished one, has changed users without saving them."""
        return self.live != self.found or bool(self._context.records.get(self.member.server, _UNSAVED))

    def _blind_save(self) -> Change:
        """Return the ACL SAVE or CONFIG REWRITE that would save the users. Raise UnusableConfig if neither may."""
        if acl_file := self.member.server.setting("aclfile"):
            return Change(acl_file, None, "ACL SAVE")
        if not (main := self.member.server.about.get("config_file")):
            raise UnusableConfig(NO_FILE)
        if self.persist != "rewrite":
            raise UnusableConfig(_UNSEEN)
        return Change(main, None, "CONFIG REWRITE")


@dataclass
class ChangeUsers(Action):
    """Changes some users of one server, each by one command, and then saves them. It reads both back."""

    users: ServerUsers
    wanted: Wanted = field(repr=False)
    unmet: Wanted = field(repr=False)  # those that are not live yet
    password: str = field(default="", repr=False)  # the default user's only one, if it is known
    saving: Sequence[Change | Diff] = ()
    obstacle: str | None = None  # why the users would not survive a restart
    halfway: Sequence[str] = ()  # the users that a second step changes again

    @property
    def is_needed(self) -> bool:
        """Whether there is a user to change or to save, or an outdated requirepass."""
        return bool(self.unmet or self.saving or self._has_stale_requirepass())

    def effects(self) -> Sequence[Effect]:
        """Return a change for each user that differs and for a stale requirepass, and then how they are saved."""
        stale = [self._requirepass()] if self._has_stale_requirepass() else []
        return [*map(self._change, self.unmet), *stale, *self.saving]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item for each wanted user, with its name, its server and its rules, but no password."""
        items = (f"{name} on {self.users.member.name} = {describe(user)}" for name, user in self.wanted.items())
        return [item.encode(errors="surrogateescape") for item in items]

    def not_persisted(self, reason: str) -> Finding:
        """Return the critical finding that the users will not survive a restart."""
        message = f"its users will not survive a restart: {reason}. --persist none accepts that."
        return Finding("not-persisted", "critical", self.users.member.name, message)

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Set the users on the running server, bring its requirepass up to date, and save them. Yield each change.

        Raise Failure if the server refuses a change. If the users cannot be saved, yield a critical finding.
        Without file access, first record in the state folder that the users are unsaved, in case the run is killed.
        """
        users = self.users
        server = context.writable(self.users.member.server)
        with context.turn(SETTINGS_TURN, [server]):
            if self.unmet and not users.member.host.file_access:
                context.records.put(server, _UNSAVED, True)
            for name in self.unmet:
                self._set_live(context, name)
                yield self._change(name)
            if self._has_stale_requirepass():
                if objection := set_live(server, "requirepass", self.password):
                    raise Failure(f"requirepass of {users.member.name}: {objection}")
                yield self._requirepass()
            try:
                if self.obstacle:
                    yield self.not_persisted(self.obstacle)
                elif self.saving:
                    yield from self._edit_files(context) if users.edits_files else self._save_blindly(context)
            except (FileAccessError, CommandError) as error:
                yield self.not_persisted(str(error))

    def _set_live(self, context: ApplyContext, name: str) -> None:
        """Set or delete a user on the server. Raise Failure if that is refused, or does not read back."""
        member = self.users.member
        user = self.unmet[name]
        command = ["SETUSER", name, "reset", *user.rules()] if user else ["DELUSER", name]
        try:
            context.writable(member.server).call("ACL", *(word.encode(errors="surrogateescape") for word in command))
        except CommandError as refusal:
            raise Failure(f"{member.name} refuses the change of the user {name}: {refusal}") from None
        if not self.users.same(live_users(member.server, member.name).get(name), user):
            raise Failure(f"the user {name} of {member.name} does not read back as it was set")

    def _edit_files(self, context: ApplyContext) -> Iterator[Event]:
        """Back up and edit the files that define the users, and try again if they change meanwhile.

        Yield each diff and where its backup is, and a finding if the files do not read back as written.
        """
        machine = context.machine_of(self.users.member.host)
        events: list[Event] = []
        with machine.lock:
            for _ in range(_EDIT_ATTEMPTS):
                files = self.users.files()
                if not (edit := self.users.edit(files, self.wanted, self.password)).new:
                    break
                for path, text in edit.new.items():
                    backup = machine.back_up(path, hidden=path != files.main)
                    with suppress(FileChanged):
                        files.write(machine, path, text, expected=edit.old[path])
                        events.append(diff(path, edit.old[path], text))
                        events += managed_file_warning(path, edit.old[path], text)
                        events.append(Finding("backup", "info", path, f"the old file is {backup}"))
            else:
                events.append(self.not_persisted("its files do not read back as they were written"))
        yield from events

    def _save_blindly(self, context: ApplyContext) -> Iterator[Event]:
        """Save the users without file access, by the planned ACL SAVE or CONFIG REWRITE.

        Then remove the record that they are unsaved, and yield the change.
        """
        (save,) = self.saving
        server = self.users.member.server
        if isinstance(save, Change) and save.after == "ACL SAVE":
            context.writable(server).call("ACL", "SAVE")
        else:
            rewrite_config(context, server)
        context.records.remove(server, _UNSAVED)
        yield save

    def _has_stale_requirepass(self) -> bool:
        """Return whether requirepass is set, and is not the password that the default user is to have.

        Scripts read that setting, and CONFIG REWRITE saves it.
        """
        return bool(self.password) and self.users.member.server.setting("requirepass") not in (None, "", self.password)

    def _requirepass(self) -> Change:
        """Return the change of requirepass, with stars for both values."""
        return Change(f"requirepass on {self.users.member.name}", HIDDEN, HIDDEN)

    def _change(self, name: str) -> Change:
        """Return the change to one user as it is shown, without its passwords.

        For a user that a second step changes again, it says only "old" and "old and new".
        """
        subject = f"{name} on {self.users.member.name}"
        old = self.users.found.get(name)
        new = self.unmet[name]
        if name in self.halfway:
            return Change(subject, "old", "old and new")
        if old and new and self.users.same_rights(old, new):
            old = replace(old, rights=new.rights)
        return Change(subject, describe(old), describe(new, since=old))


def describe(user: User | None, since: User | None = None) -> str | None:
    """Return a user's rules as text, with only the number of its passwords. Return None for no user.

    If `since` has the user as it was before, the text also says how many passwords are new.
    """
    if not user:
        return None
    rights = [rule for rule in user.rules()[1 + len(user.passwords) :] if rule not in _SAYS_NOTHING]
    if next((rule for rule in rights if rule[0] in "+-("), None) == "-@all":
        rights.remove("-@all")
    passwords = "nopass" if user.is_open else count(len(user.passwords), "password")
    if since and not user.is_open and (new := user.passwords - since.passwords):
        passwords += f", {len(new)} new"
    return " ".join(["on" if user.enabled else "off", f"[{passwords}]", *rights])


def _edit_config(configuration: Configuration, lines: Mapping[str, list[str] | None], password: str) -> dict[str, str]:
    """Return the new text of each config file that changes, by path.

    `lines` has each user's new rules, or None to remove it. `password` is the new requirepass, or '' to leave that.
    """
    draft = Draft(configuration)
    for name, rules in lines.items():
        written = lines_for(guard.PREFIX + name, configuration.directives)
        for line in written:
            if rules and line is written[-1]:
                draft.rewrite(line, [name, *rules])
            else:
                draft.remove(line)
        if rules and not written:
            draft.add(["user", name, *rules])
    for line in configuration.all("requirepass") if password else ():
        # An include may be another server's too, whose only password that line is.
        if line.path == configuration.main and line.arguments not in ([password], [""]):
            draft.rewrite(line, [password])
    return draft.texts()


def _edit_acl_file(text: str, lines: Mapping[str, list[str] | None]) -> str:
    """Return an ACL file's text with each user in `lines` given its new rules, or removed if those are None.

    Such a file has no quoting.
    """
    new = {name: " ".join(["user", name, *rules]) + "\n" if rules else "" for name, rules in lines.items()}
    edited = []
    for line in lines_of(text):
        words = line.split()
        is_ours = words[:1] == ["user"] and len(words) > 1 and words[1] in lines
        edited.append(new.pop(words[1], "") if is_ours else line.removesuffix("\n") + "\n")
    return "".join([*edited, *new.values()])
