import json
import os
import re
import shlex
import shutil
import subprocess
from datetime import datetime

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from remedis.core.cron import next_runs, on_calendar, portable
from tests.support.cli import remedis
from tests.support.sshd import home, sshd  # noqa: F401

pytestmark = [pytest.mark.any_server]

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="no systemd-analyze; ./run test installs it"
)
AWKWARD = '100% "it\'s" $HOME `id` \\n;'
BOOK = """
- name: Nightly trim
  hosts: all
  schedule: "30 3 * * *"
  vars: {key: log}
  tasks:
    - trim: {key: "{{ key }}", keep_first: 2}
- name: Only by hand
  hosts: all
  tasks:
    - delete: {match: "*"}
"""
START = datetime(2031, 1, 30, 12, 0, 30)


@pytest.fixture
def book(tmp_path, monkeypatch):
    (folder := tmp_path / "ops at 100%").mkdir()
    monkeypatch.chdir(folder)
    (folder / "book.yml").write_text(BOOK)
    return folder / "book.yml"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def schedule(sandbox, server, book, out):
    inventory = sandbox.inventory(cache=[server])
    return lambda *flags: remedis("schedule", book, "-i", inventory, "--out", out, "--json", *flags)


def cron_command(path):
    """What cron hands to the shell: the line after its five times and its user, up to the first bare %."""
    command = path.read_text().splitlines()[-1].split(None, 6)[6]
    return re.split(r"(?<!\\)%", command)[0].replace("\\%", "%")


def unit_command(path):
    """ExecStart as systemd splits it."""
    line = re.search(r"^ExecStart=(.*)", path.read_text(), re.MULTILINE)[1]
    words = [json.loads(word) if word[0] == '"' else word for word in re.findall(r'"(?:[^"\\]|\\.)*"|\S+', line)]
    assert not re.search("[%$]", line.replace("%%", "").replace("$$", ""))
    return [word.replace("%%", "%").replace("$$", "$") for word in words]


@pytest.mark.slow
@pytest.mark.parametrize("format", ["cron", "systemd"])
def test_the_job_runs_its_play_alone_without_a_terminal_and_holds_no_secret(
    schedule, server, db, out, tmp_path, format
):
    db.rpush(AWKWARD, *range(5))
    outcome = schedule("--format", format, "--var", f"key={AWKWARD}", "--duty", 20)
    assert [run["next_run"][-5:] for run in outcome.result["tables"]["next_runs"]] == ["03:30"] * 3
    assert not any(server.password in path.read_text() for path in out.iterdir())
    if format == "cron":
        command = ["sh", "-c", cron_command(out / "remedis-nightly-trim")]
    else:
        command = unit_command(out / "remedis-nightly-trim.service")
    assert "--max-runtime=3600s" in shlex.join(command)
    subprocess.run(command, env={"PATH": os.defpath, "HOME": tmp_path}, stdin=subprocess.DEVNULL, check=True)
    assert db.lrange(AWKWARD, 0, -1) == [b"0", b"1"]


def test_a_variable_that_was_given_as_json_stays_json(schedule, book, out):
    book.write_text(BOOK.replace("keep_first: 2", 'keep_first: "{{ limits.keep }}"'))
    outcome = schedule("--format", "systemd", "--var", '{"limits": {"keep": 2}}')
    assert outcome.code == 0, outcome.text
    assert '--var={"limits": {"keep": 2}}' in unit_command(out / "remedis-nightly-trim.service")


def test_a_cron_job_does_not_start_beside_itself(schedule, db, out, tmp_path):
    db.rpush("log", *range(5))
    schedule("--format", "cron")
    second = ["sh", "-c", cron_command(out / "remedis-nightly-trim")]
    done = subprocess.run(["flock", tmp_path / ".remedis-nightly-trim.lock", *second], env={"HOME": tmp_path})
    assert done.returncode == 1
    assert db.llen("log") == 5


