"""Each variant proves itself before its first use. A planted miscompilation stands for a fault in the compiler."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from attnbench.kernels.cuda import self_check
from attnbench.kernels.cuda.kernels import AUTO, HOPPER, ROWS, TILE
from attnbench.kernels.cuda.launches import Launches
from attnbench.kernels.cuda.self_check import SelfCheckError
from attnbench.problem.dtypes import FP16, FP64, INT8
from tests.kernels.cuda.host_model import H100, host_gpu
from tests.kernels.cuda.reference import check
from tests.kernels.cuda.test_features import BACKWARD, TERMS, problem_of, run
from tests.kernels.reference import make_tensors

# As ptxas once did: right on a window's first tile, and wrong from the second on.
WRONG_HOPPER = "hopper", "strip.rescale(shrink);", ""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNBENCH_CACHE", str(tmp_path))
    return tmp_path / "gpu"


@contextmanager
def new_process(fault=None, specs=H100):
    def miscompile(program):
        if fault and program.name == fault[0]:
            assert fault[1] in program.source
            return program.source.replace(*fault[1:])

    with host_gpu(specs, self_checks=True, miscompile=miscompile) as gpu:
        yield gpu


def launches_to_prepare(kernel, problem, **process):
    with new_process(**process) as gpu:
        kernel.prepare(problem, make_tensors(problem))
        return gpu.launches


def test_the_outcome_is_kept_for_a_binary_device_and_driver(cache):
    problem, harmless = problem_of(FP16), ("hopper", "float shrink[2];", "float shrink[2] = {};")
    assert launches_to_prepare(HOPPER, problem)
    assert not launches_to_prepare(HOPPER, problem)
    with mock.patch.object(self_check, "_run", return_value="") as ran:
        launches_to_prepare(HOPPER, problem, fault=harmless)
        launches_to_prepare(HOPPER, problem, specs=H100._replace(driver="newer"))
        launches_to_prepare(HOPPER, problem, specs=H100._replace(name="another"))
        for file in cache.iterdir():
            file.write_bytes(b"damaged")
        launches_to_prepare(HOPPER, problem)
    assert ran.call_count == 4


def test_auto_moves_on_from_a_miscompiled_kernel_and_a_named_one_is_an_error():
    problem = problem_of(FP16)
    warning = "auto moves on to cuda-tile: cuda-hopper .* its out is off by"
    with new_process(WRONG_HOPPER) as gpu, pytest.warns(RuntimeWarning, match=warning):
        run(gpu, AUTO, problem)
    with new_process(WRONG_HOPPER) as gpu, pytest.raises(SelfCheckError, match="To try it again, delete"):
        HOPPER.prepare(problem, make_tensors(problem))
    assert gpu.launches == 0


@pytest.mark.parametrize(
    ("kernel", "features", "fault", "message"),
    [
        (TILE, {}, ("merge", "i < cut.pieces; i++", "i < 1; i++"), "its out is off"),
        (TILE, {}, ("merge", "const int lane", "nonsense lane"), "nonsense"),
        (TILE, {}, ("merge", "piece(i) + column", "piece(i) + column + (1 << 30)"), "it crashed"),
        (TILE, BACKWARD, ("add_pieces", "i < cut.pieces; i++", "i < 1; i++"), "its grad_q is off"),
    ],
)
def test_any_program_of_a_variant_can_fail_it(kernel, features, fault, message):
    with pytest.raises(SelfCheckError, match=message):
        launches_to_prepare(kernel, problem_of(FP16, **features), fault=fault)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (HOPPER, problem_of(FP16, bias="mn", lse=True, **TERMS)),
        (TILE, problem_of(FP16, d=8, kv_heads=1, bias="hn", **TERMS, **BACKWARD)),
        (TILE, replace(problem_of(FP16, d=31, dv=72), scale=-1)),
        (
            ROWS,
            problem_of(
                FP64, d=4, kv_heads=1, bias="n", edge_heads=1, **TERMS, **BACKWARD, term_gradients=("bias", "edge_bias")
            ),
        ),
    ],
)
def test_the_check_runs_every_program_that_a_call_can(kernel, problem):
    with new_process() as gpu, mock.patch.object(Launches, "add", autospec=True, side_effect=Launches.add) as add:
        kernel.prepare(problem, make_tensors(problem))
    by_check, by_call = (
        {x.args[1] for x in add.call_args_list if (x.args[0].problem is problem) == real} for real in (False, True)
    )
    assert by_call <= by_check == set(gpu._programs)


@pytest.mark.parametrize("name", ["cuda-rows", "cuda-tile"])
def test_int8_passes(name):
    with new_process() as gpu:
        check(gpu, name, INT8.name, np.ones((2, 3), bool))
