"""A short run of the fault harness: each workload with its faults mixed, and the gravest faults alone."""

import pytest

from tests.faults.trial import MIXED, attempt
from tests.faults.workloads import WORKLOADS

pytestmark = [pytest.mark.needs_server, pytest.mark.any_server]  # ./run faults takes it through the other versions

CASES = [
    *((name, MIXED) for name in WORKLOADS),
    ("TrimWithArchive", "late"),
    ("Restore", "late"),
    ("Rebalance", "cut_link"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("workload", "fault"), CASES)
def test_faults_lose_nothing(workload, fault):
    verdict = attempt(WORKLOADS[workload], fault, seed=1)
    assert not verdict.complaint, verdict.complaint
    assert verdict.struck or not WORKLOADS[workload].faults
