"""Time by stage, gathered from wherever the work happens: "plan" and "compile" in set-up, or a kernel's own marks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter
from typing import NamedTuple

Watcher = Callable[[str], AbstractContextManager[object]]


class _Recording(NamedTuple):
    seconds: dict[str, float]
    watcher: Watcher
    stage: str | None = None  # the innermost one that is open


_recording: ContextVar[_Recording | None] = ContextVar("stage", default=None)
_UNRECORDED = nullcontext()


@contextmanager
def record_stages(watcher: Watcher = nullcontext) -> Iterator[dict[str, float]]:
    """Yield the seconds spent in each stage inside the block. Each stage runs inside `watcher(its name)`."""
    seconds: dict[str, float] = defaultdict(float)
    token = _recording.set(_Recording(seconds, watcher))
    try:
        yield seconds
    finally:
        _recording.reset(token)


def is_recording() -> bool:
    return _recording.get() is not None


def stage(name: str) -> AbstractContextManager[None]:
    """Charge the block to `name`. A stage inside another is not charged to the outer one as well."""
    recording = _recording.get()
    return _UNRECORDED if recording is None else _charge(name, recording)


@contextmanager
def _charge(name: str, outer: _Recording) -> Iterator[None]:
    token, start = _recording.set(outer._replace(stage=name)), perf_counter()
    try:
        with outer.watcher(name):
            yield
    finally:
        elapsed = perf_counter() - start
        _recording.reset(token)
        outer.seconds[name] += elapsed
        if outer.stage is not None:
            outer.seconds[outer.stage] -= elapsed
