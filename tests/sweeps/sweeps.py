"""A small sweep in the current folder."""

from pathlib import Path

from attnbench.results.file import read_results
from tests.bench.commands import MATRIX

SWEEP = ["sweep", "c.yaml", "-o", "r.jsonl"]


def write(kernel, sizes, more=""):
    Path("m").mkdir(exist_ok=True)
    for n in sizes:
        Path(f"m/{n}.mtx").write_text(MATRIX.format(n=n))
    Path("c.yaml").write_text(f"mask: m\nkernel: k.py:{kernel}\nwarmup: 0\niters: 1\n{more}")


def masks():
    return [result["mask"] for result in read_results("r.jsonl")]


def lines_in(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []
