import pytest
from rich.cells import cell_len

from attnbench.results.layout import Cell, Table, as_markdown, as_text


def test_a_long_name_folds_and_loses_no_text():
    name = "folder/" * 12 + "行列.smtx"
    table = Table(["case", *(f"numba-kernel{i}" for i in range(5))], [[name, *["1.00"] * 5]], range(1, 6))
    lines = as_text([table], 80).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert "".join(line.split()[0] for line in lines[3:]) == name


@pytest.mark.parametrize("width", [40, 120])
def test_too_many_columns_go_on_in_another_table(width):
    numbers = [f"{1000 + at}" for at in range(40)]
    lines = as_text([Table(["case", *"k" * 40], [["mask", *numbers]], range(1, 41))], width).splitlines()
    assert max(map(len, lines)) <= width
    assert [word for line in lines if line.startswith("mask") for word in line.split()[1:]] == numbers


def test_marks_and_users_text():
    table = Table(["x", "y"], [["a|b <b> [red]\n*", Cell("1", best=True, mark="!")], ["c", "2"]], range(1, 2))
    assert as_markdown([table]).splitlines()[2] == r"| a\|b &lt;b&gt; \[red\] \* | **1**! |"
    assert [line.index(digit) for line, digit in zip(as_text([table], 80).splitlines()[2:], "12", strict=True)] == [
        18,
        18,
    ]
