"""The suite that users' kernels must pass, through the harness's own gold and checks."""

import pytest

from attnbench.conformance.cases import ALL_CASES, CASES
from attnbench.conformance.suite import check_case
from attnbench.devices.gpu import GpuDevice
from tests.kernels.cuda.host_model import ModelDevice
from tests.kernels.cuda.reference import HOPPER, PATHS, ROWS, TILES

# The model computes a few million scores a second.
SMALL = [name for name, case in CASES.items() if case.batch * case.heads * max(case.m, 32) * case.n < 50_000]


def assert_conforms(name, dtype, case, device, mode="forward"):
    outcome = check_case(name, case, dtype, device=device, mode=mode)
    if outcome.status == "unsupported":
        pytest.skip(outcome.reason)
    assert outcome.status == "passed", (case, outcome)


@pytest.mark.parametrize("case", SMALL)
@pytest.mark.parametrize(("name", "dtype"), PATHS)
def test_on_the_model(model, name, dtype, case):
    assert_conforms(name, dtype, case, ModelDevice())


@pytest.mark.parametrize("mode", ["forward", "backward"])
@pytest.mark.parametrize("name", ["cuda-rows", "auto"])
def test_all_terms_on_the_model(model, name, mode):
    assert_conforms(name, "fp16", "all-terms", ModelDevice(), mode)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["forward", "backward"])
@pytest.mark.parametrize(("name", "dtype"), ROWS + TILES + HOPPER)
def test_on_hardware(hardware, name, dtype, mode):
    outcomes = {case: check_case(name, case, dtype, device=GpuDevice(), mode=mode) for case in ALL_CASES}
    assert not {case: outcome.reason for case, outcome in outcomes.items() if outcome.status == "failed"}
