"""Seeing a disturbance, from counters that the tests make up."""

import os
import subprocess
import sys
import threading

import pytest
import threadpoolctl

import attnbench
from attnbench.devices.cpu import name_in_cpuinfo
from attnbench.disturbance import Reading, lost_share
from attnbench.measure import timer
from attnbench.measure.machine import describe_cpu_code
from tests.measure.plain import Plain, attend


def lost(cpus, threads, each=(), ran=None, others=0.0, stolen=0.0, throttled=0.0):
    """Over one second, in which each thread ran and waited for so long."""
    ran = sum(on_core for on_core, _ in each) if ran is None else ran
    before = Reading(0, 0, {}, 0, dict.fromkeys(range(cpus), 0), 0)
    after = Reading(1, ran, dict(enumerate(each)), ran + others, dict.fromkeys(range(cpus), stolen), throttled)
    return lost_share(before, after, threads)


@pytest.mark.parametrize(
    ("share", "is_disturbed"),
    [
        (lost(2, 2, [(0.99, 0.005)] * 2), False),
        (lost(2, 2, [(1, 0), (0.5, 0.5)], others=0.5), True),
        (lost(2, 2, [(0.5, 0.5)] * 2), True),  # both on one core of an idle machine
        (lost(2, 2, [(1, 0)], others=1), False),  # it needs only one of its threads
        (lost(64, 4, [(1, 0)] * 4, others=59), False),
        (lost(64, 64, [(0.9, 0.01)] * 64), False),
        (lost(64, 64, [(1, 0)] * 63 + [(0.5, 0.5)], others=0.5), True),
        (lost(2, 5, [(0.3, 0.5)] * 5), False),  # more threads than cores
        (lost(2, 5, [(0.2, 0.7)] * 5, others=1), True),
        (lost(2, 2, [(0.7, 0)] * 2, stolen=0.3), True),
        (lost(8, 2, [(0.5, 0)] * 2, throttled=0.5), True),
        (lost(2, 2, [(0.01, 0)], ran=1, others=1), True),  # the threads that waited have ended
        (lost(8, 4, ran=4, others=3), False),  # macOS
        (lost(8, 8, ran=7, others=1), True),
    ],
)
def test_what_counts_as_a_disturbance(share, is_disturbed):
    assert (share >= timer._DISTURBED_SHARE) == is_disturbed


@pytest.mark.skipif(sys.platform != "linux", reason="it pins processes")
def test_a_process_on_the_same_core_is_seen():
    code = """if True:
        import os, subprocess, sys, time
        from attnbench.disturbance import lost_share, read_counters, thread_ids
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with subprocess.Popen([sys.executable, "-c", "print(flush=True)\\nwhile True: pass"], stdout=-1) as other:
            other.stdout.readline()
            before = read_counters()
            while time.process_time() < before.ran + 0.1: pass
            after = read_counters()
            other.kill()
        assert after.threads.keys() == set(thread_ids())
        print(lost_share(before, after, 1) * (after.wall - before.wall))
    """
    assert float(subprocess.check_output([sys.executable, "-c", code])) > 0.05  # seconds; a fair share loses 0.1


def results_with(monkeypatch, shares, **options):
    monkeypatch.setattr(timer, "lost_share", lambda *_: next(shares))
    monkeypatch.setattr(timer, "_PAUSE", 0)
    return attnbench.run("causal:n=16", kernel=Plain(), baseline="numpy-dense", iters=2, **options)


def test_a_disturbed_sampling_is_tried_again(monkeypatch):
    baseline, result = results_with(monkeypatch, iter([0.9, 0, 0.9, 0]))
    assert (baseline["disturbed"], result["disturbed"], baseline["speedup"]) == (False, False, 1)
    assert result["speedup"] == pytest.approx(baseline["median_ms"] / result["median_ms"], 1e-4)


def test_a_lasting_disturbance_keeps_the_time_and_loses_the_speed_up(monkeypatch):
    monkeypatch.setattr(timer, "_FIXED_COUNT_TRIES", 2)
    baseline, result = results_with(monkeypatch, iter([0.9, 0.9, 0]))
    assert [baseline[name] for name in ("status", "disturbed", "noisy", "speedup")] == ["ok", True, True, None]
    assert baseline["median_ms"] > 0
    assert (result["disturbed"], result["speedup"]) == (False, None)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS cannot hold threads to cores")
def test_a_kernel_with_too_many_threads_is_timed_again_on_its_share_of_cores(monkeypatch):
    monkeypatch.setattr(timer, "used_more_than", lambda *_: True)
    allowed, cores = os.sched_getaffinity(0), []

    def in_a_thread(*arguments):
        (thread := threading.Thread(target=lambda: cores.append(len(os.sched_getaffinity(0))))).start()
        thread.join()
        return attend(*arguments)

    (result,) = attnbench.run("causal:n=16", kernel=Plain(in_a_thread), iters=2, threads=1)
    assert "held to as many cores" in result["note"]
    assert (cores[0], cores[-1], os.sched_getaffinity(0)) == (len(allowed), 1, allowed)


def test_settings_made_in_the_callers_process_do_not_reach_the_next_kernel():
    def blas_threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    before, seen = blas_threads(), []
    limits = Plain(lambda *arguments: (threadpoolctl.threadpool_limits(1, "blas"), attend(*arguments))[1])
    watches = Plain(
        lambda *arguments: seen.append((blas_threads(), os.environ["ATTNBENCH_THREADS"])) or attend(*arguments)
    )
    attnbench.run("dense:n=8", kernel=[limits, watches], threads=2, iters=1)
    assert (seen[0], blas_threads(), os.environ.get("ATTNBENCH_THREADS")) == (({2}, "2"), before, None)


def test_a_library_held_below_the_cpu_is_named_and_counts_in_the_key(monkeypatch):
    def result():
        describe_cpu_code.cache_clear()
        return attnbench.run("dense:n=8", kernel="numpy-dense", iters=1)[0]

    monkeypatch.setitem(sys.modules["numpy"]._core._multiarray_umath.__cpu_features__, "AVX2", True)
    free = result()
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    held = result()
    describe_cpu_code.cache_clear()
    assert free["blas"]
    assert held["target"] == free["target"] + ", ATEN_CPU_CAPABILITY=default"
    assert "holds PyTorch below this CPU's abilities" in held["note"]
    assert held["key"] != free["key"]


def test_arm_processors_have_names_of_their_own():
    text = "processor\t: 0\nBogoMIPS\t: 2100.00\nCPU implementer\t: 0x41\nCPU part\t: {}\n"
    assert name_in_cpuinfo(text.format("0xd40")) != name_in_cpuinfo(text.format("0xd0c"))
    assert name_in_cpuinfo("processor\t: 0\nmodel\t\t: 2\nmodel name\t: AMD EPYC\npower management:\n") == "AMD EPYC"
