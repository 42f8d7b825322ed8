"""The cures for causes that lie in one server: a busy script, a damaged AOF, and a sync that fails."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from remedis.core.errors import Failure, FileAccessError, TransientError
from remedis.core.results import Change, Finding
from remedis.core.text import HIDDEN, count, first_few
from remedis.framework.context import ApplyContext
from remedis.framework.events import Effect, Event, Tally
from remedis.framework.operation import PlanAgain
from remedis.framework.steps import Action, Actions
from remedis.inventory.host import Host
from remedis.keyspace.members import Member
from remedis.operations.topology.repair.case import Case
from remedis.operations.topology.repair.data_files import BackUpData
from remedis.operations.topology.repair.full_sync import check_sync_from
from remedis.operations.topology.repair.roles import one_primary
from remedis.operations.topology.repair.stray_data import SaveReplica, unsaved_copy
from remedis.server.protocol import ErrorReply, pack
from remedis.server.refusals import explain, is_busy
from remedis.toolkit.config.goals import Goal
from remedis.toolkit.config.restart_command import require_own_command, restart_script, run_command
from remedis.toolkit.config.stopped import Damage, StoppedServer
from remedis.toolkit.groups.causes import Cause
from remedis.toolkit.groups.causes.servers import DETACHED, SyncFault, emptied_primary, has_writes_of_its_own
from remedis.toolkit.groups.persistence import config_files
from remedis.toolkit.groups.picture import Group, is_only_behind, may_lose_keys, takes_own_writes
from remedis.toolkit.groups.roster import neighbours_of, rosters_of
from remedis.toolkit.groups.settings import read_settings
from remedis.toolkit.groups.successor import replication_obstacle, require_databases
from remedis.toolkit.groups.survey import GaveUp, Survey, look, wait_for

# The tool cuts the file only if no process has it open, and if it still equals the backup, which is on the disk.
_MEND = """
file=$(readlink -f -- "$2")
if ls -l /proc/[0-9]*/fd 2>/dev/null | grep -qF -- "-> $file"; then echo "a process has $2 open" >&2; exit 1; fi
cmp -s -- "$2" "$3" || { echo "$2 has changed since its backup" >&2; exit 1; }
sync "$3" "$(dirname -- "$3")" 2>/dev/null || sync
echo y | "$1" --fix "$2" >&2
"""
_MEND_TIMEOUT = 900.0  # seconds


def end_script(cause: Cause, case: Case) -> Actions:
    """Yield the step that ends a server's busy script."""
    yield KillScript(case.group.members[cause.host].host).as_step()


