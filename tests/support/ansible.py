"""Ansible's own programs, as an oracle."""

import os
import subprocess
import sys


def ansible(program, *words, cwd, stdin="", **variables):
    environment = {**os.environ, "HOME": str(cwd), "LC_ALL": "C.UTF-8", "ANSIBLE_NOCOLOR": "1", **variables}
    command = [sys.executable, "-m", f"ansible.cli.{program}", *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True)
