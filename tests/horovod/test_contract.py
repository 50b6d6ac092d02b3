import pytest

from tests.horovod import contract
from tests.support.pool import shared_pool

CASES = [name for name in vars(contract) if name.startswith("test_")]
JOBS = {
    "2 on shared memory": {"workers": 2},
    "3 on shared memory": {"workers": 3},
    "2 on gloo": {"workers": 2, "env": {"GRADWIRE_TRANSPORT": "gloo"}},
}


def run_case(name):
    contract.setup_function()
    getattr(contract, name)()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("job", JOBS)
def test_contract(job, case):
    shared_pool(**JOBS[job]).run(run_case, case)
