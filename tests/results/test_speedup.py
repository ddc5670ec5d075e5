import pytest

import attnbench
from attnbench.problem.case import Case
from attnbench.results.record import new_result
from attnbench.results.speedup import Baselines
from attnbench.sweeps.config import load_cases
from tests.measure.plain import Plain


def result(kernel, ms, **fields):
    own = {"kernel": kernel, "median_ms": ms, "status": "ok", "backend": "cpu", "mask_hash": "a", "baseline": "peer"}
    return new_result(Case(mask="a")) | own | fields


def speedups(*results):
    return list(map(Baselines().next_speedup, results))


def test_each_type_and_backend_has_its_own_baseline():
    places = [{"dtype": dtype, "backend": backend} for dtype in ("fp32", "bf16") for backend in ("gpu", "cpu")]
    peers = [result("peer", ms, **place) for ms, place in zip((2, 3, 5, 7), places, strict=True)]
    assert speedups(*peers, *(result("mine", 1, **place) for place in places)) == [1, 1, 1, 1, 2, 3, 5, 7]


@pytest.mark.parametrize("other", [{"dtype": "int8"}, {"backend": "gpu"}])
@pytest.mark.parametrize(("status", "expected"), [("skipped", 6), ("wrong", None)])
def test_another_type_or_backend_stands_in_only_where_the_baseline_cannot_run(other, status, expected):
    found = speedups(result("peer", 6), result("peer", None, status=status, **other), result("mine", 1, **other))
    assert found == [1, None, expected]


@pytest.mark.parametrize(
    "other", [{"d": 32}, {"mask_hash": "b"}, {"threads": 99}, {"cache": "cold"}, {"machine": "b"}, {"label": "b"}]
)
def test_another_problem_never_stands_in(other):
    assert speedups(result("peer", 6), result("mine", 1, **other)) == [1, None]


def test_a_disturbed_time_enters_no_ratio():
    assert speedups(result("peer", 6), result("mine", 1, disturbed=True)) == [1, None]
    peers = result("peer", 9, dtype="fp64"), result("peer", 8, kernel_arg="a=1"), result("peer", 400, disturbed=True)
    assert speedups(*peers, result("mine", 1))[2:] == [None, None]


def test_the_order_in_which_types_are_named_changes_no_speedup():
    options = {"mask": ["causal:n=8"], "dtype": ["int8", "fp16", "fp32"], "baseline": ["numpy-dense"]}
    results = attnbench.run("causal:n=8", dtype=options["dtype"], baseline="numpy-dense", kernel=Plain(), iters=1)
    found = {(one["kernel"], one["dtype"]): one for one in results}
    int8, baseline = found["plain", "int8"], found["numpy-dense", "fp32"]
    assert int8["speedup"] == pytest.approx(baseline["median_ms"] / int8["median_ms"], 1e-4)
    assert [case.dtype for case in load_cases(None, options)] == ["fp32", "fp16", "int8"]
    assert speedups(result("peer", 2, dtype="fp16"), result("peer", 6), result("mine", 1, dtype="int8"))[2] == 6
