"""What a C library says about itself. Run as a script, this prints it, so it imports only the standard library."""

import ctypes
import json
import os
import sys
from typing import Any


def read_exports(library: ctypes.CDLL) -> dict[str, Any]:
    def text(name: str) -> str:
        if (function := getattr(library, name, None)) is None:
            return ""
        function.restype = ctypes.c_char_p
        return (function() or b"").decode(errors="replace")

    return {
        "dtypes": library.attnbench_dtypes() if hasattr(library, "attnbench_dtypes") else None,
        "features": text("attnbench_features"),
        "tunables": text("attnbench_tunables"),
    }


if __name__ == "__main__":
    print(f"\n{json.dumps(read_exports(ctypes.CDLL(sys.argv[1])))}", flush=True)
    os._exit(0)  # so that nothing which the library prints comes after that line
