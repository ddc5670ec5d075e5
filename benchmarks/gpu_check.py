"""Prove the GPU backend on this machine, and write one Markdown file to send in: `make gpu-check`.

Each step is a process of its own, so that a crash ends only that step, and none outlasts the time allowed.
Only the standard library is imported at the top, so that any Python can be asked whether it is ready.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
ATTNBENCH = sys.executable, "-m", "attnbench"
BACKEND = "gpu"
# The types of each kernel's forward pass, and of its backward pass.
FAMILIES = {
    "cuda-hopper": ("fp16 bf16", ""),
    "cuda-tile": ("fp16 bf16 fp32 int8", "fp16 bf16"),
    "cuda-rows": ("fp16 bf16 fp32 fp64 int8", "fp16 bf16 fp32 fp64"),
    "cupy-dense": ("fp32", "fp32"),
}
TALL_WINDOWS = {"cuda-hopper": "fp16 bf16", "cuda-tile": "fp16 bf16 int8"}  # which small cases would never choose
TALL_CASES = "random", "window", "causal", "dv-differs", "long-row", "sinks", "count-*"
SANITIZED_CASES = "padding", "dv-differs", "one-query", "all-terms"
# FlexAttention compiles for each case, so it goes last and gets what time is left.
PEERS = ("auto", "torch-sdpa", "torch-cudnn", "torch-sparse"), ("torch-flex",)
CHECKING_PART = 0.55  # of the time; the rest is for timing
GPU_BYTES_A_STEP = 2e9


class Step(NamedTuple):
    title: str
    command: tuple[str, ...]


class Outcome(NamedTuple):
    title: str
    status: str  # "passed", "FAILED" or "out of time"
    output: str = ""


def is_ready() -> bool:
    """Whether this Python has all that the check needs."""
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.split(r"[^\w-]", text)[0] for text in required}
    return bool(find_spec("cupy")) and all(list(metadata.distributions(name=name)) for name in names)


def run(step: Step, deadline: float) -> Outcome:
    import psutil

    if (left := deadline - monotonic()) <= 0:
        return Outcome(step.title, "out of time")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = psutil.Popen(step.command, cwd=ROOT, stdout=log, stderr=log)
        try:
            status = "FAILED" if process.wait(left) else "passed"
        except psutil.TimeoutExpired:
            status = "out of time"
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        log.seek(0)
        print(f"{status:12}{step.title}", flush=True)
        return Outcome(step.title, status, log.read().strip())


def repeated(option: str, values: tuple[str, ...]) -> list[str]:
    return [word for value in values for word in (option, value)]


def passes_of(kernel: str) -> list[tuple[str, str]]:
    forward, backward = FAMILIES[kernel]
    return [(dtype, "forward") for dtype in forward.split()] + [(dtype, "backward") for dtype in backward.split()]


def gold_steps(kernel: str) -> list[Step]:
    def step(dtype: str, mode: str, note: str = "", *more: str) -> Step:
        options = "--backend", BACKEND, "--kernel", kernel, "--dtype", dtype, "--mode", mode, *more
        return Step(f"{kernel}, {dtype}, {mode}{note}", (*ATTNBENCH, "check", *options))

    tall = "--kernel-arg", "tile=128", *repeated("--case", TALL_CASES)
    steps = [step(dtype, mode) for dtype, mode in passes_of(kernel)]
    return steps + [step(dtype, "forward", ", 128 rows", *tall) for dtype in TALL_WINDOWS.get(kernel, "").split()]


def sanitizer_steps(sanitizer: str, kernel: str) -> list[Step]:
    target = sys.executable, "-m", "benchmarks.gpu_check", "--sanitized", kernel
    return [
        Step(f"{kernel}, {tool}", (sanitizer, "--tool", tool, "--error-exitcode", "1", *target))
        for tool in ("memcheck", "racecheck")
    ]


def run_sanitized(kernel: str) -> None:
    import cupy

    from attnbench.conformance import check_case

    cupy.cuda.set_allocator(None)  # within one of the pool's blocks, no overrun could be seen
    for dtype, mode in passes_of(kernel):
        for case in SANITIZED_CASES if dtype != "bf16" else ():  # bf16 makes the same accesses as fp16
            if (outcome := check_case(kernel, case, dtype, BACKEND, mode=mode)).status == "failed":
                raise SystemExit(f"{case}, {dtype}, {mode}: {outcome.reason}")


def time_peers(deadline: float) -> tuple[list[Outcome], str]:
    """A sweep that runs out of time still leaves the results that it had."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "peers.jsonl"
        sweep = *ATTNBENCH, "sweep", "peers", "--backend", BACKEND, "--dtype", "fp16", "--batch", "4", "--budget", "0.2"
        outcomes = [
            run(
                Step(f"timing {', '.join(names)}", (*sweep, *repeated("--kernel", names), "-o", str(results))), deadline
            )
            for names in (PEERS if find_spec("torch") else [("auto",)])
        ]
        report = *ATTNBENCH, "report", str(results), "--format", "markdown"
        report += ("--baseline", "torch-*") if find_spec("torch") else ()
        done = subprocess.run(report, cwd=ROOT, capture_output=True, text=True)
        return outcomes, done.stdout or done.stderr


