"""`attnbench mask info|show|write`."""

import json
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from attnbench.errors import InputError

app = typer.Typer(help="Describe, draw, convert or generate a mask.", no_args_is_help=True)

_FILL_HEIGHTS = (16, 64, 128)
Source = Annotated[
    str,
    typer.Argument(
        metavar="MASK",
        help="A file, a pattern such as window:n=8192,radius=128, suitesparse:Group/Name or rule.py:function:n=1024.",
        show_default=False,
    ),
]
DropZeros = Annotated[bool, typer.Option("--drop-zeros", help="Leave out stored entries whose value is zero.")]


@app.command()
def info(
    source: Source,
    drop_zeros: DropZeros = False,
    style: Annotated[Literal["table", "json"], typer.Option("--format", help="How to print the figures.")] = "table",
) -> None:
    """Shape, entries, sparsity, degrees, empty rows, stored zeros and tile fill."""
    from attnbench.masks.figures import mask_figures
    from attnbench.masks.load import load_mask

    mask = load_mask(source, drop_zeros)

    from attnbench.kernels.plan.windows import estimate_fill  # after loading, so that a refusal does not wait for Numba

    figures = mask_figures(mask) | {"tile_fill": {height: estimate_fill(mask, height) for height in _FILL_HEIGHTS}}
    print(json.dumps(figures, indent=2) if style == "json" else _table(figures, drop_zeros))


@app.command()
def show(
    source: Source,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write a PNG instead.")] = None,
    size: Annotated[
        int | None,
        typer.Option(min=1, max=8192, help="The longer side: in characters (up to 64 by default), or pixels (1024)."),
    ] = None,
    drop_zeros: DropZeros = False,
) -> None:
    """A picture in the terminal or a PNG. Rows are queries, and darker is denser."""
    from attnbench.masks.files.write import replacing
    from attnbench.masks.load import load_mask
    from attnbench.masks.picture import text_picture, write_png

    if output and output.suffix.lower() != ".png":
        raise InputError(f"{output}: a picture's name should end in .png")
    mask = load_mask(source, drop_zeros)
    if output:
        with replacing(output) as file:
            write_png(mask, file, size or 1024)
        typer.echo(f"wrote {output}", err=True)
        return
    widest = max(1, min(64, shutil.get_terminal_size().columns - 2))
    side = max(mask.shape)
    print(text_picture(mask, size or widest // (2 * side) * 2 * side or widest))  # a small mask gets whole cells
    print(f"{mask.shape[0]:,} x {mask.shape[1]:,}, {mask.nnz:,} entries")


@app.command()
def write(
    source: Source,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .mtx, .mtx.gz, .mtx.bz2, .smtx, .npy or .npz file.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    drop_zeros: DropZeros = False,
) -> None:
    """Convert a mask, or save a pattern as a file. Only the entries' places are written, never their values."""
    from attnbench.masks.files.write import write_mask, writer_for
    from attnbench.masks.load import load_mask

    writer_for(output)
    if output.exists() and not force:
        raise InputError(f"{output} exists: give another name, or --force to replace it")
    mask = load_mask(source, drop_zeros)
    write_mask(mask, output)
    typer.echo(f"wrote {output}: {mask.shape[0]:,} x {mask.shape[1]:,}, {mask.nnz:,} entries", err=True)


def _table(figures: dict[str, Any], drop_zeros: bool) -> str:
    def spread(degrees: dict[str, float]) -> str:
        return ", ".join(f"{name} {value:,.1f}".removesuffix(".0") for name, value in degrees.items())

    zeros = figures["stored_zeros"]
    fate = "" if not zeros else " (dropped)" if drop_zeros else " (counted as entries; --drop-zeros removes them)"
    rows = {
        "mask": figures["mask"] if figures["mask"].isprintable() else repr(figures["mask"]),
        "shape": f"{figures['m']:,} queries x {figures['n']:,} keys",
        "entries": f"{figures['nnz']:,} in {figures['runs']:,} runs of consecutive keys",
        "sparsity": f"{figures['sparsity']:.6f} (density {figures['nnz'] / figures['m'] / figures['n']:.3g})",
        "row degrees": spread(figures["row_degrees"]),
        "key degrees": spread(figures["key_degrees"]),
        "empty rows": f"{figures['empty_rows']:,}",
        "unused keys": f"{figures['unused_keys']:,}",
        "stored zeros": f"{zeros:,}{fate}",
        "tile fill": ", ".join(f"{fill:.2f} at {height} rows" for height, fill in figures["tile_fill"].items()),
        "hash": figures["hash"],
    }
    return "\n".join(f"{name:14}{value}" for name, value in rows.items())
