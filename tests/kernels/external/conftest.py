import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from attnbench import Mask, Problem, Tensors
from attnbench.problem.dtypes import DTYPES


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    """Compiles C text, or a C file, as the manual says to."""
    if not shutil.which("cc"):
        pytest.skip("no C compiler")
    include = subprocess.check_output([sys.executable, "-m", "attnbench.kernels.external"], text=True).strip()

    def build(source, *flags):
        folder = tmp_path_factory.mktemp("library")
        if not isinstance(source, Path):
            (folder / "mine.c").write_text(source)
            source = folder / "mine.c"
        openmp = ["-fopenmp"] if sys.platform == "linux" else []
        command = ["cc", "-O2", *openmp, "-shared", "-fPIC", "-I", include, *flags, source, "-o", folder / "libmine.so"]
        subprocess.run([*command, "-lm"], check=True)
        return str(folder / "libmine.so")

    return build


@pytest.fixture
def small_case():
    """A causal 5 x 7 problem on 2 x 4 heads, and tensors for it."""

    def make(dtype="fp32", d=3, scale=None, threads=1, key_padding=None, masks=None):
        masks = masks or (Mask.from_dense(np.tri(5, 7, 2, dtype=bool)),)
        problem = Problem(masks, 2, 4, 2, d, d, DTYPES[dtype], scale or d**-0.5, threads, key_padding)
        rng, shapes = np.random.default_rng(0), ((4, 5), (2, 7), (2, 7), (4, 5))
        return problem, Tensors(*(rng.standard_normal((2, *shape, d)).astype(problem.dtype.stored) for shape in shapes))

    return make
