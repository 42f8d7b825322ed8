"""The steps of a change of password, beside that of a server's own user."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from remedis.core.errors import CommandError, Failure, FileChanged
from remedis.core.results import Change, Diff, Finding
from remedis.core.text import is_secret
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event
from remedis.framework.steps import Action
from remedis.keyspace.members import Member
from remedis.server.protocol import Command, ErrorReply
from remedis.toolkit.config.borrowed import SETTINGS_TURN, rewrite_config
from remedis.toolkit.config.edits import diff
from remedis.toolkit.config.goals import Goal
from remedis.toolkit.config.live import set_live
from remedis.toolkit.groups.persistence import config_files
from remedis.toolkit.groups.picture import Group
from remedis.toolkit.groups.sentinels import Entry, Sentinel
from remedis.toolkit.groups.survey import wait_for

OLD, NEW = "the old password", "the new password"


@dataclass
class MoveReplica(Action):
    """Sets a server's masterauth, and if need be its masteruser, and saves them. Its replication link stays up."""

    member: Member
    settings: Mapping[str, str] = field(repr=False)  # in the order in which they must be set
    live: Mapping[str, str] = field(repr=False)
    edits: Sequence[Diff] = ()
    rewrites: bool = False

    def effects(self) -> Sequence[Effect]:
        """Return a change for each login setting that differs, and the diffs of the config files."""
        return [*self._changes().values(), *self.edits]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item that names the server whose masterauth changes, or none if the step has no effects."""
        return [f"masterauth on {self.member.name}".encode()] if self.effects() else []

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Set the replica's login on the running server, and save it by CONFIG REWRITE or in its files.

        Yield the changes. Raise Failure if the server refuses a setting.
        """
        server = context.writable(self.member.server)
        with context.turn(SETTINGS_TURN, [server]):
            for name, change in self._changes().items():
                if objection := set_live(server, name, self.settings[name]):
                    raise Failure(f"{name} of {self.member.name}: {objection}")
                yield change
            if self.rewrites:
                rewrite_config(context, server)
            elif self.edits:
                yield from self._edit_files(context)

    def _edit_files(self, context: ApplyContext) -> list[Event]:
        """Back up and edit the config files, and return the diffs and notes. Skip a file that has just changed."""
        files = config_files(context, self.member)
        machine = context.machine_of(self.member.host)
        events: list[Event] = []
        with machine.lock:
            edit = files.plan(goals_of(self.settings))
            for path, text in edit.new.items():
                backup = machine.back_up(path, hidden=path != files.main)
                with suppress(FileChanged):  # the look after this stage finds it unsaved, and plans again
                    files.write(machine, path, text, expected=edit.old[path])
                    events.append(diff(path, edit.old[path], text))
                    events.append(Finding("backup", "info", path, f"the old file is {backup}"))
        return events

    def _changes(self) -> dict[str, Change]:
        """Return the change for each setting that is not yet as wanted."""
        unmet = {name: value for name, value in self.settings.items() if self.live[name] != value}
        return {name: change_of(name, self.member.name, self.live[name], value) for name, value in unmet.items()}


@dataclass
class TellSentinel(Action):
    """Sends a Sentinel some commands, and in the same request has it save its users and its config file."""

    sentinel: Sentinel
    commands: Sequence[Sequence[str]] = field(repr=False)
    changes: Sequence[Change]
    is_blind: bool = False  # it sets an auth-pass that cannot be read

    def effects(self) -> Sequence[Effect]:
        """Return the changes that the commands make on the Sentinel, as the plan has given them."""
        return self.changes

    def plan_items(self) -> Sequence[bytes]:
        """Return the subject of each change, such as "auth-pass on sentinel-1"."""
        return [change.subject.encode() for change in self.changes]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Send the commands, and have the Sentinel save. Raise Failure if it refuses.

        After SENTINEL SET, wait until it is connected to the primary again.
        """
        commands: list[Command] = [
            (name, *(word.encode(errors="surrogateescape") for word in words)) for name, *words in self.commands
        ]
        commands += [("ACL", "SAVE")] * any(command[0] == "ACL" for command in commands)
        server = context.writable(self.sentinel.server)
        try:
            replies = server.pipeline([*commands, ("SENTINEL", "FLUSHCONFIG")], allow=("ERR",))
        except CommandError as refusal:
            raise Failure(f"{self.sentinel.name}: {refusal}") from None
        for command, reply in zip([*self.commands, ["saving"], ["saving"]], replies, strict=False):
            # The reply is not repeated, since it can quote the password.
            if isinstance(reply, ErrorReply) and "not configured to use an ACL file" not in str(reply):
                raise Failure(f"{self.sentinel.name} refuses {' '.join(command[:2])}; its log may say why")
        yield from self.changes
        # A new auth-pass makes it connect again. If a quorum did that at once, it could take the primary for dead.
        if any(command[1] == "SET" for command in self.commands):
            yield from wait_for(context, self._lacks_primary)

    def _lacks_primary(self, group: Group) -> str | None:
        """Return a reason to wait if this Sentinel is down or has no link to the primary in `group`, and else None."""
        now = next((each for each in group.live_sentinels if each.name == self.sentinel.name), None)
        return None if now and is_linked(now.primary) else f"{self.sentinel.name} has no link to the primary"


def is_linked(entry: Entry) -> bool:
    """Return whether a Sentinel gets answers from the server or Sentinel of this entry.

    It goes by the entry's flags, which must have neither s_down nor disconnected.
    """
    return not {b"s_down", b"disconnected"} & {*entry["flags"].split(b",")}


def goals_of(settings: Mapping[str, str]) -> list[Goal]:
    """Return a goal for each setting, which only exactly that value meets."""
    return [Goal(name, value, exact=True) for name, value in settings.items()]


def change_of(setting: str, host: str, before: str | None, after: str) -> Change:
    """Return the change of a setting on a host, with "the old password" and "the new password" in place of secrets."""
    if is_secret(setting):
        before = before and OLD
        after = NEW
    return Change(f"{setting} on {host}", before or None, after)