@dataclass
class KillScript(Action):
    """End the running script or function. The server itself refuses that for one that has written."""

    host: Host

    def effects(self) -> Sequence[Effect]:
        """Return the server's change from "busy with a script" to "script ended"."""
        return [Change(self.host.name, "busy with a script", "script ended")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Send SCRIPT KILL or FUNCTION KILL, and wait for an answer. Raise Failure if the script has written."""
        name = self.host.name
        # On a bare connection, since a busy server refuses all that a link begins with.
        with closing(context.session.network.open(self.host.endpoint)) as wire:
            for kind in ("SCRIPT", "FUNCTION"):
                wire.send(pack([(kind, "KILL")]))
                (reply,) = wire.receive(1)
                if not (isinstance(reply, ErrorReply) and reply.code == "BUSY"):
                    break
        if not isinstance(reply, ErrorReply):
            yield from self.effects()
        elif reply.code == "UNKILLABLE":
            raise Failure(
                f"the script on {name} has written, or comes from its primary, so the server does not end it, and it "
                "is left alone. Wait for it if it can end. Otherwise only SHUTDOWN NOSAVE does, which loses all that "
                f"{name} has not saved. If it has a replica, promote that before {name} starts again"
            )
        elif reply.code != "NOTBUSY":
            raise explain(reply, self.host.endpoint)
        yield from wait_for(context, lambda now: f"{name} is busy" if _is_still_busy(now, name) else None)


def _is_still_busy(group: Group, name: str) -> bool:
    """Return whether a member still answers only BUSY."""
    return name in group.members and is_busy(group.members[name].problem)


def mend_and_start(cause: Cause, case: Case) -> Actions:
    """Yield the steps that cut off a torn AOF's end, back up data that a sync may erase, and start the server.

    Raise Failure if the AOF is damaged in the middle, the start could lose data, or there is no restart command. Warn
    of each other server whose data a sync may erase, and whose files cannot be backed up. `case.roles` gets the
    server's role after its start.
    """
    if not cause.task:
        raise Failure(cause.evidence)
    member = case.group.members[cause.host]
    stopped = StoppedServer(case.context, member.host)
    if damage := stopped.damage():
        if not damage.is_at_the_end:
            raise Failure(
                f"{damage.path} is damaged in the middle, at byte {damage.sound:,}. A cut there would lose "
                f"{count(damage.lost, 'byte')} of later writes, so it is left alone. Take the data from a replica or "
                f"a backup. Or copy the file, and then mend it in an editor or cut it with `{stopped.tool} --fix`"
            )
        yield MendAof(member.host, damage).as_step()
    primary = _primary_at_start(case, member, stopped)
    fellows = [] if primary else _fellows(case, member)
    obstacle = _loss_as_replica(case, primary) if primary else _loss_as_primary(case, member, fellows)
    if not (obstacle or restart_script(member.host)):
        obstacle = "the inventory has no redis_service or redis_restart_command for it. Start it as usual"
        obstacle += ", once its data files are copied" if primary else ""
    if obstacle:
        yield Tally(causes=1 if damage else 0)
        raise Failure(f"with a sound AOF it can start, but remedis does not start it: {obstacle}")
    require_own_command(case.context, member.host, None)
    if primary or fellows or member.node or case.group.sentinels:
        yield BackUpData(member.host).as_step()
    for fellow in fellows:
        if _has_files_in_reach(case, fellow.host):
            yield BackUpData(fellow.host).as_step()
        else:
            message = f"its files are out of reach. Copy them before it starts, since it may sync with {member.name}"
            yield Finding("not-backed-up", "warning", fellow.name, message)
    yield Start(member.host, primary).as_step()
    followed = primary.name if primary else None
    case.roles[member.name] = replace(case.roles[member.name], primary=followed, healthy=True)


def _primary_at_start(case: Case, member: Member, stopped: StoppedServer) -> Host | None:
    """Return the primary that a stopped server would follow once started, or None if it would follow none we know.

    A cluster node's comes from the cluster, and any other's from `replicaof` in its config file.
    """
    if member.node:
        followed = case.group.members.get(case.group.primary_of(member) or "")
        return followed.host if followed else None
    address, _, port = (stopped.configuration.value("replicaof") or "").rpartition(" ")
    return case.context.fleet.locate(member.host, address, int(port)) if port.isdecimal() else None


def _fellows(case: Case, member: Member) -> list[Member]:
    """Return the other servers that may hold the data of the stopped primary `member`.

    In a cluster, those are its replicas. Elsewhere they are the rest of its group, and the servers listed near it that
    are down too or have been promoted. Those are asked now, since no replication link shows them.
    """
    context, others = case.context, [each for each in case.group.members.values() if each is not member]
    if member.node:
        return [each for each in others if each.node and each.own.primary_id == member.id]
    for roster in rosters_of(neighbours_of([member.host], context.fleet), context.fleet, context.session.network, {}):
        is_down = not any(each.info for each in roster.servers)
        others += [
            each
            for each in roster.servers
            if each.name not in case.group.members
            if member.name in roster.names or (is_down and each.host.listed) or (each.is_primary and each.histories[1:])
        ]
    return others


def _has_files_in_reach(case: Case, host: Host) -> bool:
    """Return whether a stopped server's config file can be read."""
    with suppress(Failure):
        return bool(host.file_access and StoppedServer(case.context, host).configuration)
    return False


def _loss_as_replica(case: Case, primary: Host) -> str | None:
    """Connect to a stopped replica's primary, and return why the replica must not start, or None if it may.

    It must not if its primary is empty, or if neither its primary nor any other member answers.
    """
    try:
        if case.context.session.connect(primary.endpoint).databases():
            return None
    except TransientError:
        if case.group.live:
            return None
        return (
            f"it would follow {primary.name}, which does not answer. Run again once that serves. To keep this copy "
            "instead, move the replicaof line to the other's config file, with this server's address"
        )
    return (
        f"it would follow {primary.name}, which is empty, and drop its own data. For that, copy its data files and "
        "start it by hand"
    )


def _loss_as_primary(case: Case, member: Member, fellows: Sequence[Member]) -> str | None:
    """Return why a stopped primary must not start, or None if it may. `fellows` are those that may hold its data.

    A fellow may have writes that the AOF lacks. So one that runs forbids the start. One that is down forbids it too,
    unless --accept-loss is given or --to names this server.
    """
    if running := sorted((each for each in fellows if each.info), key=lambda each: not each.is_primary):
        other = running[0]
        if member.node:
            return f"{other.name} would drop the writes that the AOF lacks. Run again once that has taken over"
        harm = f"it would come back as a primary, and {other.name} may hold writes that its AOF lacks"
        if not other.is_primary:
            return f"{harm}. Run again once a replica has taken over, which --accept-loss allows"
        return (
            f"{harm}. If they are one group, add a replicaof line for {other.name} to its config file, and run again. "
            "If they are not, start it by hand"
        )
    if fellows and not (case.accept_loss or case.to == member.name):
        return (
            f"{first_few([each.name for each in fellows])} may hold writes that its AOF lacks, and does not answer. "
            f"Start that first. Or give --accept-loss, which makes the data of {member.name} the group's"
        )
    return None


@dataclass
class MendAof(Action):
    """Back a file up, and have the server's own tool cut off its torn end."""

    host: Host
    damage: Damage

    def effects(self) -> Sequence[Effect]:
        """Return the change in the AOF's size, in bytes."""
        return [Change(self.damage.path, self.damage.sound + self.damage.lost, self.damage.sound, "bytes")]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, with the AOF's path, its host, and the byte at which it is cut."""
        return [f"cut {self.damage.path} of {self.host.name} at {self.damage.sound}".encode(errors="surrogateescape")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Back up and cut the AOF. Raise Failure if there is no room, if it has changed, or if it is still damaged."""
        path, machine, stopped = self.damage.path, context.machine_of(self.host), StoppedServer(context, self.host)
        if machine.free_space(posixpath.dirname(path)) < self.damage.sound + self.damage.lost:
            raise Failure(f"there is no room for a backup of {path}, so it is left alone")
        backup = machine.back_up(path, hidden=False, timeout=_MEND_TIMEOUT)
        yield Finding("backup", "info", path, f"the old file is {backup}")
        if stopped.damage() != self.damage:
            raise Failure(f"{path} has changed since the plan. Run again")
        machine.run(_MEND, stopped.tool, path, backup, timeout=_MEND_TIMEOUT)
        yield from self.effects()
        if stopped.damage():
            raise Failure(f"{stopped.tool} has not mended {path}")


@dataclass
class Start(Action):
    """Run a stopped server's restart command, and wait until it has loaded its data."""

    host: Host
    primary: Host | None  # the one that it will follow

    def effects(self) -> Sequence[Effect]:
        """Return the server's change from "stopped" to "running"."""
        return [Change(self.host.name, "stopped", "running")]

    def plan_items(self) -> Sequence[bytes]:
        """Return one item, which names the server to start."""
        return [f"start {self.host.name}".encode()]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Run the restart command unless the server is up by now, and wait until it has loaded its data.

        The primary that it will follow counts as a member of the job's group from now on. Raise Failure if the command
        fails, or if the server does not come back. Then its log's reason is added.
        """
        if self.primary and self.primary.name not in look(context).members:  # a stopped replica shows no group
            Survey.of(context).include(self.primary)
        member = look(context).members.get(self.host.name)
        if not (member and member.info):  # its supervisor may have been quicker
            if failure := run_command(context, self.host):
                raise Failure(failure)
            yield from self.effects()
        try:
            yield from wait_for(context, self._not_back)
        except GaveUp as cause:
            failure = StoppedServer(context, self.host).last_failure()
            raise Failure(f"{cause}. By its log, {failure}" if failure else str(cause)) from None

    def _not_back(self, group: Group) -> str | None:
        """Return a reason to wait until the server has loaded its data, and is healthy or follows a member."""
        member = group.member(self.host.name)
        if not member.connection or member.is_loading:
            return f"{member.name} has not started"
        is_placed = member.is_healthy or group.primary_of(member) in group.members
        return None if is_placed else f"{member.name} has started, and has no link to its primary"


def mend_sync(cause: Cause, case: Case) -> Actions:
    """Yield the steps that give a replica whose sync fails a working login, after archiving keys that it would lose.

    The replica then counts as healthy in `case.roles`. If --to asks for another primary, yield the steps for that and
    ask for a new plan instead. A replica whose release is too old is only stopped from asking for syncs. Raise Failure
    after that step, for any fault but the login, if no login is known, if the replica has too few databases, or if a
    needed flag is missing.
    """
    group = case.group
    replica = group.members[cause.host]
    primary = group.members[group.primary_of(replica) or ""]
    if cause.details is SyncFault.RELEASE:
        yield Detach(replica).as_step()
        raise Failure(f"it can only be detached, to stop the forks. Restart it as {primary.server.release}")
    if cause.details is not SyncFault.LOGIN:
        raise Failure(cause.evidence)
    if case.roles[primary.name].primary and primary.is_primary:
        return  # an earlier cure gives the group another primary
    if _is_primary_replaced(case, replica, primary):
        yield from one_primary(cause, case)
        yield _LookAgain().as_step()
        return
    logins = (login for login in _logins_known(group, primary) if not replication_obstacle(primary, *login))
    if not (login := next(logins, None)):
        raise Failure(f"no member has a login that {primary.name} takes. Set its masteruser and masterauth")
    require_databases(primary, replica)
    if may_lose_keys(replica, primary):
        yield from _keep_its_keys(case, replica, primary)
    yield from _keep_keys_behind(case, replica, primary)
    yield from check_sync_from(primary)
    yield SetLogin(replica, primary, *login).as_step()
    case.roles[replica.name] = replace(case.roles[replica.name], healthy=True)


def _is_primary_replaced(case: Case, replica: Member, primary: Member) -> bool:
    """Return whether --to asks for a primary other than `primary`, at which `replica` cannot log in.

    It does if it names the replica itself. If `primary` seems to have restarted empty, it does if it names any server
    but `primary`. The replica must then not sync from `primary`, which would erase its data. Raise Failure if `primary`
    seems empty and --to is missing, or if --to names the replica in a cluster.
    """
    if case.to != primary.name and (doubt := emptied_primary(case.group, replica, primary)):
        if not case.to:
            raise Failure(doubt)
        return True
    if case.to == replica.name and replica.node:
        raise Failure(f"a login would erase {replica.name}, which --to names. Copy its dump, and omit --to")
    return case.to == replica.name


def _keep_keys_behind(case: Case, replica: Member, primary: Member) -> Actions:
    """Yield the steps that archive the keys of a replica's own replicas, at any depth, since its sync erases those too.

    Only those count that have more keys than it, or take writes. Without --archive, raise Failure for such a one,
    or only warn if it is just behind and --accept-loss is given. A cluster node's keys cannot be archived.
    """
    for follower in case.group.chain_below(replica):
        if (follower.keys > replica.keys or takes_own_writes(follower)) and may_lose_keys(follower, primary):
            try:
                yield from _keep_its_keys(case, follower, primary)
            except Failure as refusal:
                raise Failure(f"its sync would reach {follower.name} too. There {refusal}") from None


def _keep_its_keys(case: Case, replica: Member, primary: Member) -> Actions:
    """Yield the step that archives the keys which a sync would take from a replica, if --archive is given.

    Otherwise raise Failure, or only warn if the replica is just behind and --accept-loss is given.
    A cluster node's keys cannot be archived.
    """
    harm = f"a sync would drop its data, and {primary.name} is not seen to hold all of that"
    may_be_given_up = is_only_behind(replica, primary) and not has_writes_of_its_own(replica, primary)
    if case.archive and not replica.node:
        yield SaveReplica(replica.name, primary.name, case.archive, case.accept_loss).as_step()
    elif case.accept_loss and may_be_given_up:
        yield unsaved_copy(replica.name, primary.name)
    elif replica.node:
        then = "add --accept-loss" if may_be_given_up else "set its masteruser and masterauth by hand"
        raise Failure(f"{harm}. Send it BGSAVE and copy that dump, for `remedis restore --rdb`. Then {then}")
    else:
        raise Failure(f"{harm}. Add --archive FILE to save it")


def _logins_known(group: Group, primary: Member) -> Iterator[tuple[str, str]]:
    """Yield each (masteruser, masterauth) pair of the primary's replicas and its own, and last its requirepass.

    The login of remedis itself is never given to a replica.
    """
    for member in (*group.replicas_of(primary), primary):
        settings = read_settings(member)
        yield settings.get("masteruser", ""), settings.get("masterauth", "")
    yield "", primary.server.setting("requirepass") or ""


class _LookAgain(Action):
    """Asks for a new plan, since a replica's login may fail at its new primary too."""

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Raise PlanAgain, so that the group is diagnosed anew under its new primary."""
        raise PlanAgain("the replicas have another primary")


@dataclass
class Detach(Action):
    """Give a replica a login that its primary refuses, so that it asks for no sync.

    It stays a replica, so no client can write to it, and Sentinel or the cluster has nothing to put right.
    """

    replica: Member

    def effects(self) -> Sequence[Effect]:
        """Return the replica's change from "asks for full syncs" to "detached until it restarts"."""
        return [Change(self.replica.name, "asks for full syncs", "detached until it restarts")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Stop the replica's syncs by a live masteruser that no primary knows, with a masterauth if it has none."""
        server = context.writable(self.replica.server)
        if not server.setting("masterauth"):  # without one, a replica does not log in
            server.call("CONFIG", "SET", "masterauth", DETACHED)
        server.call("CONFIG", "SET", "masteruser", DETACHED)
        yield from self.effects()


@dataclass
class SetLogin(Action):
    """Give a replica a login that works. It is saved first, since a rerun sees no fault once the link is up."""

    replica: Member
    primary: Member
    username: str
    password: str

    def effects(self) -> Sequence[Effect]:
        """Return the change of the replica's masterauth, with the password hidden."""
        return [Change(f"{self.replica.name} masterauth", "refused", HIDDEN if self.password else "")]

    def run(self, context: ApplyContext) -> Iterator[Event]:
        """Save the login in the replica's files, set it live, and wait until the replica is in sync.

        Yield a warning if the files cannot be changed. The login is then only set live.
        """
        name, server = self.replica.name, context.writable(self.replica.server)
        wanted = {"masteruser": self.username, "masterauth": self.password}
        if obstacle := self._save(context, [Goal(setting, value, exact=True) for setting, value in wanted.items()]):
            message = f"a restart may bring its old masterauth back: {obstacle}. Change that line by hand"
            yield Finding("not-persisted", "warning", name, message)
        server.pipeline([("CONFIG", "SET", *pair) for pair in wanted.items()])
        yield from self.effects()
        yield from wait_for(context, lambda now: None if now.member(name).is_healthy else f"{name} is not in sync")

    def _save(self, context: ApplyContext, goals: Sequence[Goal]) -> str | None:
        """Back up the replica's config files and write the login to them. Return why that has failed, or None."""
        if not self.replica.host.file_access:
            return "there is no file access"
        files, machine = config_files(context, self.replica), context.machine_of(self.replica.host)
        try:
            with machine.lock:
                edit = files.plan([goal for goal in goals if (files.at_start(goal.name) or "") != goal.value])
                for path, text in edit.new.items():
                    machine.back_up(path, hidden=path != files.main)
                    files.write(machine, path, text, expected=edit.old[path])
        except FileAccessError as error:
            return str(error)
        return next(iter(edit.obstacles.values()), None)
