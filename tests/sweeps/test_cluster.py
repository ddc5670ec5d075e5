"""Clusters as users set them up, on the loopback address."""

import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest

from attnbench.results.file import read_results
from tests.bench.commands import MATRIX, attnbench, wait_for
from tests.sweeps.sweeps import SWEEP, lines_in, masks, write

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


@pytest.fixture(autouse=True)
def environment():
    """Starting a dask worker sets thread limits and a malloc option in this process, for all later tests."""
    with mock.patch.dict(os.environ):
        yield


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


def test_a_cluster_that_loses_a_worker():
    write("kills_its_parent_once", range(4, 8))
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **LOCAL) as cluster,
        cluster.get_client() as client,
    ):
        pids = set(client.run(os.getpid).values())
        assert set(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()) != {None}
        words = [*SWEEP, "--threads", "3", "--cluster", cluster.scheduler_address]
        assert attnbench(*words).returncode == 0
        assert int(Path("killed").read_text()) in pids
        assert "0 added" in attnbench(*words).stderr
    assert sorted(masks()) == [f"m/{n}.mtx" for n in range(4, 8)]
    log = [line.split() for line in lines_in("log")]
    assert {(line[1], line[2]) for line in log} == {("3", "None")}
    assert sum(one[4] != other[4] for one, other in pairwise(log)) == 3  # cases never overlapped on the one node


def test_a_node_needs_no_shared_disk(folder, monkeypatch):
    node = pytest.importorskip("attnbench.sweeps.node")
    from attnbench.sweeps.cluster import _files_of
    from attnbench.sweeps.config import load_cases

    write("good", [4])
    (case,) = load_cases("c.yaml")
    files = {name: Path(name).read_bytes() for name in _files_of(case)}
    for name in files:
        os.remove(name)
    worker = type("DaskWorker", (), {"address": "here", "local_directory": folder / "node"})
    monkeypatch.setattr(node, "get_worker", lambda: worker)
    node.join("token", worker)
    node.receive("token", files, worker)
    ((result, _),) = node.run_case("token", case, {})
    node.leave("token", worker)
    assert (result["status"], result["mask"], result["mask_source"]) == ("ok", "m/4.mtx", str(folder / "m/4.mtx"))
    assert not any((folder / "node").iterdir())
