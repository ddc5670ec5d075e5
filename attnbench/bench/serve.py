"""The worker's side: answer calls until the parent goes."""

import os
import pkgutil
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from attnbench.bench.worker import HEARTBEAT, WorkerError
from attnbench.errors import InputError
from attnbench.measure.progress import Step, listening

_LARGEST_POOLED = (32 << 20) - (64 << 10)


def as_failure(error: Exception) -> Exception:
    """Bad input as it is; all else as a crash, with the last line on its way that is neither a library's nor ours."""
    if isinstance(error, InputError | OSError | WorkerError):
        return error
    ours = str(Path(__file__).parents[1])
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith((ours, sys.prefix, sys.base_prefix, "<"))] or frames
    place = f"{Path(own[-1].filename).name}, line {own[-1].lineno}"
    return WorkerError("crashed", f"{type(error).__name__}: {error} ({place})")


def serve(pipe: Connection) -> None:
    last_step, last_time = None, 0.0

    def relay(step: Step) -> None:
        nonlocal last_step, last_time
        if step != last_step or time.monotonic() - last_time > HEARTBEAT:
            last_step, last_time = step, time.monotonic()
            pipe.send(step)

    with listening(relay):
        while True:
            try:
                function, arguments = pipe.recv()
            except EOFError:
                return
            last_step = None
            try:
                call = pkgutil.resolve_name(function) if isinstance(function, str) else function
                pipe.send((call(*arguments), None))
            except Exception as error:
                pipe.send((None, as_failure(error)))


def main() -> None:
    descriptor = int(sys.argv.pop())
    os.set_inheritable(descriptor, False)  # a child that held it open would hide this process's death
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background process may then always write to the terminal
    # glibc pools blocks up to the largest size freed so far. Start at its limit, or kernels that allocate would get
    # faster for running after others.
    bytes(_LARGEST_POOLED)
    serve(Connection(descriptor))


if __name__ == "__main__":
    main()
