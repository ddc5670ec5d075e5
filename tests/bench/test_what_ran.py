"""What ran is what is recorded, though files change and kernels share names."""

import json
import os
import py_compile
from pathlib import Path

import numpy as np
import pytest

import attnbench
from attnbench.bench.runner import Runner
from attnbench.measure import harness
from attnbench.problem.case import Case
from attnbench.results.file import read_results
from attnbench.results.record import IDENTITY
from tests.bench.commands import KERNELS

QUICK = {"mask": "causal:n=16", "iters": 1, "warmup": 0}
USES_UTIL = {
    "at the top": "import util\ndef attention(q, k, v, mask): return util.FACTOR * good(q, k, v, mask)",
    "in the call": "def attention(q, k, v, mask):\n    import util\n    return util.FACTOR * good(q, k, v, mask)",
}


def kernel_in(folder, factor, source=USES_UTIL["at the top"]):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "util.py").write_text(f"FACTOR = {factor}\n")
    Path(folder, "k.py").write_text(KERNELS + source)
    return f"{folder}/k.py"


@pytest.mark.parametrize("where", USES_UTIL)
def test_two_kernels_each_get_their_own_util(where):
    kernels = [kernel_in(folder, factor, USES_UTIL[where]) for folder, factor in (("a", 1), ("b", 2), ("c", 1))]
    assert [result["status"] for result in attnbench.run(kernel=kernels, **QUICK)] == ["ok", "wrong", "ok"]


@pytest.mark.parametrize("where", USES_UTIL)
def test_an_edit_that_keeps_a_modules_size_and_time_is_seen(where):
    statuses = []
    for factor in (1, 2):
        kernel = kernel_in("a", factor, USES_UTIL[where])
        os.utime("a/util.py", (0, 0))
        if factor == 1:
            py_compile.compile("a/util.py")
        statuses += [result["status"] for result in attnbench.run(kernel=kernel, **QUICK)]
    assert statuses == ["ok", "wrong"]


@pytest.mark.parametrize("isolate", [False, True])
def test_a_module_edited_after_the_case_began_is_run_and_filed_as_edited(isolate):
    case = Case(kernel=(kernel_in("a", 1),), **QUICK)
    with Runner(isolate) as runner:
        (before,) = runner.entries(case)
        kernel_in("a", 2)
        ((result, _),) = runner.results(case, [before])
        (after,) = runner.entries(case)
    assert result["status"] == "wrong"
    assert before["key"] != result["key"] == after["key"]


def test_each_users_kernel_has_a_process_and_gold_follows_the_inputs_that_it_got():
    def save(seed):
        np.savez("x.npz", **dict(zip("qkv", np.random.default_rng(seed).standard_normal((3, 16, 4)), strict=True)))

    save(0)
    case = Case(kernel=("k.py:logs", "k.py:hangs_at_five"), inputs="x.npz", **QUICK)
    with Runner() as runner:
        results = runner.results(case, runner.entries(case))
        first, _ = next(results)
        save(1)
        second, _ = next(results)
    assert (first["status"], second["status"]) == ("ok", "ok")
    assert first["inputs_hash"] != second["inputs_hash"]
    assert len({line.split()[0] for line in Path("log").read_text().splitlines()}) == 2


def test_a_check_does_not_keep_a_broken_worker():
    Path("sticky.py").write_text(
        "import attnbench\nbroken = []\ndef attention(q, k, v, mask):\n"
        "    broken.extend([1] * (k.shape[2] == 9))\n"
        "    return attnbench.attention(q, k, v, mask, kernel='numpy-dense') + len(broken)"
    )
    with Runner() as runner:
        statuses = [runner.check(Case(), "sticky.py", name).status for name in ("length-9", "length-1")]
    assert statuses == ["failed", "passed"]


def test_a_fault_of_the_harness_is_not_blamed_on_the_kernel(monkeypatch):
    (raised,) = attnbench.run(kernel="k.py:raises", **QUICK)
    monkeypatch.setattr(harness, "measure_error", lambda *arguments: 1 / 0)
    (ours,) = attnbench.run(kernel="k.py:good", **QUICK)
    assert raised["reason"].startswith("KeyError")
    assert ours["reason"].startswith("attnbench itself, not the kernel, failed while checking: ZeroDivisionError")


def test_a_kernel_that_changes_folder_hides_no_file():
    Path("moves.py").write_text("import os\nfrom k import good as attention\nos.chdir('..')")
    assert [result["status"] for result in attnbench.run(kernel=["moves.py", "k.py:good"], **QUICK)] == ["ok", "ok"]


def test_a_kernels_own_mistakes_are_named():
    Path("mine.py").write_text(
        "import attnbench\nclass Missing(OSError): pass\ndef attention(q, k, v, mask): raise Missing('weights')\n"
        "class Bare(attnbench.Kernel):\n    def prepare(self, problem, tensors): return lambda: None"
    )
    assert [result["reason"] for result in attnbench.run(kernel=["mine.py", "mine.py:Bare"], **QUICK)] == [
        "Missing: weights (mine.py, line 3)",
        "its set-up returned function, not attnbench.Prepared(call)",
    ]


@pytest.mark.parametrize("name", ["run.json", "sweep.jsonl"])
def test_released_results_open_whole_and_match_todays(name):
    path = Path(__file__).parents[1] / "results/schema-1" / name
    text = path.read_text()
    stored = json.loads(text) if name == "run.json" else list(map(json.loads, text.splitlines()))
    read = list(read_results(path))
    assert [{field: new[field] for field in old} for old, new in zip(stored, read, strict=True)] == stored
    old = next(
        r
        for r in read
        if r["kernel"] and r["backend"] == "cpu" and "." not in r["mask"] and not r["head_mask"] and not r["kernel_arg"]
    )
    options = {name: old[name] for name in Case.__dataclass_fields__.keys() & stored[0].keys()}
    with Runner(isolate=False) as runner:
        lists = {"kernel": (old["kernel"],), "kernel_arg": (), "head_mask": (), "lengths": tuple(old["lengths"] or ())}
        (new,) = runner.entries(Case(**options | lists | {"baseline": None}))
    assert [new[field] for field in IDENTITY] == [old[field] for field in IDENTITY]
