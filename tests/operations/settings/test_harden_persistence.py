"""What a restart gives after harden, on each set-up that a bare CONFIG REWRITE gets wrong."""

import os
import shutil
import subprocess
import sys

import pytest

from remedis.server.info import Release
from remedis.server.machine import Machine
from remedis.server.process import Process
from remedis.server.shell import Shell
from tests.operations.settings.test_harden import hardened, setting
from tests.support.cli import finish, remedis, start
from tests.support.servers import calls, client

SLOW = "slowlog-log-slower-than"
MODULE = """
static int flag;
static int get_flag(const char *name, void *data) { return flag; }
static int set_flag(const char *name, int value, void *data, void *error) { flag = value; return 0; }
int RedisModule_OnLoad(void *context, void **arguments, int count) {
    int (*find)(const char *, void *) = ((void **)context)[0];
    int (*taken)(const char *);
    void (*describe)(void *, const char *, int, int);
    find("RedisModule_IsModuleNameBusy", &taken);
    find("RedisModule_SetModuleAttribs", &describe);
    if (taken("tiny")) return 1;
    describe(context, "tiny", 1, 1);
    int (*add_setting)(void *, const char *, int, unsigned, void *, void *, void *, void *);
    int (*load_settings)(void *);
    if (find("RedisModule_RegisterBoolConfig", &add_setting) || find("RedisModule_LoadConfigs", &load_settings))
        return 0;
    add_setting(context, "flag", 0, 0, get_flag, set_flag, 0, 0);
    load_settings(context);
    return 0;
}
"""
APP = "user app on >app-Secret ~* +@all"
with_and_without_files = pytest.mark.parametrize("files", [True, False], ids=["files", "no files"])


@pytest.fixture
def harden(sandbox):
    def run(server, *flags, files=True):
        return remedis("harden", "-i", sandbox.inventory(files, cache=[server]), "--json", *flags)

    return run


@pytest.fixture
def include(sandbox):
    def write(*lines, name="extra.conf"):
        (path := sandbox.folder / name).parent.mkdir(exist_ok=True)
        path.write_text("".join(line + "\n" for line in lines))
        return f"include {path}"

    return write


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler to build a module with")
    path = tmp_path_factory.mktemp("module") / "tiny.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"], input=MODULE, text=True, check=True)
    return path


@pytest.fixture
def unprivileged():
    """The words before a command that make file modes count, even for root."""
    if os.geteuid():
        return []
    words = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*words, "true"]).returncode:
        pytest.skip("root cannot give up its right to write everywhere")
    return words


def run_as(prefix, *words):
    return finish(start("harden", "--json", *words, program=("-c", _EXEC, *prefix, sys.executable, "-m", "remedis")))


_EXEC = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"


def release(server):
    return Release.of(server.client.about)


def survives(server):
    server.restart()
    return hardened(server)


def need_command_line(server):
    if Process(Shell(None, None, None), str(server.process.pid)).arguments() is None:
        pytest.skip("this user may not read a server's command line here")


@with_and_without_files
def test_the_settings_survive_a_restart_and_a_second_run_changes_nothing(harden, server, files):
    first = harden(server, files=files)
    assert first.code == 0
    assert first.result["status"] == "changed"
    assert first.result["message"].partition(", ")[2].startswith("persisted" if files else "persistence not verified")
    text = server.config_file.read_text()
    assert harden(server, files=files).result["status"] == "ok"
    assert survives(server)
    assert harden(server, files=files).result["status"] == "ok"
    assert server.config_file.read_text() == text


def test_the_edit_is_the_smallest_and_check_shows_it_first(harden, sandbox):
    server = sandbox.server("# ours", f"{SLOW} 30000", f"  {SLOW.upper()}\t20000", "# the end")
    old = server.config_file.read_text()
    planned = harden(server, "--check").result
    assert server.config_file.read_text() == old
    assert not list(server.folder.glob("*.bak"))
    assert harden(server).result["diffs"] == planned["diffs"]
    assert f"+  {SLOW.upper()}\t5000" in planned["diffs"][0]["lines"]
    assert server.config_file.read_text().startswith(old.replace("\t20000", "\t5000"))
    assert [backup.read_text() for backup in server.folder.glob("*.bak")] == [old]


