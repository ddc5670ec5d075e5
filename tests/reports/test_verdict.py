import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.reports.verdict import estimate, judge


def verdict(old, new, threshold=0.1):
    return judge(estimate(new).over(estimate(old)), threshold, min(len(old), len(new)))


def processes(*medians):
    return [[median * 0.99, median, median * 1.01] for median in medians]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (processes(10), processes(10.3), "same"),
        (processes(10), processes(13), "slower"),
        (processes(13), processes(10), "faster"),
        (processes(10), processes(11.2), "too noisy"),
        ([[6, 8, 10, 12, 14]], [[9, 11, 13, 15, 17]], "too noisy"),
        (processes(10, 10, 14), processes(13, 14, 10), "too noisy"),  # tight samples, in processes that disagree
        (processes(10, 10, 10, 10, 25), processes(13, 13, 13, 13, 13), "slower"),  # one disturbed process in five
        (processes(10, 10, 10, 10, 10), processes(10, 10, 10, 10, 25), "same"),
    ],
)
def test_verdicts(old, new, expected):
    assert verdict(old, new) == expected


def test_only_several_processes_can_prove_a_change_that_drift_could_explain():
    old, new = processes(10, 10.1, 9.9), processes(11.5, 11.6, 11.4)
    assert [verdict(old[:count], new[:count]) for count in (1, 3)] == ["too noisy", "slower"]


def test_the_threshold_decides():
    old, new = processes(10, 10, 10), processes(13, 13, 13)
    assert [verdict(old, new, threshold) for threshold in (0.2, 0.4)] == ["slower", "same"]


TIMES = st.lists(st.lists(st.floats(1, 2), min_size=1, max_size=5), min_size=1, max_size=6)


@settings(derandomize=True, deadline=None)
@given(old=TIMES, new=TIMES)
def test_swapping_the_sides_mirrors_the_verdict(old, new):
    forward = verdict(old, new)
    assert verdict(new, old) == {"slower": "faster", "faster": "slower"}.get(forward, forward)
    assert verdict(old, old) in ("same", "too noisy")


def test_simulated_noise_between_processes_raises_no_alarm_and_hides_no_slowdown():
    rng = np.random.default_rng(0)

    def side(factor):
        return factor * rng.lognormal(0, 0.04, (5, 1)) * rng.lognormal(0, 0.01, (5, 20))

    assert sum(verdict(side(1), side(1)) == "slower" for _ in range(300)) <= 1
    assert sum(verdict(side(1), side(1.3)) == "slower" for _ in range(300)) >= 297


def test_five_processes_that_disagree_widely_seldom_raise_an_alarm():
    pairs = np.random.default_rng(0).lognormal(0, 0.16, (1000, 2, 5, 1))
    assert sum(verdict(old, new) == "slower" for old, new in pairs) <= 15
