import base64
import json
import sys

import pytest

from attnbench.cli.app import main
from attnbench.results.record import FIELDS


def _result(mask="a.mtx", kernel="auto", ms=1.0, status="ok", **fields):
    """A result as `run` writes it, with 1 GFLOP of work and five processes that agree."""
    problem = {"schema": 1, "mask": mask, "mask_hash": f"hash of {mask}", "m": 100, "n": 100, "pairs": 1000}
    options = {"d": 64, "dv": 64, "batch": 1, "heads": 1, "kv_heads": 1, "dtype": "fp32", "threads": 2, "cache": "warm"}
    system = {"backend": "cpu", "machine": "here", "host": "here", "device": "Some CPU", "kernel_hash": "1"}
    outcome = {"kernel": kernel, "status": status, "thumbnail": base64.b64encode(bytes(range(256)) * 4).decode()}
    speed = {
        "median_ms": ms,
        "gflops": 1e3 / ms,
        "gbps": 10 / ms,
        "samples_ms": [ms] * 5,
        "repeat_medians_ms": [ms] * 5,
    }
    return dict.fromkeys(FIELDS) | problem | options | system | outcome | (speed if status == "ok" else {}) | fields


@pytest.fixture
def result():
    return _result


@pytest.fixture
def saved(tmp_path):
    def save(results, name="results.jsonl"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(result) + "\n" for result in results))
        return path

    return save


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs attnbench here, and gives its exit status, stdout and stderr."""
    monkeypatch.setenv("ATTNBENCH_CACHE", str(tmp_path / "cache"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["attnbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
