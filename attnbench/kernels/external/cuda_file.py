"""A CUDA kernel over CSR in a .cu file as a kernel."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.kernels.cuda.runtime import Gpu, current_gpu, why_no_gpu
from attnbench.kernels.external.directives import Directives
from attnbench.kernels.external.pieces import folded_groups
from attnbench.kernels.external.staging import Staging
from attnbench.kernels.protocol import Kernel, Plan, Prepared
from attnbench.kernels.tuning import whole_numbers
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import DTYPES
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.source_files import files_digest
from attnbench.stages import stage

_PARAMETERS = (
    "const long long* indptr, const int* indices, const T* q, const T* k, const T* v, T* out, "
    "int heads, int group, int m, int n, int d, int dv, double scale, double out_scale"
)
_EXTRAS_HEADER = Path(__file__).with_name("attnbench_extras.h")
# A launch copies its arguments blindly, so another signature would compute nonsense. The compiler can refuse it.
_SIGNATURE_CHECK = """
#line 1 "attnbench's signature check"
namespace attnbench_check {{
template <class F> struct Element {{ static const int bytes = 0; }};
template <class T> struct Element<void({parameters})> {{ static const int bytes = sizeof(T); }};
static_assert(Element<decltype({function})>::bytes == {itemsize},
              "the kernel must be {function}({parameters}), with a T of {itemsize} bytes");
}}
"""


class CudaFileKernel(Kernel):
    backend = "gpu"
    summary = "a CUDA kernel over CSR"
    libraries = ("cupy",)

    def __init__(self, name: str, path: Path) -> None:
        self.name, self._path = name, path
        self._text = path.read_text(encoding="utf-8-sig", errors="replace")
        self._directives = Directives(name, self._text)
        self.tunables = tuple(self._directives.tunables)
        self.dtypes, self.features = self._directives.dtypes, (*self._directives.features, "item_masks")

    def source_digest(self) -> str:
        return files_digest([self._path, Path(__file__), _EXTRAS_HEADER])

    def unavailable(self) -> str | None:
        return why_no_gpu()

    def unsupported(self, problem: Problem) -> str | None:
        for mask in problem.distinct_masks:
            names = self._names(problem, mask, problem.batch * problem.heads) | self._directives.tunables
            if not self._directives.evaluate("require", names):
                return f"it requires {self._directives.texts['require']}"
        return None

    def source(self, problem: Problem, tuning: dict[str, int]) -> str:
        types = {name: int(name == problem.dtype.name) for name in DTYPES}
        macros = types | {"d": problem.d, "dv": problem.dv} | self._feature_flags(problem) | tuning
        takes_extras = bool(self._directives.features)
        check = _SIGNATURE_CHECK.format(
            function=_function_name(problem),
            parameters=f"{_PARAMETERS}, const attnbench_extras* extras" if takes_extras else _PARAMETERS,
            itemsize=problem.dtype.stored.itemsize,
        )
        return "\n".join(
            [
                f"// {files_digest([self._path])}",  # CuPy's disk cache would not notice a change in a header
                *(f"#define ATTNBENCH_{name.upper()} {value}" for name, value in macros.items()),
                _EXTRAS_HEADER.read_text(),
                f"#line 1 {json.dumps(self._path.name)}",
                self._text,
                check,
            ]
        )

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        gpu = current_gpu()
        tuning = self._directives.tunables | whole_numbers(tuning, least=0)
        try:
            function = gpu.compile(self.source(problem, tuning), _function_name(problem), (f"-I{self._path.parent}",))
        except Exception as error:  # CuPy's CompileException derives from nothing narrower
            raise InputError(f"{self.name} does not compile: {error}") from error
        with stage("plan"):
            groups = [(folded, _uploaded_csr(gpu, folded.mask)) for folded in folded_groups(problem, gpu.upload)]

        def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
            array = gpu.empty(shape, dtype, "a contiguous copy")
            array.view(np.uint8).fill(0xFF)
            return array

        def bind(tensors: Tensors) -> Prepared:
            staging = Staging(problem, tensors, lambda array: array.flags.c_contiguous, allocate, gpu.address)
            launches: list[Callable[[], None]] = []
            for folded, csr in groups:
                edge_bias = staging.edge_bias(folded.edge_entries)
                for heads in folded.slices(problem):
                    arguments = [*csr, *_arguments(problem, heads.of(staging.tensors))]
                    if self._directives.features:
                        extras = staging.extras(np.r_[heads.items], np.r_[heads.heads], edge_bias)
                        arguments.append(gpu.upload(extras.view(np.uint8), "the heads' extras"))
                    names = self._names(problem, folded.mask, heads.size) | tuning
                    grid, block, shared = self._directives.launch_shape(names, problem.backward)
                    launches.append(gpu.bind(function, grid, block, arguments, shared))
            detail = "copies for the layout" if staging.copied else ""
            return Prepared(staging.around(launches), detail, capturable=not staging.may_allocate)

        return bind

    def _feature_flags(self, problem: Problem) -> dict[str, int]:
        return {feature: int(feature in problem.features) for feature in self._directives.features}

    def _names(self, problem: Problem, mask: Mask, heads: int) -> dict[str, int]:
        """What the directives' expressions can use, the tunables aside."""
        shape = {name: getattr(problem, name) for name in ("m", "n", "d", "dv")}
        entries = {"nnz": mask.nnz, "longest_row": int(mask.degrees.max())}
        return (
            shape | entries | {"heads": heads, "itemsize": problem.dtype.stored.itemsize} | self._feature_flags(problem)
        )


def _function_name(problem: Problem) -> str:
    return "attention_backward" if problem.backward else "attention"


def _uploaded_csr(gpu: Gpu, mask: Mask) -> list[Any]:
    return mask.cached(("csr", gpu), lambda: [gpu.upload(array, "the mask's CSR") for array in mask.csr()])


def _arguments(problem: Problem, tensors: Tensors) -> list[Any]:
    """The parameters from q to out_scale."""
    q, k, v, out, steps = tensors
    sizes = q.shape[0] * q.shape[1], q.shape[1] // k.shape[1], problem.m, problem.n, problem.d, problem.dv
    scales = problem.scale * steps.q * steps.k, steps.v / steps.out
    return [q, k, v, out, *map(np.int32, sizes), *map(np.float64, scales)]
