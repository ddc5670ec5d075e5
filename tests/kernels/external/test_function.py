from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import InputError, Kernel, Mask
from attnbench.kernels.external.files import kernel_file
from attnbench.kernels.plan.head_slices import without_keys
from attnbench.kernels.registry import find_kernel


@settings(derandomize=True, deadline=None)
@given(
    m=st.integers(1, 9), n=st.integers(1, 30), density=st.floats(0, 1), share=st.floats(0, 1), seed=st.integers(0, 99)
)
def test_padding_folds_into_the_mask(m, n, density, share, seed):
    rng = np.random.default_rng(seed)
    keep, padded = rng.random((m, n)) < density, rng.random(n) < share
    assert without_keys(Mask.from_dense(keep), padded).digest == Mask.from_dense(keep & ~padded).digest


def test_extra_parameters_are_offered_or_tuned(small_case):
    seen = {}

    def kernel(q, k, v, mask, out, scale, *, threads, scales, tile=8):
        seen.update(scale=scale, threads=threads, tile=tile, step=scales.v, entries=mask.nnz)
        out[...] = 7

    problem, tensors = small_case(scale=0.3, threads=3)
    found = find_kernel(kernel, "cpu")
    assert (found.name, found.tunables, found.unsupported(problem)) == ("kernel", ("tile",), None)
    assert (found.prepare(problem, tensors, tile=4).call() == 7).all()
    assert seen == {"scale": 0.3, "threads": 3, "tile": 4, "step": 1, "entries": 25}


def test_a_function_is_not_given_what_it_would_get_wrong_in_silence(small_case):
    kernel = find_kernel(lambda q, k, v, mask: q, "cpu")
    assert kernel.unsupported(small_case(d=31, scale=1 / np.sqrt(31))[0]) is None
    assert "`scale` parameter" in kernel.unsupported(small_case(scale=2)[0])
    assert "`scales` parameter" in kernel.unsupported(small_case("int8")[0])


def test_the_result_takes_the_problems_type(small_case):
    problem, tensors = small_case("fp16")
    out = find_kernel(lambda q, k, v, mask: q.astype(float), "cpu").prepare(problem, tensors).call()
    np.testing.assert_array_equal(out, tensors.q, strict=True)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("form", ["float32", "bfloat16", "needs grad", "sparse", "DLPack", "subclass"])
def test_any_librarys_array_will_do_as_the_result(small_case, dtype, form):
    torch = pytest.importorskip("torch")
    values = torch.arange(120.0).reshape(2, 4, 5, 3)
    result = {
        "float32": values,
        "bfloat16": values.bfloat16(),
        "needs grad": values.bfloat16().requires_grad_(),
        "sparse": values.to_sparse(),
        "DLPack": SimpleNamespace(__dlpack__=values.__dlpack__, __dlpack_device__=values.__dlpack_device__),
        "subclass": np.ma.array(values.numpy()),
    }[form]
    problem, tensors = small_case(dtype)
    out = find_kernel(lambda q, k, v, mask: result, "cpu").prepare(problem, tensors).call()
    assert type(out) is np.ndarray
    np.testing.assert_array_equal(out, values.numpy().astype(problem.dtype.stored), strict=True)


@pytest.mark.parametrize(("result", "words"), [(None, "NoneType"), (np.zeros((5, 3)), r"shape \(5, 3\)")])
def test_a_result_of_the_wrong_shape_is_named(small_case, result, words):
    with pytest.raises(TypeError, match=f"returned {words}"):
        find_kernel(lambda q, k, v, mask: result, "cpu").prepare(*small_case()).call()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import no_such_library", "No module named 'no_such_library'.*line 1"),
        ("def attention(:", "SyntaxError"),
        ("def atention(q, k, v, mask): ...", "did you mean atention"),
        ("def attention(q, k, v): ...", r"callable as f\(q, k, v, mask\)"),
        ("def attention(q, k, v, mask, tile): ...", r"callable as f\(q, k, v, mask\)"),
        ("attention = 3", "of type int"),
        ("class attention: ...", "derive from attnbench.Kernel"),
        ("import attnbench\nclass attention(attnbench.Kernel): ...", "must define plan or prepare"),
        ("def attention(q, k, v, mask): ...\nattention.backend = 'cuda'", "'cpu' or 'gpu'"),
        ("def attention(q, k, v, mask): ...\nattention.dtypes = 'float32'", "the types are fp64"),
        ("def attention(q, k, v, mask): ...\nattention.features = 'sink'", "did you mean sinks"),
        ("def attention(q, k, v, mask): ...\nattention.features = ['bias']", r"f\(q, k, v, mask, bias=None\)"),
        ("def attention(q, k, v, mask): ...\nattention.features = ['backward']", "attribute `backward`"),
        ("import attnbench\nclass attention(attnbench.Kernel): plan, features = 1, ['lze']", "features are item_masks"),
    ],
)
def test_a_file_that_fails_to_load_shows_its_real_error(tmp_path, source, words):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=words):
        find_kernel(f"{tmp_path}/mine.py:attention", "cpu")


def test_one_name_without_a_comma_is_one_feature():
    class Mine(Kernel):
        plan, features = print, "edge_bias"

    assert find_kernel(Mine, "cpu").features == ("edge_bias",)


def test_a_gpu_function_belongs_to_the_gpu(tmp_path):
    (tmp_path / "mine.py").write_text("def attention(q, k, v, mask): ...\nattention.backend = 'gpu'")
    assert find_kernel(f"{tmp_path}/mine.py", "cpu") is None
    assert find_kernel(f"{tmp_path}/mine.py", "gpu").backend == "gpu"


@pytest.mark.parametrize("spec", ["absent.py:f", "libabsent.so", "libabsent.so.1"])
def test_a_missing_file_is_named(spec):
    with pytest.raises(FileNotFoundError, match="absent"):
        find_kernel(spec, "cpu")


def test_a_misspelt_name_gets_a_hint():
    with pytest.raises(InputError, match="did you mean numpy-flash"):
        find_kernel("numpy-flsh", "cpu")


@pytest.mark.parametrize(
    ("spec", "moved"),
    [("a b.py:f", "/top/a b.py:f"), ("x/k.py", "/top/x/k.py"), ("/lib/k.so.1", "/lib/k.so.1"), ("k.cu", "/top/k.cu")],
)
def test_a_file_is_told_from_a_name(spec, moved):
    assert kernel_file(spec).spec_from(Path("/top")) == moved
    assert kernel_file("numba-tile") is None
