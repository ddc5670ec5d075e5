import json

import pytest


@pytest.fixture
def verdicts(command, saved):
    def compare(old, new, *options):
        files = saved(old, "old.jsonl"), saved(new, "new.jsonl")
        status, out, _ = command("compare", *files, "--format", "json", *options)
        return status, {(row["mask"], row["kernel"]): row["verdict"] for row in json.loads(out or "[]")}

    return compare


@pytest.mark.parametrize(
    ("old", "new", "verdict", "status"),
    [
        ({}, {"ms": 1.05}, "same", 0),
        ({}, {"ms": 1.3, "kernel_hash": "2", "label": "head"}, "slower", 1),
        ({}, {"ms": 0.7}, "faster", 0),
        ({}, {"ms": 1.3, "repeat_medians_ms": [0.9, 1, 1.3, 1.5, 2]}, "too noisy", 0),
        *(({}, {"status": status}, "broken", 1) for status in ("wrong", "skipped", "crashed", "timeout")),
        ({}, {"ms": 1.15}, "slower", 1),
        ({"status": "wrong"}, {}, "fixed", 0),
        *(({"status": status}, {"status": "wrong"}, "broken", 1) for status in ("wrong", "skipped", "crashed")),
        ({}, {"ms": 9, "disturbed": True}, "no verdict", 2),
        ({"ms": 9, "disturbed": True}, {}, "no verdict", 2),
        ({"status": "skipped"}, {"status": "skipped"}, "no verdict", 0),
    ],
)
def test_verdict_and_exit_status(verdicts, result, old, new, verdict, status):
    assert verdicts([result(**old)], [result(**new)]) == (status, {("a.mtx", "auto"): verdict})


def test_cases_match_by_entries_and_not_by_name(verdicts, result):
    old, new = [result("a", mask_hash="1"), result("b")], [result("moved", mask_hash="1"), result("b", mask_hash="2")]
    assert verdicts(old, new[:1]) == (1, {("moved", "auto"): "same", ("b", "auto"): "missing"})
    assert verdicts(old[:1], new) == (0, {("moved", "auto"): "same", ("b", "auto"): "new"})


@pytest.mark.parametrize("other", [{"d": 32}, {"kernel": "mine"}, {"kernel_arg": "tile=8"}, {"mask_hash": "x"}])
def test_no_shared_case_is_status_2(verdicts, result, other):
    assert verdicts([result()], [result(**other)]) == (2, {})


@pytest.mark.parametrize("elsewhere", [{"machine": "there"}, {"device": "Another"}])
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_across_machines_only_ratios_are_judged(verdicts, result, elsewhere, backend):
    def side(times, **fields):
        return [result("a", name, ms, backend=backend, **fields) for name, ms in zip("xyr", times, strict=True)]

    old, new = side((1, 1, 5)), side((2, 3, 10), **elsewhere)
    assert verdicts(old, new) == (2, {("a", name): "no verdict" for name in "xyr"})
    relative = {("a", "x"): "same", ("a", "y"): "slower", ("a", "r"): "no verdict"}
    assert verdicts(old, new, "--relative-to", "r") == (1, relative)
    assert verdicts(old, new, "--relative-to", "absent")[0] == 2
    assert verdicts(old, new[:2])[0] == 1  # a lost case is a regression on any machine


def test_a_kernel_that_is_new_and_wrong_fails(verdicts, result):
    assert verdicts([result()], [result(), result(kernel="mine", status="wrong")])[0] == 1


@pytest.mark.parametrize(
    ("earlier", "status"),
    [
        ({"status": "crashed"}, 1),
        ({"status": "timeout"}, 1),
        ({"status": "timeout", "timeout": 1}, 0),
        ({"status": "wrong", "tolerance": 0.97, "error": None}, 1),
        ({"status": "wrong", "tolerance": 0.5, "error": 3}, 1),
        ({"status": "wrong", "tolerance": 0.5, "error": 0.7}, 0),
    ],
)
def test_a_later_pass_excuses_a_failure_only_if_a_raised_limit_explains_it(verdicts, result, earlier, status):
    assert verdicts([result()], [result(**earlier, time="1"), result(tolerance=1, time="2")])[0] == status


def test_each_label_is_set_against_itself(verdicts, result):
    old = [result(label="a"), result(ms=5, label="b")]
    assert verdicts(old, old)[0] == 0
    assert verdicts(old, [result(ms=5, label="a"), old[1]])[0] == 1
    assert verdicts(old, [result(ms=5, label="c")])[0] == 1
    assert verdicts(old, old[:1])[0] == 1


def test_what_cannot_be_decided_fails_when_asked_to_or_when_nothing_was_judged(verdicts, result):
    old, new = [result(), result("b")], [result(), result("b", ms=9, disturbed=True)]
    assert [verdicts(old, new, *flag)[0] for flag in ([], ["--fail-undecided"])] == [0, 1]
    assert verdicts(old, old, "--fail-undecided")[0] == 0
    absent = result(kernel="r", status="skipped")
    assert verdicts([result(), absent], [result(ms=9), absent], "--relative-to", "r")[0] == 2


@pytest.mark.parametrize(
    ("threshold", "status"),
    [("40%", 0), ("40", 0), ("0.5%", 1), *((text, 2) for text in ("0.4", "1", "1.5", "0", "nan"))],
)
def test_threshold(verdicts, result, threshold, status):
    assert verdicts([result()], [result(ms=1.3)], "--threshold", threshold)[0] == status


def test_several_files_and_folders(command, saved, result, tmp_path):
    old = [saved([result(name)], f"old/{name}.jsonl") for name in "ab"]
    new = saved([result("a"), result("b", ms=2)], "new.jsonl")
    status, out, _ = command("compare", tmp_path / "old", new)
    assert (status, out) == command("compare", "--old", old[0], "--old", old[1], "--new", new)[:2]
    assert out.splitlines()[2].split()[:6] == ["b", "auto", "1.00", "2.00", "+100%", "slower"]
    assert "1 slower, 1 same (threshold 10%)" in out
    assert command("compare", *old, new)[0] == 2


def test_real_results_match_themselves(command, tmp_path):
    path = tmp_path / "run.jsonl"
    assert command("run", "--mask", "causal:n=40", "--kernel", "numpy-dense", "--iters", 1, "-o", path)[0] == 0
    path.write_text(path.read_text().replace('"disturbed": true', '"disturbed": false'))  # the machine may be busy
    status, out, _ = command("compare", path, path, "--format", "markdown")
    assert (status, "| causal:n=40 | numpy-dense |" in out, "--repeats 5" in out) == (0, True, True)
