"""Whether a server and the rest of its group would accept each other's certificates.

An open link outlives a change of the files, so a fault would show only when the link is next made.
"""

from collections.abc import Iterator
from typing import NamedTuple

from remedis.core.errors import Failure, FileAccessError
from remedis.core.results import Finding
from remedis.core.text import first_few
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer
from remedis.server.trust import fits_a_client
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.tls import TlsFiles, settings_at_start, uses_tls
from remedis.toolkit.groups.survey import look


class LinkCheck(NamedTuple):
    """What a comparison of one server's TLS files with those of its group has shown."""

    faults: list[str]  # each reason why a link could not be made again
    unread: dict[str, str]  # why a host's files were left out, by its name

    def warnings(self, subject: str) -> Iterator[Finding]:
        """Yield one warning on the server `subject` if some hosts' TLS files could not be compared with its own."""
        if self.unread:
            name, reason = next(iter(self.unread.items()))
            message = (
                f"its TLS files are not compared with those of {first_few(list(self.unread))}, so check that they "
                f"trust each other's CA. {name}: {reason}"
            )
            yield Finding("links-not-checked", "warning", subject, message)


def check_links(context: PlanContext, server: ReadOnlyServer, files: TlsFiles) -> LinkCheck:
    """Compare a server's TLS `files` with those of the other members and Sentinels, and return a LinkCheck.

    It has each reason why a link could not be made again, and the hosts whose files could not be read.
    Roles change, so any server may come to connect to any other.
    Each host's files are read once in a run, and cached.
    """
    group = look(context)
    others = [(member.host, member.connection, False) for member in group.members.values()]
    others += [(sentinel.host, sentinel.connection, True) for sentinel in group.sentinels]
    known = context.run.shared(_files_by_host)
    check = LinkCheck([], {})
    for host, other, is_sentinel in others:
        if not other:
            if files.links_by_tls:
                check.unread[host.name] = "it does not answer"
            continue
        if other.about.get("run_id") == server.about.get("run_id"):
            continue
        try:
            if host.name not in known:
                known[host.name] = _files_of(context.on(host), other, is_sentinel)
        except Failure as failure:
            # Only its files say whether a Sentinel uses TLS.
            if files.links_by_tls or is_sentinel or _may_link_by_tls(other):
                check.unread[host.name] = str(failure)
            continue
        if theirs := known[host.name]:
            check.faults.extend(_faults_between(files, theirs, host.name, is_sentinel))
    return check


def _files_by_host() -> dict[str, TlsFiles | None]:
    """Return an empty cache, so that a run reads each host's files once."""
    return {}


def _files_of(context: PlanContext, server: ReadOnlyServer, is_sentinel: bool) -> TlsFiles | None:
    """Return the TLS files of the context's host, or None if it has none. Raise Failure if they cannot be read."""
    if not (context.host.file_access and context.machine.runs(server.about)):
        raise FileAccessError("ansible_connection does not lead to its machine")
    # A Sentinel has no CONFIG GET.
    setting = settings_at_start(ConfigFiles(context, server), server) if is_sentinel else server.setting
    if not is_sentinel and setting("port") is None:
        raise Failure("it hides CONFIG")
    return TlsFiles.read(context.machine, setting) if uses_tls(setting) else None


def _may_link_by_tls(server: ReadOnlyServer) -> bool:
    """Return whether a server replicates by TLS, or has stopped answering and so cannot say."""
    try:
        return server.setting("tls-replication") == "yes"
    except Failure:
        return True


def _faults_between(ours: TlsFiles, theirs: TlsFiles, name: str, is_sentinel: bool) -> Iterator[str]:
    """Yield each reason why the host `name` could not connect to our server by TLS, or our server to it.

    `ours` and `theirs` are their TLS files. With `is_sentinel` the host is a Sentinel, to which no server connects.
    """
    if theirs.links_by_tls:
        yield from _faults_of_link(theirs, ours, name, "it")
    if ours.links_by_tls and not is_sentinel:
        yield from _faults_of_link(ours, theirs, "it", name)


def _faults_of_link(client: TlsFiles, server: TlsFiles, client_name: str, server_name: str) -> Iterator[str]:
    """Yield a message for each certificate fault that would keep `client` from connecting to `server` by TLS.

    The faults are a CA that the other side does not trust, and a client certificate that is for servers only.
    """
    cannot = f"{client_name} could not connect to {server_name} again"
    if not client.trusts(server.as_server.chain):
        yield f"{cannot}: no CA in {client.ca_file} has signed {server.as_server}"
    if server.auth_clients != "no" or server.has_tls_bus:
        if not server.trusts(client.as_client.chain):
            yield f"{cannot}: no CA in {server.ca_file} has signed {client.as_client}"
        if not fits_a_client(client.as_client.certificate):
            yield f"{cannot}: {client.as_client} is for servers only"
