"""Set-up time by stage ("read", "build", "plan", "compile"), gathered from wherever the work happens."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter

_open: ContextVar[tuple[dict[str, float], str | None] | None] = ContextVar("stage", default=None)


@contextmanager
def record_stages() -> Iterator[dict[str, float]]:
    """Yield the seconds spent in each stage inside the block."""
    seconds: dict[str, float] = defaultdict(float)
    token = _open.set((seconds, None))
    try:
        yield seconds
    finally:
        _open.reset(token)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Charge the block to `name`. A stage inside another is not charged to the outer one as well."""
    if (current := _open.get()) is None:
        yield
        return
    seconds, outer = current
    token, start = _open.set((seconds, name)), perf_counter()
    try:
        yield
    finally:
        elapsed = perf_counter() - start
        _open.reset(token)
        seconds[name] += elapsed
        if outer is not None:
            seconds[outer] -= elapsed
