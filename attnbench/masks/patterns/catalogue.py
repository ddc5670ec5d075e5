"""Every pattern by name, and what each key may hold. A pattern's keys are its function's parameters."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from attnbench.masks.mask import MAX_SIDE, Mask
from attnbench.masks.patterns import bands, blocks, documents, global_tokens, grids, scattered


class Pattern(NamedTuple):
    build: Callable[..., Mask]
    summary: str
    example: str  # of its keys
    implied_n: Callable[..., int | None] = lambda **keys: None

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Its keys, but for n and m."""
        return dict(list(inspect.signature(self.build).parameters.items())[1:])


PATTERNS = {
    "dense": Pattern(bands.dense, "every pair", "n=1024"),
    "causal": Pattern(bands.causal, "no later key", "n=1024"),
    "window": Pattern(bands.window, "a band along the diagonal", "n=8192,radius=128"),
    "dilated": Pattern(bands.dilated, "a band with gaps", "n=4096,radius=256,dilation=4"),
    "prefix": Pattern(bands.prefix, "causal, after a prefix that all see", "n=1024,length=256"),
    "global": Pattern(global_tokens.global_tokens, "a few tokens see all, and are seen by all", "n=4096,count=16"),
    "longformer": Pattern(global_tokens.longformer, "a window and global tokens", "n=4096,radius=256"),
    "random": Pattern(scattered.random, "entries drawn at random", "n=4096,density=0.01"),
    "powerlaw": Pattern(scattered.powerlaw, "a random graph with hubs", "n=65536,degree=16"),
    "block": Pattern(blocks.block, "blocks on the diagonal, or drawn at random", "n=4096,size=64"),
    "bigbird": Pattern(blocks.bigbird, "a window, global and random blocks", "n=4096"),
    "documents": Pattern(
        documents.documents, "documents packed into one sequence", "lengths=100/250/50", documents.total_length
    ),
    "neighborhood": Pattern(
        grids.neighborhood, "neighbours on a 2-D grid", "side=96,radius=6", partial(grids.points, ("height", "width"))
    ),
    "stencil": Pattern(
        grids.stencil, "neighbours on a 3-D grid", "side=64", partial(grids.points, ("depth", "height", "width"))
    ),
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
