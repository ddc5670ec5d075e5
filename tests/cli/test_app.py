import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from attnbench.cli import mask
from attnbench.cli.commands import app

COMMANDS = [
    *([command.callback.__name__] for command in app.registered_commands),
    *(["mask", command.callback.__name__] for command in mask.app.registered_commands),
]


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_help_has_two_examples_whose_options_exist_and_no_types(command):
    options, examples = CliRunner().invoke(app, [*command, "--help"]).output.split("Examples:")
    assert examples.count(f"attnbench {command[0]}") == 2
    assert set(re.findall(r" (--?[a-z-]+)", examples)) <= set(re.findall(r"--?[a-z-]+", options))
    assert not re.search(r"<\w\S*>|x[<>]=|[{}]", options)


def test_help_loads_nothing_heavy():
    code = "import sys, attnbench.cli.commands; print(*{'numpy', 'numba', 'scipy', 'pydantic'} & set(sys.modules))"
    assert python(code).stdout == "\n"


def test_an_option_that_takes_one_value_may_not_repeat():
    done = CliRunner().invoke(app, ["mask", "show", "dense:n=2", "--size", "2", "--size", "4"])
    assert (done.exit_code, "--size is given 2 times" in done.output) == (2, True)


def test_a_librarys_message_carries_no_control_character():
    done = python(r"import sys, attnbench.cli.app as a; sys.argv[1:] = ['kernels', '\a\udce9']; a.main()")
    assert (done.returncode, "\a" in done.stderr, r"\x07" in done.stderr) == (2, False, True)


def test_windows_is_told_to_use_wsl():
    windows = "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, resource=None)"
    done = python(f"{windows}; import attnbench.__main__")
    assert (done.returncode, "WSL" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sweep --mask a.mtx b.mtx", "put quotes around a glob"),
        ("sweep two.yaml", "several YAML documents"),
        ("run dense:n=2 --kv-heads 1,2", "write --kv-heads 1 --kv-heads 2"),
        ("run dense:n=2 --kernel-arg block-size=4", "letters, digits and underscores"),
        ("check --kernel auto --dtype fp32,fp16", "write --dtype fp32 --dtype fp16"),
        ("check --kernel auto --dtype int8 --mode backward", "int8 has no backward pass"),
        ("compare auto numpy-dense", "add --mask"),
        ("compare all auto --mask dense:n=2", "one kernel a side"),
        ("report .", "holds no .jsonl file"),
    ],
)
def test_a_likely_mistake_gets_its_remedy(command, tmp_path, monkeypatch, line, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.yaml").write_text("d: 8\n---\nd: 16\n")
    status, _, errors = command(*line.split())
    assert (status, words in errors) == (2, True), errors
