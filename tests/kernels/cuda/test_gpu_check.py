"""`make gpu-check`, as far as it goes with no GPU: what it covers, how it runs a step, and what it writes."""

import sys
from time import monotonic

import pytest

from attnbench.kernels.protocol import why_unsupported
from attnbench.kernels.registry import find_kernel, kernel_names
from attnbench.problem.dtypes import DTYPES
from benchmarks import gpu_check
from benchmarks.gpu_check import Step
from tests.kernels.cuda.test_features import problem_of


@pytest.mark.parametrize("name", [name for name in kernel_names("gpu") if name.startswith("cuda-")])
def test_it_covers_every_type_and_pass_of_every_kernel(name):
    taken = {
        (dtype.name, mode)
        for dtype in DTYPES.values()
        for mode in ("forward", "backward")
        if not why_unsupported(find_kernel(name, "gpu"), problem_of(dtype, backward=mode == "backward"))
    }
    assert set(gpu_check.passes_of(name)) == taken


def test_the_file_tells_failures_from_steps_that_ran_out_of_time():
    def outcome(title, code, seconds):
        return gpu_check.run(Step(title, (sys.executable, "-c", code)), monotonic() + seconds)

    outcomes = [
        outcome("right", "print('all is well')", 600),
        outcome("wrong", "raise SystemExit('row 3 is off')", 600),
        outcome("slow", "import time; time.sleep(600)", 0.1),
        outcome("late", "", 0),
    ]
    text = gpu_check.as_markdown({"device": "Some GPU"}, outcomes, "a table")
    for part in "1 FAILED, 2 out of time, 1 passed", "Some GPU", "| wrong | FAILED |", "    row 3 is off", "a table":
        assert part in text
