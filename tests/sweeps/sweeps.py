"""A small sweep in the current folder."""

from pathlib import Path

from attnbench.results.file import read_results
from tests.bench.commands import MATRIX, attnbench

SWEEP = ["sweep", "c.yaml", "-o", "r.jsonl"]


def write(kernel, sizes, more=""):
    Path("m").mkdir(exist_ok=True)
    for n in sizes:
        Path(f"m/{n}.mtx").write_text(MATRIX.format(n=n))
    Path("c.yaml").write_text(f"mask: m\nkernel: k.py:{kernel}\nwarmup: 0\niters: 1\n{more}")


def masks():
    return [result["mask"] for result in read_results("r.jsonl")]


def settle():
    """As if nothing in the file had been disturbed: the tests may run on a busy machine."""
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().replace('"disturbed": true', '"disturbed": false'))


def resumed(*words):
    settle()
    return attnbench(*words or SWEEP).stderr


def lines_in(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []
