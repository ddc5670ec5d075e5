"""What is timed is what is checked, at any size."""

import itertools

import numpy as np
import pytest

import attnbench
from attnbench.devices.cpu import CpuDevice
from attnbench.devices.device import Stopwatch
from tests.measure.plain import Plain, attend, weights
from tests.measure.test_harness import assert_wrong, run


@pytest.fixture
def work(monkeypatch):
    """A clock that only real work advances, by a microsecond a call. Append to it to do some."""
    done = []

    def stopwatch(self, prepared, cache):
        def observe(collect):
            before, returned = len(done), prepared.call()
            return 1e-3 * (len(done) - before) + 1e-4, collect(returned)

        return Stopwatch(lambda: observe(lambda returned: {})[0], observe)

    monkeypatch.setattr(CpuDevice, "stopwatch", stopwatch)
    return done


def kernel_with(wrap, work):
    kernel = Plain(lambda *arguments: work.append(1) or attend(*arguments))
    kernel.wrap = wrap
    return kernel


def remembers(capacity):
    """It keeps the outputs of the last inputs or, with no capacity, of the first."""

    def wrap(call, tensors):
        seen = {}

        def remembering():
            key = b"".join(x.tobytes() for x in (tensors.q, tensors.k, tensors.v))
            if key in seen:
                return seen[key]
            out = call().copy()
            if capacity or not seen:
                seen[key] = out
            if len(seen) > max(1, capacity):
                del seen[next(iter(seen))]
            return out

        return remembering

    return wrap


@pytest.mark.parametrize("capacity", [0, 1, 1000])
@pytest.mark.parametrize(("mask", "dtype"), [("dense:n=2", "fp32"), ("causal:n=96", "int8")])
def test_a_cached_result_fails_however_small(work, capacity, mask, dtype):
    assert run(kernel_with(lambda call, tensors: call, work), mask, dtype=dtype)["status"] == "ok"
    assert_wrong(run(kernel_with(remembers(capacity), work), mask, dtype=dtype), "seen before")


def only_when_poisoned(call, tensors):
    return lambda: call() if np.isnan(tensors.out).any() else tensors.out


def works_on(period, phase):
    def wrap(call, tensors):
        calls = itertools.count()
        return lambda: call() if (number := next(calls)) == 0 or number % period == phase else tensors.out

    return wrap


def spoils_a_row_on(spoilt):
    def wrap(call, tensors):
        calls = itertools.count()
        return lambda: (call(), spoilt(next(calls)) and tensors.out[0, 0, 61].fill(0))[0]

    return wrap


@pytest.mark.parametrize(
    "wrap",
    [
        only_when_poisoned,
        *(works_on(3, phase) for phase in range(3)),
        *(spoils_a_row_on(lambda number, phase=phase: number and number % 3 == phase) for phase in range(3)),
        spoils_a_row_on(lambda number: number > 0),
        spoils_a_row_on(lambda number: number > 4),
    ],
)
def test_a_kernel_that_is_right_only_sometimes_fails(work, wrap):
    assert_wrong(run(kernel_with(wrap, work)))


def test_scores_kept_from_the_first_call_fail():
    kept = []
    kernel = Plain(lambda problem, q, k, v: (kept.append(weights(problem, q, k)), kept[0] @ v)[1])
    assert_wrong(run(kernel), "rewritten in place")


def test_a_kernel_that_is_merely_slow_after_a_pause_passes(monkeypatch):
    """As any is whose threads have fallen asleep while the harness was checking."""

    def stopwatch(self, prepared, cache):
        return Stopwatch(lambda: (prepared.call(), 1.0)[1], lambda collect: (9.0, collect(prepared.call())))

    monkeypatch.setattr(CpuDevice, "stopwatch", stopwatch)
    (result,) = attnbench.run("causal:n=32", kernel=Plain(), iters=3)
    assert (result["status"], result["median_ms"]) == ("ok", 1.0)


def test_a_kernel_whose_work_depends_on_the_scores_passes(work):
    def skips_light_keys(problem, q, k, v):
        work.extend([1] * int((weights(problem, q, k) > 1e-12).sum()))
        return attend(problem, q, k, v)

    q, k, v = np.random.default_rng(0).standard_normal((3, 50, 8))
    k[0] = 30 * q[0]
    assert run(Plain(skips_light_keys), None, inputs=(q[:1], k, v))["status"] == "ok"


def test_a_kernel_may_keep_its_tensors_on_itself():
    class KeepsTensors(Plain):
        def prepare(self, problem, tensors):
            self.prepared = super().prepare(problem, tensors)
            return self.prepared._replace(call=lambda: self.prepared.call())

    result = run(KeepsTensors(), "causal:n=256", inputs="uniform", dtype="int8")
    assert (result["status"], result["probed"]) == ("ok", True)
