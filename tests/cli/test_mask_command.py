"""`attnbench mask info|show|write|patterns`."""

import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from attnbench import load_mask
from attnbench.cli.mask import app
from attnbench.errors import InputError
from attnbench.masks.patterns.catalogue import PATTERNS

MTX = "%%MatrixMarket matrix coordinate real general\n3 4 4\n1 1 1\n1 2 0\n1 4 2\n3 1 3\n"


def mask(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "[red]a.mtx"
    path.write_text(MTX)
    return path


def test_info(file):
    assert json.loads(mask("info", file, "--format", "json")) == {
        "mask": str(file),
        "m": 3,
        "n": 4,
        "nnz": 4,
        "sparsity": pytest.approx(8 / 12),
        "runs": 3,
        "row_degrees": {"min": 0, "median": 1, "mean": 4 / 3, "max": 3},
        "key_degrees": {"min": 0, "median": 1, "mean": 1, "max": 2},
        "empty_rows": 1,
        "unused_keys": 1,
        "stored_zeros": 1,
        "hash": load_mask(file).digest,
        "tile_fill": {str(height): pytest.approx(4 / 3 / height) for height in (16, 64, 128)},
    }
    table = mask("info", file, "--drop-zeros")
    for expected in (str(file), "3 queries x 4 keys", "3 in 3 runs", "1 (dropped)", "min 0, median 1, mean 1, max 2"):
        assert expected in table


def test_show_in_the_terminal(file):
    assert mask("show", file, "--size", 8).splitlines()[1:4] == ["│████  ██│", "│        │", "│██      │"]
    assert max(map(len, mask("show", "causal:n=131072").splitlines())) <= 80


def test_show_as_a_png(file, tmp_path):
    assert mask("show", file, "-o", tmp_path / "a.png", "--size", 8) == ""
    with Image.open(tmp_path / "a.png") as image:
        dark = np.asarray(image.convert("L")) < 128
    assert np.array_equal(dark, load_mask(file).to_dense().repeat(2, 0).repeat(2, 1))


def test_only_our_own_picture_is_replaced(file, tmp_path):
    for _ in range(2):
        mask("show", file, "-o", tmp_path / "a.png", "--size", 8)
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="is kept"):
        mask("show", file, "-o", tmp_path / "a.png")


def test_the_mask_is_given_once_in_either_way(tmp_path):
    (graph := tmp_path / "graph.txt").write_text("5 7\n7 9\n")
    assert mask("show", "--mask", graph, "--undirected", "--self-loops") == mask("show", "window:n=3,radius=1")
    for arguments in ([], [graph, "--mask", graph]):
        with pytest.raises(InputError, match="give one mask"):
            mask("info", *arguments)


def test_each_listed_pattern_loads():
    examples = [line.split()[0] for line in mask("patterns").partition("\n\n")[0].splitlines()]
    assert [example.partition(":")[0] for example in examples if load_mask(example).nnz] == list(PATTERNS)


def test_write_converts(file, tmp_path):
    mask("write", file, "-o", tmp_path / "a.smtx", "--drop-zeros")
    assert (tmp_path / "a.smtx").read_text() == "3, 4, 3\n0 2 2 3 \n0 3 0 \n"


def test_no_command_replaces_a_mask_file_unasked(file):
    with pytest.raises(InputError, match="--force"):
        mask("write", file, "-o", file)
    with pytest.raises(InputError, match=r"end in \.png"):
        mask("show", file, "-o", file)
    assert file.read_text() == MTX
    mask("write", "dense:n=2", "-o", file, "--force")
    assert load_mask(file).shape == (2, 2)


@pytest.mark.parametrize(("name", "message"), [("a.txt", "should end in one of"), ("file/a.mtx", "cannot be written")])
def test_a_bad_output(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        mask("write", "dense:n=2", "-o", tmp_path / name)
