"""The example application goes through the dual-write runbook, with mixed versions, kills and a failover."""

import json
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from remedis.sandbox.servers import wait_until
from tests.support.cli import finish, remedis, start
from tests.support.servers import client, cluster_client

SOURCE = "user:profile:cache"
USERS, LANES = 3000, 3


class Application:
    """Users whose requests go to any of the running processes. It knows what each read must return."""

    def __init__(self, servers):
        self._command = [sys.executable, Path(__file__).with_name("profile_worker.py")]
        self._where = [servers[0].password, *(str(server.port) for server in servers)]
        self.expected = {str(user): {"name": f"user {user}", "visit": "0"} for user in range(USERS)}
        self.wrong, self.requests, self._stopping = [], 0, False
        self._locks = [threading.Lock() for _ in range(LANES)]
        self._processes = [{} for _ in range(LANES)]
        self._threads = [threading.Thread(target=self._use, args=[lane]) for lane in range(LANES)]

    def start(self):
        self.deploy(1)
        for thread in self._threads:
            thread.start()

    def deploy(self, *versions):
        for lock, running in zip(self._locks, self._processes, strict=True):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            new = {
                v: subprocess.Popen([*self._command, str(v), *self._where], **pipes)
                for v in versions
                if v not in running
            }
            with lock:
                for version in running.keys() - set(versions):
                    running.pop(version).communicate()
                running |= new

    def work(self, requests=600):
        goal = self.requests + requests
        wait_until(lambda: self.requests >= goal, "the application has worked", 90)

    def stop(self):
        self._stopping = True
        for thread in self._threads:
            thread.join(60)
        for running in self._processes:
            for process in running.values():
                process.kill()
                process.communicate()

    def _use(self, lane):
        chance = random.Random(lane)
        users = [str(user) for user in (*range(90), *range(USERS, USERS + 30)) if user % LANES == lane]
        while not self._stopping:
            user, dice = chance.choice(users), chance.random()
            if dice < 0.45:
                if (found := self._ask(lane, chance, "load", user)) != self.expected.get(user):
                    self.wrong.append((user, found, self.expected.get(user)))
            elif dice < 0.55:
                self._ask(lane, chance, "remove", user)
                self.expected.pop(user, None)
            else:
                self.expected[user] = {"name": f"user {user}", "visit": f"{lane}-{self.requests}"}
                self._ask(lane, chance, "save", user, self.expected[user])
            self.requests += 1
            time.sleep(0.001)

    def _ask(self, lane, chance, *request):
        with self._locks[lane]:
            process = chance.choice(list(self._processes[lane].values()))
            print(json.dumps(request), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())


def fail_over(servers, clustered):
    """An orderly one, which loses none of the application's own writes."""
    primary = next(s for s in servers if client(s).info("replication")["role"] == "master" and has_source(s, clustered))
    port = client(primary).info("replication")["slave0"]["port"]
    replica = next(server for server in servers if server.port == port)
    if clustered:
        wait_until(lambda: replica.call("CLUSTER", "FAILOVER") and promoted(replica), "it has taken over", 60)
    else:
        primary.call("FAILOVER", "TO", "127.0.0.1", port)
        wait_until(lambda: promoted(replica), "it has taken over")


def promoted(server):
    time.sleep(0.3)
    return client(server).info("replication")["role"] == "master"


def has_source(server, clustered):
    return not clustered or server.call("CLUSTER", "COUNTKEYSINSLOT", server.call("CLUSTER", "KEYSLOT", SOURCE)) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("clustered", "follow_by"), [(False, "stream"), (True, "stream"), (False, "scan")])
def test_no_acknowledged_write_is_lost_and_no_read_is_wrong(sandbox, clustered, follow_by):
    servers = sandbox.cluster(replicas=1) if clustered else [primary := sandbox.server(), sandbox.replica(primary)]
    application = Application(servers)
    db = cluster_client(servers) if clustered else client(servers[0])
    db.hset(SOURCE, mapping={user: json.dumps(profile) for user, profile in application.expected.items()})
    words = ["split", "-i", sandbox.inventory(shop=servers), "--key", SOURCE, "--quiet-for", "500ms", "--yes", "--json"]

    def phase(name, *flags):
        outcome = remedis(*words, "--phase", name, *flags)
        assert outcome.code == 0, outcome.text
        return outcome

    def follow():
        process = start(*words, "--phase", "follow", "--follow-by", follow_by)
        application.work()
        return process

    application.start()
    follower = None
    try:
        phase("copy", "--deploy", "dual-write", "--into", "user:profile:*", "--layout", "json")
        follower = follow()
        application.deploy(1, 2)
        for _ in range(2):
            application.work()
            follower.kill()
            follower.communicate()
            follower = follow()
        wait_until(lambda: phase("status").result["tables"]["status"][0]["follow"] == follow_by, "it follows")
        fail_over(servers, clustered)
        application.work()
        assert remedis(*words, "--phase", "verify").code == 3, "version 1 is still there"
        application.deploy(2)
        wait_until(
            lambda: "handed over:" in remedis(*words, "--phase", "verify").result["message"], "it hands over", 90
        )
        assert (ended := finish(follower)).code == 0, ended.text
        assert "stays in place" in remedis(*words, "--phase", "cutover", "--max-runtime", "20s").result["message"]
        for versions in ((2, 3), (3,), (3, 4), (4,)):
            application.deploy(*versions)
            application.work()
            assert remedis(*words, "--phase", "follow").code == 1
        phase("cutover")
        application.work()
        phase("cleanup")
    finally:
        application.stop()
        if follower:
            follower.kill()
    db = cluster_client(servers) if clustered else client(servers[1])
    found = {key.decode(): db.hgetall(key) for key in db.scan_iter(count=1000)}
    assert application.wrong == []
    assert found == {
        f"user:profile:{user}": {name.encode(): value.encode() for name, value in profile.items()}
        for user, profile in application.expected.items()
    }
