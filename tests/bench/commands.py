"""Running the real command, with small kernels that misbehave."""

import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "attnbench"]
KERNELS = """
import ctypes, os, pathlib, subprocess, time
import numpy as np
from attnbench.measure import timer

timer.lost_share = lambda *_: 0  # the tests may run on a busy machine

def good(q, k, v, mask):
    p = np.exp(q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5) * mask.to_dense()
    return (p @ v / np.maximum(p.sum(3, keepdims=True), 1e-30)).astype(q.dtype)

def logs(q, k, v, mask):
    print("chatter")
    names = ["OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"]
    with open(os.environ["KERNEL_LOG"], "a") as log:
        print(os.getpid(), *(os.environ.get(name) for name in names), time.time(), mask.shape[0], file=log)
    return good(q, k, v, mask)

def hangs_at_five(q, k, v, mask):
    if mask.shape[0] == 5 and not os.path.exists("pids"):
        hang(q, k, v, mask)
    return logs(q, k, v, mask)

def kills_its_parent_once(q, k, v, mask):
    if mask.shape[0] == 5 and not os.path.exists("killed"):
        pathlib.Path("killed").write_text(str(os.getppid()))
        os.kill(os.getppid(), 9)
        time.sleep(600)
    return logs(q, k, v, mask)

def zeros(q, k, v, mask):
    return 0 * v

def segfault(q, k, v, mask):
    ctypes.string_at(0)

def killed(q, k, v, mask):
    os.kill(os.getpid(), 9)

def raises(q, k, v, mask):
    raise KeyError("[red]oops")

def greedy(q, k, v, mask):
    np.empty(1 << 58, np.uint8)

def hang(q, k, v, mask):
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
    ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock
"""
MATRIX = "%%MatrixMarket matrix coordinate pattern general\n{n} {n} 2\n1 1\n{n} 2\n"


def attnbench(*words):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300)
    assert "Traceback" not in done.stderr
    return done


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
