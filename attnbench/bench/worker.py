"""A process in which kernels run, so that a crash or a hang costs one result and no more."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from typing import TYPE_CHECKING, Any, cast

from attnbench.affinity import allowed_cpus
from attnbench.bench.messages import WorkerError
from attnbench.cores import thread_environment
from attnbench.measure.progress import Step, announce

if TYPE_CHECKING:
    from attnbench.bench.executor import Executor

HEARTBEAT = 0.1  # seconds: the worker repeats a step no more often than this
_SHORT_SPIN = {"OPENBLAS_THREAD_TIMEOUT": "24"}  # idle for 2^24 cycles, a few milliseconds, and not a tenth of a second
_SIGNAL_HINTS = {signal.SIGKILL.value: ", most likely for using too much memory"}


class _Proxy:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


class Worker:
    """Starts on the first call, and again after it was closed or died. Its libraries load with `threads` set."""

    def __init__(self, threads: int, shared_files: Sequence[int], withheld: Collection[str]) -> None:
        """`withheld` names variables of this process's environment that the worker must not see."""
        self._environment = {name: value for name, value in os.environ.items() if name not in withheld}
        self.threads, self.timeout, self._shared_files = threads, math.inf, shared_files
        self._process: subprocess.Popen[bytes] | None = None
        # Typed as the real thing, so that mypy checks every call that crosses to the worker.
        self.executor = cast("Executor", _Proxy(self._call))

    @property
    def running(self) -> bool:
        return self._process is not None

    def _call(self, method: str, *arguments: Any) -> Any:
        """Run a method of the worker's Executor, and return its result.

        The timeout runs from each `announce(text, limited=True)` there to the next announcement. InputError and
        OSError are raised again here; all else is a WorkerError.
        """
        step = Step("starting", limited=False)
        try:
            if self._process is None:
                self._start()
            self._pipe.send((method, arguments))
            while self._pipe.poll(min(self.timeout + HEARTBEAT, 1e6) if step.limited else None):
                if not isinstance(message := self._pipe.recv(), Step):
                    break
                announce(*(step := message))
            else:
                raise WorkerError("timeout", f"still {step.text} after {self.timeout:g} s; --timeout sets the limit")
        except (EOFError, ConnectionError):
            raise WorkerError("crashed", f"{_ending(self.close(grace=1))} while {step.text}") from None
        except BaseException:
            self.close()
            raise
        value, error = message
        if error is not None:
            raise error
        return value

    def _start(self) -> None:
        # The guard's input ends when this process does, even by kill -9, and it then kills the worker and all that the
        # worker started. A thread in the worker could not: a hung kernel may hold the interpreter's lock.
        self._guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0)
        self._pipe, far_end = Pipe()
        with far_end:
            descriptors = [far_end.fileno(), *self._shared_files]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "attnbench.bench.serve", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a kernel prints must not get among the results
                env=_SHORT_SPIN | self._environment | thread_environment(self.threads),
                pass_fds=descriptors,
                process_group=self._guard.pid,
            )
        if hasattr(os, "sched_setaffinity"):  # OpenMP may have pinned this thread, and the worker would inherit that
            os.sched_setaffinity(self._process.pid, allowed_cpus())

    def close(self, grace: float = 0) -> int | None:
        """End the worker and its children, and return its exit code."""
        if (process := self._process) is None:
            return None
        self._process, deadline = None, time.monotonic() + grace
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        process.kill()
        self._pipe.close()
        self._guard.communicate()
        return process.wait()


def _ending(code: int | None) -> str:
    if code is None or code >= 0:
        return f"the process exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"the process was killed by {name} ({signal.strsignal(-code)}){_SIGNAL_HINTS.get(-code, '')}"
