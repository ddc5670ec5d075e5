import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import attnbench
from attnbench.kernels.cpu.peak import bandwidth_gbps, peak_gflops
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


def test_the_peak_loops_are_not_optimised_away():
    # Bounds that no core reaches, however quiet the machine: this is not a test of speed.
    assert 0 < peak_gflops("fp32", 1) < 2000
    assert 0 < bandwidth_gbps(1) < 2000
