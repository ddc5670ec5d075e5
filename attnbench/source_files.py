"""Finding and hashing all the code that a user's file runs."""

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from importlib import metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_C_SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp"}
_CODE_SUFFIXES = {".py", ".so", ".dylib", ".ptx", ".cubin", *_C_SUFFIXES}
_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def files_digest(files: Iterable[Path], python_only: bool = False) -> str:
    """These files, the local code that they import, include or name, and the versions of the libraries they import."""
    pending, seen, facts = list(files), set(), set()
    while pending:
        if (file := pending.pop().resolve()) in seen or not file.is_file() or (python_only and file.suffix != ".py"):
            continue
        seen.add(file)
        content = file.read_bytes()
        facts.add(hashlib.sha256(content).hexdigest())
        if file.suffix in _C_SUFFIXES:
            pending += (file.parent / name.decode() for name in _INCLUDE.findall(content))
        elif file.suffix == ".py":
            for used in _uses(file, content):
                if isinstance(used, Path):
                    pending.append(used)
                else:
                    facts.add(used)
    return digest_of_facts(sorted(facts))


def _uses(file: Path, content: bytes) -> Iterator[Path | str]:
    for node in _references(content):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _imported(alias.name.partition(".")[0], file.parent)
        elif isinstance(node, ast.ImportFrom) and node.level:
            yield from code_in(file.parents[node.level - 1])
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from _imported(node.module.partition(".")[0], file.parent)
        elif isinstance(node, ast.Constant):
            yield from (file.parent / str(node.value), Path(str(node.value)))


@lru_cache(maxsize=256)
def _references(content: bytes) -> list[ast.AST]:
    try:
        nodes = ast.walk(ast.parse(content))
    except SyntaxError:
        return []  # a file that Python cannot run uses nothing
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) or _names_code(node)]


def _names_code(node: ast.AST) -> bool:
    """Whether this may be the path of a library for ctypes, or of a source to compile."""
    text = node.value if isinstance(node, ast.Constant) else None
    return isinstance(text, str) and len(text) < 200 and Path(text).suffix in _CODE_SUFFIXES


def _imported(name: str, beside: Path) -> Iterator[Path | str]:
    """A library stands as its version. A package that is being worked on changes without one, so its files count."""
    if name in sys.stdlib_module_names or name in ("attnbench", "__main__"):
        return
    if (spec := PathFinder.find_spec(name, [str(beside)]) or find_spec(name)) is None:
        return
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    if any({"site-packages", "dist-packages"} & set(place.parts) for place in places):
        yield f"{name} {library_version(name)}"
    else:
        for place in places:
            yield from code_in(place) if spec.submodule_search_locations else [place]


def code_in(folder: Path, pattern: str = "**/*") -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if file.suffix in _CODE_SUFFIXES)


@cache
def library_version(name: str) -> str | None:
    """Of a distribution or a module, from the packages' metadata, since importing them takes seconds."""
    if not (found := list(metadata.distributions(name=name))) and find_spec(name):
        found = [metadata.distribution(owner) for owner in metadata.packages_distributions().get(name, [])]
    return found[0].version if found else None


def file_hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def digest_of_facts(facts: list[str]) -> str:
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()[:16]
