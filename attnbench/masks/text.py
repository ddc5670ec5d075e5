"""What a mask's text names. This is the one place that tells a file from a pattern."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from attnbench.masks.files import edge_list
from attnbench.masks.patterns.catalogue import PATTERNS
from attnbench.masks.patterns.parse import RULE, split_terms

_SUFFIXES = (".mtx", ".smtx", ".npy", ".npz", ".gz", ".bz2", ".xz", ".tar", ".zip", *edge_list.SUFFIXES)
_SIZED_FILE = re.compile(r"(.+):n=([0-9]{1,18})")
_PATTERN_START = re.compile(r"\s*([A-Za-z_-]+)\s*(:|[+&]|$|[ ,(]\s*\w+\s*=)")


def names_file(text: str, folder: str | Path = "") -> bool:
    """Whether this is a path from `folder`, existing or not. The rest are patterns, perhaps misspelt, and downloads."""
    if os.path.exists(_path(text, folder)):
        return True
    if RULE.match(text):
        return False
    if path_and_size(text)[0].lower().endswith(_SUFFIXES) or not (start := _PATTERN_START.match(text)):
        return True
    return not (start[2] or get_close_matches(start[1].lower(), PATTERNS, cutoff=0.8))


def path_and_size(text: str) -> tuple[str, int | None]:
    """Of text that names a file. An edge list's number of nodes may follow its name, as in `graph.txt:n=1000`."""
    sized = _SIZED_FILE.fullmatch(path := _path(text))
    return (sized[1], int(sized[2])) if sized and sized[1].lower().endswith(_SUFFIXES) else (path, None)


def files_of(text: str) -> list[str]:
    """The files that this mask is made from, existing or not: its own, or those of its rules."""
    if names_file(text):
        return [path_and_size(text)[0]]
    return [_path(rule[1]) for _, term in split_terms(text) if (rule := RULE.fullmatch(term))]


def relative_to(text: str, folder: Path) -> str:
    """The same mask, where the paths in `text` start from `folder`."""
    if names_file(text, folder):
        return _path(text, folder)
    terms = split_terms(text, folder)
    return "".join(operation + (_path(term, folder) if RULE.fullmatch(term) else term) for operation, term in terms)


def _path(text: str, folder: str | Path = "") -> str:
    return os.path.join(folder, os.path.expanduser(text))
