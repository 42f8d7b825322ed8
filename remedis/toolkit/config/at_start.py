"""What a server reads only when it starts, and what that would do to the data that it holds now."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from remedis.core.results import Finding
from remedis.core.text import first_few
from remedis.core.units import format_size, parse_size
from remedis.framework.context import PlanContext
from remedis.server.connection import ReadOnlyServer
from remedis.server.memory import Memory
from remedis.toolkit.config.files import ConfigFiles
from remedis.toolkit.config.goals import shown
from remedis.toolkit.config.guard import skips_writes_in_its_aof
from remedis.toolkit.config.logins import DEFAULT_USER
from remedis.toolkit.config.rights import Rights, Vocabulary
from remedis.toolkit.config.risks import loaded_modules, startup_faults
from remedis.toolkit.keys.headroom import harm_of_larger_backlog

_ALWAYS = """
    aclfile always-show-logo appenddirname appendfilename cluster-config-file cluster-enabled cluster-port daemonize
    databases enable-debug-command enable-module-command enable-protected-configs io-threads
    io-threads-do-reads logfile pidfile rdbchecksum set-proc-title socket-mark-id supervised syslog-enabled
    syslog-facility syslog-ident tcp-backlog unixsocket unixsocketgroup unixsocketperm
    server_cpulist server-cpulist bio_cpulist bio-cpulist aof_rewrite_cpulist aof-rewrite-cpulist bgsave_cpulist
    bgsave-cpulist cluster-databases mptcp repl-mptcp hash-seed rdma-completion-vector rdma-rx-size
