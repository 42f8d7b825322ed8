import pytest

from tests.faults.trial import attempt
from tests.faults.workloads import WORKLOADS


@pytest.mark.parametrize("seed", range(len(WORKLOADS)), ids=[workload.__name__ for workload in WORKLOADS])
def test_faults_lose_nothing(seed):
    _, struck, complaint = attempt(seed)
    assert not complaint, complaint
    assert struck
