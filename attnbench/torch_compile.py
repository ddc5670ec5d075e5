"""Keeping torch.compile out of our Python, without importing PyTorch."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def outside_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """Run it between compiled graphs. Tracing NumPy's and Numba's code takes many seconds, and often fails."""
    hidden: Callable[P, T] | None = None

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        nonlocal hidden
        # Not `is_compiling()`: where the compiler gives up on a function, it still traces those that it calls.
        if hidden is None and "torch._dynamo" in sys.modules:
            hidden = sys.modules["torch"].compiler.disable(function)
        return (hidden or function)(*arguments, **keywords)

    return call
