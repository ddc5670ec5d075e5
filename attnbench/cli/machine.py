"""`attnbench machine`."""

import json
from typing import Annotated, Literal

import typer

from attnbench.cli.display import terminal, text_width


def machine(
    threads: Annotated[
        list[int] | None, typer.Option(min=1, max=4096, metavar="N", help="All cores unless given; may repeat.")
    ] = None,
    style: Annotated[Literal["table", "json"], typer.Option("--format", help="How to print.")] = "table",
) -> None:
    """Hardware, libraries and measured peak rates. The peaks are kept for report's roofline."""
    from attnbench.cores import usable_cores
    from attnbench.devices.lookup import get_device, why_unavailable
    from attnbench.measure.machine import describe_machine
    from attnbench.measure.peaks import keep_peaks, measure_peaks
    from attnbench.problem.dtypes import DTYPES
    from attnbench.results.formatting import counted, format_number
    from attnbench.results.layout import Table, as_text

    facts = {name: value for name, value in describe_machine().items() if value is not None}
    with terminal().status("measuring the peaks"):
        measured = [measure_peaks(get_device("cpu"), number) for number in threads or [usable_cores()]]
        if reason := why_unavailable("gpu"):
            facts["gpu"] = f"none: {reason}"
        else:
            described = get_device("gpu").describe()
            facts |= {"gpu": described.pop("device")} | described
            measured.append(measure_peaks(get_device("gpu"), 1))
    if style == "json":
        print(json.dumps(facts | {"peaks": [peaks.model_dump() for peaks in measured]}, indent=2))
    else:
        rows = [
            [
                f"cpu, {counted(peaks.threads, 'thread')}" if peaks.threads else "gpu",
                *(format_number(peaks.gflops.get(name)) for name in DTYPES),
                format_number(peaks.gbps),
            ]
            for peaks in measured
        ]
        rates = Table(["peak GFLOP/s", *DTYPES, "GB/s"], rows, range(1, len(DTYPES) + 2))
        print(as_text([[f"{name:11}{value}" for name, value in facts.items()], rates], text_width()), end="")
    keep_peaks(measured)
