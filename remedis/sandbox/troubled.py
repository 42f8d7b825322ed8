"""Incidents whose cause lies in one server. A cause returns the servers for the inventory."""

import shlex
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from remedis.core.errors import Failure
from remedis.sandbox.incidents import start_shop
from remedis.sandbox.servers import HOST, LocalServer, Sandbox, wait_until
from remedis.server.protocol import Command, pack
from remedis.server.refusals import is_busy

Servers = Sequence[LocalServer]


def wont_start(sandbox: Sandbox) -> Servers:
    """Make a server that does not start, since its AOF ends in zero bytes, as after a power loss."""
    server = start_shop(sandbox, "appendonly yes")
    crash(server, lambda content: content + bytes(4096))
    return [server]


def busy_script(sandbox: Sandbox) -> Servers:
    """Start a server, and run a script on it that never ends."""
    server = start_shop(sandbox, "lua-time-limit 100")
    keep_busy(sandbox, server, ("EVAL", "while true do end", 0))
    return [server]


def sync_failing(sandbox: Sandbox) -> Servers:
    """Start a primary with a password, and a replica that cannot sync since its masterauth is wrong.

    If the sandbox has no password, it gets one.
    """
    sandbox.password = sandbox.password or "practice"
    primary = start_shop(sandbox)
    return [primary, sandbox.server(f"replicaof {HOST} {primary.port}", "masterauth last-year", name="shop-replica")]


def restart_would_lose(sandbox: Sandbox) -> Servers:
    """Start a server with keys, and then add `appendonly yes` to its config file alone.

    After a restart it would load an empty AOF, and not its snapshot.
    """
    server = start_shop(sandbox, "save 3600 1")
    server.config_file.write_text(f"{server.config_file.read_text()}appendonly yes\n")
    return [server]


TROUBLED_SERVERS: list[Callable[[Sandbox], Servers]] = [wont_start, busy_script, sync_failing, restart_would_lose]


def crash(server: LocalServer, damage: Callable[[bytes], bytes]) -> Path:
    """Kill a server, rewrite its newest AOF with `damage(content)`, and have it fail to start. Return that file.

    Also give it inventory variables and a working restart command, so that remedis can repair it.
    That command touches a file, for which a background thread watches in order to start the server again.
    """
    server.stop()
    file = max(server.folder.rglob("*.aof"))
    file.write_bytes(damage(file.read_bytes()))
    with suppress(Failure):
        server.start()
    wait_until(lambda: server.process and server.process.poll() is not None, f"{server.name} has exited")
    # A server is its own tool, when it is called by that name.
    (tool := server.folder / "redis-check-aof").symlink_to(server.command[0])
    flag = server.folder / "start"
    server.variables |= {
        "redis_config_file": server.config_file,
        "redis_log_file": server.folder / "server.log",
        "redis_check_aof": tool,
        "redis_restart_command": f"touch {shlex.quote(str(flag))}",
    }
    threading.Thread(target=_supervise, args=(server, flag), daemon=True).start()
    return file


def keep_busy(sandbox: Sandbox, server: LocalServer, endless: Command) -> None:
    """Send `endless`, a command that runs a script without end, and wait until other clients get BUSY."""
    connection = sandbox.keep(socket.create_connection((HOST, server.port)))
    login: list[Command] = [("AUTH", server.password)] if server.password else []
    connection.sendall(pack([*login, endless]))

    def refuses() -> bool:
        """Return whether the server answers PING with BUSY."""
        try:
            return not server.call("PING")
        except Failure as failure:
            return is_busy(str(failure))

    wait_until(refuses, f"{server.name} is busy")


def _supervise(server: LocalServer, flag: Path) -> None:
    """Restart the server whenever the file `flag` appears, and remove that file, until its folder is gone.

    A server started here ends with this thread, at the latest.
    """
    while server.folder.exists():
        with suppress(OSError, Failure):
            flag.unlink()
            server.stop()
            server.start()
        time.sleep(0.05)
