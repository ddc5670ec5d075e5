from pathlib import Path

import pytest

from attnbench import InputError
from attnbench.kernels.external.directives import Directives
from attnbench.kernels.protocol import why_unsupported
from attnbench.kernels.registry import find_kernel

EXAMPLE = Path(__file__).parents[3] / "examples/csr_warp.cu"
EXTRAS = "out_scale, const attnbench_extras* extras)"
SHAPE = "// attnbench: grid = ceil(m / 4), heads\n// attnbench: block = 128\n"


def compiler_errors(kernel, problem):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(kernel.source(problem, {"warps": 4}).encode(), b"mine.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_80"])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    return log.decode() if status != nvrtc.nvrtcResult.NVRTC_SUCCESS else ""


@pytest.mark.parametrize(
    ("edit", "dtype", "words"),
    [
        (("", ""), "fp32", None),
        (("const float* q", "const float* __restrict__ q"), "fp32", None),
        (("", ""), "fp64", "with a T of 8 bytes"),
        (("double scale", "float scale"), "fp32", "the kernel must be attention("),
        (("const long long* indptr", "const int* indptr"), "fp32", "the kernel must be attention("),
        (("// attnbench: dtypes = fp32", "// attnbench: features = lse"), "fp32", "const attnbench_extras* extras)"),
        (("// attnbench: dtypes = fp32", "// attnbench: features = lse", "out_scale)", EXTRAS), "fp32", None),
        (("if (row >= m)", "if (rows >= m)"), "fp32", "mine.cu(18): error"),
    ],
)
def test_nvrtc_takes_the_documented_signature_alone(tmp_path, small_case, edit, dtype, words):
    text = EXAMPLE.read_text()
    for old, new in zip(edit[::2], edit[1::2], strict=True):
        text = text.replace(old, new)
    (tmp_path / "mine.cu").write_text(text)
    errors = compiler_errors(find_kernel(f"{tmp_path}/mine.cu", "gpu"), small_case(dtype)[0])
    assert words in errors if words else not errors


def test_the_file_declares_what_it_takes(tmp_path, small_case):
    (tmp_path / "mine.cu").write_bytes(b"\xef\xbb\xbf" + EXAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert find_kernel(f"{tmp_path}/mine.cu", "cpu") is None
    kernel = find_kernel(f"{tmp_path}/mine.cu", "gpu")
    assert (kernel.tunables, kernel.unsupported(small_case()[0])) == (("warps",), None)
    assert "only fp32" in why_unsupported(kernel, small_case("fp16")[0])
    assert "requires dv <= 512" in kernel.unsupported(small_case(d=513)[0])


def test_launch_shapes_are_expressions():
    assert Directives("mine.cu", SHAPE).sizes("grid", {"m": 9, "heads": 5}) == (3, 5)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "must state its launch shape"),
        (SHAPE + "// attnbench: gird = 1", "line 3: 'gird' is none of"),
        (SHAPE + "// attnbench: block = 64", "line 3: block is given twice"),
        (SHAPE + "// attnbench: dtypes = float", "line 3: dtypes holds 'float'"),
        (SHAPE + "// attnbench: features = bias term_gradients", "line 3: features holds 'term_gradients'"),
        (SHAPE + "// attnbench: tunable tile = big", "line 3: .* whole number"),
        (SHAPE.replace("ceil(m / 4)", "rows"), "line 1: name 'rows' is not defined; the names are m, heads"),
        (SHAPE.replace("ceil(m / 4)", "m / 4"), r"line 1: grid is \(2.25, 5\)"),
    ],
)
def test_a_bad_directive_is_named_with_its_line(source, words):
    with pytest.raises(InputError, match=words):
        Directives("mine.cu", source).sizes("grid", {"m": 9, "heads": 5})
