"""A plain Python function of `(q, k, v, mask)` as a kernel."""

import inspect
import math
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from attnbench.errors import InputError, naming
from attnbench.kernels.cuda.runtime import current_gpu
from attnbench.kernels.external.declarations import checked_dtypes, checked_features
from attnbench.kernels.external.pieces import FoldedGroup, folded_groups
from attnbench.kernels.plan.head_slices import summing_gradients
from attnbench.kernels.protocol import Kernel, Plan, Prepared
from attnbench.problem.dtypes import DTYPES, INT8
from attnbench.problem.problem import Problem
from attnbench.problem.tensors import Tensors
from attnbench.source_files import files_digest
from attnbench.stages import stage

_TERMS = ("bias", "edge_bias", "alibi", "softcap", "sinks")
_GRADIENTS = ("grad_q", "grad_k", "grad_v", "grad_bias", "grad_edge_bias", "grad_sinks")


class _Pass:
    """The user's function for one pass, and the keywords that it takes."""

    def __init__(
        self, function: Callable[..., Any], arrays: tuple[str, ...], offered: tuple[str, ...], declared: list[str]
    ) -> None:
        """It gets `arrays`, the mask, what it names of `offered`, and those of `declared` that a problem has."""
        self.function, self.arrays = function, arrays
        signature, positional = inspect.signature(function), (*arrays, "mask")
        by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        others = [x.name for x in list(signature.parameters.values())[len(positional) :] if x.kind in by_keyword]
        self.wanted = [name for name in others if name in offered]
        self.tunables = [name for name in others if name not in (*offered, *declared)]
        try:
            for keywords in (self.wanted, self.wanted + declared):
                signature.bind(*positional, **dict.fromkeys(keywords))
        except TypeError as error:
            parameters = ", ".join([*positional, *(f"{name}=None" for name in declared)])
            raise InputError(f"it must be callable as f({parameters}), but it takes {signature}") from error


