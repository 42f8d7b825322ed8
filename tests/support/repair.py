"""The whole way through an incident: cause it, ask `doctor`, paste the remedy, write, and ask again."""

import shlex

import redis

from remedis.operations.diagnose.doctor.catalog import CAUSES
from remedis.sandbox.reported import INCIDENTS
from remedis.sandbox.servers import HOST
from tests.support.cli import remedis
from tests.support.servers import client


class Patient:
    """A broken group. Use it in a folder of the test's own, since a remedy can name an archive."""

    def __init__(self, sandbox, servers, file_access=True):
        self.servers = {server.name: server for server in servers}
        self.inventory = sandbox.inventory(file_access, practice=servers)

    def doctor(self):
        return remedis("doctor", "-i", self.inventory, "--json", "--sample-for", "50ms", "--client-timeout", "1m")

    def repair(self, *flags):
        return remedis("repair", "-i", self.inventory, "--json", "--yes", *flags)

    def paste(self, finding):
        _, *words = shlex.split(finding["remedy"])
        return remedis(*(word for word in words if word != "--check"), "--json", "--yes")

    @property
    def running(self):
        return [server for server in self.servers.values() if server.process and server.process.poll() is None]

    @property
    def sentinels(self):
        return [server for server in self.running if "redis_sentinel_master" in server.variables]

    def primaries(self):
        servers = (server for server in self.running if server not in self.sentinels)
        return [server for server in servers if client(server).info("replication")["role"] == "master"]

    def application(self):
        """Connect as an application would: through the cluster, through Sentinel, or to the one primary."""
        first = self.primaries()[0]
        if client(first).info("cluster")["cluster_enabled"]:
            return redis.RedisCluster(HOST, first.port, password=first.password, protocol=2)
        (primary,) = self.primaries()
        for sentinel in self.sentinels:
            service = sentinel.variables["redis_sentinel_master"]
            assert int(sentinel.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)[1]) == primary.port
        return client(primary)

    def assert_cured(self):
        assert self.application().set("order:after-the-repair", 1)
        outcome = self.doctor()
        assert outcome.findings.keys() & CAUSES.keys() == set(), outcome.text
        assert [code for code, each in outcome.findings.items() if each["severity"] == "critical"] == [], outcome.text
        again = self.repair()
        assert again.code == 0, again.text
        assert "changed" not in [result["status"] for result in again.json["results"]]


def go_the_whole_way(code, sandbox):
    """Return the patient, cured by the remedy that `doctor` gave for the sandbox's incident of this code."""
    patient = Patient(sandbox, INCIDENTS[code](sandbox))
    diagnosis = patient.doctor()
    assert code in diagnosis.findings, diagnosis.text
    outcome = patient.paste(diagnosis.findings[code])
    assert outcome.code == 0, outcome.text
    assert sandbox.password not in diagnosis.text + outcome.text
    patient.assert_cured()
    return patient