def as_markdown(facts: dict[str, str], outcomes: list[Outcome], timings: str) -> str:
    statuses = [outcome.status for outcome in outcomes]
    tally = ", ".join(f"{statuses.count(status)} {status}" for status in sorted(set(statuses)))
    lines = ["# attnbench on a GPU", "", f"Steps: {tally}.", "", *(f"- {name}: {x}" for name, x in facts.items())]
    lines += ["", "| Step | Outcome |", "|---|---|", *(f"| {x.title} | {x.status} |" for x in outcomes)]
    lines += ["", "## The `peers` workloads", "", timings.strip(), "", "## What each step printed"]
    for outcome in outcomes:
        if outcome.output:
            lines += ["", f"### {outcome.title}", "", *(f"    {line}" for line in outcome.output.splitlines()[-80:])]
    return "\n".join(lines) + "\n"


def check_everything(output: Path, minutes: float) -> int:
    from attnbench.cores import usable_cores
    from attnbench.devices.lookup import get_device
    from attnbench.kernels.cuda.runtime import current_gpu, why_no_gpu
    from attnbench.kernels.digest import library_versions
    from attnbench.kernels.registry import find_kernel

    start = monotonic()
    if reason := why_no_gpu():
        raise SystemExit(reason)
    kernels = {name: kernel for name in FAMILIES if (kernel := find_kernel(name, "gpu"))}
    skipped = {name: f"not run: {reason}" for name, kernel in kernels.items() if (reason := kernel.unavailable())}
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    facts = get_device("gpu").describe() | skipped
    facts["libraries"] = library_versions(["cupy", "torch", "numpy", "numba"])
    facts["kernel sources"] = kernels["cuda-rows"].source_digest()
    facts["compute-sanitizer"] = "installed" if sanitizer else "not installed"

    able = [name for name in kernels if name not in skipped]
    steps = [step for name in able for step in gold_steps(name)]
    if sanitizer:
        steps += [step for name in able if name != "cupy-dense" for step in sanitizer_steps(sanitizer, name)]
    at_once = max(1, min(usable_cores(), int(current_gpu().free_memory() / GPU_BYTES_A_STEP)))
    with ThreadPoolExecutor(at_once) as pool:
        outcomes = list(pool.map(lambda step: run(step, start + 60 * minutes * CHECKING_PART), steps))
    is_proven = all(outcome.status == "passed" for outcome in outcomes)
    timed, timings = time_peers(start + 60 * minutes)
    outcomes += timed

    output.write_text(as_markdown(facts, outcomes, timings))
    statuses = {outcome.status for outcome in outcomes}
    advice = f' Some steps ran out of time: try ARGS="--minutes {3 * minutes:g}".' if "out of time" in statuses else ""
    print(f"Wrote {output}.{advice}")
    return 0 if is_proven and "FAILED" not in statuses else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--minutes", type=float, default=6, help="steps that have not ended by then are stopped")
    parser.add_argument("--is-ready", action="store_true", help="only say, by the exit status, whether it can run")
    parser.add_argument("--sanitized", metavar="KERNEL", help="the work that compute-sanitizer watches")
    arguments = parser.parse_args()
    if arguments.is_ready:
        return 0 if is_ready() else 1
    if arguments.sanitized:
        run_sanitized(arguments.sanitized)
        return 0
    return check_everything(arguments.output, arguments.minutes)


if __name__ == "__main__":
    sys.exit(main())
