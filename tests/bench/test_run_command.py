import csv
import json
import resource
import signal
import subprocess

import psutil
import pytest

import attnbench as package
from attnbench.devices.cpu import CpuDevice
from attnbench.devices.lookup import why_unavailable
from attnbench.results.file import read_results
from tests.bench.commands import COMMAND, MATRIX, attnbench, wait_for

QUICK = ["run", "--warmup", "0", "--iters", "2"]
SMALL = [*QUICK, "--mask", "causal:n=32"]
TUNED = """
import attnbench, k

class Tuned(attnbench.Kernel):
    tunables = ("tile",)

    def prepare(self, problem, tensors, tile=1):
        return attnbench.Prepared(lambda: k.good(tensors.q, tensors.k, tensors.v, problem.mask_of(0)))
"""


def kernels(*names):
    return [word for name in names for word in ("--kernel", f"k.py:{name}")]


def test_each_failure_costs_one_row(folder, command, only_hangs_time_out):
    (folder / "rule.py").write_text("def keep(q, k): return k <= q\n")
    names = kernels("segfault", "killed", "hang", "raises", "zeros", "greedy", "logs")
    status, out, _ = command(*QUICK, "--mask", "rule.py:keep:n=32", *names, "--timeout", "2", "--format", "json")
    results = json.loads(out)
    assert status == 1
    assert [r["status"] for r in results] == ["crashed", "crashed", "timeout", "crashed", "wrong", "skipped", "ok"]
    for result, words in zip(results, ["SIGSEGV", "memory", "2 s", "oops", "off by", "256. PiB"], strict=False):
        assert words in result["reason"]
    assert results[4]["gold_s"] == results[6]["gold_s"]  # one gold, though these ran in different processes


def test_the_timeout_ends_a_hang():
    (result,) = json.loads(attnbench(*SMALL, *kernels("hang"), "--timeout", "0.1", "--format", "json").stdout)
    assert (result["status"], "after 0.1 s" in result["reason"]) == ("timeout", True)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(folder, ending):
    def restore_ctrl_c():  # a shell's background jobs ignore it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*COMMAND, *SMALL, *kernels("hang")], preexec_fn=restore_ctrl_c) as command:
        wait_for(lambda: (folder / "pids").exists() and (folder / "pids").read_text())
        family = psutil.Process(command.pid).children(recursive=True)
        assert set(map(int, (folder / "pids").read_text().split())) < {process.pid for process in family}
        command.send_signal(ending)

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, family)))


def test_repeats_use_fresh_processes_with_the_thread_count(folder):
    done = attnbench(*SMALL, *kernels("logs"), "--repeats", "3", "--threads", "5", "-o", "r.jsonl")
    (result,), log = read_results("r.jsonl"), [line.split() for line in (folder / "log").read_text().splitlines()]
    assert done.returncode == 0
    assert "chatter" not in done.stdout
    assert (len(result["repeat_medians_ms"]), len(result["samples_ms"])) == (3, 6)
    assert (len({line[0] for line in log}), {line[1] for line in log}) == (3, {"5"})


def test_repeated_options_make_a_grid_in_which_no_kernel_runs_twice(folder):
    (folder / "[red]a|b.mtx").write_text(MATRIX.format(n=9))
    (folder / "tuned.py").write_text(TUNED)
    words = ["[red]a|b.mtx", "--d", "4", "--d", "8", "--kernel-arg", "tile=1", "--kernel-arg", "tile=2"]
    done = attnbench(*QUICK, *words, "--kernel", "tuned.py:Tuned", "--baseline", "k.py:good", "-o", "out/r.csv")
    rows = list(csv.DictReader((folder / "out/r.csv").read_text().splitlines()))
    assert [(row["d"], row["kernel_arg"]) for row in rows] == [(d, t) for d in "48" for t in ("", "tile=1", "tile=2")]
    assert (done.stdout.count("[red]a|b.mtx: 9 x 9, 2 entries"), done.stdout.count("tuned.py:Tuned tile=2")) == (2, 4)
    ratio = float(rows[0]["median_ms"]) / float(rows[1]["median_ms"])
    assert float(rows[1]["speedup"]) == pytest.approx(ratio, 1e-4)


def test_a_sweep_of_a_folder_needs_no_config(folder):
    (folder / "masks").mkdir()
    for n in (3, 4):
        (folder / f"masks/{n}.mtx").write_text(MATRIX.format(n=n))
    lines = attnbench("sweep", "--mask", "masks", "--d", "4", "--d", "8", "--dry-run", *kernels("good")).stdout
    assert [line.split()[1:4:2] for line in lines.splitlines()] == [[f"masks/{n}.mtx", d] for n in (3, 4) for d in "48"]


@pytest.mark.parametrize("name", ["r.json", "r.jsonl"])
def test_a_full_disk_loses_neither_the_old_results_nor_the_new(folder, name):
    old = json.dumps({"schema": 1, "status": "skipped", "reason": "x" * 10**6})
    (folder / name).write_text(old := f"[\n{old}\n]\n" if name == "r.json" else f"{old}\n")
    limit = 2000 if name == "r.json" else len(old) + 100
    done = subprocess.run(
        [*COMMAND, *QUICK, "dense:n=2", "--d", "1", *kernels("good"), "-o", name, "--format", "json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, json.loads(done.stdout)[0]["status"]) == (2, "ok")
    assert f"{name} cannot be written" in done.stderr
    assert [result["status"] for result in read_results(name)] == ["skipped"]


def test_profile_calls_the_kernel_once_in_the_commands_own_process(folder):
    with subprocess.Popen([*COMMAND, "run", "--mask", "dense:n=8", *kernels("logs"), "--profile"]) as command:
        assert command.wait() == 0
    assert [int(line.split()[0]) for line in (folder / "log").read_text().splitlines()] == [command.pid]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--mask", "none.mtx"], "none.mtx: no such file"),
        (["--d", "many"], "--d: should be a valid integer, not 'many'"),
        (["--kernel", "k.py:absent"], "absent"),
        (["--kernel", "numba-tile", "--kernel-arg", "tile=7"], "tile"),
        (["-o", "k.py"], "should end in .jsonl"),
        (["-o", "k.py", "--format", "table"], "k.py is not an earlier output"),
        (["--kernel", "auto,numba-rows"], "write --kernel auto --kernel numba-rows"),
    ],
)
def test_bad_input_exits_2(words, message):
    done = attnbench(*SMALL, *words)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.skipif(why_unavailable("gpu") is None, reason="there is a GPU")
def test_without_a_gpu():
    for words in (["--backend", "gpu"], ["--kernel", "cuda-tile"]):
        done = attnbench(*SMALL, *words)
        assert done.returncode == 2
        assert why_unavailable("gpu") in done.stderr
    listed = json.loads(attnbench("kernels", "--format", "json").stdout)
    assert {kernel["reason"] for kernel in listed if kernel["backend"] == "gpu"} == {why_unavailable("gpu")}


def test_a_problem_too_small_for_the_device_gets_a_note(monkeypatch):
    monkeypatch.setattr(CpuDevice, "processors", 132)
    options = {"kernel": "numpy-dense", "iters": 1, "cache": "cold"}
    notes = [package.run("dense:n=128", heads=heads, d=2, **options)[0]["note"] for heads in (65, 66)]
    assert "130 groups of 64 rows for 132" in notes[0]
    assert "too small" not in (notes[1] or "")
