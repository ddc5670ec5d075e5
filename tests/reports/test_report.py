import csv
import io
import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt

from attnbench.devices.cpu import CpuDevice
from attnbench.measure.peaks import Peaks, kept_peaks, library_peaks
from attnbench.reports.figures import draw_figures
from attnbench.reports.measurements import Naming
from attnbench.reports.summary import summarise
from attnbench.reports.tables import Grid
from attnbench.reports.text import as_text

NAMES = ["=1+1", "<b>", "[red]", "a|b", "</script><img src=x>", "$\\frac$", "\x1b[31m", "{{ 7 * 7 }}", "_行列"]


def summary_of(results, baseline=None, kernels=None):
    return summarise(Naming(results).measurements(results), "", baseline, kernels)


@pytest.fixture
def race(result):
    times = {"a": (1, 4, 8), "b": (4, 9, 2), "c": (100, None, 1)}
    return [
        result(mask, kernel, ms or 1, "ok" if ms else "wrong", n=100 * ord(mask), d=ord(mask), reason=not ms and "off")
        for mask, row in times.items()
        for kernel, ms in zip(("auto", "torch-sdpa", "torch-flex"), row, strict=True)
    ]


def test_means_cover_only_the_cases_that_all_share(race):
    standings = {standing.kernel: standing[1:] for standing in summary_of(race, "torch-sdpa").standings}
    assert standings == {
        "auto": pytest.approx((3, 0, 1, 2, 500, 3)),
        "torch-flex": pytest.approx((3, 0, 2, 4, 250, 1.5)),
        "torch-sdpa": pytest.approx((2, 1, 0, 6, 1e3 / 6, 1)),
    }


def test_the_default_baseline_is_the_best_peer_in_each_case(race):
    summary = summary_of(race, kernels=["auto"])
    assert [summary.speedup(one) for one in summary.measurements] == [4, 0.5, 0.01]


def test_a_cpu_kernel_is_set_against_the_baseline_on_the_cpu(result):
    times = {("auto", "cpu"): 50, ("torch-sdpa", "cpu"): 100, ("auto", "gpu"): 1, ("torch-sdpa", "gpu"): 3}
    summary = summary_of([result("a", name, ms, backend=backend, cache=None) for (name, backend), ms in times.items()])
    assert {one.kernel: summary.speedup(one) for one in summary.measurements[::2]} == {"auto": 2, "auto (gpu)": 3}


def test_the_table(command, saved, race):
    status, out, _ = command("report", saved(race[:4], "one.jsonl"), saved(race[4:], "two.jsonl"))
    rows = [line.split() for line in out.splitlines()]
    assert status == 0
    assert ["c", "d=99", "100", "*1.00", "wrong"] in rows
    assert ["auto", "3", "0", "1", "2.00", "500", "1.41x"] in rows
    assert "over the 2 cases that every kernel passed" in out


def test_repeats_are_pooled_and_older_code_is_left_out(result):
    results = [result(ms=50, kernel_hash="0", time="1"), *(result(ms=ms, time="2") for ms in (2, 1, 4))]
    (one,) = summary_of(results[::-1]).measurements
    assert (one.median_ms, one.gflops, one.superseded) == (2, 500, 1)


def test_a_kernel_that_was_wrong_once_gets_no_time(result):
    (one,) = summary_of([result(status="wrong"), result()]).measurements
    assert (one.status, one.median_ms) == ("wrong", 0)


@pytest.mark.parametrize(
    "other",
    [{"mask_hash": "x"}, {"dtype": "bf16"}, {"threads": 1}, {"cache": "cold"}, {"machine": "x"}, {"label": "x"},
     {"kernel_arg": "tile=8"}, {"backend": "gpu", "cache": "cold"}, {"lengths": [3]}, {"causal": True}],
)  # fmt: skip
def test_different_things_are_never_pooled(result, other):
    assert [one.median_ms for one in summary_of([result(), result(ms=2, **other)]).measurements] == [1, 2]


def test_json_is_the_list_of_results_and_can_be_read_again(command, saved, race, tmp_path):
    assert command("report", saved(race), "-o", tmp_path / "all.json")[0] == 0
    assert json.loads(command("report", tmp_path / "all.json", "--format", "json")[1]) == race
    assert json.loads(command("report", saved(race), "--format", "json", "--kernel", "au*")[1]) == race[::3]


@pytest.fixture
def oddly_named(saved, result):
    failed = [result(name, "mine", status="crashed", reason=name) for name in NAMES]
    return saved([*(result(name, name, at + 1, label="<i>$", d=at + 1) for at, name in enumerate(NAMES)), *failed,
                  *(result(name, "auto", label="<i>$", d=at + 1) for at, name in enumerate(NAMES))])  # fmt: skip


def test_names_stay_text_in_the_terminal_csv_and_markdown(command, oddly_named):
    table, sheet, markdown = (command("report", oddly_named, "--format", s)[1] for s in ("table", "csv", "markdown"))
    assert "\x1b" not in table + sheet + markdown
    assert all(name in table for name in NAMES if name.isprintable())
    assert next(csv.DictReader(io.StringIO(sheet)))["mask"] == "'=1+1"
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    assert not re.search("<(b|i|img|script|em)[ >]", page)
    assert "<td>crashed: a|b</td>" in page


