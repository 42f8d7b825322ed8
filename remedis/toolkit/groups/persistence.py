"""Making a server's role survive a restart. A cluster's nodes do that themselves."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from remedis.core.errors import CommandError, FileAccessError, FileChanged
from remedis.core.results import Finding
from remedis.framework.context import ApplyContext, PlanContext
from remedis.framework.events import Event
from remedis.framework.steps import Action
from remedis.keyspace.members import Member
from remedis.toolkit.config import ledger, risks
from remedis.toolkit.config.at_start import DATA_FILES, data_missed_at_start
from remedis.toolkit.config.borrowed import rewrite_config
from remedis.toolkit.config.edits import Draft
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.groups.sentinels import Sentinel
from remedis.toolkit.groups.survey import look


@dataclass
class SaveRoles(Action):
    """Save the roles that a run which was cut off may have changed and not saved."""

    names: Sequence[str]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Save the role of each of these servers that answers in its config file, and yield any warnings on that."""
        group = look(context)
        yield from save_roles(context, [member for member in group.live if member.name in self.names])


def config_files(context: PlanContext, member: Member) -> ConfigFiles:
    """Return the ConfigFiles through which a member's config files are read and edited on its machine."""
    return ConfigFiles(context.on(member.host), member.server)


def role_obstacle(context: PlanContext, member: Member) -> str | None:
    """Return why a new role could not be saved in the server's config file, or None if no obstacle is seen.

    The causes are: no config file, a file that cannot be edited, replicaof on the command line or, without file
    access, an unsafe CONFIG REWRITE.
    """
    if not member.server.about.get("config_file"):
        return "it has no config file"
    if not member.host.file_access:
        risk = next(risks.foreseen(member.server), None) or _live_only_persistence(context, member)
        return f"CONFIG REWRITE is not safe, because {risk}; set ansible_connection" if risk else None
    files = config_files(context, member)
    try:
        files.load()
        files.check_editable(files.main, for_all=False)
    except FileAccessError as error:
        return str(error)
    return "its command line sets replicaof" if files.on_command_line("replicaof") else None


def _live_only_persistence(context: PlanContext, member: Member) -> str | None:
    """Return a message if `harden` has set `save` or a data file setting on the live server only, or else None.

    CONFIG REWRITE would write that setting to the config file too.
    """
    record = ledger.load(context.on(member.host))
    is_current = record.run_id == member.server.about.get("run_id")
    names = [name for name in record.unsaved if is_current and name in (*DATA_FILES, "save")]
    return f"it would save {names[0]}, which `harden` has set live only" if names else None


def warn_of_blind_save(context: PlanContext, member: Member) -> Iterator[Finding]:
    """Yield a warning if a server has no file access: its role is then saved by CONFIG REWRITE, or not at all.

    A cluster node gets none, since it saves its role itself.
    """
    if member.node or member.host.file_access:
        return
    if obstacle := role_obstacle(context, member):
        yield _not_persisted(member, obstacle)
        return
    message = (
        "its files cannot be read, so CONFIG REWRITE saves its role. That saves all its live settings too, drops edits "
        "that await a restart, and can leave the file readable by all. A replicaof in an included file or on its "
        "command line stays, and comes back at a restart. Check those, or set ansible_connection"
    )
    yield Finding("config-rewritten", "warning", member.name, message)


def warn_of_data_missed_at_start(context: PlanContext, successor: Member) -> Iterator[Finding]:
    """Yield a warning if a successor's files are seen to name other data files than those that it writes.

    As a replica it would get its data again. As the primary it would start empty, and its replicas would copy that.
    """
    server = successor.server
    with suppress(FileAccessError):
        if successor.host.file_access and (server.setting("save") or server.setting("appendonly") == "yes"):
            files = config_files(context, successor)
            # A command line that cannot be read may well name them.
            if files.arguments is not None and (harm := next(data_missed_at_start(files, server), None)):
                message = f"as the primary, it would lose its data at any restart: {harm.text}"
                remedy = context.on(successor.host).command("harden", only=True, set=[harm.cure]) if harm.cure else ""
                yield Finding("restart-would-lose", "warning", successor.name, message, remedy)


