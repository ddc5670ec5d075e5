"""Loading the user's own Python, named as `file.py:object`."""

import sys
import traceback
from difflib import get_close_matches
from importlib.machinery import EXTENSION_SUFFIXES, SOURCE_SUFFIXES, ExtensionFileLoader, FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from attnbench.errors import InputError
from attnbench.source_files import digest_of_facts, files_digest


def load_object(path: str | Path, name: str) -> Any:
    """Raises FileNotFoundError, or InputError with the real error where the file fails to load or lacks the name."""
    module = load_module(path)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        guesses = get_close_matches(name, list(vars(module)), 1)
        hint = f"; did you mean {guesses[0]}?" if guesses else f"; it defines {', '.join(own)}" if own else ""
        raise InputError(f"{path} has nothing named {name!r}{hint}")
    return getattr(module, name)


class _SourceLoader(SourceFileLoader):
    """Python's bytecode cache misses an edit that keeps a file's size and second, so it is not used."""

    def get_code(self, fullname: str) -> CodeType:
        if self.is_package(fullname):
            _import_from_source(str(Path(self.path).parent))
        return self.source_to_code(self.get_data(self.path), self.path)


def _import_from_source(folder: str) -> None:
    loaders = (ExtensionFileLoader, EXTENSION_SUFFIXES), (_SourceLoader, SOURCE_SUFFIXES)
    sys.path_importer_cache[folder] = FileFinder(folder, *loaders)


class _Folder:
    """The modules that files in one folder have imported from beside them.

    Only one folder's are in `sys.modules` at a time, since two folders may each have a `util.py`.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._modules = path, dict[str, ModuleType]()
        self.digests: dict[Path, str] = {}  # of each file that was loaded, with all that it imports

    def enter(self) -> None:
        self._others = set(sys.modules)
        sys.modules.update(self._modules)
        _import_from_source(str(self._path))
        sys.path.append(str(self._path))  # last, so that a user's numpy.py or select.py hides nothing

    def leave(self) -> None:
        added = sys.modules.keys() - self._others
        own = {name for name in added if "." not in name and self._holds(sys.modules[name])}
        self._modules = {name: sys.modules.pop(name) for name in added if name.partition(".")[0] in own}
        if str(self._path) in sys.path:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(str(self._path))]

    def _holds(self, module: ModuleType) -> bool:
        """Not the user's own file, whose name is unique, and which has no spec."""
        spec = getattr(module, "__spec__", None)
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        return any(Path(place).parent == self._path for place in places or ())


_folders: dict[Path, _Folder] = {}  # the last is the one that is entered


def load_module(path: str | Path) -> ModuleType:
    """Run the file, once for each content that it and its imports have. It can import the files beside it."""
    file = Path(path).expanduser().resolve()
    if not file.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    _enter_folder_of(file, digest := files_digest([file], python_only=True))
    name = f"attnbench_user_{digest_of_facts([ascii(str(file)), digest])}"
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    try:
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {describe_error(error, file)}") from error
    return module


def _enter_folder_of(file: Path, digest: str) -> None:
    """After an edit, the folder starts afresh."""
    entered, folder = next(reversed(_folders.values()), None), _folders.pop(file.parent, None)
    if folder is None or any(files_digest([x], python_only=True) != old for x, old in folder.digests.items()):
        folder = _Folder(file.parent)
    if folder is not entered:
        if entered is not None:
            entered.leave()
        folder.enter()
    _folders[file.parent], folder.digests[file] = folder, digest


def describe_error(error: BaseException, file: str | Path) -> str:
    """The error's type and message, and the last line of the user's `file` that led to it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    place = f" ({Path(file).name}, line {frames[-1].lineno}: {frames[-1].line})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
