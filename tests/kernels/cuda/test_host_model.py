"""The model reproduces an H100, and refuses what a GPU would get wrong only now and then."""

import platform
import re

import ml_dtypes
import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

from tests.kernels.cuda.host_model import MODEL, ModelError

# One instruction each, run once on an H100. `.a`, `.b` and `.c` are each thread's input registers and `.d` its output;
# `.address` and `.descriptors` are relative to `.shared`, the shared memory.
RECORDINGS = dict(np.load(MODEL / "ptx_h100.npz"))
NAMES = [name.removesuffix(".ptx") for name in RECORDINGS if name.endswith(".ptx")]
PRELUDE = "// ATTNBENCH_PTX_CUH\nusing model::Type;\n"
REPLAY = """
void replay(u32* d, const u32* a, const u32* b, const u32* shared, const u32* address, const u64* descriptors) {
  const u32 t = threadIdx.x, base = shared_base();
  for (u32 i = t; i < 8192; i += blockDim.x) store_shared_word(base + 4 * i, shared[i]);
  publish_to_wgmma();
  __syncthreads();
  u32* c = d + t * COUNT;
  INSTRUCTION;
}
"""


def instruction_of(ptx):
    if ptx.startswith("ldmatrix"):
        return f"model::ldmatrix(c, base + address[t], {int('.trans' in ptx)})"
    n, a, b = re.search(r"n(\d+)k\d+(?:\.row\.col)?\.\w+\.(\w+)\.(\w+)", ptx).groups()
    if ptx.startswith("mma"):
        return f"model::mma(Type::{a}, Type::{b}, c, a + 4 * t, b[2 * t], b[2 * t + 1])"
    registers, transposed = "a + 4 * t" if ptx.count("{") == 2 else "nullptr", int(ptx.endswith("1, 1, 1, 1;"))
    descriptors = "descriptors[0] + base / 16, descriptors[1] + base / 16"
    product = f"model::wgmma(Type::{a}, Type::{b}, {n}, c, {registers}, {descriptors}, {transposed}, true)"
    return f"wgmma_begin(); {product}; wgmma_commit(); wgmma_finish()"


@pytest.mark.parametrize("name", NAMES)
def test_reproduces_the_recording(model, name):
    d = RECORDINGS[f"{name}.c"].copy()
    fields = "a", "b", "shared", "address", "descriptors"
    inputs = [RECORDINGS.get(f"{name}.{field}", np.zeros(8192, np.uint32)) for field in fields]
    source = REPLAY.replace("COUNT", str(d.shape[1])).replace(
        "INSTRUCTION", instruction_of(str(RECORDINGS[f"{name}.ptx"]))
    )
    model.bind(model.compile(PRELUDE + source, "replay"), (1,), (len(d),), [d, *inputs], 32768)()
    np.testing.assert_array_equal(d, RECORDINGS[f"{name}.d"])


def run(model, body, *, threads=128, shared=8192, memory=None):
    source = f"""{PRELUDE} void kernel(char* memory) {{
      const u32 t = threadIdx.x, base = shared_base();
      const u64 matrix = base >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
      auto fill = [&] {{ for (int i = 0; i < 4; i++) copy_async(base + 16 * (4 * t + i), memory); }};
      auto ready = [&] {{ fill(); wait_for_copies(); publish_to_wgmma(); __syncthreads(); }};
      float c[32] = {{}};
      auto multiply = [&] {{ wgmma_shared<Kind::fp16>(c, matrix, matrix, false); wgmma_commit(); }};
      {body} }}"""
    memory = model.upload(np.zeros(64, np.uint8)) if memory is None else memory
    model.bind(model.compile(source, "kernel"), (1,), (threads,), [memory], shared)()


FAULTS = {
    "outside every array": "load_global<4>(memory + 64);",
    "global access of 16 bytes is misaligned": "store_global<16>(memory + 8, {});",
    "is out of bounds": "store_shared_word(base + 8192, 0);",
    "shared access of 16 bytes is misaligned": "ready(); load_matrices(base + 8);",
    "read before it is written": "load_shared_word(base);",
    "before its cp.async was waited for": "fill(); __syncthreads(); load_matrices(base);",
    "no barrier since thread": "fill(); wait_for_copies(); load_matrices(base);",
    "no barrier since another thread used it": "ready(); load_matrices(base + 8000); fill(); wait_for_copies();",
    "ends while its cp.async is in flight": "fill();",
    "no proxy fence": "fill(); wait_for_copies(); __syncthreads(); wgmma_begin(); multiply();",
    "no wgmma.fence": "ready(); multiply();",
    "written while a wgmma reads it": "ready(); wgmma_begin(); multiply(); __syncthreads(); fill();",
    "written before the wait": "ready(); wgmma_begin(); multiply(); c[0] = 1; wgmma_finish();",
    "adds to an address twice": "add_to_global((float*)memory, 1.f);",
    "lanes that never come": "if (t % 32) __shfl_xor_sync(~0u, 1, 1);",
    "while thread": "t % 2 ? __shfl_xor_sync(~0u, 1, 1) : __any_sync(~0u, true);",
}


@pytest.mark.parametrize("message", FAULTS)
def test_refuses(model, message):
    with pytest.raises(ModelError, match=message):
        run(model, FAULTS[message])


def test_a_wgmma_result_is_not_there_before_the_wait(model):
    seen = model.upload(np.zeros(16, np.float32))
    body = "float* seen = (float*)memory; ready(); wgmma_begin(); multiply();"
    run(model, body + "seen[8] = c[0]; wgmma_finish(); seen[9] = c[0] + 1;", memory=seen)
    assert np.isnan(seen[8])
    assert seen[9] == 1


def test_fuses_a_product_into_a_sum_as_nvrtc_does(model):
    if platform.machine() == "x86_64" and not __cpu_features__["FMA3"]:
        pytest.skip("this CPU has no fused multiply-add")
    x = model.upload(np.array([1 + 2**-13, 1 + 2**-12, 0, 0], np.float32))
    body = "float* x = (float*)memory; x[2] = x[0] * x[0] - x[1]; x[3] = __fmul_rn(x[0], x[1]) - x[1];"
    run(model, body, threads=1, memory=x)
    assert x[2:].tolist() == [2**-26, 2**-13]


def test_refuses_launches_that_the_driver_would(model):
    with pytest.raises(ModelError, match="shared memory"):
        run(model, "", shared=model.specs.shared_bytes + 16)
    with pytest.raises(ModelError, match="argument 0 has 8 bytes, and its parameter 4"):
        model.bind(model.compile("void kernel(int n) {}", "kernel"), (1,), (1,), [5])()


@pytest.mark.parametrize(("kind", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_rounds_as_numpy_does(model, kind, dtype):
    halves = np.arange(0x7C01 if kind == "fp16" else 0x7F00, dtype=np.uint16).view(dtype).astype(np.float32)
    values = np.concatenate(
        [halves, -(halves[1:] + halves[:-1]) / 2, halves * np.float32(1.0003), [65519.9, 65520]]
    ).astype("f4")
    words = values.view(np.uint32).copy()
    body = (
        f"for (int i = 0; i < {len(words)}; i++) ((u32*)memory)[i] = narrow_pair<Kind::{kind}>(((float*)memory)[i], 0);"
    )
    run(model, body, threads=1, memory=words)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(words, values.astype(dtype).view(np.uint16))
