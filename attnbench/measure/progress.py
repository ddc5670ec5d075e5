"""Telling whoever waits what is going on. The worker's parent also uses it to tell a slow kernel from a hung one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Step(NamedTuple):
    text: str  # "preparing"
    limited: bool  # a kernel's own code is running, so the timeout applies


Listener = Callable[[Step], None]
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
_STARTING = Step("starting", limited=False)
_last_step = ContextVar("step", default=_STARTING)


def announce(text: str, limited: bool = False) -> None:
    _last_step.set(step := Step(text, limited))
    if listener := _listener.get():
        listener(step)


def last_step() -> Step:
    return _last_step.get()


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Start each step of the block with the name of what it is done for."""
    outer = _listener.get()
    with listening(lambda step: outer(step._replace(text=f"{subject}: {step.text}")) if outer else None):
        yield