@pytest.mark.parametrize("source", ["included module", "module on the command line", "included user"])
@pytest.mark.parametrize("way", ["edit", "blind", "checked rewrite"])
def test_what_a_rewrite_would_define_twice_never_stops_the_start(harden, sandbox, include, module, source, way):
    if source == "module on the command line":
        server = sandbox.server(arguments=["--loadmodule", str(module)])
    else:
        server = sandbox.server(include(APP if "user" in source else f"loadmodule {module}"))
    old = server.config_file.read_text()
    flags = ["--persist", "rewrite"] * (way == "checked rewrite")
    outcome = harden(server, *flags, files=way != "blind")
    assert hardened(server)
    if way == "edit" or release(server).version < (7,):
        assert outcome.code == 0
        assert survives(server)
        return
    assert outcome.code == 1
    assert ("--persist rewrite" if way == "blind" else "--persist edit") in outcome.result["message"]
    assert harden(server, *flags, files=way != "blind").code == 1
    assert server.config_file.read_text() == old
    assert not survives(server)


def test_a_rewrite_can_be_forced_when_the_live_values_are_right(harden, sandbox):
    server = sandbox.server(APP)
    assert harden(server, "--persist", "none", files=False).result["message"].endswith("live only")
    assert harden(server, "--persist", "rewrite", files=False).result["status"] == "changed"
    assert harden(server, files=False).result["status"] == "ok"
    assert survives(server)


@with_and_without_files
def test_a_later_run_saves_what_an_earlier_one_left_live(harden, server, files):
    old = server.config_file.read_text()
    assert harden(server, "--persist", "none", files=files).code == 0
    assert server.config_file.read_text() == old
    assert harden(server, files=files).result["status"] == "changed"
    assert survives(server)


def test_the_line_that_wins_is_changed_in_a_later_include(harden, sandbox, include):
    server = sandbox.server(f"{SLOW} 30000", include(f"{SLOW} 20000"))
    assert harden(server).code == 0
    assert (sandbox.folder / "extra.conf").read_text() == f"{SLOW} 5000\n"
    assert f"{SLOW} 30000" in server.config_file.read_text()
    assert survives(server)


def test_a_backup_is_not_read_by_an_include_with_a_wildcard(harden, sandbox, include, server):
    if release(server).version < (7,):
        pytest.skip("include takes a wildcard from 7.0")
    include(f"{SLOW} 20000", name="conf.d/a.conf")
    server = sandbox.server(f"include {sandbox.folder}/conf.d/*")
    assert harden(server).code == 0
    assert survives(server)


def test_a_host_keeps_its_own_value_when_a_neighbour_hardens_their_shared_include(harden, sandbox, include):
    shared = include(f"{SLOW} 20000")
    special, plain = sandbox.server(shared), sandbox.server(shared)
    assert harden(special, "--set", f"{SLOW}=20000").code == harden(plain).code == 0
    special.restart()
    assert setting(special, SLOW) == "20000"
    assert survives(plain)


@pytest.mark.parametrize("wanted", ["5000", "10000"], ids=["another value", "the default"])
@pytest.mark.parametrize("way", ["edit", "blind", "checked rewrite"])
def test_a_value_that_an_include_overrides_is_never_reported_as_saved(harden, sandbox, include, wanted, way):
    server = sandbox.server(f"{SLOW} 30000", include(f"{SLOW} 20000"))
    flags = ["--set", f"{SLOW}={wanted}", *["--persist", "rewrite"] * (way == "checked rewrite")]
    outcome = harden(server, *flags, files=way != "blind")
    server.restart()
    assert setting(server, SLOW) == (wanted if way == "edit" else "20000")
    if way == "blind":
        assert outcome.result["message"].endswith("not verified")
        for _ in range(2):
            assert harden(server, *flags, files=False).findings["not-persisted"]["subject"] == SLOW
    else:
        assert outcome.code == (way != "edit")
        assert way == "edit" or "extra.conf:1" in outcome.result["message"]


