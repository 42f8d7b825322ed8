"""remedis as someone gets it: from a wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.ansible import ansible
from tests.support.cli import ROOT, finish, remedis, start

pytestmark = [pytest.mark.any_server]


@pytest.mark.slow
def test_the_wheel_needs_no_checkout(tmp_path, server):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")}}
    where = finish(start(program=("-c", "import remedis; print(remedis.__file__)"), **options))
    assert where.out.startswith(str(tmp_path / "site"))
    page = ansible("doc", "remedis.redis.add_node", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert "replica_of" in page.stdout, page.stderr
    assert finish(start("init", "ops", **options)).code == 0
    assert {path.name for path in (tmp_path / "ops/playbooks").iterdir()} == {
        path.name for path in (ROOT / "playbooks").iterdir()
    }
    assert finish(start("bigkeys", "--url", server.url, "--html", "page.html", **options)).code == 0
    assert "<title>Big keys" in (tmp_path / "page.html").read_text()


def test_init_keeps_what_is_there(tmp_path):
    remedis("init", tmp_path)
    (tmp_path / "inventory/hosts.ini").write_text("mine")
    assert remedis("init", tmp_path).code == 0
    assert (tmp_path / "inventory/hosts.ini").read_text() == "mine"


def test_the_overview_imports_no_slow_library():
    probe = "import sys; from remedis.cli.program import main; main(['--help']); print(sorted(sys.modules))"
    loaded = finish(start(program=("-c", probe))).out
    assert "harden" in loaded
    assert [name for name in ("pydantic", "invoke", "rich", "jinja2", "paramiko") if f"'{name}'" in loaded] == []


def test_the_pinned_requirements_hold_no_urls():
    for file in ROOT.glob("requirements*.txt"):
        assert all("==" in line and "/" not in line for line in file.read_text().splitlines())


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("reb", "rebalance"),
        ("trim --keep-h", "--keep-highest"),
        ("harden --persist e", "edit"),
        ("split --phase = v", "verify"),
    ],
)
def test_bash_completes_tasks_flags_and_choices(typed, offered):
    script = remedis("completion", "bash").out
    script += f'COMP_WORDS=(remedis {typed}); COMP_CWORD={len(typed.split())}; _remedis; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.split() == [offered]
