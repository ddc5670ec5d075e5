"""Every pattern by name, and what each key may hold. A pattern's keys are its function's parameters."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from attnbench.masks.mask import MAX_SIDE, Mask
from attnbench.masks.patterns import bands, blocks, documents, global_tokens, grids, scattered


class Pattern(NamedTuple):
    build: Callable[..., Mask]
    implied_n: Callable[..., int | None] = lambda **keys: None


PATTERNS = {
    "dense": Pattern(bands.dense),
    "causal": Pattern(bands.causal),
    "window": Pattern(bands.window),
    "dilated": Pattern(bands.dilated),
    "prefix": Pattern(bands.prefix),
    "global": Pattern(global_tokens.global_tokens),
    "longformer": Pattern(global_tokens.longformer),
    "random": Pattern(scattered.random),
    "powerlaw": Pattern(scattered.powerlaw),
    "block": Pattern(blocks.block),
    "bigbird": Pattern(blocks.bigbird),
    "documents": Pattern(documents.documents, documents.total_length),
    "neighborhood": Pattern(grids.neighborhood, partial(grids.points, ("height", "width"))),
    "stencil": Pattern(grids.stencil, partial(grids.points, ("depth", "height", "width"))),
}


class Kind(NamedTuple):
    """The values that a key may hold."""

    description: str
    number: Callable[[str], float]
    low: float
    high: float
    is_list: bool = False

    def read(self, text: str) -> Any:
        """Raises ValueError."""
        values = tuple(map(self.number, re.split("[/,]", text) if self.is_list else [text]))
        if not all(self.low <= value <= self.high for value in values):
            raise ValueError(text)
        return values if self.is_list else values[0]


KINDS = {
    key: kind
    for keys, kind in {
        "n m size block dilation every degree side depth height width": Kind(
            f"a whole number from 1 to {MAX_SIDE:,}", int, 1, MAX_SIDE
        ),
        "radius left right length count globals random batch head": Kind(
            f"a whole number from 0 to {MAX_SIDE:,}", int, 0, MAX_SIDE
        ),
        "seed": Kind("a whole number, 0 or more", int, 0, float("inf")),
        "density sparsity": Kind("a number from 0 to 1, such as 0.9", float, 0, 1),
        "exponent": Kind("a number from 0 to 10", float, 0, 10),
        "lengths": Kind("whole numbers from 1 up, such as 100/250/50", int, 1, MAX_SIDE, is_list=True),
        "tokens": Kind("whole numbers from 0 up, such as 0/17/300", int, 0, MAX_SIDE, is_list=True),
    }.items()
    for key in keys.split()
}
