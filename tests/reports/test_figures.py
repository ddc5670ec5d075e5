from itertools import combinations

import numpy as np
import pytest

from attnbench.measure.peaks import Peaks
from attnbench.reports.figures import rates
from attnbench.reports.figures.canvas import Canvas, house_style
from attnbench.reports.figures.drawing import in_points
from attnbench.reports.figures.profile import performance_profile
from attnbench.reports.figures.series import HEAD_SIZE, LENGTH, SPARSITY, series_of
from attnbench.reports.figures.speedups import speedups
from attnbench.reports.figures.stages import stacked_stages


@pytest.fixture
def canvas_of(summary_of):
    return lambda results, **choices: Canvas(summary_of(results, **choices), columns=2)


def markers(axes):
    return np.concatenate([line.get_xydata() for line in axes.lines if line.get_linestyle() == "None"])


def test_figures_are_saved_at_a_columns_width_and_replace_only_their_own_kind(command, saved, race, tmp_path):
    arguments = "report", saved(race), "--figures", tmp_path / "out", "--figure-format", "pdf", "--columns", 1
    assert command(*arguments)[0] == 0
    files = {path.stem: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert files.keys() == {"speedup", "sparsity", "length", "roofline"}
    assert all(b"/MediaBox [ 0 0 237.6 " in content for content in files.values())  # 3.3 inches
    (tmp_path / "out/roofline.pdf").write_text("mine")
    assert "roofline.pdf is not an earlier output" in command(*arguments)[2]


def test_bars_and_the_roof(canvas_of, race):
    canvas = canvas_of(race[:6], kernels=["auto"])
    bars = speedups(canvas).figure.axes[0].patches
    assert [bar.get_width() for bar in bars] == pytest.approx([4, 0.5, 2**0.5])
    peaks = [Peaks(device="Some CPU", threads=threads, gflops={"fp32": 1000 * threads}, gbps=50) for threads in (1, 2)]
    axes = rates.roofline(canvas, peaks).figure.axes[0]
    assert markers(axes) == pytest.approx(np.array([[100, 1000], [100, 250]]))
    assert axes.lines[0].get_xydata()[1].tolist() == [40, 2000]


@pytest.mark.parametrize("draw", [speedups, lambda canvas: rates.speed_against(canvas, LENGTH)])
def test_each_type_has_a_panel_where_no_marker_hides_another_and_none_is_disturbed(canvas_of, result, draw):
    results = [
        result(f"{n}", kernel, 2 if kernel == "torch-sdpa" else 1, n=n, dtype=dtype, disturbed=kernel == "e")
        for dtype in ("fp32", "bf16")
        for n in (100, 200)
        for kernel in ("torch-sdpa", *"abcde")
    ]
    figure = draw(canvas_of(results, kernels=["[a-e]"])).figure
    figure.draw_without_rendering()
    assert [axes.get_title() for axes in figure.axes] == ["fp32", "bf16"]
    assert [text.get_text() for text in figure.legends[0].texts] == list("abcd")
    assert figure.get_supxlabel() == "4 disturbed times left out"
    assert min(np.hypot(*(a - b)) for a, b in combinations(in_points(figure.axes[0], markers(figure.axes[0])), 2)) > 4


@pytest.mark.parametrize(
    ("quantity", "first", "second", "joined"),
    [
        (LENGTH, {"mask": "causal:n=100"}, {"mask": "causal:n=200", "n": 200}, True),
        (LENGTH, {"mask": "causal:n=100"}, {"mask": "dense:n=200", "n": 200}, False),
        (LENGTH, {"mask": "causal:n=100"}, {"mask": "causal:n=200", "n": 200, "heads": 2}, False),
        (LENGTH, {"mask": "bcsstk31.mtx"}, {"mask": "bcsstk33.mtx", "n": 200}, False),
        (SPARSITY, {"mask": "0.9/a.smtx"}, {"mask": "0.5/a.smtx", "pairs": 5000}, True),
        (SPARSITY, {"mask": "0.9/a1.smtx"}, {"mask": "0.9/a2.smtx", "pairs": 1001}, False),
        (SPARSITY, {"mask": "window:radius=5"}, {"mask": "window:radius=9", "pairs": 2000}, True),
        (SPARSITY, {"mask": "random:seed=1"}, {"mask": "random:seed=2", "pairs": 2000}, False),
        (HEAD_SIZE, {}, {"d": 32, "dv": 32}, True),
        (HEAD_SIZE, {}, {"d": 32, "dv": 32, "mask": "b.mtx"}, False),
    ],
)
def test_a_line_joins_only_cases_that_differ_in_nothing_but_x(summary_of, result, quantity, first, second, joined):
    assert len(series_of(summary_of([result(**first), result(**second)]).timed, quantity)) == (2 if joined else 0)


def test_many_cases_become_boxes_and_groups(canvas_of, result):
    results = [result(f"m{ms}", "mine", ms, n=n, heads=n) for n in (1, 2) for ms in range(1, 102)]
    canvas = canvas_of(
        [*results, *(one | {"kernel": "torch-sdpa", "median_ms": 102} for one in results)], kernels=["mine"]
    )
    (box,) = speedups(canvas).figure.axes[0].patches
    assert (box.get_x(), box.get_x() + box.get_width()) == pytest.approx((102 / 76, 102 / 26))
    assert markers(rates.speed_against(canvas, LENGTH).figure.axes[0]) == pytest.approx(
        np.array([[1, 1e3 / 51], [2, 1e3 / 51]])
    )


def test_the_profile_counts_the_cases_within_each_factor(canvas_of, result):
    times = {"x": [1] * 6 + [3] * 2, "y": [2] * 6 + [1] * 2}
    results = [result(f"m{at}", kernel, ms) for kernel, own in times.items() for at, ms in enumerate(own)]
    results[8]["status"] = "wrong"
    lines = performance_profile(canvas_of(results)).figure.axes[0].lines
    assert [[dict(line.get_xydata())[x] for x in xs] for line, xs in zip(lines, [(1, 3), (1, 2)], strict=True)] == [
        [75, 100],
        [25, 87.5],
    ]


def test_stages_are_stacked(canvas_of, result):
    bars = stacked_stages(canvas_of([result(stages_ms={"scores": 1, "softmax": 3})])).figure.axes[0].patches
    assert [(bar.get_x(), bar.get_width()) for bar in bars] == [(0, 25), (25, 75)]


def test_a_case_with_no_work_is_in_no_figure_or_mean(command, saved, result, tmp_path):
    idle = [result("idle", kernel, 9, pairs=0, gflops=0.0) for kernel in "xy"]
    results = saved([*idle, *(result(mask, kernel) for mask in "ab" for kernel in "xy")])
    assert "geometric mean of 2" in command("report", results, "--show", "gflops", "--figures", tmp_path / "out")[1]
    assert "nothing to draw" in command("report", saved(idle), "--figures", tmp_path / "out")[2]


def test_titles_fit_their_panels_beside_long_row_names(summary_of, result):
    options = [{"mode": mode, "dtype": dtype} for mode in ("forward", "backward") for dtype in ("fp32", "bf16")]
    results = [
        result(mask, kernel, ms, d=64 + 64 * index, **own)
        for index, own in enumerate(options)
        for mask in ("window-128x512-long.smtx", "b")
        for kernel, ms in (("auto", 1), ("numpy-dense", 2))
    ]
    with house_style():
        panels = speedups(Canvas(summary_of(results), columns=1)).figure.axes
        assert not panels[0].title.get_window_extent().overlaps(panels[1].title.get_window_extent())
