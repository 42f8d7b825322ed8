"""Whether a server and the rest of its group would accept each other's certificates.

An open link outlives a change of the files, so a fault would show only when the link is next made.
"""

from collections.abc import Iterator
from contextlib import suppress

from remedis.core.errors import Failure
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer
from remedis.server.trust import fits_a_client
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.tls import TlsFiles, settings_at_start, uses_tls
from remedis.toolkit.groups.survey import look


def faults_on_links(context: PlanContext, server: ReadOnlyServer, files: TlsFiles) -> Iterator[str]:
    """Yield each reason why a TLS link between this server and another, or a Sentinel, could not be made again.

    `files` are this server's. Roles change, so any server may come to connect to any other.
    Those whose files cannot be read are left out.
    """
    group = look(context)
    others = [(member.host, member.server, False) for member in group.live]
    others += [(sentinel.host, sentinel.connection, True) for sentinel in group.sentinels if sentinel.connection]
    known = context.run.shared(_files_by_host)
    for host, other, is_sentinel in others:
        if other.about.get("run_id") == server.about.get("run_id"):
            continue
        if host.name not in known:
            known[host.name] = _files_of(context.on(host), other, is_sentinel)
        if not (theirs := known[host.name]):
            continue
        if theirs.links_by_tls:
            yield from _faults_of_link(theirs, files, host.name, "it")
        if files.links_by_tls and not is_sentinel:
            yield from _faults_of_link(files, theirs, "it", host.name)


def _files_by_host() -> dict[str, TlsFiles | None]:
    """Return an empty cache, so that a run reads each host's files once."""
    return {}


def _files_of(context: PlanContext, server: ReadOnlyServer, is_sentinel: bool) -> TlsFiles | None:
    """Return the TLS files of the context's host, or None if it has none or they cannot be read."""
    with suppress(Failure):
        if context.host.file_access and context.machine.runs(server.about):
            # A Sentinel has no CONFIG GET.
            setting = settings_at_start(ConfigFiles(context, server), server) if is_sentinel else server.setting
            return TlsFiles.read(context.machine, setting) if uses_tls(setting) else None
    return None


def _faults_of_link(client: TlsFiles, server: TlsFiles, client_name: str, server_name: str) -> Iterator[str]:
    """Yield each reason why `client` could not connect to `server`."""
    cannot = f"{client_name} could not connect to {server_name} again"
    if not client.trusts(server.as_server.chain):
        yield f"{cannot}: no CA in {client.ca_file} has signed {server.as_server}"
    if server.auth_clients != "no" or server.has_tls_bus:
        if not server.trusts(client.as_client.chain):
            yield f"{cannot}: no CA in {server.ca_file} has signed {client.as_client}"
        if not fits_a_client(client.as_client.certificate):
            yield f"{cannot}: {client.as_client} is for servers only"
