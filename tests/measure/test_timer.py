import subprocess
import sys
from itertools import chain, cycle, repeat

import pytest

from attnbench.measure.timer import Schedule, take_samples
from attnbench.results.spread import relative_spread


def timed(durations, schedule):
    """Samples on a clock that only the calls advance, and every call's time."""
    calls, source = [], iter(durations)

    def sample():
        calls.append(next(source))
        return calls[-1]

    return take_samples(sample, schedule, lambda: sum(calls) / 1e3), calls


def test_fixed_counts_are_exact():
    assert timed(range(100), Schedule(warmup=2, iters=3)) == ([2, 3, 4], [0, 1, 2, 3, 4])


def test_warming_up_outlasts_a_slow_start():
    samples, _ = timed(chain([9, 8, 7, 6, 5, 4, 3, 2], repeat(1)), Schedule())
    assert set(samples) == {1}


def test_a_stable_median_ends_sampling_and_a_noisy_one_uses_the_budget():
    assert 40 <= sum(timed(repeat(2), Schedule(budget=0.5))[0]) < 50
    assert 500 <= sum(timed(cycle([2, 3, 4, 5, 6, 7]), Schedule(budget=0.5))[0]) < 570


def test_slow_and_fast_calls_get_bounded_counts():
    assert [len(timed(repeat(ms), Schedule())[0]) for ms in (5000, 0.05)] == [3, 300]


def test_spread():
    assert relative_spread([8, 9, 10, 11, 50]) == pytest.approx(0.2)
    assert relative_spread([1]) is None


def test_a_thread_that_spins_is_noticed():
    code = """if True:
        import hashlib, threading, time
        from attnbench.disturbance import wait_until_idle
        before = wait_until_idle()
        threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 2**31 - 1), daemon=True).start()
        while time.process_time() - time.thread_time() < 0.05: time.sleep(0.01)
        print(before, wait_until_idle(0.02))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]
