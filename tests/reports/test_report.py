import csv
import io
import json
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt

from attnbench.printable import printable


@pytest.fixture
def report(command, saved):
    """The words of each line that `report` prints."""

    def rows(results, *options):
        status, out, errors = command("report", saved(results), *options)
        assert status == 0, errors
        return [" ".join(line.split()) for line in out.splitlines()]

    return rows


def test_means_cover_only_the_cases_that_all_share(report, race):
    rows = report(race, "--baseline", "torch-sdpa")
    assert {"c 100 *1.00 wrong", "c torch-sdpa wrong: off"} <= set(rows)
    assert {"auto 3 0 1 *2.00 500 3.00x", "torch-flex 3 0 2 4.00 250 1.50x", "torch-sdpa 2 1 0 6.00 167 1.00x"} <= {
        *rows
    }
    assert "over the 2 cases that every kernel passed" in " ".join(rows)


def test_the_baseline_is_as_given_or_as_recorded_or_the_best_peer_in_each_case(summary_of, race):
    def speedups(results, **choices):
        summary = summary_of(results, kernels=["auto"], **choices)
        return [summary.speedup(one) for one in summary.measurements]

    recorded = [result | {"baseline": "torch-sdpa"} for result in race]
    assert speedups(race) == [4, 0.5, 0.01]
    assert speedups(recorded) == [4, 2.25, None]
    assert speedups(recorded, baseline="torch-flex") == [8, 0.5, 0.01]


def test_a_cpu_kernel_is_set_against_the_baseline_on_the_cpu(summary_of, result):
    times = {("auto", "cpu"): 50, ("torch-sdpa", "cpu"): 100, ("auto", "gpu"): 1, ("torch-sdpa", "gpu"): 3}
    summary = summary_of([result("a", name, ms, backend=backend, cache=None) for (name, backend), ms in times.items()])
    assert {one.kernel: summary.speedup(one) for one in summary.measurements[::2]} == {"auto": 2, "auto (gpu)": 3}


def test_types_stand_side_by_side_though_the_baseline_lacks_one(report, result):
    loss = {"cosine": 0.999, "relative_l1": 0.02}
    results = [result(kernel="torch-sdpa", ms=8), result(ms=2), result(ms=0.5, dtype="int8", **loss)]
    rows = report([*results, result(kernel="torch-sdpa", status="skipped", dtype="int8")])
    assert {"auto int8 1 0 1 0.500 2000 16.0x", "auto int8 1 *0.500 2000 4.00x - 1.0e-3 2.0e-2"} <= set(rows)
    assert "over torch-sdpa (for int8, its time in fp32)" in " ".join(rows)


def test_noisy_times_are_marked_and_disturbed_ones_left_out(command, saved, report, race):
    race[0]["noisy"] = race[5]["noisy"] = race[5]["disturbed"] = True
    rows = report(race)
    assert rows[0] == "3 cases, 3 kernels: 8 ok (1 noisy, 1 disturbed), 1 wrong"
    assert {"a *1.00! 4.00 8.00", "b 4.00 9.00 2.00?", "auto 3 0 1 0 1 *1.00 1000 4.00x"} <= set(rows)
    assert "b - - -?" in report(race, "--show", "speedup")
    for style in ("markdown", "latex", "csv", "json"):
        assert "1 noisy, 1 disturbed" in "".join(command("report", saved(race), "--format", style)[1:])


def test_a_disturbed_result_gives_way_to_one_that_was_not(summary_of, result):
    (one,) = summary_of([result(ms=2, time="1"), result(ms=400, disturbed=True, time="2")]).measurements
    assert (one.ms, one.disturbed) == (2, False)


@pytest.mark.parametrize(
    ("name", "row", "value"),
    [
        ("time", "a.mtx *1.00 3.00", 1),
        ("gflops", "a.mtx *1000 333", 1000),
        ("speedup", "a.mtx *3.00x 1.00x", 3),
        ("memory", "a.mtx 2.50 *0.00100", 2.5),
        ("setup", "a.mtx 42.0 *1.00", 42),
        ("break-even", "a.mtx 21 -", 21),
        ("stages", "a.mtx auto 0.250 0.750", 0.75),
    ],
)
def test_each_table(command, saved, report, result, name, row, value):
    mine = result(plan_s=0.03, compile_s=0.01, first_call_s=0.003, peak_bytes=2.5e6, stages_ms={"x": 0.25, "y": 0.75})
    results = [mine, result(kernel="torch-sdpa", ms=3, first_call_s=0.004, peak_bytes=1000)]
    assert row in report(results, "--show", name)
    first = next(csv.DictReader(io.StringIO(command("report", saved(results), "--show", name, "--format", "csv")[1])))
    assert float([*first.values()][-1]) == pytest.approx(value)


