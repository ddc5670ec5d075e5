"""The suite that users' kernels must pass, through the harness's own gold and checks."""

import pytest

from attnbench.conformance.cases import CASES
from attnbench.conformance.suite import check_case
from attnbench.devices.cpu import CpuDevice
from attnbench.devices.gpu import GpuDevice
from tests.kernels.cuda.host_model import HostGpu

VARIANTS = [("cuda-rows", "fp32"), ("cuda-rows", "int8"), ("cuda-hopper", "bf16")]
VARIANTS += [("cuda-tile", dtype) for dtype in ("fp32", "fp16", "int8")]


class ModelDevice(CpuDevice):
    backend = "gpu"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("name", "dtype"), VARIANTS)
def test_conforms(gpu, name, dtype, case):
    outcome = check_case(name, case, dtype, device=ModelDevice() if isinstance(gpu, HostGpu) else GpuDevice())
    if outcome.status == "unsupported":
        pytest.skip(outcome.reason)
    assert outcome.status == "ok", outcome
