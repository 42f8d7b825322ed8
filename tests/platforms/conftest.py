"""Real programs that remedis meets in production. `./run platforms` installs them, and runs these tests."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from remedis.sandbox.servers import HOST, wait_until


@pytest.fixture
def launch(sandbox):
    """Start a program that ends with the test, and wait until it listens on a port."""
    processes = []

    def launch(name, *arguments, port, is_ready=lambda: True):
        folder = Path(os.environ.get("REMEDIS_PLATFORMS", "/nowhere")) / name
        if not (folder / "installed").exists():
            pytest.skip(f"{name} is not installed; ./run platforms installs it where it can")
        (program,) = [*folder.glob(f"bin/{name}"), *folder.glob(f"usr/*bin/{name}")]
        environment = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, folder.glob("usr/lib/*-linux-*")))}
        with (log := sandbox.folder / f"{name}.log").open("a") as output:
            command = [program, *map(str, arguments)]
            process = subprocess.Popen(command, cwd=sandbox.folder, env=environment, stdout=output, stderr=output)
        processes.append(process)
        wait_until(lambda: process.poll() is not None or (_listens(port) and is_ready()), f"{name} is ready", 120)
        if process.poll() == 127:
            pytest.skip(f"{name} lacks a library here: {log.read_text()}")
        assert process.poll() is None, log.read_text()

    yield launch
    for process in reversed(processes):
        process.kill()
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