def in_a_browser(page, script, tmp_path):
    """What the expression gives once the page has loaded."""
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    probe = f"<script>document.title = encodeURIComponent(JSON.stringify({script}))</script></body>"
    (tmp_path / "probed.html").write_text(page.read_text().replace("</body>", probe))
    options = "--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}/profile"
    dom = subprocess.run([browser, *options, "--dump-dom", tmp_path / "probed.html"], capture_output=True, timeout=120)
    return json.loads(unquote(re.search("<title>(.*?)</title>", dom.stdout.decode())[1]))


def test_the_page_is_whole_and_names_stay_text(command, oddly_named, tmp_path):
    page = tmp_path / "page.html"
    assert command("report", oddly_named, "-o", page)[0] == 0
    text = page.read_text()
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', text))
    assert not re.search("<(b|i|img src=x)>", text)
    cells = "[...document.querySelectorAll('td.mask')].map(cell => cell.textContent)"
    masks, marked = in_a_browser(page, f"[{cells}, document.querySelectorAll('b, i').length]", tmp_path)
    assert (set(masks), marked) == ({name.replace("\x1b", r"\x1b") for name in NAMES}, 0)


def test_the_page_sorts_and_filters_ten_thousand_results(command, saved, result, tmp_path):
    results = [result(f"m{i // 4}", f"k{i % 4}", 1 + i * 7919 % 10_000, pairs=1 + i // 4) for i in range(10_000)]
    page = tmp_path / "page.html"
    assert command("report", saved(results), "-o", page)[0] == 0
    script = """(() => {
        const times = () => [...document.querySelectorAll('td.time')].map(cell => cell.textContent);
        const sort = () => (document.querySelector('th.time button').click(), times().slice(0, 2));
        const found = [times().length, sort(), sort(), (next.click(), times()[0])];
        filter.value = 'M2499 k3'; filter.oninput();
        return [...found, times()];
    })()"""
    assert in_a_browser(page, script, tmp_path) == [100, ["1.00", "2.00"], ["10,000", "9,999"], "9,900", ["2,082"]]


@pytest.mark.parametrize(("suffix", "magic"), [("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_figures_are_saved(command, saved, race, tmp_path, suffix, magic):
    assert command("report", saved(race), "--figures", tmp_path / "out", "--figure-format", suffix)[0] == 0
    files = {path.stem: path.read_bytes()[:4] for path in (tmp_path / "out").glob(f"*.{suffix}")}
    assert files == dict.fromkeys(["speedup", "sparsity", "length", "d", "roofline"], magic)


def test_figures_show_the_results_and_the_roof(race):
    peaks = [Peaks(device="Some CPU", threads=threads, gflops={"fp32": 1000 * threads}, gbps=50) for threads in (1, 2)]
    plots = {plot.name: plot.figure.axes[0] for plot in draw_figures(summary_of(race, kernels=["auto"]), peaks)}
    assert [bar.get_width() for bar in plots["speedup"].patches] == pytest.approx([4, 0.5, 0.01, 0.02 ** (1 / 3)])
    points, roof = (line.get_xydata().tolist() for line in plots["roofline"].lines)
    assert points == [[100, 1000], [100, 250], [100, 10]]
    assert roof[1] == [40, 2000]


def test_results_with_nothing_ok_still_make_a_report(command, saved, result):
    unread = result("gone.mtx", None, status="skipped", mask_hash=None, thumbnail=None, m=None, reason="no such file")
    for style in ("table", "markdown", "html"):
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
        ([path, "--format", "html", "--peaks", path], "attnbench machine"),
        ([tmp_path / "absent.jsonl"], "absent.jsonl"),
        ([saved([], "empty.jsonl")], "holds no results"),
        ([saved([result(median_ms=None)])], "median_ms is None"),
        ([saved([result(median_ms=float("inf"))], "endless.jsonl")], "median_ms is inf"),
    ]:
        status, out, errors = command("report", *arguments)
        assert (status, out, words in errors) == (2, "", True), errors
    assert path.read_bytes() == before


def test_a_wide_table_folds_to_the_terminal_and_loses_no_text():
    name = "folder/" * 12 + "mask.smtx"
    grid = Grid(["case", *(f"numba-kernel{i}" for i in range(5))], [[name, *["1.00"] * 5]], range(1, 6))
    lines = as_text([grid], 80).splitlines()
    assert max(map(len, lines)) <= 80
    assert "".join(line.split()[0] for line in lines[3:]) == name


def test_machine_keeps_what_it_prints(command, monkeypatch):
    from attnbench.kernels.cpu import peak

    monkeypatch.setattr(peak, "peak_gflops", lambda dtype, threads: 100 * threads)
    monkeypatch.setattr(peak, "bandwidth_gbps", lambda threads: 7)
    assert re.search(r"cpu, 1 thread +100 .* 7.00", command("machine", "--threads", 1)[1])
    printed = json.loads(command("machine", "--threads", 3, "--format", "json")[1])
    assert printed["peaks"][0]["gflops"]["fp32"] == 300
    assert [peaks.threads for peaks in kept_peaks() if peaks.threads] == [1, 3]


def test_an_array_librarys_peaks_count_flops_and_both_directions_of_a_copy():
    class Millisecond(CpuDevice):
        def stopwatch(self, prepared, cache):
            return super().stopwatch(prepared, cache)._replace(sample=lambda: 1.0)

    peaks = library_peaks(Millisecond(), side=100, copied_bytes=10**6)
    assert (peaks.gflops["fp16"], peaks.gbps) == pytest.approx((2, 2))