class FunctionKernel(Kernel):
    """The function may carry the attributes `backend`, `dtypes`, `features` and `backward`."""

    def __init__(self, name: str, function: Callable[..., Any], file: Path) -> None:
        self.name, self._file = name, file
        self.summary = (inspect.getdoc(function) or "a Python function").splitlines()[0]
        self.backend = getattr(function, "backend", "cpu")
        with naming(name):
            self.dtypes = checked_dtypes(getattr(function, "dtypes", DTYPES))
            self.features = (*checked_features(getattr(function, "features", ())), "item_masks")
            terms = [term for term in _TERMS if term in self.features]
            declared = [*terms, "return_lse"] if "lse" in self.features else terms
            self._passes = {False: _Pass(function, ("q", "k", "v"), ("scale", "scales", "threads", "out"), declared)}
        if "backward" in self.features:
            if not callable(backward := getattr(function, "backward", None)):
                raise InputError(f'{name} declares "backward", so its attribute `backward` must be that function')
            declared = [*terms, "term_gradients"] if "term_gradients" in self.features else terms
            with naming(f"{name}.backward"):
                self._passes[True] = _Pass(
                    backward, ("grad", "q", "k", "v", "out", "lse"), ("scale", "threads"), declared
                )
        self.tunables = tuple(dict.fromkeys(name for one in self._passes.values() for name in one.tunables))

    def source_digest(self) -> str:
        return files_digest([self._file, Path(__file__)])

    def unsupported(self, problem: Problem) -> str | None:
        wanted = self._passes[problem.backward].wanted
        if problem.dtype == INT8 and "scales" not in wanted:
            return "int8 needs a `scales` parameter in the function"
        if "scale" not in wanted and not math.isclose(problem.scale, problem.d**-0.5, rel_tol=1e-14):
            return "a scale other than 1/sqrt(d) needs a `scale` parameter in the function"
        return None

    def plan(self, problem: Problem, **tuning: Any) -> Plan:
        xp = np if self.backend == "cpu" else current_gpu().xp
        with stage("plan"):
            pieces = [(heads, group) for group in folded_groups(problem, xp.asarray) for heads in group.slices(problem)]

        def bind(tensors: Tensors) -> Prepared:
            if len(pieces) == 1 and not problem.term_gradients:
                step = self._step(problem, tensors, pieces[0][1], tuning, xp)
                return Prepared(step if problem.backward or problem.lse else lambda: step()["out"])

            def forward() -> Any:
                for views, step in steps:
                    for name, result in step().items():
                        if result is not getattr(views, name):
                            getattr(views, name)[...] = result
                return tensors.out

            def backward() -> None:
                with summing_gradients(problem, tensors, xp) as summing:
                    for (heads, group), (views, step) in zip(pieces, steps, strict=True):
                        results, sums = step(), heads.of(summing)
                        views.grad_q[...] = results.pop("grad_q")
                        for name, result in results.items():
                            is_cut = name == "grad_edge_bias" and group.edge_entries is not None
                            getattr(sums, name)[..., group.edge_entries if is_cut else slice(None)] += result

            sliced = [(heads.of(tensors), group) for heads, group in pieces]
            steps = [(views, self._step(problem, views, group, tuning, xp)) for views, group in sliced]
            return Prepared(backward if problem.backward else forward, f"{len(steps)} calls, one for each mask")

        return bind

    def _step(
        self, problem: Problem, tensors: Tensors, group: FoldedGroup, tuning: dict[str, Any], xp: ModuleType
    ) -> Callable[[], dict[str, Any]]:
        """One call of the function, which gives its results by name, as arrays of the outputs' types."""
        user, entries = self._passes[problem.backward], group.edge_entries
        arrays = [getattr(tensors, name) for name in user.arrays]
        offered = {"scale": problem.scale, "scales": tensors.scales, "threads": problem.threads, "out": tensors.out}
        keywords = {name: offered[name] for name in user.wanted} | _feature_keywords(problem, tensors)
        keywords |= {name: value for name, value in tuning.items() if name in user.tunables}
        names = _GRADIENTS if problem.backward else ("out", "lse") if problem.lse else ("out",)
        outputs = {name: array for name in names if (array := getattr(tensors, name)) is not None}
        if entries is not None and "grad_edge_bias" in outputs:
            outputs["grad_edge_bias"] = tensors.grad_edge_bias[:, : len(entries)]  # for its shape

        def step() -> dict[str, Any]:
            kept = {} if entries is None else {"edge_bias": tensors.edge_bias.take(entries, axis=1)}
            returned = user.function(*arrays, group.mask, **keywords | kept)
            if len(names) > 1 and not isinstance(returned, tuple | list):
                raise TypeError(f"{self.name} returned {type(returned).__name__}, not ({', '.join(outputs)})")
            results = dict(zip(names, returned if len(names) > 1 else [returned], strict=False))
            if "out" in keywords and results.get("out") is None:
                results["out"] = tensors.out
            return {name: self._converted(results.get(name), name, like, xp) for name, like in outputs.items()}

        return step

    def _converted(self, result: Any, name: str, like: Any, xp: ModuleType) -> Any:
        """A conversion is part of the timed call."""
        array = _as_array(result, xp)
        if array is None or array.shape != like.shape:
            got = type(result).__name__ if array is None else f"shape {array.shape}"
            raise TypeError(f"{self.name} returned {got} for {name}, not an array of shape {like.shape}")
        return array.astype(like.dtype, copy=False)


def _feature_keywords(problem: Problem, tensors: Tensors) -> dict[str, Any]:
    """Named as `attnbench.attention` and `attention_backward` name them."""
    terms = tensors.bias, tensors.edge_bias, tensors.slopes, problem.softcap, tensors.sinks
    keywords = {name: value for name, value in zip(_TERMS, terms, strict=True) if getattr(problem, name)}
    if problem.lse and not problem.backward:
        keywords["return_lse"] = True
    if problem.term_gradients:
        keywords["term_gradients"] = problem.term_gradients
    return keywords


def _as_array(result: Any, xp: ModuleType) -> Any:
    """Any library's array as one of ours, and anything else as None."""
    if (torch := sys.modules.get("torch")) and torch.is_tensor(result):
        from attnbench.kernels.torch_arrays import as_array

        result = as_array(result.resolve_neg().to_dense())
    if any(hasattr(result, name) for name in ("__array__", "__array_interface__", "__cuda_array_interface__")):
        return xp.asarray(result)
    return xp.from_dlpack(result) if hasattr(result, "__dlpack__") else None