@pytest.mark.parametrize(
    ("conditions", "masks"),
    [
        (["n=9800"], "b"),
        (["n=9700", "n=9900"], "ac"),
        (["n>=9800", "mask!=c"], "b"),
        (["mask=[ab]", "causal=false"], "ab"),
    ],
)
def test_where(summary_of, race, conditions, masks):
    assert {one.result["mask"] for one in summary_of(race, conditions=conditions).measurements} == set(masks)


def test_tunings_are_chosen_by_name_reduced_to_the_best_and_renamed(report, result):
    times = {("a", "t=1"): 1, ("a", "t=2"): 2, ("b", "t=1"): 8, ("b", "t=2"): 4}
    results = [result(mask, "mine.py:f", ms, kernel_arg=tuning) for (mask, tuning), ms in times.items()]
    results += [result("a"), result("a", "mine.py:f", status="wrong", kernel_arg="t=3", reason="off")]
    options = "--kernel", "mine.py:f", "--name", "mine.py:f=Ours (k=2)"
    assert "case Ours (k=2) t=1 Ours (k=2) t=2 Ours (k=2) t=3" in report(results, *options)
    assert {"a 1.00 t=1", "b 4.00 t=2", "a Ours (k=2) t=3 wrong: off"} <= {*report(results, *options, "--best-tuning")}


def test_auto_and_the_kernel_that_it_chose_win_together(summary_of, result):
    times = {"a": (1, 1.01, 2), "b": (1.01, 1, 2), "c": (2, 2, 1)}
    results = [
        result(mask, kernel, ms, detail="numba-tile, 16 rows" if kernel != "other" else None)
        for mask, row in times.items()
        for kernel, ms in zip(("auto", "numba-tile", "other"), row, strict=True)
    ]
    assert sorted(one.kernel for one in summary_of(results).winners) == [*["auto"] * 2, *["numba-tile"] * 2, "other"]


def test_equal_files_are_named_and_an_edited_file_is_told_apart(report, result):
    rows = report([result("a", mask_hash="1"), result("b", mask_hash="1"), result("c", mask_hash="2"), result("c")])
    assert {"Equal contents, so taken as one: a = b", "c #2 1.00"} <= set(rows)


def test_repeats_are_pooled_and_older_code_is_left_out(summary_of, result):
    results = [result(ms=50, kernel_hash="0", time="1"), *(result(ms=ms, time="2") for ms in (2, 1, 4))]
    (one,) = summary_of(results[::-1]).measurements
    assert (one.ms, one.result["gflops"], one.superseded) == (2, 500, 1)


def test_a_kernel_that_was_wrong_once_gets_no_time(summary_of, result):
    (one,) = summary_of([result(status="wrong"), result()]).measurements
    assert (one.status, one.ms) == ("wrong", 0)


@pytest.mark.parametrize(
    "other",
    [{"mask_hash": "x"}, {"dtype": "bf16"}, {"threads": 1}, {"cache": "cold"}, {"machine": "x"}, {"label": "x"},
     {"kernel_arg": "tile=8"}, {"backend": "gpu", "cache": "cold"}, {"lengths": [3]}, {"causal": True},
     {"mode": "backward"}, {"softcap": 50}],
)  # fmt: skip
def test_different_things_are_never_pooled(summary_of, result, other):
    assert [one.ms for one in summary_of([result(), result(ms=2, **other)]).measurements] == [1, 2]


def test_json_is_the_list_of_results_and_can_be_read_again(command, saved, race, tmp_path):
    assert command("report", saved(race), "-o", tmp_path / "all.json")[0] == 0
    assert json.loads(command("report", tmp_path / "all.json", "--format", "json")[1]) == race
    assert json.loads(command("report", saved(race), "--format", "json", "--kernel", "au*")[1]) == race[::3]


