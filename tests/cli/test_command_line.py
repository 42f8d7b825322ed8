import io
import os
import pty
import signal
from contextlib import suppress

import pytest
from rich.text import Text

import remedis as api
from remedis.framework.events import Progress
from remedis.output.terminal import Terminal
from remedis.sandbox.servers import Sandbox
from tests.support.cli import finish, invoke, remedis, start
from tests.support.servers import client

pytestmark = [pytest.mark.needs_server, pytest.mark.any_server]

programs = pytest.mark.parametrize("program", [remedis, invoke])
WHOLE = [b"1", b"2", b"3"]


@pytest.fixture(scope="module")
def server():
    with Sandbox(password="s3cret-Pw") as sandbox:
        yield sandbox.server()


@pytest.fixture(autouse=True)
def db(server):
    (db := client(server)).flushall()
    db.rpush("log", *WHOLE)
    return db


def words_of(line, server):
    return [{"URL": server.url, "''": ""}.get(word, word) for word in line.split()]


@programs
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("trim --url URL --key log --keep-first 1", "Add --yes"),
        ("delete --url URL --yes", "--key NAME or with --match GLOB"),
        ("delete --url URL --yes --match ''", "--match: is empty"),
        ("trim --url URL --yes --key log", "give a goal"),
        ("trim --url URL --yes --key log --keep-first 1 --keep-last 1", "give one goal"),
        ("trim --url URL --yes --key log --keep-first -1", "0 or more"),
        ("trim --url URL --yes --key log --keep-first ten", "not 'ten'"),
        ("delete --url URL --yes --key log --chek", "Did you mean --check?"),
        ("delte --url URL --yes --key log", "Did you mean delete?"),
        ("delete --url URL --yes --key log -- --check", "after --"),
        ("delete --url URL --yes --key log --limit --dry", "--limit needs a value"),
        ("delete --url URL --yes --match log other", "Quote a pattern"),
        ("delete -i no-such.ini --yes --key log", "no-such.ini"),
        ("delete --url URL --yes --key log --limit nothing", "nothing"),
        ("--chek delete --url URL --yes --key log", "name the task first"),
    ],
)
def test_a_mistake_exits_2_and_changes_nothing(program, server, db, line, said):
    outcome = program(*words_of(line, server))
    assert outcome.code == 2
    assert db.lrange("log", 0, -1) == WHOLE
    assert said in outcome.err
    assert server.password not in outcome.text


@programs
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("delete --url URL --yes --key log --help", "example:"),
        ("--help delete --url URL --yes --key log", "example:"),
        ("delete --url URL --yes --key log --dry", "would delete 1 key"),
        ("--dry delete --url URL --yes --key log", "would delete 1 key"),
    ],
)
def test_help_and_dry_never_write(program, server, db, line, said):
    outcome = program(*words_of(line, server))
    assert outcome.code == 0
    assert said in outcome.out
    assert db.lrange("log", 0, -1) == WHOLE


@pytest.mark.parametrize("dry", ["-R", "-eR"])
def test_invokes_short_flag_for_dry_never_writes(server, db, dry):
    outcome = invoke(dry, "delete", "--url", server.url, "--yes", "--key", "log")
    assert outcome.code == 0
    assert "would delete" in outcome.out
    assert db.exists("log") == 1


@programs
def test_a_value_may_look_like_a_flag(program, server, db):
    names = ["-l", "-tmp", "--list", "a=b"]
    for name in names:
        db.zadd(name, {"low": -20, "high": -5})
    keys = ("--key", "-l", "--key", "-tmp", "--key=--list", "--key", "a=b")
    assert program("trim", "--url", server.url, "--yes", *keys, "--drop-below", "-10.5").code == 0
    assert [db.zrange(name, 0, -1) for name in names] == [[b"high"]] * 4


@pytest.mark.parametrize(
    ("answer", "code", "left"),
    [(b"y\n", 0, WHOLE[:1]), (b"\n", 2, WHOLE), (b"\x04", 2, WHOLE), (None, 130, WHOLE)],
    ids=["yes", "enter", "end of input", "Ctrl-C"],
)
def test_a_terminal_shows_the_plan_and_asks(server, db, monkeypatch, answer, code, left):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    ends = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = start("trim", "--url", server.url, "--key", "log", "--keep-first", 1, "--allow-touch", **ends)
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:  # noqa: PTH123
        shown = b""
        while b"[y/N]" not in shown:
            shown += terminal.read(4096)
        assert b"would remove 2 elements" in shown
        assert db.llen("log") == 3
        terminal.write(answer) if answer else process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while terminal.read(4096):
                pass
    assert process.wait() == code
    assert db.lrange("log", 0, -1) == left


def test_progress_and_the_reason_for_a_wait_each_fit_one_line(monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal(shown := io.StringIO())
    terminal.progress("cache-a", Progress("rank:" * 30, 500_000, 900_000, "members"))
    terminal.waiting("cache-b", "recovering: " * 30)
    terminal.close()
    lines = Text.from_ansi(shown.getvalue()).plain.splitlines()
    assert any("500,000 members" in line for line in lines)
    assert any("cache-b  waiting: recovering" in line for line in lines)
    assert all(line.startswith("cache-") for line in lines if line.strip())


@pytest.mark.parametrize("mode", ["check", "yes"])
def test_python_gets_the_same_report_as_json(server, db, mode):
    report = api.run(api.Trim(key="log", keep_first=1), url=server.url, **{mode: True}).to_dict()
    db.pipeline().delete("log").rpush("log", *WHOLE).execute()
    printed = remedis("trim", "--url", server.url, "--key", "log", "--keep-first", 1, f"--{mode}", "--json").json
    for document in (report, printed):
        del document["run"], document["results"][0]["longest_batch_ms"], document["results"][0]["tables"]
    assert report == printed
    assert report["results"][0]["status"] == "changed"


def test_python_refuses_what_the_command_line_refuses(server, db):
    with pytest.raises(api.UsageError, match="yes=True"):
        api.run(api.Delete(key="log"), url=server.url)
    with pytest.raises(api.UsageError, match="0 or more"):
        api.Trim(key="log", keep_first=-1)
    assert db.llen("log") == 3


@pytest.mark.parametrize(("ending", "code", "left"), [("--yes", 0, 0), ("--yes -- --check", 2, 2)])
def test_the_tasks_work_in_a_teams_own_program(server, db, tmp_path, ending, code, left):
    db.mset({"a": 1, "b": 2})
    script = tmp_path / "ops.py"
    script.write_text(
        "from invoke import Program\nfrom remedis.cli.invocation import collection\n"
        "Program(namespace=collection()).run()\n"
    )
    words = f"delete --url {server.url} --key a --key b {ending}".split()
    assert finish(start(*words, program=(script,))).code == code
    assert db.exists("a", "b") == left


@pytest.mark.parametrize("line", ["--help", "--version", "trim --help"])
def test_help_ends_quietly_when_its_reader_has_gone(line):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        outcome = finish(start(*line.split(), stdout=pipe))
    assert outcome.err == ""
    assert outcome.code == 0
