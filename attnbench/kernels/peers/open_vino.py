"""OpenVINO's ScaledDotProductAttention on the CPU, as a model of one node."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from attnbench.kernels.peers.base import Call
from attnbench.kernels.peers.engine import Array, Engine, Masking, Operands, Operator
from attnbench.kernels.peers.usage_events import import_openvino
from attnbench.memory import aligned_empty
from attnbench.problem.problem import Problem

_TYPE_NAMES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


class OpenVino(Engine):
    name = "openvino"
    summary = "OpenVINO's ScaledDotProductAttention, compiled for fixed or open sizes, whichever is faster"
    extra, needs, libraries = "openvino", ("openvino",), ("openvino",)
    oldest_version = "2026.5"

    def operators(self, problem: Problem, masking: str) -> dict[str, Operator]:
        if masking == "window":
            return {}
        # The two take different kernels.
        return {"static shapes": partial(_plan, problem, False), "dynamic shapes": partial(_plan, problem, True)}


def _plan(problem: Problem, is_dynamic: bool, masking: Masking) -> Callable[[Operands], Call]:
    ov, group = import_openvino(), problem.group
    element = getattr(ov.Type, _TYPE_NAMES[problem.dtype.name])
    compiled = cache(partial(_compiled, problem, element, masking.is_causal))
    tables = [] if masking.kept is None else [masking.additive(problem.dtype.stored)]
    if group > 1 and tables:
        tables = [_by_kv_head(problem, tables[0])]

    def tensor(array: Array) -> Any:
        """Over the same memory. OpenVINO takes bf16 as NumPy's fp16, and refuses an array that is read-only."""
        raw = np.ctypeslib.as_array((ctypes.c_uint8 * array.nbytes).from_address(array.ctypes.data))
        return ov.Tensor(raw.view(f"f{array.itemsize}"), ov.Shape(array.shape), element)

    def bind(operands: Operands) -> Call:
        is_by_token, shape = operands.is_by_token and group == 1, operands.tensors.out.shape
        q, k, v = operands.by_token() if is_by_token else operands.by_head()
        if group > 1:  # the operator has no grouped queries, but broadcasts a single KV head
            q, k, v = (x.reshape(len(x) * problem.kv_heads, -1, *x.shape[2:]) for x in (q, k, v))
            if not masking.is_causal and all(table.shape[1:3] == (1, 1) for table in tables):
                q = q.reshape(len(q), 1, -1, problem.d)  # as rows of one head, a group reads K and V once
        arrays, out = [q, k, v, *tables], aligned_empty((*q.shape[:3], problem.dv), q.dtype)
        open_axes = ((0, 1) if is_by_token else (0, 2)) if is_dynamic else ()
        shapes = [tuple(-1 if axis in open_axes else size for axis, size in enumerate(x.shape)) for x in (q, k, v)]
        shapes += [(-1, x.shape[1], -1, -1) if is_dynamic else x.shape for x in tables]
        request = compiled(tuple(shapes), is_by_token).create_infer_request()
        for index, array in enumerate(arrays):
            request.set_input_tensor(index, tensor(array))
        request.set_output_tensor(tensor(out))
        result = out.swapaxes(1, 2) if is_by_token else out.reshape(shape)

        def call(kept_alive: object = arrays) -> Array:
            request.infer(share_outputs=True)
            return result

        return call

    return bind


def _by_kv_head(problem: Problem, table: Array) -> Array:
    """For operands in which each KV head is a batch item."""
    if table.shape[:2] == (1, 1):
        return table
    groups = table.reshape(len(table), -1, min(problem.group, table.shape[1]), *table.shape[2:])
    groups = np.broadcast_to(groups, (problem.batch, problem.kv_heads, *groups.shape[2:]))
    return np.ascontiguousarray(groups).reshape(-1, *groups.shape[2:])


def _compiled(
    problem: Problem, element: Any, is_causal: bool, shapes: tuple[tuple[int, ...], ...], is_by_token: bool
) -> Any:
    ov = import_openvino()
    ops = ov.opset13

    def by_head(node: Any) -> Any:
        return ops.transpose(node, np.array(_SWAP_HEADS_AND_TOKENS)) if is_by_token else node

    inputs = [ops.parameter(list(shape), element) for shape in shapes]
    options = {}
    if problem.scale != problem.d**-0.5:
        options["scale"] = ops.convert(ops.constant(np.float32(problem.scale)), element)
    out = ops.scaled_dot_product_attention(*map(by_head, inputs[:3]), *inputs[3:], causal=is_causal, **options)
    # Asked for fp16 on a processor that lacks it, OpenVINO would take bf16, which is too coarse.
    is_native = problem.dtype.name.upper() in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {
        "INFERENCE_PRECISION_HINT": element if is_native else ov.Type.f32,
        "INFERENCE_NUM_THREADS": problem.threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    return _core().compile_model(ov.Model([by_head(out)], inputs), "CPU", settings)


@cache
def _core() -> Any:
    return import_openvino().Core()


OPENVINO = OpenVino()
