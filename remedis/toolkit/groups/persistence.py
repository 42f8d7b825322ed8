"""Making a server's role survive a restart. A cluster's nodes do that themselves."""

from collections.abc import Iterable, Iterator

from remedis.core.errors import CommandError, FileAccessError
from remedis.core.results import Finding
from remedis.framework.context import ApplyContext, PlanContext
from remedis.toolkit.config import risks
from remedis.toolkit.config.borrowed import rewrite_config
from remedis.toolkit.config.edits import Draft
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.groups.group import Peer


def role_obstacle(context: PlanContext, peer: Peer) -> str | None:
    """Why its role cannot be saved, if that can be told beforehand."""
    if not peer.live.about.get("config_file"):
        return "it has no config file"
    if not peer.host.file_access:
        risk = next(risks.foreseen(peer.live), None)
        return f"CONFIG REWRITE is not safe, because {risk}; set ansible_connection" if risk else None
    files = config_files(context, peer)
    try:
        files.load()
        files.machine.check_replaceable(files.main)
    except FileAccessError as error:
        return str(error)
    return "its command line sets replicaof" if files.on_command_line("replicaof") else None


def save_role(context: ApplyContext, peer: Peer) -> str | None:
    """Write the role that it has now. Returns why that was not possible, if it was not."""
    if obstacle := role_obstacle(context, peer):
        return obstacle
    try:
        if peer.host.file_access:
            _edit_files(context, peer)
        else:
            rewrite_config(context, peer.live)
    except (FileAccessError, CommandError) as error:
        return str(error)
    return None


def save_roles(context: ApplyContext, peers: Iterable[Peer]) -> Iterator[Finding]:
    for peer in peers:
        if obstacle := save_role(context, peer):
            message = f"a restart would give it its old role: {obstacle}. Change its replicaof line by hand"
            yield Finding("role-not-persisted", "warning", peer.name, message)


def config_files(context: PlanContext, peer: Peer) -> ConfigFiles:
    return ConfigFiles(context.on(peer.host))


def _edit_files(context: ApplyContext, peer: Peer) -> None:
    files, machine, replication = (
        config_files(context, peer),
        context.machine_of(peer.host),
        peer.live.info("replication"),
    )
    wanted = [] if replication["role"] == "master" else [replication["master_host"], replication["master_port"]]
    with machine.lock:
        configuration = files.load()
        lines, draft = configuration.all("replicaof"), Draft(configuration)
        if (lines[-1].arguments if lines else []) == wanted:
            return
        for line in lines:
            if line.path != files.main and not wanted:
                raise FileAccessError(f"{line.place} sets replicaof, and other servers may share that file")
            if line.path == files.main:
                draft.remove(line)
        if wanted:
            draft.add(["replicaof", *wanted])
        for path, text in draft.texts().items():
            machine.back_up(path, hidden=False)
            files.write(machine, path, text, expected=configuration.texts[path])
