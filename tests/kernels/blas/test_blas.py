import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from attnbench import InputError, Mask, Problem
from attnbench.errors import TooLargeError
from attnbench.kernels import thread_counts
from attnbench.kernels.blas.dense import NUMPY_DENSE, DenseKernel
from attnbench.kernels.blas.flash import NUMPY_FLASH
from attnbench.kernels.protocol import why_unsupported
from attnbench.problem.dtypes import DTYPES
from attnbench.stages import record_stages
from tests.kernels.reference import assert_right, check, fill_forward_results, make_tensors, problems

FLASH_TUNINGS = st.sampled_from([{}, {"rows": 3, "keys": 5}, {"rows": 16}])


def plain_problem(mask, dtype="fp32", heads=1):
    return Problem((mask,), 1, heads, heads, 64, 64, DTYPES[dtype], 0.125, 2)


def causal_problem(n, heads=1):
    return plain_problem(Mask.from_ranges((n, n), 0, np.arange(n) + 1), heads=heads)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(problem=problems(NUMPY_DENSE.features), heads_at_once=st.sampled_from([1, 2, 4, 7, 100]))
def test_dense_matches_the_formula(problem, heads_at_once):
    kernel = DenseKernel()
    kernel.scores_at_once = heads_at_once * problem.m * problem.n
    check(kernel, problem)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(problem=problems(NUMPY_FLASH.features), tuning=FLASH_TUNINGS)
def test_flash_matches_the_formula(problem, tuning):
    check(NUMPY_FLASH, problem, **tuning)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kernel", [NUMPY_DENSE, NUMPY_FLASH], ids=lambda kernel: kernel.name)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data(), spoilt=st.sampled_from([("q", np.nan), ("k", np.nan), ("v", np.nan), ("v", np.inf)]))
def test_nan_reaches_only_the_rows_that_attend_to_it(kernel, data, spoilt):
    problem, (name, value) = data.draw(problems(kernel.features)), spoilt
    tensors = make_tensors(problem)
    getattr(tensors, name)[:, :, 1::9] = value
    if problem.backward:
        fill_forward_results(problem, tensors)
    tuning = data.draw(FLASH_TUNINGS) if kernel.tunables else {}
    assert_right(problem, tensors, kernel.prepare(problem, tensors, **tuning).call())


def test_dense_marks_its_stages():
    problem = causal_problem(9)
    call = NUMPY_DENSE.prepare(problem, make_tensors(problem)).call
    with record_stages() as seconds:
        call()
    assert list(seconds) == ["scores", "softmax", "values"]


@pytest.mark.parametrize("heads", [1, 3, 4])
def test_flash_shares_work_between_threads(heads):
    check(NUMPY_FLASH, causal_problem(520, heads))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_prepared_flash_call_works_in_a_forked_child():
    problem = causal_problem(600, heads=2)
    call = NUMPY_FLASH.prepare(problem, make_tensors(problem)).call
    first = call().copy()
    child = multiprocessing.get_context("fork").Process(target=lambda: np.testing.assert_array_equal(call(), first))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_concurrent_calls_leave_the_blas_thread_count_alone():
    problem = replace(causal_problem(128), threads=1)
    calls = [kernel.prepare(problem, make_tensors(problem)).call for kernel in (NUMPY_DENSE, NUMPY_FLASH) * 2]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(len(calls)) as pool:
        before = threadpool_info()
        for _ in range(10):
            list(pool.map(lambda call: [call() for _ in range(5)], calls))
            assert threadpool_info() == before


def test_dense_reports_the_threads_that_the_blas_grants(monkeypatch):
    problem = replace(causal_problem(4), threads=1)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "1")
    assert NUMPY_DENSE.threads_used(problem) == 1
    monkeypatch.setattr(thread_counts, "_blas_libraries", lambda: ThreadpoolController().select(user_api="none"))
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "5")
    assert NUMPY_DENSE.threads_used(problem) == 5


@pytest.mark.parametrize("kernel", [NUMPY_DENSE, NUMPY_FLASH])
def test_declines_int8_and_work_of_minutes(kernel):
    small, large = Mask.from_ranges((512, 512), 0, 512), Mask.from_ranges((16384, 16384), 0, 16384)
    assert "takes only" in why_unsupported(kernel, plain_problem(small, "int8"))
    assert why_unsupported(kernel, plain_problem(small)) is kernel.impractical(plain_problem(small)) is None
    assert "minutes" in kernel.impractical(plain_problem(large, heads=64))


def test_only_dense_needs_memory_for_every_score():
    rows = np.arange(1 << 20)
    problem = plain_problem(Mask.from_ranges((len(rows), len(rows)), rows - 8, rows + 9))
    assert NUMPY_FLASH.impractical(problem) is None
    assert "TB of memory" in NUMPY_DENSE.impractical(problem)
    with pytest.raises(TooLargeError):
        NUMPY_DENSE.plan(problem)


@pytest.mark.parametrize("rows", [0, -4, 2.5, "many", True])
def test_flash_refuses_a_bad_tile(rows):
    with pytest.raises(InputError, match="rows must be a whole number"):
        NUMPY_FLASH.plan(causal_problem(4), rows=rows)
