import re

import pytest

from attnbench.problem.case import Case
from attnbench.reports.measurements import measurements_of
from attnbench.reports.summary import Choices, Summary
from attnbench.results.layout import as_markdown, as_text
from attnbench.results.record import new_result
from attnbench.results.speedup import Baselines
from attnbench.results.table import SIGNATURE, run_blocks


def result(kernel, ms, **fields):
    mask = {"m": 1000, "n": 1000, "nnz": 2, "sparsity": 1 - 2e-6, "mask_hash": "a", "batch": 1, "heads": 1, "d": 64}
    outcome = {"status": "ok" if ms else "skipped", "reason": "no", "tolerance": 1e-5, "checked_rows": 1000}
    speed = {"median_ms": ms, "gflops": ms and 100 / ms, "gbps": ms and 1 / ms, "spread": ms and 0.3, "error": 1e-7}
    return new_result(Case(mask="a.mtx"), mask, outcome, speed, {"kernel": kernel, "backend": "cpu"}, fields)


def rows(results):
    return [" ".join(line.split()) for line in as_text(run_blocks(results), 80).splitlines()]


def test_the_record_the_table_and_the_report_give_one_speedup():
    times = {"fp32": (8, 2), "bf16": (20, 1), "int8": (None, 0.5)}
    results = [
        result(kernel, ms and ms * slowdown, dtype=dtype, mode=mode, baseline="peer")
        for mode, slowdown in (("forward", 1), ("backward", 3))
        for dtype, pair in times.items()
        for kernel, ms in zip(("peer", "mine"), pair, strict=True)
    ]
    summary = Summary(measurements_of(results), Choices(kernels=["mine"]))
    assert list(map(Baselines().next_speedup, results))[1::2] == [4, 20, 16] * 2
    assert list(map(summary.speedup, summary.measurements)) == [4, 20, 16] * 2
    assert [row.split()[6] for row in rows(results) if row.startswith("mine")] == ["16.0x", "20.0x", "4.00x"] * 2


def test_with_no_baseline_all_types_are_set_against_the_slowest_of_the_first():
    loss = {"cosine": 0.99, "relative_l1": 0.1}
    lines = rows([result("a", 2), result("long" * 12, 4), result("a", 1, dtype="int8", noisy=True, **loss)])
    assert lines[0] == "a.mtx: 1000 x 1000, 2 entries, 99.9998% sparse"
    assert lines[3] == "kernel type ms ± GFLOP/s GB/s speed-up error 1-cos L1"
    assert lines[5:7] == [
        "a int8 1.00 15%! 100 1.00 4.00x 1.0e-7 1.0e-2 1.0e-1",
        "a fp32 2.00 15% 50.0 0.500 2.00x 1.0e-7 - -",
    ]


def test_a_disturbed_baseline_gives_no_speedup_and_remarks_are_shown():
    results = [result("peer", 400, disturbed=True, baseline="peer"), result("mine", 1, baseline="peer", note="Held.")]
    lines = rows(results)
    assert {"mine 1.00 15% 100 1.00 - 1.0e-7", "peer 400 15%? 0.250 0.00250 - 1.0e-7", "Held."} <= set(lines)
    assert any(line.startswith("? marks 1 disturbed time") for line in lines)


def test_memory_and_stages():
    lines = rows([result("a", 1, first_call_s=0.002, peak_bytes=3e6, stages_ms={"scores": 0.25, "softmax": 0.75})])
    assert {"a - - - 2.0 ms 3.00 MB", "stages, ms scores softmax", "a 0.250 0.750"} <= set(lines)


@pytest.mark.parametrize("mask", ["a.mtx", "folder/" * 30, "a b " * 19])
def test_a_table_is_known_again_as_an_earlier_output(mask):
    blocks = run_blocks([result("a", 1, mask=mask)])
    for text in (as_text(blocks, 80), as_markdown(blocks)):
        assert re.search(SIGNATURE, text.encode())
        assert not re.search(SIGNATURE, f"My notes\n{text}".encode())