def test_a_restart_that_kept_the_settings_is_not_blamed_for_a_later_change(harden, server):
    harden(server, files=False)
    server.restart()
    harden(server, files=False)
    server.call("CONFIG", "SET", SLOW, 20000)
    assert harden(server, files=False).result["status"] == "changed"


@pytest.mark.parametrize("how", ["option", "include", "no title"])
def test_a_setting_on_the_command_line_is_named_on_every_run(harden, sandbox, include, how):
    arguments = ["--include", include(f"{SLOW} 20000").split()[1]] if how == "include" else [f"--{SLOW}", "20000"]
    server = sandbox.server(*["set-proc-title no"] * (how == "no title"), arguments=arguments)
    need_command_line(server)
    for _ in range(2):
        outcome = harden(server)
        assert outcome.code == 1
        assert outcome.findings["not-persisted"]["subject"] == SLOW
        assert "command line" in outcome.result["message"]
    assert hardened(server)
    assert harden(server, "--persist", "none").code == 0
    server.restart()
    assert setting(server, SLOW) == "20000"
    assert setting(server, "slowlog-max-len") == "1024"


def test_without_files_a_setting_on_the_command_line_is_found_out_after_a_restart(harden, sandbox):
    server = sandbox.server(arguments=[f"--{SLOW}", "20000"])
    assert harden(server, files=False).result["message"].endswith("not verified")
    server.restart()
    assert harden(server, files=False).findings["not-persisted"]["subject"] == SLOW


@with_and_without_files
def test_a_server_without_a_file_is_hardened_live_and_fails_on_every_run(harden, sandbox, files):
    server = sandbox.server(start=False)
    server.command[1:] = ["--port", str(server.port), "--bind", "127.0.0.1", "--requirepass", server.password]
    server.start()
    for _ in range(2):
        outcome = harden(server, files=files)
        assert outcome.code == 1
        assert "without a config file" in outcome.result["message"]
    assert hardened(server)
    assert not survives(server)


@pytest.mark.parametrize("way", ["edit", "blind", "checked rewrite"])
def test_a_read_only_folder_fails_the_host_with_the_cure(sandbox, unprivileged, way):
    server = sandbox.server(start=False)
    server.command[:0] = unprivileged
    server.start()
    old, inventory = server.config_file.read_text(), sandbox.inventory(way != "blind", cache=[server])
    server.folder.chmod(0o555)
    try:
        outcome = run_as(unprivileged, "-i", inventory, *["--persist", "rewrite"] * (way == "checked rewrite"))
        assert outcome.code == 1
        assert SLOW in outcome.findings["not-persisted"]["subject"]
        assert "at its source" in outcome.result["message"]
        assert hardened(server)
        assert server.config_file.read_text() == old
        assert not survives(server)
    finally:
        server.folder.chmod(0o755)


def test_a_read_only_include_is_overridden_from_the_main_file(sandbox, include, unprivileged):
    server = sandbox.server(include(f"{SLOW} 20000", name="shared/a.conf"))
    (sandbox.folder / "shared").chmod(0o555)
    outcome = run_as(unprivileged, "-i", sandbox.inventory(True, cache=[server]))
    (sandbox.folder / "shared").chmod(0o755)
    assert outcome.code == 0
    assert survives(server)


@pytest.mark.parametrize("persist", ["edit", "rewrite"])
@pytest.mark.parametrize("mode", [0o600, 0o444])
def test_the_mode_the_owner_and_a_symlink_stay(harden, sandbox, server, persist, mode):
    real = server.config_file.rename(sandbox.folder / "real.conf")
    server.config_file.symlink_to("../real.conf")
    owner = (54321, 54322) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    real.chmod(mode)
    assert harden(server, "--persist", persist).code == 0
    assert str(server.config_file.readlink()) == "../real.conf"
    (backup,) = sandbox.folder.glob("*.bak")
    for status in (real.stat(), backup.stat()):
        assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (mode, *owner)
    assert survives(server)