""".split()  # noqa: SIM905
_BEFORE_6_2 = ("port", "bind", "tls-port")
_PROTECTED = ("dir", "dbfilename")  # from Redis 7.0 on, unless enable-protected-configs allows them
DATABASES = {"databases": "16", "cluster-databases": "1"}  # each with its default
# The settings that say where a server finds its data, each with the value that it has if nothing names it.
DATA_FILES = {
    "appendonly": "no",
    "dir": None,
    "dbfilename": "dump.rdb",
    "appendfilename": "appendonly.aof",
    "appenddirname": "appendonlydir",
}


class Harm(NamedTuple):
    """What a restart would do, and the `harden --set` that averts it while the server runs, if one does."""

    text: str
    cure: str | None = None


def needs_restart(name: str, server: ReadOnlyServer) -> bool:
    """Return whether this server takes a new value of a setting only at its start."""
    release = server.release
    if name in _PROTECTED:
        return server.setting("enable-protected-configs") == "no"
    if name == "disable-thp":
        return release.version >= (7,)
    if name == "io-threads" and release.engine == "valkey" and release.version >= (9,):
        return False
    return name in _ALWAYS or (name in _BEFORE_6_2 and release.version < (6, 2))


def awaits_restart(context: PlanContext, name: str, live: str, saved: str) -> Finding:
    """Return the finding that a setting changes at the next restart."""
    message = f"is {shown(name, live)}, and becomes {shown(name, saved)} at the next restart"
    return Finding("awaits-restart", "info", name, message, context.command("restart", check=True))


def harm_at_start(server: ReadOnlyServer, name: str, value: str) -> str | None:
    """Return how a restart with this value would lose keys, refuse writes or fail to start, or None.

    It knows appendonly, cluster-enabled, the number of databases, maxmemory and repl-backlog-size.
    """
    if name == "appendonly" and value.lower() == "yes" and server.info("persistence").get("aof_enabled") == "0":
        return (
            "with `appendonly yes` it would load an AOF that it has not written, and come back empty or stale. Turn "
            "the AOF on live, with `remedis harden --set appendonly=yes`"
        )
    becomes_a_node = name == "cluster-enabled" and value.lower() == "yes" and server.setting(name) == "no"
    if becomes_a_node and (server.info("replication")["role"] != "master" or any(server.databases())):
        return "it is a replica or has keys outside database 0, so with `cluster-enabled yes` it would not start"
    if name in DATABASES and value.isdecimal() and (highest := max(server.databases(), default=0)) >= int(value):
        return f"database {highest} holds keys, so with `{name} {value}` it would not start"
    if name == "maxmemory":
        memory = Memory.of(server)
        with suppress(ValueError):
            if 0 < (limit := parse_size(value.lower())) < memory.used and not 0 < memory.limit <= limit:
                return (
                    f"it holds {format_size(memory.used)}, so with `maxmemory {value}` it would evict keys or "
                    "refuse writes"
                )
    if name == "repl-backlog-size" and (replication := server.info("replication")).get("repl_backlog_active") == "1":
        with suppress(ValueError):
            return harm_of_larger_backlog(server, parse_size(value.lower()), int(replication["repl_backlog_size"]))
    return None


def data_left_behind(server: ReadOnlyServer, name: str, value: str) -> str | None:
    """Return why a server would not load the data that it saves now, if it started with this value. Else None.

    That is so if the value turns its AOF off, or changes `dir` or the name of the file that it loads.
    """
    has_aof = server.info("persistence").get("aof_enabled") == "1"
    if name == "appendonly":
        is_dropped = has_aof and value.lower() != "yes"
        return "it writes an AOF, and with `appendonly no` it would load an older dump or none" if is_dropped else None
    is_read = name == "dir" or has_aof == name.startswith("append")
    if name not in DATA_FILES or not is_read or (live := server.setting(name)) in (None, value):
        return None
    return f"it saves its data with `{name} {live}`, and would look for it with `{name} {value}`"


def harms_at_start(files: ConfigFiles, server: ReadOnlyServer, *, has_the_only_copy: bool) -> Iterator[Harm]:
    """Yield a Harm for each way in which a restart with the present files would fail, or lose data or modules.

    Data files that the restart would not find count only if the server `has_the_only_copy` of its data.
    A Harm has the text and, where there is one, the `harden --set` value that averts it.
    """
    if files.main and (fault := next(startup_faults(files.load(), server.release), None)):
        yield Harm(f"it would not start: {fault}")
    for name in ("appendonly", "maxmemory", *DATABASES, "repl-backlog-size"):
        if (value := files.at_start(name)) and (harm := harm_at_start(server, name, value)):
            yield Harm(harm, "appendonly=yes" if name == "appendonly" else _keeping(server, name))
    yield from data_missed_at_start(files, server) if has_the_only_copy else ()
    if files.arguments is not None and (modules := loaded_modules(server)):
        lines = [*(files.load().all("loadmodule") if files.main else ()), *files.command_line.all("loadmodule")]
        if len(lines) < len(modules):
            yield Harm(f"it has loaded {first_few(sorted(modules))}, and has too few loadmodule lines for that")


def data_files_at_start(files: ConfigFiles) -> Iterator[tuple[str, str]]:
    """Yield each setting in DATA_FILES with the value that a restart would give it, where that can be told."""
    for name, default in DATA_FILES.items():
        value = files.at_start(name) or default
        if name == "dir":  # a relative one depends on where the server is started
            value = files.machine.real_path(value) if value and value.startswith("/") else None
        if value:
            yield name, value


def data_missed_at_start(files: ConfigFiles, server: ReadOnlyServer) -> Iterator[Harm]:
    """Yield a Harm for each setting by which a restart would not load what the server saves now."""
    for name, value in data_files_at_start(files):
        if harm := data_left_behind(server, name, value):
            yield Harm(harm, _keeping(server, name))


def skipped_transactions(files: ConfigFiles, server: ReadOnlyServer) -> Iterator[Harm]:
    """Yield a Harm if a restart would skip transactions in the AOF, since the saved default user may not run them."""
    if server.info("persistence").get("aof_enabled") != "1":
        return
    vocabulary = Vocabulary.of(server)
    needed = Rights.of(["~*", "+@write", "-@dangerous"], vocabulary)
    given = Rights.of(files.users_at_start()[DEFAULT_USER].rights, vocabulary)
    if vocabulary.categories and skips_writes_in_its_aof(server, needed, given):
        yield Harm(
            f"{server.release} loads its AOF as the user default, which may not write every key, so it would skip "
            "transactions and scripts. Run ACL SETUSER default ~* +@write +select (and alldbs, if it has a db= rule), "
            "and save that. The user can stay off"
        )


def return_as_replica(files: ConfigFiles) -> Iterator[Harm]:
    """Yield a Harm if the files or the command line have `replicaof`, so that a primary would restart as a replica."""
    if (followed := files.at_start("replicaof")) and followed.lower() != "no one":
        yield Harm(f"it would come back as a replica, and drop its own data. Take `replicaof {followed}` away")


def _keeping(server: ReadOnlyServer, name: str) -> str | None:
    """Return `name=value` with the setting's live value, for `harden --set`. None if it cannot be read."""
    return None if (live := server.setting(name)) is None else f"{name}={live}"
