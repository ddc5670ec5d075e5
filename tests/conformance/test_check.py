import shlex
import subprocess
import sys
from pathlib import Path

from attnbench.conformance import ALL_CASES

BROKEN = Path(__file__).with_name("broken.py")


def check(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "attnbench", "check", "--mode", "forward", *arguments], capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


def test_a_failure_comes_with_its_row_and_a_command_that_repeats_it():
    kernel = f"{BROKEN}:divides_empty_rows"
    status, out, _ = check("--kernel", kernel, "--dtype", "fp32", "--case", "causal-*", "--seed", "3")
    summary, *failure = out.splitlines()
    assert (status, summary) == (1, "fp32: 1 passed, 1 failed")
    assert "FAILED causal-5x2" in failure[0]
    assert "row 0 of head 0, batch item 0 holds NaN" in failure[1]
    assert check(*shlex.split(failure[2])[2:])[:2] == (1, "\n".join(["fp32: 1 failed", *failure, ""]))


def test_a_crash_a_hang_and_an_exception_cost_one_case_each(command, only_hangs_time_out):
    cases = [f"--case={name}" for name in ("length-9", "causal-?x?", "scale")]
    status, out, _ = command("check", "--kernel", f"{BROKEN}:misbehaves", "--dtype=fp32", "--mode=forward", *cases)
    assert (status, out.splitlines()[0]) == (1, "fp32: 1 passed, 3 failed")
    for words in ("SIGABRT", "timeout: still running", "IndexError: [red]five keys"):
        assert words in out


def test_what_is_unsupported_is_listed_and_not_failed():
    status, out, _ = check("--kernel", "numpy-dense", "--case", "length-1")
    assert status == 0
    assert "bf16: 1 passed\nunsupported int8: it takes only" in out
    assert check("--kernel", "numpy-dense", "--case", "length-1", "--dtype", "int8")[0] == 2


def test_types_and_features_that_a_kernel_never_claimed_take_a_line_each():
    kernel = f"{BROKEN.parents[2]}/examples/full_protocol.py:SparseKernel"
    _, out, _ = check("--kernel", kernel, "--mode", "backward", "--case=length-1", "--case=bias", "--case=softcap")
    assert [line.split(":")[0].removeprefix("unsupported ") for line in out.splitlines()] == [
        *("fp64", "fp32"),
        *("bias, softcap", "fp16, bf16, int8", "fp64 backward, fp32 backward"),
    ]


def test_bad_input_and_the_list():
    for arguments, words in [(["--case", "lenght-9"], "did you mean length-9"), ([], "no such kernel file")]:
        status, _, errors = check("--kernel", "absent.py:f", *arguments)
        assert (status, words in errors, "Traceback" in errors) == (2, True, False)
    assert [line.split()[0] for line in check("--list")[1].splitlines()] == list(ALL_CASES)
