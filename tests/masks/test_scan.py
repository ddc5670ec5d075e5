"""The bit-parallel check of lines, against regular expressions."""

import re

import numpy as np
import pytest

from attnbench.masks.files.scan import only_words, scan

WORDS = {"index": r"\d+", "value": r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"}
WORDS["nonzero"] = r"(?=-?[0.]*[1-9])" + WORDS["value"]
SAMPLES = {
    "nonzero": ["1", "-0.05", "10e0", ".01"],
    "index": ["0", "4711"],
    "value": ["1", "-.5", "2.", "3.25e+07", "1E-3"],
    "other": ["x", "2020-01-01"],
}


@pytest.mark.parametrize(("separator", "may_go_on"), [("", False), ("", True), (",", False)])
@pytest.mark.parametrize(
    "columns", ["index index", "index index value", "value", "nonzero index", "other index index other"]
)
def test_lines_are_plain_exactly_when_they_match(columns, separator, may_go_on):
    columns, rng = columns.split(), np.random.default_rng(0)
    words = WORDS | {"other": '[^,"]*' if separator else r"[^ \t]+"}
    gap, end = (r"[ \t]*,[ \t]*", r"[ \t,]*") if separator else (r"[ \t]+", r"[ \t]*")
    first = "(?![ \t,])" if separator else ""
    plain = re.compile(
        rf"[ \t]*{first}{gap.join(f'({words[c]})' for c in columns)}" + (r"(?:[ \t].*)?" if may_go_on else end)
    )
    outcomes = set()
    for _ in range(150):
        text = "".join((separator or " ").join(rng.choice(SAMPLES[c]) for c in columns) + "\n" for _ in range(9))
        for at in rng.integers(len(text) - 2, size=rng.integers(3)):
            text = text[:at] + rng.choice(["", *' \t\n,.e+-07x"']) + text[at + rng.integers(2) :]
        matches = [plain.fullmatch(line) for line in text.split("\n") if not re.fullmatch(end, line)]
        found = scan(text.encode(), columns, separator, may_go_on)
        outcomes.add(found is not None)
        assert (found is not None) == all(matches), text
        for index, column in enumerate(columns):
            if found and column != "other":
                assert only_words(text.encode(), found[index]).decode().split() == [m[index + 1] for m in matches]
    assert outcomes == {False, True}


@pytest.mark.parametrize("line", ["1{}2.5\n", "{}1 x\n", "1 2{}3\n"])
def test_a_long_run_hides_no_fault(line):
    for length in range(50, 200, 7):
        assert scan(line.format(" " * length).encode(), ["index", "index"]) is None
