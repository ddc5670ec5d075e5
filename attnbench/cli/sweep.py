"""`attnbench sweep`."""

import json
import shlex
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from attnbench.cli.case_options import axes_of, with_case_options
from attnbench.cli.display import say, showing_progress
from attnbench.errors import InputError
from attnbench.printable import printable
from attnbench.problem.case import OPTIONS, Case
from attnbench.results.formatting import counted

_SKIPS = {"empty": "skipped as empty", "input": "unreadable or invalid", "memory": "too large"}


@with_case_options()
def sweep(
    config: Annotated[str | None, typer.Argument(metavar="CONFIG", help="A YAML file, or a shipped config.")] = None,
    *,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE.jsonl", help="The file to add to and resume from.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cases, and run none.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run only this part of the cases.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A dask.distributed scheduler.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of configs.")] = False,
    **options: Any,
) -> None:
    """Run many cases into one file, or resume them.

    The cases come from a config, from options, or from both: an option replaces the config's. An option that is
    repeated makes a grid, and --mask may be a folder or a glob.
    """
    from attnbench.sweeps.config import config_schema, load_cases, shipped_configs
    from attnbench.sweeps.config_files import MASK_FILE
    from attnbench.sweeps.sweep import shard_of, vet_names

    if schema:
        print(json.dumps(config_schema(), indent=1))
        return
    if config is None and not (options["mask"] or options["head_mask"] or options["inputs"]):
        raise InputError(f"name --mask FOLDER, a YAML file, or a shipped config: {', '.join(shipped_configs())}")
    if config and config not in shipped_configs() and (Path(config).is_dir() or MASK_FILE.search(config)):
        raise InputError(f"{config} is not a config: write --mask {config} for masks, and put quotes around a glob")
    cases = load_cases(config, axes_of(options))
    cases = cases if shard is None else shard_of(cases, shard)
    if dry_run:
        if cluster is None:  # a cluster's nodes may have kernels that are not installed here
            vet_names(cases)
        for case in cases:
            print(printable(_as_flags(case)))
        say(counted(len(cases), "case"))
        return
    if output is None or output.suffix.lower() != ".jsonl":
        raise InputError("a sweep needs -o FILE.jsonl for its results; `attnbench report` makes other formats from it")
    if cluster is not None and find_spec("distributed") is None:
        raise InputError('--cluster needs dask.distributed: pip install ".[cluster]"')
    raise typer.Exit(_run(cases, output, cluster))


def _run(cases: Sequence[Case], output: Path, cluster: str | None) -> int:
    from attnbench.results.file import appending
    from attnbench.results.outcomes import outcome, tally
    from attnbench.results.record import FAILURES, Result, exit_status
    from attnbench.sweeps.sweep import Finished, sweep_here

    outcomes: dict[str, Result] = {}
    added = 0
    with appending(output) as append, showing_progress(len(cases)) as advance:
        finished = Finished(output)
        events: Any = sweep_here(cases, finished)
        if cluster is not None:
            from attnbench.sweeps.cluster import sweep_on_cluster

            events = sweep_on_cluster(cases, finished, cluster)
        with closing(events):
            for event in events:
                if event is None:
                    advance()
                    continue
                result, is_new = event
                outcomes[result["key"]] = {name: result[name] for name in ("status", "cause", "noisy", "disturbed")}
                if not is_new:
                    continue
                try:
                    append(result)
                except InputError:  # a full disk: this line can be added to the file by hand
                    print(json.dumps(result))
                    raise
                finished.add(result)
                added += 1
                if result["status"] in FAILURES or result["cause"] == "input":
                    subject = ", ".join(filter(None, (result["mask"], result["dtype"], result["kernel"])))
                    say(f"{subject} {result['status']}: {result['reason']}")
    counts = tally(_SKIPS.get(result["cause"], outcome(result)) for result in outcomes.values())
    say(f"{counted(len(cases), 'case')}, {counted(len(outcomes), 'result')}: {counts or 'none'}.")
    say(f"{added} added to {output}, and {len(outcomes) - added} were there already.")
    if any(result["disturbed"] for result in outcomes.values()):
        say("Other work kept some kernels off their cores. Run this command again to time those afresh.")
    if all(result["cause"] == "empty" for result in outcomes.values()):
        return 0  # a shard may hold nothing, or only empty masks
    return exit_status(outcomes.values())


def _as_flags(case: Case) -> str:
    """The options of `attnbench run` that make this case."""
    words = []
    for name, option in OPTIONS.items():
        if (value := getattr(case, name)) != option.default:
            for item in value if isinstance(value, tuple) else [value]:
                text = "=".join(map(str, item)) if name == "kernel_arg" else str(item)
                words += [f"--{name.replace('_', '-')}", *([text] if option.metavar else [])]
    return shlex.join(words) + (f"  # without {', '.join(case.excluded)}" if case.excluded else "")
