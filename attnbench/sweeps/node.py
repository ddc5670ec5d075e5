"""A dask worker's side of a sweep. Kernels still run in a worker process of our own, started from here."""

import hashlib
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import dask.config
from distributed import get_worker

from attnbench.bench.runner import Runner
from attnbench.measure.machine import describe_machine
from attnbench.problem.case import Case
from attnbench.results.record import Result
from attnbench.sweeps.sweep import vet


@dataclass
class _Sweep:
    runner: Runner
    folder: Path
    copies: dict[str, str] = field(default_factory=dict)  # the client's path -> the file here


_sweeps: dict[tuple[str, str], _Sweep] = {}


def join(token: str, dask_worker: Any) -> tuple[str, str, str]:
    """Make ready for a sweep. Returns this worker's machine, its host's name and the GPU that it would use."""
    # Dask limits its workers' threads and has malloc trim eagerly, which would slow every kernel.
    # Only its defaults are withheld: whatever else is in the environment is the user's.
    defaults = dask.config.get("distributed.nanny.pre-spawn-environ", config=dask.config.merge(*dask.config.defaults))
    withheld = [name for name, value in defaults.items() if os.environ.get(name) == str(value)]
    folder = Path(dask_worker.local_directory, f"attnbench-{token}").absolute()
    _sweeps[token, dask_worker.address] = _Sweep(Runner(withheld=withheld), folder)
    machine = describe_machine()
    return machine["machine"], machine["host"], os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def receive(token: str, files: dict[str, bytes], dask_worker: Any) -> None:
    """Hold these files in place of the last ones. A true copy on a shared disk serves better: it has its neighbours."""
    sweep = _sweeps[token, dask_worker.address]
    shutil.rmtree(sweep.folder, ignore_errors=True)
    sweep.copies = {}
    for name, content in files.items():
        if not (os.path.isfile(name) and os.access(name, os.R_OK) and Path(name).read_bytes() == content):
            copy = sweep.folder / hashlib.sha256(name.encode()).hexdigest()[:16] / Path(name).name
            copy.parent.mkdir(parents=True)
            copy.write_bytes(content)
            sweep.copies[name] = str(copy)


def run_case(token: str, case: Case, done: dict[str, Result]) -> list[tuple[Result, bool]]:
    sweep = _sweeps[token, get_worker().address]
    originals = {copy: name for name, copy in sweep.copies.items()}
    case = replace(case, sources={name: _swapped(source, sweep.copies) for name, source in case.sources.items()})
    vet(sweep.runner, [case])
    found = list(sweep.runner.results_or_reason(case, done))
    for result, _ in found:
        result |= {name: _swapped(result[name], originals) for name in ("reason", "mask_source") if result.get(name)}
    return found


def leave(token: str, dask_worker: Any) -> None:
    if sweep := _sweeps.pop((token, dask_worker.address), None):
        sweep.runner.close()
        shutil.rmtree(sweep.folder, ignore_errors=True)


def _swapped(text: str, paths: dict[str, str]) -> str:
    for old, new in paths.items():
        text = text.replace(old, new)
    return text
