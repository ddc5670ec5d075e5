"""The worker's side: answer calls to an Executor until the parent goes."""

import os
import signal
import sys
import time
from multiprocessing.connection import Connection

from attnbench.bench.executor import Executor
from attnbench.bench.messages import as_failure
from attnbench.bench.worker import HEARTBEAT
from attnbench.measure.progress import Step, listening

_LARGEST_POOLED = (32 << 20) - (64 << 10)


def serve(pipe: Connection, executor: Executor) -> None:
    last_step, last_time = None, 0.0

    def relay(step: Step) -> None:
        nonlocal last_step, last_time
        if step != last_step or time.monotonic() - last_time > HEARTBEAT:
            last_step, last_time = step, time.monotonic()
            pipe.send(step)

    with listening(relay):
        while True:
            try:
                method, arguments = pipe.recv()
            except EOFError:
                return
            last_step = None
            try:
                pipe.send((getattr(executor, method)(*arguments), None))
            except Exception as error:
                pipe.send((None, as_failure(error)))


def main() -> None:
    pipe, *shared_files = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(pipe, False)  # a child that held it open would hide this process's death
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # a background process may then always write to the terminal
    # glibc pools blocks up to the largest size freed so far. Start at its limit, or kernels that allocate would get
    # faster for running after others.
    bytes(_LARGEST_POOLED)
    serve(Connection(pipe), Executor(*shared_files))


if __name__ == "__main__":
    main()
