import json
import subprocess
from pathlib import Path

from attnbench.results.file import read_results
from tests.bench.commands import COMMAND, MATRIX, attnbench, wait_for
from tests.sweeps.sweeps import SWEEP, masks, write


def test_a_killed_sweep_resumes():
    write("hangs_at_five", range(3, 6))
    with subprocess.Popen([*COMMAND, *SWEEP]) as command:
        wait_for(Path("pids").exists)
        command.kill()
    before = Path("r.jsonl").read_text()
    Path("r.jsonl").write_text(before + '{"schema": 1, "mask": "m/')
    assert "1 added to r.jsonl, and 2 were there" in attnbench(*SWEEP).stderr
    assert Path("r.jsonl").read_text().startswith(before)
    assert masks() == [f"m/{n}.mtx" for n in range(3, 6)]


def test_what_changed_is_not_taken_as_done():
    write("good", [3, 4])
    attnbench(*SWEEP)
    assert "0 added" in attnbench(*SWEEP).stderr
    Path("m/3.mtx").write_text(MATRIX.format(n=5))
    attnbench(*SWEEP)
    assert masks() == ["m/3.mtx", "m/4.mtx", "m/3.mtx"]
    Path("k.py").write_text(Path("k.py").read_text() + "\nCHANGED = 1\n")
    assert "2 added" in attnbench(*SWEEP).stderr
    Path("r.jsonl").write_text("".join(json.dumps(r | {"machine": "other"}) + "\n" for r in read_results("r.jsonl")))
    assert "2 added" in attnbench(*SWEEP).stderr


def test_a_disturbed_result_is_timed_again():
    write("good", [3, 4])
    attnbench(*SWEEP)
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().replace('"disturbed": false', '"disturbed": true', 1))
    attnbench(*SWEEP)
    assert masks() == ["m/3.mtx", "m/4.mtx", "m/3.mtx"]


def test_bad_masks_are_rows_and_set_the_exit_status():
    write("good", [4])
    Path("m/1-empty.smtx").write_text("2, 2, 0\n0 0 0\n\n")
    assert attnbench(*SWEEP).returncode == 0
    Path("m/2-bad.mtx").write_text("<html>")
    done = attnbench(*SWEEP)
    assert done.returncode == 2
    assert "1 skipped as empty, 1 unreadable or invalid, 1 ok" in done.stderr
    assert [r["cause"] for r in read_results("r.jsonl")] == ["empty", None, "input"]
    assert attnbench(*SWEEP, "--kernel", "k.py:segfault").returncode == 1


def test_a_timeout_is_tried_again_only_with_more_time():
    write("good", [4], "timeout: 30")
    attnbench(*SWEEP)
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
