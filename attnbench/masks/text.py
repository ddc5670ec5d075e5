"""What a mask's text names. This is the one place that tells a file from a pattern."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from attnbench.masks.patterns.catalogue import PATTERNS
from attnbench.masks.patterns.parse import RULE, split_terms

_FILE_SUFFIX = re.compile(r"(?i)\.(s?mtx|gz|bz2|xz|tar|zip|np[yz]|txt|[tc]sv|el|edges)$")
_PATTERN_START = re.compile(r"\s*([A-Za-z_-]+)\s*(:|[+&]|$|[ ,(]\s*\w+\s*=)")


def names_file(text: str, folder: str | Path = "") -> bool:
    """Whether this is a path from `folder`, existing or not. The rest are patterns, perhaps misspelt, and downloads."""
    if os.path.exists(_path(text, folder)):
        return True
    if RULE.match(text):
        return False
    if _FILE_SUFFIX.search(text) or not (start := _PATTERN_START.match(text)):
        return True
    return not (start[2] or get_close_matches(start[1].lower(), PATTERNS, cutoff=0.8))


def files_of(text: str) -> list[str]:
    """The files that this mask is made from, existing or not: its own, or those of its rules."""
    if names_file(text):
        return [_path(text)]
    return [_path(rule[1]) for _, term in split_terms(text) if (rule := RULE.fullmatch(term))]


def relative_to(text: str, folder: Path) -> str:
    """The same mask, where the paths in `text` start from `folder`."""
    if names_file(text, folder):
        return _path(text, folder)
    terms = split_terms(text, folder)
    return "".join(operation + (_path(term, folder) if RULE.fullmatch(term) else term) for operation, term in terms)


def _path(text: str, folder: str | Path = "") -> str:
    return os.path.join(folder, os.path.expanduser(text))
