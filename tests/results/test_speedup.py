import pytest

from attnbench.problem.case import Case
from attnbench.results.record import new_result
from attnbench.results.speedup import Baselines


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