def test_without_files_the_risk_to_a_private_file_is_named(harden, server):
    server.config_file.chmod(0o600)
    assert harden(server, files=False).findings["file-mode"]["subject"] == str(server.config_file)
    assert survives(server)


@with_and_without_files
def test_a_password_changed_through_acl_is_not_written_beside_the_stale_one(harden, sandbox, server, files):
    old = server.config_file.read_text()
    server.call("ACL", "SETUSER", "default", ">second-Pw")
    outcome = harden(server, files=files)
    assert outcome.code == (not files)
    assert server.config_file.read_text().startswith(old)
    assert "user default" not in server.config_file.read_text()
    assert survives(server) == files


def test_a_pending_edit_stays_and_a_temporary_value_does_not(harden, server):
    server.config_file.write_text(server.config_file.read_text() + "timeout 77")
    server.call("CONFIG", "SET", "maxmemory-samples", 9)
    server.call("CONFIG", "SET", SLOW, 0)
    assert harden(server).code == 0
    assert setting(server, SLOW) == "0"
    assert survives(server)
    assert [setting(server, name) for name in ("timeout", "maxmemory-samples", SLOW)] == ["77", "5", "5000"]


def test_banned_commands_and_disabled_snapshots_stay_so(harden, sandbox, include):
    server = sandbox.server('rename-command KEYS ""', include("timeout 77"))
    assert harden(server, files=False).code == 0
    assert survives(server)
    assert setting(server, "save") == ""
    assert setting(server, "timeout") == "77"
    assert server.call("COMMAND", "INFO", "keys") == [None]


@pytest.mark.parametrize("line", ['logfile "open', "include /nowhere/x.conf"])
def test_a_file_that_could_not_start_is_named_and_left_alone(harden, server, line):
    server.config_file.write_text(old := server.config_file.read_text() + line + "\n")
    for persist in ("auto", "rewrite"):
        assert SLOW in harden(server, "--persist", persist).findings["not-persisted"]["subject"]
    assert hardened(server)
    assert server.config_file.read_text() == old


def test_values_of_every_shape_come_back_after_a_restart(harden, sandbox):
    server = sandbox.server("save 100 100", "client-output-buffer-limit normal 1mb 1mb 1")
    asked = {
        "save": "900 1 300 10",
        "maxmemory": "2GB",
        "notify-keyspace-events": "xKE",
        "client-output-buffer-limit": "pubsub 64mb 16mb 90",
        "oom-score-adj-values": "0 100 700",
        "masterauth": "a \"b\" 'c' \\ # é",
        "masteruser": "",
        "hz": "10.0",  # equal to the live value, in a form that no server starts with
    }
    flags = [word for name, value in asked.items() for word in ("--set", f"{name}={value}")]
    assert harden(server, *flags).code == 0
    live = {name: setting(server, name) for name in asked}
    assert live["save"] == asked["save"]
    assert live["masterauth"] == asked["masterauth"]
    server.restart()
    assert {name: setting(server, name) for name in asked} == live
    assert harden(server, *flags).result["status"] == "ok"


def test_a_refused_value_stays_out_of_the_file(harden, server):
    outcome = harden(server, "--set", "maxmemory-policy=sometimes")
    assert outcome.code == 1
    assert outcome.findings["refused"]["subject"] == "maxmemory-policy"
    assert "refuses 'sometimes'" in outcome.result["message"]
    assert survives(server)


@pytest.mark.parametrize("version", [(6, 0, 7), (6, 2, 1), (7, 0, 0)])
def test_a_release_whose_rewrite_does_damage_is_not_asked_to_rewrite(harden, server, monkeypatch, version):
    """No package has these releases, so a real server is taken for one."""
    monkeypatch.setattr(Release, "of", lambda _: Release("redis", version))
    old = server.config_file.read_text()
    assert ".".join(map(str, version)) in harden(server, files=False).findings["not-persisted"]["message"]
    assert server.config_file.read_text() == old
    assert hardened(server)


