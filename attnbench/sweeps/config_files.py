"""One entry of `mask` or `inputs`, as the files or patterns that it stands for.

Files keep the names that they have from the config's folder, so results do not depend on where the command is run.
"""

import glob
import math
import os
import re
from itertools import product
from pathlib import Path

from attnbench.errors import InputError
from attnbench.masks.files import suitesparse
from attnbench.masks.patterns.parse import check_pattern
from attnbench.masks.text import names_file
from attnbench.problem.case import DISTRIBUTIONS, NO_INPUTS_FILE

# What a folder is searched for. A plain .txt or .csv in one is more often a list or a README than a graph.
MASK_FILE = re.compile(r"(?i)\.((s?mtx|el|edges)(\.(gz|bz2|xz))?|t(ar|xt)\.gz|zip|np[yz])$")
_INPUTS_FILE = re.compile(r"(?i)\.npz$")
_LIST = re.compile(r"(?<==)\[([^\[\]]*)\]")


def count_patterns(text: str) -> int:
    """How many patterns the lists in this text make."""
    return math.prod(listed.count(",") + 1 for listed in _LIST.findall(text))


def expand_mask(text: str, folder: Path) -> list[str]:
    if names_file(text, folder):
        return _files(text, folder, "mask", MASK_FILE)
    parts = [part.split(",") if index % 2 else [part] for index, part in enumerate(_LIST.split(text))]
    patterns = ["".join(piece.strip() for piece in choice) for choice in product(*parts)]
    for pattern in patterns:
        if not pattern.lower().startswith(suitesparse.PREFIX):
            check_pattern(pattern)
    return patterns


def expand_inputs(text: str, folder: Path) -> list[str]:
    if text in DISTRIBUTIONS:
        return [text]
    names = _files(text, folder, "inputs", _INPUTS_FILE)
    if not os.path.exists(folder / os.path.expanduser(names[0])):
        raise InputError(f"{text}: {NO_INPUTS_FILE}")
    return names


def _files(text: str, folder: Path, option: str, wanted: re.Pattern[str]) -> list[str]:
    """The files of a folder or a glob. Any other path stands for itself, existing or not."""
    path = os.path.expanduser(text)
    if text and os.path.isdir(folder / path):
        pattern, complaint = os.path.join(glob.escape(path), "**"), f"the folder {text} holds no {option} file"
    elif any(character in text for character in "*?[") and not os.path.exists(folder / path):
        pattern, complaint = path, f"{text} matches no file"
    elif text.endswith("/"):
        raise InputError(f"there is no folder {text} in {folder.resolve()}; --{option} FOLDER names another")
    else:
        return [text]
    matches = [name for name in glob.glob(pattern, root_dir=folder, recursive=True) if not (folder / name).is_dir()]
    if not (names := sorted(name for name in matches if not pattern.endswith("*") or wanted.search(name))):
        raise InputError(f"{complaint}; paths start from {folder.resolve()}, and ** matches folders at any depth")
    return names
