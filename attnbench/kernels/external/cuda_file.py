"""A CUDA kernel over CSR in a .cu file as a kernel."""

import json
import math
from collections.abc import Callable
from functools import partial
from operator import setitem
from pathlib import Path
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.kernels.cuda.runtime import Gpu, current_gpu, why_no_gpu
from attnbench.kernels.digest import files_digest
from attnbench.kernels.external.directives import Directives
from attnbench.kernels.external.shares import pieces_of
from attnbench.kernels.protocol import Kernel, Prepared
from attnbench.kernels.tuning import whole_numbers
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_PARAMETERS = (
    "const long long* indptr, const int* indices, const T* q, const T* k, const T* v, T* out, "
    "int heads, int group, int m, int n, int d, int dv, double scale, double out_scale"
)
# A launch copies its arguments blindly, so another signature would compute nonsense. The compiler can refuse it.
_SIGNATURE_CHECK = """
#line 1 "attnbench's signature check"
namespace attnbench_check {{
template <class F> struct Element {{ static const int bytes = 0; }};
template <class T> struct Element<void({parameters})> {{ static const int bytes = sizeof(T); }};
static_assert(Element<decltype(attention)>::bytes == {itemsize},
              "the kernel must be attention({parameters}), with a T of {itemsize} bytes");
}}
"""


class CudaFileKernel(Kernel):
    backend = "gpu"
    summary = "a CUDA kernel over CSR"

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path = name, path
        self._text = path.read_text(encoding="utf-8-sig", errors="replace")
        self._directives = Directives(name, self._text)
        self.tunables = tuple(self._directives.tunables)

    def source_digest(self) -> str:
        return files_digest([self._path, Path(__file__)])

    def unavailable(self) -> str | None:
        return why_no_gpu()

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype.name not in self._directives.dtypes:
            return f"it takes only {', '.join(self._directives.dtypes)}; use --dtype"
        for mask in problem.distinct_masks:
            names = _sizes(problem, mask, problem.batch * problem.heads) | self._directives.tunables
            if not self._directives.evaluate("require", names):
                return f"it requires {self._directives.texts['require']}"
        return None

    def source(self, problem: Problem, tuning: dict[str, int]) -> str:
        macros = (
            {name: int(name == problem.dtype.name) for name in DTYPES} | {"d": problem.d, "dv": problem.dv} | tuning
        )
        return "\n".join(
            [
                f"// {files_digest([self._path])}",  # CuPy's disk cache would not notice a change in a header
                *(f"#define ATTNBENCH_{name.upper()} {value}" for name, value in macros.items()),
                f"#line 1 {json.dumps(self._path.name)}",
                self._text,
                _SIGNATURE_CHECK.format(parameters=_PARAMETERS, itemsize=problem.dtype.stored.itemsize),
            ]
        )

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        gpu = current_gpu()
        tuning = self._directives.tunables | whole_numbers(tuning, least=0)
        try:
            function = gpu.compile(self.source(problem, tuning), "attention", (f"-I{self._path.parent}",))
        except Exception as error:  # CuPy's CompileException derives from nothing narrower
            raise InputError(f"{self.name} does not compile: {error}") from error

        staged = [x if x.flags.c_contiguous else gpu.empty(x.shape, x.dtype, "a contiguous copy") for x in tensors[:4]]
        copies = [(copy, x) for copy, x in zip(staged[:3], tensors, strict=False) if copy is not x]
        steps: list[Callable[[], None]] = [partial(setitem, copy, Ellipsis, x) for copy, x in copies]
        with stage("plan"):
            for piece, mask in pieces_of(problem, Tensors(staged[0], staged[1], staged[2], staged[3], tensors.scales)):
                steps.append(self._launch(gpu, function, problem, piece, mask, tuning))
        if staged[3] is not tensors.out:
            staged[3].view(np.uint8).fill(0xFF)  # NaN, so that an output left unwritten still shows
            steps.append(partial(setitem, tensors.out, Ellipsis, staged[3]))

        def call() -> Any:
            for step in steps:
                step()
            return tensors.out

        return Prepared(call, "copies for the layout" if copies else "", capturable=True)

    def _launch(
        self, gpu: Gpu, function: Any, problem: Problem, piece: Tensors, mask: Mask, tuning: dict[str, int]
    ) -> Callable[[], None]:
        heads, steps = math.prod(piece.q.shape[:2]), piece.scales
        names = _sizes(problem, mask, heads) | tuning
        grid, block = (self._directives.sizes(key, names) for key in ("grid", "block"))
        csr = mask.cached(("csr", gpu), lambda: [gpu.upload(array, "the mask's CSR") for array in mask.csr()])
        sizes = heads, piece.q.shape[1] // piece.k.shape[1], problem.m, problem.n, problem.d, problem.dv
        scales = problem.scale * steps.q * steps.k, steps.v / steps.out
        arguments = [*csr, *piece[:4], *map(np.int32, sizes), *map(np.float64, scales)]
        return gpu.bind(function, grid, block, arguments, self._directives.sizes("shared", names, least=0)[0])


def _sizes(problem: Problem, mask: Mask, heads: int) -> dict[str, int]:
    shape = {name: getattr(problem, name) for name in ("m", "n", "d", "dv")}
    entries = {"nnz": mask.nnz, "longest_row": int(mask.degrees.max())}
    return shape | entries | {"heads": heads, "itemsize": problem.dtype.stored.itemsize}
