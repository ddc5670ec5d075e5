import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import attnbench
from attnbench.kernels.cpu.peak import bandwidth_gbps, peak_gflops
from attnbench.kernels.cpu.pool import run_jobs
from attnbench.kernels.cpu.variant import compile_job, pointer, variant_for
from tests.kernels.cpu.formula import inputs

FORKING = """
import os, numpy as np, attnbench
q = np.random.default_rng(0).standard_normal((4, 256, 32), np.float32)
want = attnbench.attention(q, q, q, threads=3)
if (child := os.fork()) == 0:
    os._exit(0 if np.array_equal(attnbench.attention(q, q, q, threads=3), want) else 1)
assert os.waitpid(child, 0)[1] == 0
attnbench.attention(q, q, q, threads=3)  # and the process exits while its workers still spin
"""


def test_a_forked_child_computes_and_both_exit_cleanly():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=120)


def test_python_threads_may_call_at_once():
    problems = [inputs("fp32", 200, 200, 16 * size, 16 * size, heads=2, seed=size) for size in range(1, 5)]
    wanted = [attnbench.attention(*problem, causal=True, threads=1) for problem in problems]

    def agrees(turn):
        out = attnbench.attention(*problems[turn % 4], causal=True, threads=1 + turn % 5)
        return np.allclose(out, wanted[turn % 4], atol=1e-5)

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(agrees, range(200)))


def count_slowly(variant, address, job, scratch):
    x = 1.0
    for _ in range(200_000):
        x = 4 / (x + job)
    pointer(address, np.int64)[job] += 1 + (x < 0)


def test_ctrl_c_ends_a_long_call_and_leaves_the_pool_usable():
    function = compile_job(count_slowly, variant_for("fp32")).address
    runs = np.zeros(10**6, np.int64)  # minutes of work
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.8)  # of CPU time: long enough for a spell to end and another to start
        with pytest.raises(KeyboardInterrupt):
            run_jobs(function, runs.ctypes.data, len(runs), 2, 0)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    done = runs.sum()
    assert 0 < done < len(runs)
    run_jobs(function, runs[done:].ctypes.data, 10, 2, 0)
    assert np.array_equal(runs, np.arange(len(runs)) < done + 10)


BOUND = """
import os, threading
given = os.sched_getaffinity(0)
import torch, numpy as np, attnbench
assert len(os.sched_getaffinity(0)) < len(given), "OpenMP did not pin this thread"
q = np.ones((4, 256, 32), np.float32)
attnbench.attention(q, q, q, threads=2)
assert [os.sched_getaffinity(thread.native_id) for thread in threading.enumerate()[1:]] == [given]
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two CPUs")
def test_binding_openmp_threads_does_not_pin_the_pool():
    pytest.importorskip("torch")
    subprocess.run([sys.executable, "-c", BOUND], check=True, env=os.environ | {"OMP_PROC_BIND": "true"})


def test_the_peak_loops_are_not_optimised_away():
    # Bounds that no core reaches, however quiet the machine: this is not a test of speed.
    assert 0 < peak_gflops("fp32", 1) < 2000
    assert 0 < bandwidth_gbps(1) < 2000
