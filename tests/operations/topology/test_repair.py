"""`repair` on plain and Sentinel groups."""

import pytest

from tests.support.fleets import Fleet
from tests.support.repair import Patient


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.any_server
@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
def test_a_healthy_group_is_one_job_and_is_not_changed(sandbox, kind):
    fleet = Fleet(sandbox, kind, replicas=int(kind == "sentinel"))
    patient = Patient(sandbox, [*fleet.servers, *fleet.sentinels])
    assert patient.repair().result["message"] == "nothing to repair"
    patient.assert_cured()


@pytest.mark.any_server
def test_a_state_that_it_does_not_recognise_is_described_and_left_alone(sandbox):
    outcome = Patient(sandbox, [sandbox.server("min-replicas-to-write 1")]).repair("--recover-for", "100ms")
    assert outcome.code == 1
    assert "refuses writes: it has min-replicas-to-write 1" in outcome.result["message"]
