"""A plain Python function of `(q, k, v, mask)` as a kernel."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from attnbench.errors import InputError
from attnbench.kernels.digest import files_digest
from attnbench.kernels.external.shares import pieces_of
from attnbench.kernels.protocol import Kernel, Prepared
from attnbench.masks.mask import Mask
from attnbench.problem.dtypes import DTYPES, INT8
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.stages import stage

_OFFERED = ("scale", "scales", "threads", "out")  # passed to a function that has a parameter of that name


class FunctionKernel(Kernel):
    """The function may carry the attributes `backend` ("cpu" or "gpu") and `dtypes` (names of the types it takes)."""

    def __init__(self, name: str, function: Callable[..., Any], file: Path) -> None:
        self.name, self._function, self._file = name, function, file
        self.summary = (inspect.getdoc(function) or "a Python function").splitlines()[0]
        self.backend = getattr(function, "backend", "cpu")
        signature = inspect.signature(function)
        by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        extras = [extra.name for extra in list(signature.parameters.values())[4:] if extra.kind in by_keyword]
        self._wanted = [extra for extra in extras if extra in _OFFERED]
        self.tunables = tuple(extra for extra in extras if extra not in _OFFERED)
        try:
            signature.bind("q", "k", "v", "mask", **dict.fromkeys(self._wanted))
        except TypeError as error:
            raise InputError(f"{name} must be callable as f(q, k, v, mask), but it takes {signature}") from error
        dtypes = getattr(function, "dtypes", DTYPES)
        self._dtypes = [dtypes] if isinstance(dtypes, str) else list(dtypes)
        if unknown := [dtype for dtype in self._dtypes if dtype not in DTYPES]:
            raise InputError(f"{name}: dtypes holds {unknown[0]!r}; the types are {', '.join(DTYPES)}")

    def source_digest(self) -> str:
        return files_digest([self._file, Path(__file__)])

    def unsupported(self, problem: Problem) -> str | None:
        if problem.dtype.name not in self._dtypes:
            return f"it takes only {', '.join(self._dtypes)}; use --dtype"
        if problem.dtype == INT8 and "scales" not in self._wanted:
            return "int8 needs a `scales` parameter in the function"
        if "scale" not in self._wanted and not math.isclose(problem.scale, problem.d**-0.5, rel_tol=1e-14):
            return "a scale other than 1/sqrt(d) needs a `scale` parameter in the function"
        return None

    def prepare(self, problem: Problem, tensors: Tensors, **tuning: Any) -> Prepared:
        with stage("plan"):
            pieces = list(pieces_of(problem, tensors))
        steps = [self._bound(problem, piece, mask, tuning) for piece, mask in pieces]
        if len(steps) == 1:
            return Prepared(steps[0])

        def call() -> Any:
            for step, (piece, _) in zip(steps, pieces, strict=True):
                if (result := step()) is not piece.out:
                    piece.out[...] = result
            return tensors.out

        return Prepared(call, f"{len(steps)} calls, one for each mask")

    def _bound(self, problem: Problem, tensors: Tensors, mask: Mask, tuning: dict[str, Any]) -> Callable[[], Any]:
        q, k, v, out, scales = tensors
        offered = dict(zip(_OFFERED, (problem.scale, scales, problem.threads, out), strict=True))
        keywords = {name: offered[name] for name in self._wanted} | tuning

        def step() -> Any:
            result = self._function(q, k, v, mask, **keywords)
            return out if result is None and "out" in keywords else self._like(out, result)

        return step

    def _like(self, out: Any, result: Any) -> Any:
        """The result as an array of the output's kind and type. A conversion is part of the timed call."""
        if (shape := getattr(result, "shape", None)) is None or tuple(shape) != out.shape:
            got = type(result).__name__ if shape is None else f"shape {tuple(shape)}"
            raise TypeError(f"{self.name} returned {got}, not an array of (batch, heads, m, dv) = {out.shape}")
        if not isinstance(result, type(out)):
            result = np.asarray(result, like=out)
        return result.astype(out.dtype, copy=False)