def test_names_stay_text_in_the_terminal_csv_and_markdown(command, oddly_named, odd_names):
    table, sheet, markdown = (command("report", oddly_named, "--format", s)[1] for s in ("table", "csv", "markdown"))
    assert all(line.isprintable() for line in (table + sheet + markdown).split("\n"))
    assert all(printable(name) in table for name in odd_names)
    assert next(csv.DictReader(io.StringIO(sheet)))["mask"] == "'=1+1"
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert not re.search("<(b|i|img|script|em)[ >]", page)
    assert "<td>crashed: *a|b</td>" in page


def test_latex_has_the_best_in_bold_and_compiles(command, oddly_named, tmp_path):
    assert command("report", oddly_named, "-o", tmp_path / "tables.tex")[0] == 0
    assert r"\$\textbackslash{}frac\$ & \textbf{1.00} &" in (tmp_path / "tables.tex").read_text()
    if not shutil.which("pdflatex") or subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode:
        pytest.skip("no pdflatex with booktabs")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    done = subprocess.run(["pdflatex", "-halt-on-error", "-draftmode", paper], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-500:]


@pytest.mark.parametrize("name", ["r.txt", "r.md", "r.tex", "r.csv", "r.json", "r.mtx"])
@pytest.mark.parametrize("options", [[], ["--show", "time"]])
def test_only_an_earlier_report_is_replaced(command, saved, race, tmp_path, name, options):
    arguments = "report", saved(race), "-o", tmp_path / name, *options
    assert [command(*arguments)[0] for _ in range(2)] == [0, 0]
    (tmp_path / name).write_text("mine")
    assert (command(*arguments)[0], (tmp_path / name).read_text()) == (2, "mine")


def test_results_with_nothing_ok_still_make_a_report(command, saved, result):
    unread = result("gone.mtx", None, status="skipped", mask_hash=None, thumbnail=None, m=None, reason="no such file")
    for style in ("table", "markdown", "latex", "html"):
        status, out, _ = command("report", saved([unread]), "--format", style)
        assert (status, "no such file" in out) == (0, True)


def test_bad_input_loses_nothing(command, saved, race, result, tmp_path):
    path = saved(race, "results.json")
    before = path.read_bytes()
    for arguments, words in [
        ([path, "-o", path], "in place of results"),
        ([path, "-o", tmp_path / "other.jsonl"], "in place of results"),
        ([path, "-o", tmp_path / "x.png"], "--figures"),
        ([path, "--baseline", "nobody"], "matches no kernel"),
        ([path, "--kernel", "auto,torch-sdpa"], "write --kernel auto --kernel torch-sdpa"),
        ([path, "--baseline", "auto", "--baseline", "torch-sdpa"], "--baseline is given 2 times"),
        ([path, "--where", "d=1"], "leaves no result; d is 64"),
        ([path, "--where", "head=1"], "did you mean heads"),
        ([path, "--where", "n>many"], "needs a number"),
        ([path, "--name", "auto=torch-sdpa"], "the same name"),
        ([path, "--name", "nobody=x"], "write KERNEL=NAME"),
        ([path, "--show", "stages"], "nothing of the kind"),
        ([path, "--format", "html", "--peaks", path], "attnbench machine"),
        ([tmp_path / "absent.jsonl"], "absent.jsonl"),
        ([saved([], "empty.jsonl")], "holds no results"),
        ([saved([result(median_ms=None)])], "median_ms is None"),
        ([saved([result(median_ms=float("inf"))], "endless.jsonl")], "median_ms is inf"),
    ]:
        status, out, errors = command("report", *arguments)
        assert (status, out, words in errors) == (2, "", True), errors
    assert path.read_bytes() == before


def test_no_memory_counts_in_a_kernels_mean(command, saved, result):
    results = [result("a", peak_bytes=0), result("b", peak_bytes=40e6)]
    assert command("report", saved(results), "--show", "memory")[1].split("geometric mean of 2")[1].split() == ["2.00"]


def test_a_kernel_that_never_ran_does_not_vanish(command, saved, result):
    results = [result(), result(kernel="mine", status="skipped", reason="it does not take sinks")]
    assert "Left out mine: it does not take sinks" in command("report", saved(results))[1]
