import os
import sys
from multiprocessing.connection import Connection

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from attnbench.cli.app import main
from attnbench.measure import timer

# Idle OpenBLAS threads spin for a tenth of a second after each product, which starves tests that run side by side.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

# Hypothesis also draws the numbers and strings that it finds in the modules imported so far. With that, the examples of
# a `derandomize=True` test change with the tests that ran before it, and with any edit to the package.
providers.is_local_module_file = lambda path: False

settings.register_profile("repeatable", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("repeatable")


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch):
    """Other work, or a thread that another test left behind, must not change what the harness does in this process."""
    monkeypatch.setattr(timer, "lost_share", lambda *_: 0)
    monkeypatch.setattr(timer, "used_more_than", lambda *_: False)


@pytest.fixture
def only_hangs_time_out(monkeypatch, tmp_path):
    """A step with a time limit runs out of time when a kernel writes the file `pids`, and never before."""
    poll, sign = Connection.poll, tmp_path / "pids"

    def poll_until_a_hang(pipe, timeout):
        while not poll(pipe, timeout and 0.02):
            if sign.exists() and not poll(pipe, 0):
                sign.unlink()
                return False
        return True

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Connection, "poll", poll_until_a_hang)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs attnbench here, and gives its exit status, stdout and stderr."""
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["attnbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
