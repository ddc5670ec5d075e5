"""Pictures of a mask of any size, drawn from its runs."""

from fractions import Fraction
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from attnbench.masks.cells import count_cells
from attnbench.masks.mask import Mask

_SOFTWARE = "attnbench mask show"
PNG_SIGNATURE = f"Software\0{_SOFTWARE}".encode()  # tells our pictures, which may be replaced, from others
_SHADES = np.array(list(" ░▒▓█"))
_PAPER, _INK = np.array([255, 255, 255]), np.array([16, 42, 98])
_FAINTEST = 0.25  # of a pixel with any entry, so that a lone one shows


def density_grid(mask: Mask, rows: int, columns: int) -> NDArray[np.float64]:
    """The share of each cell's pairs that the mask keeps. Where the mask is smaller than the grid, cells repeat."""
    m, n = mask.shape
    height, width = min(rows, m), min(columns, n)
    kept, areas = count_cells(mask, Fraction(m, height), Fraction(n, width))
    density = kept / areas
    return density[np.ix_(np.arange(rows) * height // rows, np.arange(columns) * width // columns)]


def text_picture(mask: Mask, size: int) -> str:
    """At most `size` characters wide and half as many lines, in a frame. Only a cell with no entry is blank."""
    rows, columns = _fitted(mask, size)
    shades = _SHADES[np.ceil(_darkness(mask, -(-rows // 2), columns) * (len(_SHADES) - 1)).astype(int)]
    return "\n".join([f"┌{'─' * columns}┐", *(f"│{''.join(line)}│" for line in shades), f"└{'─' * columns}┘"])


def write_png(mask: Mask, file: IO[bytes], size: int) -> None:
    """The longer side has `size` pixels."""
    from PIL import Image, PngImagePlugin

    darkness = _darkness(mask, *_fitted(mask, size))
    levels = np.where(darkness > 0, _FAINTEST + (1 - _FAINTEST) * darkness, 0)
    image = Image.fromarray(np.rint(255 * levels).astype(np.uint8))
    image.putpalette(np.linspace(_PAPER, _INK, 256).round().astype(np.uint8).tobytes())
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", _SOFTWARE)
    image.save(file, "png", pnginfo=notes)


def _fitted(mask: Mask, size: int) -> tuple[int, int]:
    rows, columns = (max(1, round(side * size / max(mask.shape))) for side in mask.shape)
    return rows, columns


def _darkness(mask: Mask, rows: int, columns: int) -> NDArray[Any]:
    """Relative to the densest cell, or a very sparse mask would be uniformly faint."""
    density = density_grid(mask, rows, columns)
    return density / (density.max() or 1)