def has_its_role_saved(context: PlanContext, member: Member) -> bool:
    """Return whether a restart would give a server the role that it has now. False if its files cannot be read."""
    with suppress(FileAccessError):
        if member.host.file_access:
            saved = (config_files(context, member).at_start("replicaof") or "").split()
            return ([] if [word.lower() for word in saved] == ["no", "one"] else saved) == _role_now(member)
    return False


def may_restart_as_replica(context: PlanContext, primary: Member) -> bool:
    """Return whether a primary might come back from a restart as a replica.

    It would if its files have a replicaof line. Where they cannot be read, any sign that it was a replica counts.
    """
    with suppress(FileAccessError):
        if primary.host.file_access:
            return (config_files(context, primary).at_start("replicaof") or "no one").lower() != "no one"
    return bool(primary.histories[1:] or {"replicaof", "slaveof"} & {*primary.server.command_calls()})


def save_role(context: ApplyContext, member: Member) -> str | None:
    """Save a server's current role in its config file. Return None if that is done, and else why it is not.

    With file access the replicaof line is edited, and else CONFIG REWRITE is sent. A cluster node needs neither.
    """
    if member.node or has_its_role_saved(context, member):
        return None
    if obstacle := role_obstacle(context, member):
        return obstacle
    try:
        if not member.host.file_access:
            rewrite_config(context, member.server)
            return None
        with suppress(FileChanged):  # Sentinel has the servers rewrite their files at just such a time
            return _edit_files(context, member)
        return _edit_files(context, member)
    except (FileAccessError, CommandError) as error:
        return str(error)


def save_roles(context: ApplyContext, members: Iterable[Member], *, under_sentinel: bool = False) -> Iterator[Finding]:
    """Save each server's role in its config file, the replicas first. Yield a warning for each where that fails.

    Also warn of a CONFIG REWRITE, except under Sentinel, which sends that at each failover anyway.
    """
    # The primary last: if the old one came back as a primary beside it, both would take writes.
    for member in sorted(members, key=lambda member: member.is_primary):
        if obstacle := save_role(context, member):
            yield _not_persisted(member, obstacle)
        elif not under_sentinel:
            yield from warn_of_blind_save(context, member)


def _not_persisted(member: Member, obstacle: str) -> Finding:
    """Return the warning that a server's new role is not saved."""
    message = f"a restart would give it its old role: {obstacle}. Change its replicaof line by hand"
    return Finding("role-not-persisted", "warning", member.name, message)


def _role_now(member: Member) -> list[str]:
    """Return the host and port of the primary that a server follows now, or an empty list if it is a primary."""
    replication = member.server.info("replication")
    return [] if replication["role"] == "master" else [replication["master_host"], replication["master_port"]]


def _edit_files(context: ApplyContext, member: Member) -> str | None:
    """Back up the config file, and make its replicaof line match the server's live role. Return None once done.

    If the server is a primary and an included file sets replicaof, change nothing and return a message on that.
    """
    files = config_files(context, member)
    machine = context.machine_of(member.host)
    wanted = _role_now(member)
    with machine.lock:
        configuration = files.load()
        draft = Draft(configuration)
        for line in configuration.all("replicaof"):
            if line.path == files.main:
                draft.remove(line)
            elif not wanted:
                return f"{line.place} sets replicaof, and other servers may share that file"
        if wanted:
            draft.add(["replicaof", *wanted])
        for path, text in draft.texts().items():
            machine.back_up(path, hidden=False)
            files.write(machine, path, text, expected=configuration.texts[path])
    return None


def saved_sentinel_lines(context: PlanContext, sentinel: Sentinel) -> list[list[str]] | None:
    """Return the words after `sentinel` in each such line of its file, or None if that cannot be read.

    No command shows a Sentinel's login or its renamed commands, but it keeps its config file up to date.
    """
    with suppress(FileAccessError):
        if sentinel.connection and sentinel.host.file_access:
            configuration = ConfigFiles(context.on(sentinel.host), sentinel.server).load()
            return [line.arguments for line in configuration.all("sentinel")]
    return None
