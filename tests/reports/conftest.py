import base64
import json

import pytest

from attnbench.reports.measurements import measurements_of
from attnbench.reports.summary import Choices, Summary
from attnbench.results.record import completed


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
    return completed(problem | options | system | outcome | (speed if status == "ok" else {}) | fields)


@pytest.fixture
def result():
    return _result


@pytest.fixture
def summary_of():
    return lambda results, **choices: Summary(measurements_of(results), Choices(**choices))


@pytest.fixture
def race():
    times = {"a": (1, 4, 8), "b": (4, 9, 2), "c": (100, None, 1)}
    return [
        _result(mask, kernel, ms or 1, "ok" if ms else "wrong", n=100 * ord(mask), reason=not ms and "off")
        for mask, row in times.items()
        for kernel, ms in zip(("auto", "torch-sdpa", "torch-flex"), row, strict=True)
    ]


@pytest.fixture
def odd_names():
    markup = ["=1+1", "<b>", "[red]", "*a|b", "</script><img src=x>", "$\\frac$", "{{ 7 * 7 }}", '#%&~^`"--']
    return [*markup, "\x1b[31m", "_行列é", "caf\udce9"]


@pytest.fixture
def oddly_named(saved, odd_names):
    """Users' text as the name of a mask, a kernel, a stage, a label and a note."""
    label = {"label": "<i>$\x1b[2J\udce9"}
    return saved(
        one
        for at, name in enumerate(odd_names)
        for one in (
            _result(name, name, at + 2, stages_ms={name: 1}, note=name, **label),
            _result(name, "mine", status="crashed", reason=name, **label),
            _result(name, "auto", **label),
        )
    )


@pytest.fixture
def saved(tmp_path):
    def save(results, name="results.jsonl"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text("".join(json.dumps(result) + "\n" for result in results))
        return path

    return save