@needs_systemd
def test_systemd_finds_no_fault_in_the_units(schedule, out):
    schedule("--var", f"key={AWKWARD}")
    done = subprocess.run(["systemd-analyze", "verify", *out.iterdir()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "remedis" not in done.stdout + done.stderr, done.stderr


def test_the_cronjob_cannot_overlap_has_a_cap_and_takes_its_arguments_as_text(schedule, out):
    schedule("--format", "kubernetes", "--max-runtime", "10m", "--var", "key=$(HOME): 'x' #")
    spec = YAML(typ="safe").load(out / "remedis-nightly-trim.yaml")["spec"]
    job = spec["jobTemplate"]["spec"]
    assert spec["schedule"] == "30 3 * * *"
    assert spec["concurrencyPolicy"] == "Forbid"
    assert job["activeDeadlineSeconds"] == 900
    arguments = job["template"]["spec"]["containers"][0]["args"]
    assert arguments[:3] == ["play", "/config/book.yml", "--yes"]
    assert "--var=key=$$(HOME): 'x' #" in arguments


@pytest.mark.parametrize(
    ("given", "in_pod"),
    [("chosen", "/config/chosen"), ("lists/chosen", "/config/lists/chosen"), ("../chosen", "/config/chosen")],
)
def test_the_cronjob_names_a_file_of_hosts_by_its_path_in_the_pod(schedule, book, out, given, in_pod):
    (book.parent / "lists").mkdir()
    (book.parent / given).write_text("cache\n")
    outcome = schedule("--format", "kubernetes", "--limit", f"@{given},&cache")
    assert outcome.code == 0, outcome.text
    assert f"--limit=@{in_pod},&cache" in pod_command(out / "remedis-nightly-trim.yaml")
    assert f"#   the file {in_pod} in the pod" in (out / "remedis-nightly-trim.yaml").read_text()


def test_the_cronjob_names_a_file_of_variables_by_its_path_in_the_pod(schedule, book, out):
    (book.parent / "night.yml").write_text("key: events\n")
    schedule("--format", "kubernetes", "--var", "@night.yml")
    assert "--var=@/config/night.yml=" in pod_command(out / "remedis-nightly-trim.yaml")


def test_the_cronjob_keeps_an_absolute_path(schedule, book, out):
    (chosen := book.parent / "chosen").write_text("cache\n")
    schedule("--format", "kubernetes", "--limit", f"@{chosen}")
    assert f"--limit=@{chosen}" in pod_command(out / "remedis-nightly-trim.yaml")


def test_two_files_that_would_have_one_path_in_the_pod_are_refused(schedule, book):
    for name in ("chosen", "../chosen"):
        (book.parent / name).write_text("cache\n")
    outcome = schedule("--format", "kubernetes", "--limit", "@chosen,@../chosen")
    assert outcome.code == 2, outcome.text
    assert "would both be /config/chosen" in outcome.text


def pod_command(path):
    container = YAML(typ="safe").load(path)["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]
    assert not any("$(" in word or "$$" in word for word in container["command"])  # Kubernetes would change these
    return container["command"] + container["args"]


def program_that(tmp_path, script):
    (program := tmp_path / "program").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return program


@pytest.mark.parametrize("code", [0, 1, 2, 3, 4])
def test_the_pod_and_the_unit_take_the_same_exit_codes_for_a_success(schedule, out, tmp_path, code):
    for format in ("kubernetes", "systemd"):
        schedule("--format", format, "--program", program_that(tmp_path, f'[ "$1" = play ] && exit {code}'))
    successes = re.search(r"SuccessExitStatus=(.*)", (out / "remedis-nightly-trim.service").read_text())[1].split()
    ended = subprocess.run(pod_command(out / "remedis-nightly-trim.yaml"))
    assert ended.returncode == (0 if str(code) in successes else code)


def test_a_pod_that_is_told_to_stop_passes_that_on_and_waits_for_the_run(schedule, out, tmp_path):
    script = f"trap 'sleep 0.2; touch {tmp_path}/stopped; exit 143' TERM; echo ready; while :; do sleep 0.05; done"
    schedule("--format", "kubernetes", "--program", program_that(tmp_path, script))
    with subprocess.Popen(pod_command(out / "remedis-nightly-trim.yaml"), stdout=subprocess.PIPE) as pod:
        pod.stdout.readline()
        pod.terminate()
    assert pod.returncode == 143
    assert (tmp_path / "stopped").exists()


@pytest.mark.parametrize("format", ["cron", "systemd"])
def test_a_job_that_cannot_read_the_machines_environment_file_has_its_own(
    server, db, book, out, tmp_path, monkeypatch, format
):
    db.rpush("log", *range(5))
    (own := tmp_path / ".config/remedis/env").parent.mkdir(parents=True)
    own.write_text(f"REDISCLI_AUTH='{server.password}'\n")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    url = f"redis://127.0.0.1:{server.port}"
    assert remedis("schedule", book, "--url", url, "--format", format, "--install", "--out", out).code == 0
    environment = {"PATH": os.defpath, "HOME": tmp_path}
    if format == "cron":
        command = ["sh", "-c", cron_command(out / "remedis-nightly-trim")]
    else:
        command = unit_command(unit := out / "remedis-nightly-trim.service")
        named = re.findall(r"^EnvironmentFile=-%h/(.*)", unit.read_text(), re.MULTILINE)
        environment |= dict(line.split("=") for name in named for line in shlex.split((tmp_path / name).read_text()))
    subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True)
    assert db.llen("log") == 2


@pytest.mark.parametrize("remote", [False, True], ids=["here", "over ssh"])
def test_install_changes_only_what_differs(request, server, book, out, tmp_path, remote):
    variables = {"ansible_host": "127.0.0.1", "redis_port": server.port, "redis_password": server.password}
    variables |= request.getfixturevalue("sshd").variables if remote else {}
    (inventory := tmp_path / "hosts.yml").write_text(json.dumps({"all": {"hosts": {"ops": variables}}}))
    words = ["schedule", book, "-i", inventory, "--install", "--out", out, "--json", *["--on", "ops"] * remote]
    assert remedis(*words, "--check").result["status"] == "changed"
    assert not out.exists()
    assert [remedis(*words).result["status"] for _ in range(2)] == ["changed", "ok"]
    book.write_text(BOOK.replace("30 3", "45 4"))
    outcome = remedis(*words)
    assert [change["subject"] for change in outcome.result["changes"]] == [str(out / "remedis-nightly-trim.timer")]
    assert "not-started" in outcome.findings
    assert "lacks /nowhere/remedis" in remedis(*words, "--program", "/nowhere/remedis").result["message"]


def test_an_install_that_fails_halfway_logs_the_file_that_it_wrote(server, book, out, tmp_path, state_dir):
    variables = {"ansible_host": "127.0.0.1", "redis_port": server.port}
    (inventory := tmp_path / "hosts.yml").write_text(json.dumps({"all": {"hosts": {"ops": variables}}}))
    (out / "remedis-nightly-trim.timer").mkdir(parents=True)
    assert remedis("schedule", book, "-i", inventory, "--install", "--out", out).code == 1
    assert "remedis-nightly-trim.service" in (state_dir / "audit.ndjson").read_text()


@pytest.mark.parametrize(
    ("old", "new", "flags", "said"),
    [
        ("30 3 * * *", "61 3 * * *", [], "book.yml:4"),
        ("30 3 * * *", "0 30 3 * * *", [], "five plain fields"),
        ('  schedule: "30 3 * * *"\n', "", [], "has a schedule"),
        ("keep_first", "keep_frist", [], "Did you mean keep_first?"),
        ("Only by hand", "nightly  TRIM", [], "a name of its own"),
        ("", "", ["--var", "password=hunter2"], "may be a secret"),
        ("", "", ["--var", "key=a\nExecStartPre=/bin/false"], "line break"),
        ("", "", ["--user", "root\nUser=x"], "--user"),
    ],
)
def test_a_job_that_would_go_wrong_is_refused(schedule, book, out, old, new, flags, said):
    book.write_text(BOOK.replace(old, new))
    outcome = schedule(*flags)
    assert outcome.code == 2, outcome.text
    assert said in outcome.text, outcome.text
    assert not out.exists(), outcome.text


def test_a_password_in_a_url_never_reaches_a_job(server, book):
    outcome = remedis("schedule", book, "--url", server.url)
    assert outcome.code == 2
    assert server.password not in outcome.text


def cron_field(low, high, *names):
    number = st.integers(low, high)
    span = st.tuples(number, number).map(lambda ends: "{}-{}".format(*sorted(ends)))
    stepped = st.builds("{}/{}".format, st.just("*") | span, st.integers(2, 7))
    part = st.one_of(number.map(str), span, *map(st.just, names))
    return st.just("*") | stepped | st.lists(part, min_size=1, max_size=3).map(",".join)


expressions = st.tuples(
    cron_field(0, 59),
    cron_field(0, 23),
    cron_field(1, 28),
    cron_field(1, 12, "feb", "OCT"),
    cron_field(0, 7, "mon", "Sun"),
).map(" ".join)


@pytest.mark.slow
@needs_systemd
@settings(max_examples=60)
@given(expressions | st.sampled_from(["@daily", "@weekly", "0 0 31 * *", "0 0 29 2 *"]))
def test_the_timer_fires_when_the_cron_expression_does(expression):
    command = ["systemd-analyze", "calendar", "--iterations=8", f"--base-time={START}", *on_calendar(expression)]
    said = subprocess.run(command, env={**os.environ, "TZ": "UTC"}, capture_output=True, text=True, check=True).stdout
    fires = sorted(set(re.findall(r"(?:Next elapse|Iter\w*\.? #\d+): \w+ (.{19})", said)))
    assert fires[:8] == [str(run) for run in next_runs(expression, START, 8)]


@given(expressions, st.booleans())
def test_the_portable_form_means_the_same(expression, for_kubernetes):
    try:
        plain = portable(expression, for_kubernetes=for_kubernetes)
    except ValueError:
        assume(False)
    assert re.fullmatch(r"[\d*/, ]+", plain)
    assert next_runs(plain, START, 30) == next_runs(expression, START, 30)
