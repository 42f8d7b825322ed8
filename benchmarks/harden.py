"""harden on 50 local servers, beside a redis-cli loop and Ansible's community.general.redis."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

from platformdirs import user_cache_path

from benchmarks.harness import Figure, faster, memory, program, remedis, timed
from remedis.sandbox.servers import HOST, Sandbox
from remedis.toolkit.config.goals import BASELINE

SERVERS = 50
DEAD = 5
TIMEOUT = 3


def bench_fleet():
    with Sandbox() as sandbox:
        servers = [sandbox.server() for _ in range(SERVERS)]
        stock = [server.config_file.read_text() for server in servers]

        def measure(run):
            """Each tool gets stock servers, and must leave them hardened."""
            for server, text in zip(servers, stock, strict=True):
                server.config_file.write_text(text)
                server.restart()
            cost = run()
            assert all(goal.met_by(s.client.config(goal.name)[goal.name]) for s in servers for goal in BASELINE)
            return cost

        def harden(files):
            return remedis(sandbox, "harden", "-i", sandbox.inventory(files, cache=servers))

        ours = measure(lambda: harden(False))
        loop = measure(lambda: timed("sh", "-ec", _loop(servers)))
        yield Figure(
            f"harden {SERVERS} servers, by CONFIG REWRITE",
            f"{ours.seconds:.2f} s; a redis-cli loop, one process for each server, {loop.seconds:.2f} s",
        )
        edited = measure(lambda: harden(True))
        yield Figure(f"harden {SERVERS} servers, editing and verifying their files", f"{edited.seconds:.2f} s")
        yield memory(f"harden {SERVERS} servers", max(ours, edited, key=lambda cost: cost.megabytes), 100)
        ansible = measure(lambda: _ansible(sandbox, servers))
        yield faster(f"harden {SERVERS} servers", ours, "Ansible, live only,", ansible, 20)


def bench_dead_hosts():
    with Sandbox() as sandbox, ExitStack() as stack:
        inventory = sandbox.inventory(cache=[sandbox.server() for _ in range(SERVERS)])
        silent = [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(DEAD)]
        inventory.write_text("".join(f"dead-{port} redis_port={port}\n" for port in silent) + inventory.read_text())
        cost = remedis(sandbox, "harden", "-i", inventory, "--timeout", f"{TIMEOUT}s", ok=(1,))
        assert sum(result["status"] == "changed" for result in cost.report["results"]) == SERVERS
        work = f"harden {SERVERS} servers and {DEAD} that never answer"
        yield Figure(work, f"{cost.seconds:.2f} s", f"one timeout of {TIMEOUT} s", cost.seconds < 2 * TIMEOUT)


def _loop(servers):
    commands = "".join(f"CONFIG SET {goal.name} {goal.value}\n" for goal in BASELINE) + "CONFIG REWRITE"
    ports = " ".join(str(server.port) for server in servers)
    return f"for port in {ports}; do echo '{commands}' | '{program('redis-cli')}' -h {HOST} -p $port; done"


def _ansible(sandbox, servers):
    """With pipelining, no facts and as many forks as remedis has. The module cannot persist a setting."""
    environment = _install_ansible()
    arguments = {"command": "config", "login_host": HOST, "login_port": "{{ redis_port }}"}
    task = {
        "community.general.redis": {**arguments, "name": "{{ item[0] }}", "value": "{{ item[1] }}"},
        "loop": [[goal.name, goal.value] for goal in BASELINE],
    }
    variables = {"ansible_python_interpreter": str(environment / "bin/python")}
    play = {"hosts": "cache", "gather_facts": False, "vars": variables, "tasks": [task]}
    (playbook := sandbox.folder / "harden.json").write_text(json.dumps([play]))
    settings = {"ANSIBLE_HOME": str(sandbox.folder / "ansible"), "ANSIBLE_PIPELINING": "1", "LC_ALL": "C.UTF-8"}
    command = [environment / "bin/ansible-playbook", "-i", sandbox.inventory(True, cache=servers), "-f", 16, playbook]
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return timed(*command, env=inherited | settings)


def _install_ansible():
    environment = user_cache_path("remedis") / "bench-ansible"
    if not (environment / "bin/ansible-community").exists():
        print(f"Installing ansible and redis from PyPI in {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "-q", "--no-compile", "ansible", "redis"], check=True)
    return environment
