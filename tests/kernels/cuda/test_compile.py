"""Every family of variants compiles under NVRTC with no spill, into the instructions that an H100 was recorded on."""

import re
from functools import cache

import numpy as np
import pytest

from attnbench.devices.gpu import HOLD
from attnbench.kernels.cuda.row_launch import row_program
from attnbench.kernels.cuda.tile_blocks import heights
from attnbench.kernels.cuda.variant import NO_FLAGS, Flag, Variant, align_program, merge_program
from attnbench.problem.dtypes import BF16, DTYPES, FP16, FP32, FP64, INT8
from benchmarks import machine_code
from benchmarks.machine_code import TERMS, programs_of, resident_blocks
from tests.kernels.cuda.host_model import MODEL, SOURCES

NO_NVRTC = "needs NVRTC: the `dev` extra installs it on Linux"
FORWARD_TERMS = TERMS | Flag.LSE
GRADIENTS = Flag.EDGE_BIAS | Flag.EDGE_BIAS_GRADIENT | Flag.BIAS_GRADIENT | Flag.GROUPED
WINDOWED = [
    Variant(name, dtype, d, dv, NO_FLAGS, alignment, height, sign)
    for name, dtypes in [("tile", (FP32, FP16, INT8)), ("hopper", (FP16,))]
    for dtype in dtypes
    for d, dv, sign, alignment in [
        (64, 64, 1, 16),
        (128, 128, 1, 16),
        (256, 256, 1, 16),
        (72, 31, -1, dtype.stored.itemsize),
    ]
    for height in heights(name, dtype, d, dv, NO_FLAGS)
] + [Variant("tile", BF16, 64, 64), Variant("hopper", BF16, 64, 64)]
# The variants that come closest to running out of registers.
WITH_FEATURES = [
    Variant("tile", FP32, 256, 256, FORWARD_TERMS),
    Variant("tile", FP16, 256, 256, FORWARD_TERMS),
    Variant("hopper", FP16, 128, 128, FORWARD_TERMS, height=128),
    Variant("hopper", FP16, 256, 256, Flag.BIAS),
    Variant("tile", BF16, 64, 64, Flag.BACKWARD, copied=("q",)),
    Variant("tile", FP16, 128, 128, Flag.BACKWARD | Flag.GROUPED | TERMS),
    Variant("rows", FP16, 64, 64, FORWARD_TERMS | Flag.EDGE_BIAS),
    Variant("rows", FP64, 256, 256, Flag.BACKWARD | TERMS | GRADIENTS),
]


@cache
def compile_program(program, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason=NO_NVRTC)
    try:
        nvrtc.nvrtcVersion()
    except RuntimeError:
        pytest.skip(NO_NVRTC)
    return machine_code.compile_program(program, architecture)


def assert_clean(program, architecture):
    log = compile_program(program, architecture).log
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, log
    assert not re.search("warning|Performance Loss|injected", log), log  # the last two: a wgmma was serialised


@pytest.mark.parametrize("variant", WINDOWED, ids=str)
def test_tensor_core_kernels(variant):
    for architecture in [90] if variant.kernel == "hopper" else [80, 90]:
        assert_clean(programs_of(variant, architecture)[0], architecture)


@pytest.mark.parametrize("variant", WITH_FEATURES, ids=str)
def test_terms_and_the_backward_pass(variant):
    for program in programs_of(variant, 90):
        assert_clean(program, 90)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_row_kernels_and_their_helpers(dtype, architecture):
    shapes = (64, 64, 16), (4096, 4096, 16), (31, 1100, dtype.stored.itemsize)
    programs = [programs_of(Variant("rows", dtype, d, dv, NO_FLAGS, x), architecture)[0] for d, dv, x in shapes]
    programs.append(merge_program(Variant("rows", dtype, 72, 72)))
    for program in programs if dtype is FP64 else [*programs, align_program(dtype, 31)]:
        assert_clean(program, architecture)


def test_what_turing_runs():
    for program in HOLD, *(row_program(Variant("rows", dtype, 64, 64)).program for dtype in (FP16, BF16, INT8)):
        assert_clean(program, 75)


@pytest.mark.parametrize(("dtype", "height"), [(FP32, 64), (FP16, 128)], ids=str)
def test_two_blocks_share_a_small_multiprocessor_at_d_128(dtype, height):
    program = programs_of(Variant("tile", dtype, 128, 128, height=height), 86)[0]
    assert_clean(program, 86)
    assert resident_blocks(program, compile_program(program, 86).registers, 86) == 2


def forms(ptx):
    """Each tensor-core instruction, with its registers blanked but its flags kept."""
    found = re.findall(r"\b(?:mma\.sync|ldmatrix|wgmma\.mma_async)[^;]*", ptx)
    return {re.sub(r"%\w+", "%", text).replace(" p,", " 1,") for text in found}


def test_only_recorded_instructions_are_used():
    with np.load(MODEL / "ptx_h100.npz") as recordings:
        recorded = forms("".join(str(recordings[name]) for name in recordings if name.endswith(".ptx")))
    used = set()
    for variant in WINDOWED + WITH_FEATURES:
        used |= forms(compile_program(programs_of(variant, 90)[0], 90).ptx)
    assert len(used) == 10
    assert used <= recorded


def test_one_header_holds_all_assembly():
    assert [file.name for file in SOURCES.glob("*.cu*") if re.search(r"\basm\b", file.read_text())] == ["ptx.cuh"]
