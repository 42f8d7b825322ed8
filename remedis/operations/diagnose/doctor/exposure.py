"""Checks for a guard that a server lacks: a password, a valid certificate, a memory limit, a copy on disk."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from remedis.core.errors import Failure
from remedis.core.results import Finding, Severity
from remedis.core.text import command_line, count
from remedis.core.units import format_duration, format_size
from remedis.framework.events import Event
from remedis.inventory.host import Host, is_loopback
from remedis.keyspace.members import replicas_in
from remedis.operations.diagnose.doctor.check import CheckContext, NotApplicable
from remedis.server.certificate import certificate_on_disk, end_of, served_certificate
from remedis.server.connection import ReadOnlyServer
from remedis.server.info import as_dict
from remedis.toolkit.groups.whole import command_for

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

_WORTH_A_LIMIT = 64 * 2**20  # bytes of data
_AT_RISK, _SAFE_LIMIT = 0.5, 0.7  # of the machine's or the container's memory
_SNAPSHOTS = "save=3600 1 300 100 60 10000"  # the stock schedule
_RENEW_WITHIN, _URGENT_WITHIN = timedelta(days=21), timedelta(days=3)


def password(check: CheckContext) -> Iterator[Event]:
    """Yield a finding if the server needs no password, and the network can reach it or protected-mode is off.

    It is a warning if the network can reach the server, and a note if only `bind` keeps the network out.
    """
    if not _lets_anyone_in(check):
        return
    server, endpoint = check.server, check.server.endpoint
    bind = server.setting("bind")
    is_protected = server.setting("protected-mode") == "yes"
    addresses = [word.lstrip("-") for word in (bind or "").split()]
    listens_outside = bind is not None and not (addresses and all(map(is_loopback, addresses)))
    # Before 7.0, any bind line switches the protection off.
    is_protected &= server.release.version >= (7,) or addresses in ([], ["*", "::*"])
    is_remote = not (endpoint.socket or endpoint.tunnel or is_loopback(endpoint.host))
    if is_remote or (listens_outside and not is_protected):
        yield _no_password(
            check, "warning", "anyone who reaches its port can read and erase its data, with no password"
        )
    elif bind is not None and server.setting("protected-mode") == "no":
        yield _no_password(
            check, "info", "needs no password, and protected-mode is off; only bind keeps the network out"
        )


def _no_password(check: CheckContext, severity: Severity, message: str) -> Finding:
    """Return the finding that the default user needs no password, with the way to give it one.

    Its remedy is `rotate`, unless remedis logs in as another user.
    """
    endpoint = check.server.endpoint
    remedy = ""
    if endpoint.username not in (None, "default"):  # rotate is for the user that remedis logs in as
        cure = "Give it a password, or switch it off once its clients have users of their own"
    else:
        first = "Run" if endpoint.password else "Put a password in the inventory as redis_password, run"
        cure = f"{first} rotate, give the clients the password, and then run rotate --finish"
        remedy = command_for(check.context, check.group, "rotate")
    return Finding("no-password", severity, "the default user", f"{message}. {cure}", remedy)


def _lets_anyone_in(check: CheckContext) -> bool:
    """Return whether a client can log in with neither a password nor a certificate.

    That is so if remedis itself gives none, or if ACL GETUSER shows the default user as `on` and `nopass`.
    """
    server, endpoint = check.server, check.server.endpoint
    if endpoint.tls and endpoint.tls.cert and server.setting("port") in ("0", None):
        return False  # a certificate is the login
    if not (endpoint.username or endpoint.password):
        return True
    user = server.attempt("ACL", "GETUSER", "default")
    return user is not None and {b"on", b"nopass"} <= set(as_dict(user)["flags"])


def certificate(check: CheckContext) -> Iterator[Event]:
    """Yield a finding for each certificate that expires soon or has expired: the server's, and its Sentinels'.

    Raise NotApplicable if none of them shows a certificate.
    """
    context = check.context
    servers = [(context.host, check.server, context.command("rotate", certificates=True))]
    # A Sentinel is no host of doctor's, and only a restart makes it load its files.
    for sentinel in check.group.live_sentinels if check.is_primary and not check.member.nodes else ():
        if sentinel.server.endpoint.tls:
            remedy = command_line("restart", **sentinel.host.selector) if sentinel.host.listed else ""
            servers.append((sentinel.host, sentinel.server, remedy))
    has_tls = False
    for host, server, remedy in servers:
        if served := served_certificate(server):
            has_tls = True
            yield from _expiry(check, host, server, served, remedy)
    if not has_tls:
        raise NotApplicable


def _expiry(
    check: CheckContext, host: Host, server: ReadOnlyServer, served: "Certificate", remedy: str
) -> Iterator[Finding]:
    """Yield a finding with this remedy if `served`, the certificate that a server shows, expires soon or has expired.

    With file access, the message says whether the file on disk has been renewed already.
    Soon is within 21 days, or less for a short-lived one. In the last three days or so, the finding is critical.
    """
    end = served.not_valid_after_utc
    left = end - datetime.now(UTC)
    lifetime = end - served.not_valid_before_utc
    # A certificate that lasts a day is renewed in its last hours, so its limits are shares of its lifetime.
    if left > min(_RENEW_WITHIN, lifetime / 4):
        return
    when = f"runs out in {format_duration(left.total_seconds())}, on" if left > timedelta() else "ran out on"
    on_disk = certificate_on_disk(server, check.context.machine_of(host)) if host.file_access else None
    cure = "Renew its file, unless that is done: a server does not load it by itself"
    if on_disk:
        is_renewed = on_disk.not_valid_after_utc > end
        cure = f"Its file is valid until {end_of(on_disk)}, but not loaded" if is_renewed else "Renew its file first"
    severity: Severity = "critical" if left < min(_URGENT_WITHIN, lifetime / 10) else "warning"
    subject = "the certificate in use" + ("" if host is check.context.host else f" on {host.name}")
    yield Finding("cert-expiring", severity, subject, f"{when} {end_of(served)}. {cure}", remedy)


def memory_limit(check: CheckContext) -> Iterator[Event]:
    """Yield a finding if a server with 64 MB of data or more has no maxmemory. The remedy sets a limit.

    It is a warning if the data takes half of the machine's or the container's memory, and else a note.
    Raise Failure if the size of that memory is not known.
    """
    used = check.memory.used
    if check.memory.limit or used < _WORTH_A_LIMIT:
        return
    room = int(check.memory_info.get("total_system_memory", 0))
    whose = "machine"
    if (container := _container_limit(check)) and (container < room or not room):
        room, whose = container, "container"
    if not room:
        raise Failure("it has no maxmemory, and INFO does not say how much memory its machine has")
    severity: Severity = "warning" if used >= room * _AT_RISK else "info"
    message = (
        f"is not set, so at its {whose}'s {format_size(room)} the kernel kills it; it uses {format_size(used)}. The "
        f"number is yours to choose: leave room for a fork and for other processes. At the limit, "
        f"{check.memory.policy} applies"
    )
    goal = f"maxmemory={int(max(room * _SAFE_LIMIT, used * 1.1)) // 2**20}mb"
    yield check.finding("no-maxmemory", severity, "maxmemory", message, "harden", only=True, set=[goal], check=True)


def _container_limit(check: CheckContext) -> int | None:
    """Return the lowest memory limit, in bytes, of the server's cgroup and its parents. None if none can be read."""
    if not check.context.host.file_access:
        return None
    process = f"/proc/{check.server.about.get('process_id')}"
    machine = check.context.machine
    with suppress(Failure):
        files = machine.read_existing([f"{process}/comm", f"{process}/cgroup"])
        # In a container, a server's process id means another process on the machine.
        if not files.get(f"{process}/comm", "").startswith(("redis", "valkey")):
            return None
        paths = []
        for controllers, group in re.findall(
            r"^\d+:(memory|):(/.*)$", files.get(f"{process}/cgroup", ""), re.MULTILINE
        ):
            parts = group.rstrip("/").split("/")
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            paths += [f"/sys/fs/cgroup/{controllers}{'/'.join(parts[:n])}/{name}" for n in range(1, len(parts) + 1)]
        limits = (text.strip() for text in machine.read_existing(paths).values())
        return min((int(limit) for limit in limits if limit.isdecimal()), default=None)
    return None


def copy_on_disk(check: CheckContext) -> Iterator[Event]:
    """Yield a warning if a primary with keys has neither snapshots nor an AOF. The remedy turns snapshots on.

    Raise NotApplicable for a replica, a primary without replicas, and a cache with an allkeys eviction policy.
    Raise Failure if CONFIG is hidden.
    """
    server = check.server
    replicas = replicas_in(check.member.replication)
    is_cache = check.memory.evicts and check.memory.policy.startswith("allkeys")
    if not (check.is_primary and replicas) or is_cache:
        raise NotApplicable
    if (save := server.setting("save")) is None:
        raise Failure("CONFIG GET does not show save")
    if save == "" and server.setting("appendonly") == "no" and (keys := server.key_count()):
        message = (
            f"it saves nothing. If it restarts before a failover, it comes back without its {count(keys, 'key')}, and "
            "its replicas copy that. Snapshots make it fork; or else see that nothing restarts it by itself"
        )
        yield check.finding(
            "no-persistence", "warning", "save", message, "harden", only=True, set=[_SNAPSHOTS], check=True
        )
