"""Clusters as users set them up, on the loopback address."""

import subprocess
import sys
from pathlib import Path

import pytest

from attnbench.results.file import read_results
from tests.bench.commands import MATRIX, attnbench, wait_for

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
LOCAL = {
    "host": "127.0.0.1",
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker_dashboard_address": None,
    "silence_logs": 60,
}
KERNEL = """
import os
from k import good

def attention(q, k, v, mask):
    assert os.environ["MY_LICENCE"] == "yes" and "MALLOC_TRIM_THRESHOLD_" not in os.environ
    return good(q, k, v, mask)
"""
BARE_SCHEDULER = """
import sys
sys.modules["attnbench"] = None
from distributed.cli.dask_scheduler import main
main(["--host=127.0.0.1", "--port=0", "--dashboard-address=127.0.0.1:0", "--no-dashboard", "--scheduler-file=s.json"])
"""


def sweep(address, kernel):
    Path("a.mtx").write_text(MATRIX.format(n=4))
    Path("c.yaml").write_text(f"mask: a.mtx\nkernel: {kernel}\nwarmup: 0\niters: 1")
    return attnbench("sweep", "c.yaml", "-o", "r.jsonl", "--cluster", address)


def test_an_adaptive_cluster_starts_from_no_worker_and_passes_on_the_users_variables():
    Path("mine.py").write_text(KERNEL)
    with (
        dask.config.set({"distributed.nanny.environ": {"MY_LICENCE": "yes"}}),
        distributed.LocalCluster(n_workers=0, threads_per_worker=2, **LOCAL) as cluster,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=10)
        sweep(cluster.scheduler_address, "mine.py")
        assert [(result["status"], result["reason"]) for result in read_results("r.jsonl")] == [("ok", None)]
        wait_for(lambda: not cluster.scheduler.tasks)


def test_the_scheduler_needs_no_attnbench():
    worker = "--scheduler-file=s.json", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-nanny"
    commands = ["-c", BARE_SCHEDULER], ["-m", "distributed.cli.dask_worker", "--no-dashboard", *worker]
    processes = [subprocess.Popen([sys.executable, *words], stderr=subprocess.DEVNULL) for words in commands]
    try:
        with distributed.Client(scheduler_file="s.json", timeout=120) as client:
            misspelt, right = (sweep(client.scheduler.address, kernel) for kernel in ("atuo", "k.py:good"))
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert (misspelt.returncode, right.returncode) == (2, 0), misspelt.stderr + right.stderr
    assert "did you mean auto" in misspelt.stderr
    assert [result["status"] for result in read_results("r.jsonl")] == ["ok"]
