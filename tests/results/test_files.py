import csv
import errno
import fcntl
import io
import json
import re
from pathlib import Path

import pytest

from attnbench import InputError
from attnbench.printable import printable
from attnbench.problem.case import Case
from attnbench.results.exports import to_csv, to_json
from attnbench.results.file import appending, read_results
from attnbench.results.formatting import format_number
from attnbench.results.record import FIELDS, new_result


def result(mask):
    return new_result(Case(mask=mask)) | {"status": "ok"}


def test_a_line_cut_anywhere_loses_no_other(tmp_path):
    path, line = tmp_path / "r.jsonl", json.dumps(result("cut"))
    for length in (*range(15), 200, len(line) - 1):
        before = f"{json.dumps(result('a'))}\n{line[:length]}"
        path.write_text(before)
        assert list(read_results(path)) == [result("a")]
        with appending(path) as append:
            append(result("b"))
        assert [json.loads(text) for text in path.read_text().splitlines()] == [result("a"), result("b")]


def test_a_whole_last_line_with_no_newline_is_kept(tmp_path):
    (tmp_path / "r.jsonl").write_text(json.dumps(result("a")))
    with appending(tmp_path / "r.jsonl") as append:
        append(result("b"))
    assert list(read_results(tmp_path / "r.jsonl")) == [result("a"), result("b")]


def test_a_filesystem_without_locks_loses_no_result(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    (tmp_path / "r.jsonl").write_text(f"{json.dumps(result('a'))}\n{json.dumps(result('cut'))[:50]}")
    with appending(tmp_path / "r.jsonl") as append:
        append(result("b"))
    assert list(read_results(tmp_path / "r.jsonl")) == [result("a"), result("b")]


@pytest.mark.parametrize("text", ['{mask: "causal:n=64"}', '{"mask": "a"}', "{\n  mask: a\n}", "mask: a", "\n[]"])
def test_nothing_is_added_to_a_file_of_another_kind(tmp_path, text):
    (tmp_path / "r.jsonl").write_text(text)
    with pytest.raises(InputError), appending(tmp_path / "r.jsonl"):
        pass
    assert (tmp_path / "r.jsonl").read_text() == text


def test_a_json_list_reads_back(tmp_path):
    (tmp_path / "r.json").write_text(to_json([result("a"), result("é")]))
    assert list(read_results(tmp_path / "r.json")) == [result("a"), result("é")]


@pytest.mark.parametrize(
    "text",
    [
        "mask,ms\n",
        '{"schema": 1, "status": "ok"},\n',
        '{"schema": 1, "m{"schema": 1}\n',
        '{\n"a": 1}',
        '{"a": 1}\n',
        '{"schema": 99, "status": "ok"}\n',
    ],
)
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "r.jsonl").write_text(text)
    with pytest.raises(InputError, match=r"r\.jsonl, line [12]"):
        list(read_results(tmp_path / "r.jsonl"))


def test_users_text_stays_text():
    rows = csv.DictReader(io.StringIO(to_csv([result("=1+1") | {"scale": -1.0}, result('a,"b"')])))
    assert [(row["mask"], row["scale"]) for row in rows] == [("'=1+1", "-1.0"), ('a,"b"', "")]
    assert printable("\x1b[31mé\n") == r"\x1b[31mé "


def test_numbers():
    assert [format_number(x) for x in (0.012345, 9.999, 1234.5, 0, None)] == ["0.0123", "10.0", "1234", "0", "-"]


def test_every_field_is_documented():
    page = (Path(__file__).parents[2] / "docs/results.md").read_text()
    assert set(FIELDS) <= set(re.findall(r"`(\w+)`", page))
