"""`attnbench mask info|show|write|patterns`."""

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from attnbench.errors import InputError
from attnbench.printable import printable
from attnbench.problem.case import OPTIONS

if TYPE_CHECKING:
    from attnbench.masks.mask import Mask

app = typer.Typer(help="Describe, draw, convert or generate a mask.", no_args_is_help=True)

_FILL_HEIGHTS = (16, 64, 128)
_LARGEST_PICTURE = 8192
_SOURCE_HELP = "A file, a pattern such as window:n=8192,radius=128, suitesparse:Group/Name or rule.py:function:n=1024."
Source = Annotated[str | None, typer.Argument(metavar="MASK", help=_SOURCE_HELP, show_default=False)]
NamedSource = Annotated[str | None, typer.Option("--mask", metavar="MASK", help="The same, as `run` takes it.")]
DropZeros = Annotated[bool, typer.Option("--drop-zeros", help=OPTIONS["drop_zeros"].help)]
Undirected = Annotated[bool, typer.Option("--undirected", help=OPTIONS["undirected"].help)]
SelfLoops = Annotated[bool, typer.Option("--self-loops", help=OPTIONS["self_loops"].help)]


def _examples(*arguments: str) -> str:
    return "\n".join(f"attnbench mask {words}" for words in arguments)


@app.command(epilog=_examples("info graph.txt.gz --undirected", "info window:n=8192,radius=128 --format json"))
def info(
    source: Source = None,
    named_source: NamedSource = None,
    style: Annotated[Literal["table", "json"], typer.Option("--format", help="How to print the numbers.")] = "table",
    drop_zeros: DropZeros = False,
    undirected: Undirected = False,
    self_loops: SelfLoops = False,
) -> None:
    """Shape, entries, sparsity, degrees, empty rows, stored zeros and tile fill."""
    from attnbench.masks.summary import summarise

    mask = _load(source, named_source, drop_zeros, undirected, self_loops)
    summary = summarise(mask)

    from attnbench.kernels.plan.windows import estimate_fill  # only now, so that a refusal does not wait for Numba

    summary["tile_fill"] = {height: estimate_fill(mask, height) for height in _FILL_HEIGHTS}
    print(json.dumps(summary, indent=2) if style == "json" else _table(summary, drop_zeros))


@app.command(epilog=_examples("show bigbird:n=1024", "show matrix.mtx -o matrix.png --size 2048"))
def show(
    source: Source = None,
    named_source: NamedSource = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.png", help="Write a PNG instead.")
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(metavar="N", help="The longer side: in characters (up to 64 by default), or pixels (1024)."),
    ] = None,
    drop_zeros: DropZeros = False,
    undirected: Undirected = False,
    self_loops: SelfLoops = False,
) -> None:
    """A picture in the terminal or a PNG. Rows are queries, and darker is denser."""
    from attnbench.masks.picture import PNG_SIGNATURE, text_picture, write_png
    from attnbench.output_files import check_output, replacing

    if size is not None and not 1 <= size <= _LARGEST_PICTURE:
        raise InputError(f"--size should be from 1 to {_LARGEST_PICTURE}, not {size}")
    if output:
        if output.suffix.lower() != ".png":
            raise InputError(f"{output}: a picture's name should end in .png")
        check_output(output, PNG_SIGNATURE)
    mask = _load(source, named_source, drop_zeros, undirected, self_loops)
    if output:
        with replacing(output) as file:
            write_png(mask, file, size or 1024)
        typer.echo(printable(f"wrote {output}"), err=True)
        return
    widest = max(1, min(64, shutil.get_terminal_size().columns - 2))
    side = max(mask.shape)
    print(text_picture(mask, size or widest // (2 * side) * 2 * side or widest))  # a small mask gets whole cells
    print(_size(mask))


@app.command(
    epilog=_examples("write random:n=4096,density=0.01 -o random.mtx", "write graph.csv --self-loops -o graph.npz")
)
def write(
    source: Source = None,
    named_source: NamedSource = None,
    *,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .mtx, .mtx.gz, .mtx.bz2, .smtx, .npy or .npz file."),
    ],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    drop_zeros: DropZeros = False,
    undirected: Undirected = False,
    self_loops: SelfLoops = False,
) -> None:
    """Convert a mask, or save a pattern as a file. Only the entries' places are written, never their values."""
    from attnbench.masks.files.write import write_mask, writer_for

    writer_for(output)
    if output.exists() and not force:
        raise InputError(f"{output} exists: give another name, or --force to replace it")
    mask = _load(source, named_source, drop_zeros, undirected, self_loops)
    write_mask(mask, output)
    typer.echo(printable(f"wrote {output}: {_size(mask)}"), err=True)


@app.command(epilog=_examples("patterns", "show 'window:n=256,left=31+global:count=4&causal'"))
def patterns() -> None:
    """List the patterns, each with an example and its keys."""
    from attnbench.masks.patterns.catalogue import PATTERNS

    for name, pattern in PATTERNS.items():
        keys = f" ({', '.join(pattern.parameters)})" if pattern.parameters else ""
        print(f"{f'{name}:{pattern.example}':38}{pattern.summary}{keys}")
    print("\nEach also takes n, the number of keys, and m for another number of queries.")
    print("A+B is the union of two patterns, and 'A&B' their intersection.")


def _load(source: str | None, named_source: str | None, drop_zeros: bool, undirected: bool, self_loops: bool) -> "Mask":
    from attnbench.masks.load import load_mask

    if (source is None) == (named_source is None):
        raise InputError("give one mask: a file, or one of `attnbench mask patterns`, such as causal:n=1024")
    return load_mask(source or named_source or "", drop_zeros, undirected=undirected, self_loops=self_loops)


def _size(mask: "Mask") -> str:
    return f"{mask.shape[0]:,} x {mask.shape[1]:,}, {mask.nnz:,} entries"


def _table(summary: dict[str, Any], drop_zeros: bool) -> str:
    def listed(degrees: dict[str, float]) -> str:
        return ", ".join(f"{name} {value:,.1f}".removesuffix(".0") for name, value in degrees.items())

    zeros = summary["stored_zeros"]
    fate = "" if not zeros else " (dropped)" if drop_zeros else " (counted as entries; --drop-zeros removes them)"
    rows = {
        "mask": printable(summary["mask"]),
        "shape": f"{summary['m']:,} queries x {summary['n']:,} keys",
        "entries": f"{summary['nnz']:,} in {summary['runs']:,} runs of consecutive keys",
        "sparsity": f"{summary['sparsity']:.6f} (density {summary['nnz'] / summary['m'] / summary['n']:.3g})",
        "row degrees": listed(summary["row_degrees"]),
        "key degrees": listed(summary["key_degrees"]),
        "empty rows": f"{summary['empty_rows']:,}",
        "unused keys": f"{summary['unused_keys']:,}",
        "stored zeros": f"{zeros:,}{fate}",
        "tile fill": ", ".join(f"{fill:.2f} at {height} rows" for height, fill in summary["tile_fill"].items()),
        "hash": summary["hash"],
    }
    return "\n".join(f"{name:14}{value}" for name, value in rows.items())