@pytest.mark.parametrize("way", ["edit", "blind", "checked rewrite"])
def test_undo_restores_the_server_and_its_file(harden, sandbox, way):
    server, files = sandbox.server(f"{SLOW} 20000"), way != "blind"
    old, before = server.config_file.read_text(), client(server).config_get("*l*")
    harden(server, *["--persist", "rewrite"] * (way == "checked rewrite"), files=files)
    assert harden(server, "--undo", "--check", files=files).result["status"] == "changed"
    assert hardened(server)
    assert harden(server, "--undo", files=files).result["status"] == "changed"
    assert client(server).config_get("*l*") == before
    assert not files or server.config_file.read_text() == old
    assert harden(server, "--undo", files=files).result["status"] == "ok"
    server.restart()
    assert client(server).config_get("*l*") == before


def test_undo_leaves_what_someone_has_changed_since(harden, sandbox):
    server = sandbox.server(f"{SLOW} 20000")
    harden(server)
    server.call("CONFIG", "SET", "slowlog-max-len", 4000)
    server.config_file.write_text(server.config_file.read_text().replace("len 1024", "len 3000") + "timeout 77\n")
    assert "changed-since" in harden(server, "--undo").findings
    assert setting(server, SLOW) == "20000"
    assert setting(server, "slowlog-max-len") == "4000"
    server.restart()
    names = (SLOW, "slowlog-max-len", "timeout", "latency-monitor-threshold")
    assert [setting(server, name) for name in names] == ["20000", "3000", "77", "0"]


def test_undo_keeps_an_edit_made_between_a_failed_run_and_the_next(harden, sandbox):
    server = sandbox.server(arguments=[f"--{SLOW}", "20000"])
    harden(server)
    server.config_file.write_text(server.config_file.read_text() + "timeout 77\n")
    harden(server, "--set", "hz=20")
    assert harden(server, "--undo").code == 0
    server.restart()
    assert setting(server, "timeout") == "77"
    assert setting(server, "hz") == "10"


def test_undo_takes_back_the_last_run_only(harden, server):
    harden(server)
    harden(server, "--set", "timeout=77")
    harden(server, "--set", "timeout=77")
    assert [change["subject"] for change in harden(server, "--undo").result["changes"]] == ["timeout"]
    assert survives(server)
    assert setting(server, "timeout") == "0"


def may_run_keys(server, user="app", password="app-Secret"):
    connection = client(server, username=user, password=password)
    assert connection.set("still", "works")
    try:
        return bool(connection.keys())
    except Exception as error:
        assert "permission" in str(error)
        return False


@pytest.mark.parametrize("place", ["config", "include", "ACL file", "ACL file, no access", "ACL file option"])
def test_a_guard_lasts_wherever_the_user_is_defined_and_can_be_undone(harden, sandbox, include, place):
    acl = sandbox.folder / "users.acl"
    acl.write_text(f"user default on >{sandbox.password} ~* &* +@all\n{APP}\n")
    lines = {"config": [APP], "include": [include(APP)], "ACL file option": []}.get(place, [f"aclfile {acl}"])
    server = sandbox.server(*lines, arguments=["--aclfile", str(acl)] * ("option" in place))
    files = "no access" not in place
    outcome = harden(server, "--guard-user", "app", files=files)
    assert outcome.code == 0
    assert "app-Secret" not in outcome.text
    assert not may_run_keys(server)
    assert survives(server)
    assert not may_run_keys(server)
    assert harden(server, "--guard-user", "app", files=files).result["status"] == "ok"
    assert harden(server, "--undo", files=files).code == 0
    assert may_run_keys(server)
    server.restart()
    assert may_run_keys(server)


@with_and_without_files
def test_the_guarded_default_user_keeps_its_password_and_its_other_rights(harden, server, files):
    assert harden(server, "--guard-user", "default", files=files).code == 0
    rules = set(client(server).acl_list()[0].split())
    assert survives(server)
    assert not may_run_keys(server, "default", server.password)
    assert set(client(server).acl_list()[0].split()) ^ rules <= {"sanitize-payload"}


