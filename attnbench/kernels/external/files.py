"""Which kernel specs name a file, and which file."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["python", "library", "cuda", "c source"]
_FORMS: dict[Kind, str] = {
    "python": r"(?P<path>.+\.py)(:(?P<member>\w+))?",
    "library": r"(?P<path>.+\.(so(\.\d+)*|dylib))",
    "cuda": r"(?P<path>.+\.cu)",
    "c source": r"(?P<path>.+\.(c|cc|cpp|cxx))",
}


class KernelFile(NamedTuple):
    kind: Kind
    path: Path  # which may not exist
    member: str | None = None  # the name after the colon in `mine.py:attention`

    def spec_from(self, folder: Path) -> str:
        """The spec of the same kernel, where a relative path starts from `folder`."""
        path = str(folder / self.path)
        return f"{path}:{self.member}" if self.member else path


def kernel_file(spec: str) -> KernelFile | None:
    """None for a kernel's name. Only the text decides: nothing is read or loaded."""
    for kind, form in _FORMS.items():
        if found := re.fullmatch(form, spec):
            return KernelFile(kind, Path(os.path.expanduser(found["path"])), found.groupdict().get("member"))
    return None
