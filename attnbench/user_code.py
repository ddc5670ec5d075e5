"""Loading the user's own Python, named as `file.py:object`."""

import hashlib
import sys
import traceback
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from attnbench.errors import InputError


def load_object(path: str | Path, name: str) -> Any:
    """Raises FileNotFoundError, or InputError with the real error where the file fails to load or lacks the name."""
    module = load_module(path)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        guesses = get_close_matches(name, list(vars(module)), 1)
        hint = f"; did you mean {guesses[0]}?" if guesses else f"; it defines {', '.join(own)}" if own else ""
        raise InputError(f"{path} has nothing named {name!r}{hint}")
    return getattr(module, name)


def load_module(path: str | Path) -> ModuleType:
    """Run the file, once for each content that it has. It can import the files beside it."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    source = file.read_bytes()
    name = f"attnbench_user_{hashlib.sha256(bytes(file) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that a user's numpy.py or select.py hides nothing
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        # Not importlib: its bytecode cache misses an edit that keeps the file's size and second.
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {describe_error(error, file)}") from error
    return module


def describe_error(error: BaseException, file: str | Path) -> str:
    """The error's type and message, and the last line of the user's `file` that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    place = f" ({Path(file).name}, line {frames[-1].lineno}: {frames[-1].line})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