def test_a_guard_never_writes_a_default_user_without_the_live_password(harden, sandbox):
    server = sandbox.server('requirepass ""', start=False)
    server.start()
    server.call("CONFIG", "SET", "requirepass", server.password)
    assert harden(server, "--guard-user", "default").findings["not-persisted"]["subject"] == "user default"
    assert "nopass" not in server.config_file.read_text()


def test_a_guard_on_a_user_that_no_file_defines_fails_with_the_cure(harden, server):
    server.call("ACL", "SETUSER", *APP.split()[1:])
    assert "no file defines the user app" in harden(server, "--guard-user", "app").result["message"]
    assert not may_run_keys(server)
    assert not any("rewrite" in name for name in calls(server))
    assert survives(server)


@with_and_without_files
def test_a_guard_on_default_lets_the_aof_load_the_same_data(harden, sandbox, files):
    server = sandbox.server("appendonly yes", "appendfsync always")
    client(server).set("flushed", 1)
    client(server).pipeline().flushdb().set("kept", 1).execute()
    outcome = harden(server, "--guard-user", "default", files=files)
    assert harden(server, "--guard-user", "default", files=files).result["changes"] == []
    server.restart()
    assert list(client(server).scan_iter()) == [b"kept"]
    assert not may_run_keys(server, "default", server.password)
    assert ("not-guarded" in outcome.findings) == ("-flushdb" not in client(server).acl_list()[0])


def test_a_guard_works_without_command(harden, sandbox):
    server = sandbox.server('rename-command COMMAND ""', APP)
    assert harden(server, "--guard-user", "app").code == 0
    assert not may_run_keys(server)


@with_and_without_files
@pytest.mark.parametrize("persist", ["auto", "rewrite"])
def test_a_setting_that_is_live_only_stays_out_of_the_file(harden, server, files, persist):
    outcome = harden(server, "--set", "watchdog-period=5000", "--persist", persist, files=files)
    assert setting(server, "watchdog-period") == "5000"
    server.restart()
    assert hardened(server)
    lasted = setting(server, "watchdog-period") == "5000"
    assert outcome.code == (0 if lasted else 1)
    assert lasted or "live only" in outcome.findings["not-persisted"]["message"]


def test_the_server_starts_with_every_setting_that_it_takes_live(harden, server):
    current = client(server).config_get("*")
    replies = server.client.pipeline([("CONFIG", "SET", *pair) for pair in current.items()], allow=("ERR",))
    settable = [name for name, reply in zip(current, replies, strict=True) if reply == b"OK"]
    harden(server, *(f"--set={name}={current[name]}" for name in settable))
    assert len(server.config_file.read_text().splitlines()) > 100
    server.restart()
    assert client(server).ping()


def test_a_setting_of_a_module_that_was_loaded_live_stays_out_of_the_file(harden, sandbox, server, module):
    if not client(server).config_get("enable-module-command"):
        pytest.skip("modules have no settings on this server")
    server = sandbox.server("enable-module-command yes")
    server.call("MODULE", "LOAD", str(module))
    assert "live only" in harden(server, "--set", "tiny.flag=yes").findings["not-persisted"]["message"]
    assert survives(server)
    server = sandbox.server(f"loadmodule {module}")
    assert harden(server, "--set", "tiny.flag=yes").code == 0
    server.restart()
    assert setting(server, "tiny.flag") == "yes"


def test_another_process_may_edit_the_file_between_our_read_and_our_write(harden, sandbox, server, monkeypatch):
    back_up, others = Machine.back_up, []

    def back_up_and_be_overtaken(machine, path, **options):
        backup = back_up(machine, path, **options)
        if not others:
            others.append(server.config_file.write_text(server.config_file.read_text() + "hz 33\n"))
        return backup

    monkeypatch.setattr(Machine, "back_up", back_up_and_be_overtaken)
    assert harden(server, "--set", "timeout=77").code == 0
    server.restart()
    assert setting(server, "hz") == "33"
    assert setting(server, "timeout") == "77"
    assert harden(server, "--undo").code == 0
    server.restart()
    assert setting(server, "hz") == "33"
    assert setting(server, "timeout") == "0"
