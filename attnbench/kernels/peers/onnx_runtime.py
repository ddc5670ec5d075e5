"""ONNX Runtime's three CPU attention operators, each as a model of one node."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from attnbench.errors import UnsupportedError
from attnbench.kernels.peers.base import Call
from attnbench.kernels.peers.engine import Array, Engine, Masking, Operands, Operator
from attnbench.kernels.peers.usage_events import import_onnxruntime
from attnbench.memory import aligned_empty, require_memory
from attnbench.problem.dtypes import FP16
from attnbench.problem.problem import Problem

_FLOAT = np.dtype(np.float32)
_OPSETS = {"": 23, "com.microsoft": 1}
_Form = tuple[np.dtype[Any], tuple[int | None, ...]]  # an input's type and sizes; None leaves a size open


class OnnxRuntime(Engine):
    name = "onnxruntime"
    summary = "ONNX Runtime's Attention, MultiHeadAttention or GroupQueryAttention, whichever is fastest"
    extra, needs, libraries = "onnxruntime", ("onnxruntime", "onnx"), ("onnxruntime",)
    oldest_version = "1.32"

    def unsupported(self, problem: Problem) -> str | None:
        return None if problem.scale > 0 else "ONNX Runtime needs a positive scale"

    def operators(self, problem: Problem, masking: str) -> dict[str, Operator]:
        operators: dict[str, Operator] = {}
        if masking != "window":
            operators["Attention"] = partial(_attention, problem)
        if masking == "none" or (masking == "table" and problem.group == 1):
            operators["MultiHeadAttention"] = partial(_multi_head, problem)
        if masking in ("causal", "window") and problem.d == problem.dv and problem.d % 8 == 0:
            operators["GroupQueryAttention"] = partial(_group_query, problem, _FLOAT)
            if problem.dtype == FP16:  # Attention has an fp16 form too, but that rounds the scores
                operators["GroupQueryAttention in fp16"] = partial(_group_query, problem, FP16.stored)
        return operators


def _attention(problem: Problem, masking: Masking) -> Callable[[Operands], Call]:
    table, run = _table(problem, masking), _Runner(problem, _FLOAT, "", "Attention")

    def bind(operands: Operands) -> Call:
        _require_scores(operands)
        attributes = {"is_causal": int(masking.is_causal)}
        if not operands.is_by_token:
            q, k, v = operands.by_head()
            return run.bind([q, k, v, table], operands.tensors.out.shape, **attributes)
        q, k, v = map(_tokens, operands.by_token())
        return run.bind_tokens([q, k, v, table], q_num_heads=problem.heads, kv_num_heads=problem.kv_heads, **attributes)

    return bind


def _multi_head(problem: Problem, masking: Masking) -> Callable[[Operands], Call]:
    """Without a mask it is a flash kernel. It takes Q by token only, so KV heads that lie apart become batch items,
    each with its group's queries as the rows of one head.
    """
    table, run = _table(problem, masking), _Runner(problem, _FLOAT, "com.microsoft", "MultiHeadAttention")

    def bind(operands: Operands) -> Call:
        if table is not None:
            _require_scores(operands)
        others = [None, None, table]
        if problem.group == 1 and (operands.is_by_token or _varies_by_head(table)):
            return run.bind_tokens([*map(_tokens, operands.by_token()), *others], num_heads=problem.heads)
        q, k, v = (x.reshape(len(x) * problem.kv_heads, -1, x.shape[3]) for x in operands.by_head())
        if table is None and problem.d == problem.dv:  # K and V by head are read in place
            k, v = k[:, None], v[:, None]
        return run.bind([q, k, v, *others], operands.tensors.out.shape, num_heads=1)

    return bind


def _group_query(problem: Problem, compute: np.dtype[Any], masking: Masking) -> Callable[[Operands], Call]:
    """It is always causal."""
    run = _Runner(problem, compute, "com.microsoft", "GroupQueryAttention", extra_outputs=2)
    attributes = {"local_window_size": masking.window} if masking.window else {}

    def bind(operands: Operands) -> Call:
        (batch, heads, m, _), n = operands.tensors.q.shape, operands.tensors.k.shape[2]
        if m != n:
            raise UnsupportedError("GroupQueryAttention needs a query for each key")

        def with_lengths(*qkv: Array) -> list[Array | None]:
            return [*qkv, None, None, np.full(len(qkv[0]), n - 1, np.int32), np.array(n, np.int32)]

        if operands.is_by_token or problem.group > 1:
            inputs = with_lengths(*map(_tokens, operands.by_token()))
            return run.bind_tokens(inputs, num_heads=heads, kv_num_heads=problem.kv_heads, **attributes)
        inputs = with_lengths(*(x.reshape(batch * heads, n, -1) for x in operands.by_head()))
        return run.bind(inputs, operands.tensors.out.shape, num_heads=1, kv_num_heads=1, **attributes)

    return bind


def _tokens(array: Array) -> Array:
    """(batch, length, heads * channels)."""
    return array.reshape(*array.shape[:2], -1)


def _varies_by_head(table: Array | None) -> bool:
    return table is not None and table.shape[:2] != (1, 1)


def _table(problem: Problem, masking: Masking) -> Array | None:
    """These operators broadcast a mask over items and heads, but not over rows."""
    if masking.kept is None:
        return None
    kept = np.broadcast_to(masking.kept, (*masking.kept.shape[:2], problem.m, problem.n))
    return np.ascontiguousarray(masking._replace(kept=kept).additive(_FLOAT))


def _require_scores(operands: Operands) -> None:
    batch, heads, m, _ = operands.tensors.q.shape
    require_memory(batch * heads * m * operands.tensors.k.shape[2] * _FLOAT.itemsize, "holding all the scores")


class _Runner:
    """Runs one operator on arrays in place. The model casts them to the type that it computes in, and back."""

    def __init__(self, problem: Problem, compute: np.dtype[Any], domain: str, operator: str, extra_outputs: int = 0):
        self._problem, self._compute, self._domain, self._operator = problem, compute, domain, operator
        self._extra_outputs = [f"unused{index}" for index in range(extra_outputs)]
        # Sizes are left open, so that batch items of any length share a session: each has threads that spin.
        self._session = cache(self._new_session)

    def bind_tokens(self, inputs: list[Any], **attributes: Any) -> Call:
        """For an operator that writes its output by token."""
        problem = self._problem
        run = self.bind(inputs, (len(inputs[0]), problem.m, problem.heads, problem.dv), **attributes)
        return lambda: run().swapaxes(1, 2)

    def bind(self, inputs: list[Any], out_shape: tuple[int, ...], **attributes: Any) -> Call:
        """None stands for an optional input that is left out."""
        q, out = inputs[0], aligned_empty(out_shape, self._problem.dtype.stored)
        forms = [None if x is None else (x.dtype, (None,) * x.ndim) for x in inputs]
        forms[:3] = [(x.dtype, (*(None,) * (x.ndim - 1), x.shape[-1])) for x in inputs[:3]]
        session = self._session(tuple(forms), **attributes)
        binding = session.io_binding()
        for index, array in enumerate(inputs):
            if array is not None:
                binding.bind_input(f"input{index}", "cpu", 0, _type_of(array.dtype), array.shape, array.ctypes.data)
        shape = out.reshape(*q.shape[:-1], -1).shape
        binding.bind_output("out", "cpu", 0, _type_of(out.dtype), shape, out.ctypes.data)

        def call(kept_alive: object = inputs) -> Array:
            session.run_with_iobinding(binding)
            return out

        return call

    def _new_session(self, forms: tuple[_Form | None, ...], **attributes: Any) -> Any:
        from onnx import helper

        runtime, stored = import_onnxruntime(), self._problem.dtype.stored
        names = [f"input{index}" if form else "" for index, form in enumerate(forms)]
        describe = helper.make_tensor_value_info
        inputs = [describe(name, _type_of(form[0]), form[1]) for name, form in zip(names, forms, strict=True) if form]
        before, after, result = [], [], "out"
        if stored != self._compute:
            before = [helper.make_node("Cast", [x], [f"wide_{x}"], to=_type_of(self._compute)) for x in names[:3]]
            names[:3], result = [f"wide_{name}" for name in names[:3]], "wide_out"
            after = [helper.make_node("Cast", [result], ["out"], to=_type_of(stored))]
        attributes |= {"domain": self._domain, "scale": self._problem.scale}
        node = helper.make_node(self._operator, names, [result, *self._extra_outputs], **attributes)
        output = describe("out", _type_of(stored), None)
        graph = helper.make_graph([*before, node, *after], self._operator, inputs, [output])
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._problem.threads, 4
        return runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _type_of(dtype: np.dtype[Any]) -> int:
    from onnx import helper

    return helper.np_dtype_to_tensor_dtype(dtype)


ONNX_RUNTIME = OnnxRuntime()
