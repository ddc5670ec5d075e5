"""One entry of a config's `mask`, as the masks that it stands for."""

import glob
import os
import re
from itertools import product
from pathlib import Path

from attnbench.errors import InputError
from attnbench.masks.files import suitesparse
from attnbench.masks.patterns.parse import check_pattern
from attnbench.masks.text import names_file

_MASK_FILE = re.compile(r"(?i)\.(s?mtx(\.(gz|bz2|xz))?|tar\.gz|np[yz])$")
_LIST = re.compile(r"(?<==)\[([^\]]*)\]")


def expand_mask(text: str, folder: Path) -> list[str]:
    """Files keep the names that they have from `folder`, so results do not depend on where the command is run."""
    path = os.path.expanduser(text)
    if os.path.isdir(folder / path):
        return _files(os.path.join(glob.escape(path), "**"), folder, f"the folder {text} holds no mask file", True)
    if os.path.exists(folder / path):
        return [text]
    if re.fullmatch(r"\w+=[^/]*", text):
        raise InputError(f"{text!r} looks like the end of a pattern that YAML split at a comma: quote the pattern")
    if not names_file(text, folder):
        parts = [part.split(",") if index % 2 else [part] for index, part in enumerate(_LIST.split(text))]
        patterns = ["".join(piece.strip() for piece in choice) for choice in product(*parts)]
        for pattern in patterns:
            if not pattern.lower().startswith(suitesparse.PREFIX):
                check_pattern(pattern)
        return patterns
    if any(character in text for character in "*?["):
        return _files(path, folder, f"{text} matches no file", only_masks=text.endswith("*"))
    if text.endswith("/"):
        raise InputError(f"there is no folder {text} in {folder.resolve()}; --mask FOLDER names another")
    return [text]


def _files(pattern: str, folder: Path, complaint: str, only_masks: bool) -> list[str]:
    matches = [name for name in glob.glob(pattern, root_dir=folder, recursive=True) if not (folder / name).is_dir()]
    if not (names := sorted(name for name in matches if not only_masks or _MASK_FILE.search(name))):
        raise InputError(f"{complaint}; paths start from {folder.resolve()}, and ** matches folders at any depth")
    return names
