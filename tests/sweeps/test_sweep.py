import json
import os
import signal
import subprocess
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from attnbench.results.file import read_results
from tests.bench.commands import COMMAND, MATRIX, attnbench, wait_for

SWEEP = ["sweep", "c.yaml", "-o", "r.jsonl"]


def write(kernel, sizes, more=""):
    Path("m").mkdir(exist_ok=True)
    for n in sizes:
        Path(f"m/{n}.mtx").write_text(MATRIX.format(n=n))
    Path("c.yaml").write_text(f"mask: m\nkernel: k.py:{kernel}\nwarmup: 0\niters: 1\n{more}")


def masks():
    return [result["mask"] for result in read_results("r.jsonl")]


def settle():
    """As if nothing in the file had been disturbed: the tests may run on a busy machine."""
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().replace('"disturbed": true', '"disturbed": false'))


def resumed(*words):
    settle()
    return attnbench(*words or SWEEP).stderr


def lines_in(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def test_a_killed_sweep_resumes():
    write("slow", range(3, 8))
    with subprocess.Popen([*COMMAND, *SWEEP]) as command:
        wait_for(lambda: lines_in("r.jsonl"))
        command.kill()
    before = Path("r.jsonl").read_text().rpartition("\n")[0].replace('"disturbed": true', '"disturbed": false')
    Path("r.jsonl").write_text(before + '\n{"schema": 1, "mask": "m/')
    assert "5 ok" in resumed()
    assert Path("r.jsonl").read_text().startswith(before)
    assert masks() == [f"m/{n}.mtx" for n in range(3, 8)]


def test_what_changed_is_not_taken_as_done():
    write("good", [3, 4])
    attnbench(*SWEEP)
    assert "0 added" in resumed()
    Path("m/3.mtx").write_text(MATRIX.format(n=5))
    resumed()
    assert masks() == ["m/3.mtx", "m/4.mtx", "m/3.mtx"]
    Path("k.py").write_text(Path("k.py").read_text() + "\nCHANGED = 1\n")
    assert "2 added" in resumed()
    Path("r.jsonl").write_text("".join(json.dumps(r | {"machine": "other"}) + "\n" for r in read_results("r.jsonl")))
    assert "2 added" in resumed()


def test_bad_masks_are_rows_and_set_the_exit_status():
    write("good", [4])
    Path("m/1-empty.smtx").write_text("2, 2, 0\n0 0 0\n\n")
    assert attnbench(*SWEEP).returncode == 0
    settle()
    Path("m/2-bad.mtx").write_text("<html>")
    done = attnbench(*SWEEP)
    assert done.returncode == 2
    assert "1 skipped as empty, 1 unreadable or invalid, 1 ok" in done.stderr
    assert [r["cause"] for r in read_results("r.jsonl")] == ["empty", None, "input"]
    assert attnbench(*SWEEP, "--kernel", "k.py:segfault").returncode == 1


def test_a_timeout_is_tried_again_only_with_more_time():
    write("good", [4], "timeout: 30")
    attnbench(*SWEEP)
    settle()
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().replace('"ok"', '"timeout"'))
    assert [attnbench(*SWEEP, "--timeout", seconds).returncode for seconds in (30, 60)] == [1, 0]


def test_a_mask_is_read_and_a_gold_computed_once_across_thread_counts_and_layouts():
    write("good", [4], "threads: [1, 2]\nlayout: [bhsd, bshd]")
    attnbench(*SWEEP)
    results = list(read_results("r.jsonl"))
    assert [result["status"] for result in results] == ["ok"] * 4
    assert len({(result["read_s"], result["gold_s"]) for result in results}) == 1


def test_a_misspelt_kernel_stops_the_sweep_before_it_starts():
    write("good", [4], "grids: [{}, {kernel: numba-til}]")
    assert "did you mean numba-tile" in attnbench(*SWEEP).stderr
    assert "did you mean numba-tile" in attnbench(*SWEEP, "--dry-run").stderr
    assert masks() == []


def test_a_dry_run_lists_the_cases_and_runs_none():
    write("good", [4, 5], "d: [8, 16]")
    done = attnbench(*SWEEP, "--dry-run", "--backend", "gpu")
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 4)
    assert not Path("r.jsonl").exists()


def test_a_cluster_that_loses_a_worker():
    distributed = pytest.importorskip("distributed")
    write("slow", range(3, 9))
    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None, "silence_logs": 60}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **local) as cluster,
        cluster.get_client() as client,
    ):
        pids = set(client.run(os.getpid).values())
        assert set(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values()) != {None}
        words = [*SWEEP, "--threads", "3", "--cluster", cluster.scheduler_address]
        with subprocess.Popen([*COMMAND, *words]) as command:
            wait_for(lambda: any(line.endswith(" 5") for line in lines_in("log")))
            busy = psutil.Process(int(lines_in("log")[-1].split()[0])).ppid()
            assert busy in pids
            os.kill(busy, signal.SIGKILL)
            assert command.wait(120) == 0
        assert "0 added" in resumed(*words)
    assert sorted(masks()) == [f"m/{n}.mtx" for n in range(3, 9)]
    log = [line.split() for line in lines_in("log")]
    assert {(line[1], line[2]) for line in log} == {("3", "None")}
    assert sum(one[4] != other[4] for one, other in pairwise(log)) == 5  # cases never overlapped on the one node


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
