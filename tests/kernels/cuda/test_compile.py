"""Every family of variants compiles under NVRTC with no spill, into the instructions that an H100 was recorded on."""

import re

import numpy as np
import pytest

from attnbench.devices.gpu import HOLD
from attnbench.kernels.cuda.operands import align_program, merge_program
from attnbench.kernels.cuda.rows import rows_program
from attnbench.kernels.cuda.tiles import Variant, heights, tile_program
from attnbench.problem.dtypes import BF16, DTYPES, FP16, FP32, FP64, INT8
from tests.kernels.cuda.host_model import H100, MODEL, SOURCES
from tests.kernels.cuda.nvrtc import compile_program

ARCHITECTURES = ["80", "90a"]
WINDOWED = [
    Variant(name, dtype, d, dv, height, sign, alignment)
    for name, dtypes in [("tile", (FP32, FP16, BF16, INT8)), ("hopper", (FP16, BF16))]
    for dtype in dtypes
    for d, dv, sign, alignment in [
        (64, 64, 1, 16),
        (128, 128, 1, 16),
        (256, 256, 1, 16),
        (72, 31, -1, dtype.stored.itemsize),
    ]
    for height in heights(name, dtype, d, dv)
]


def assert_clean(program, architecture):
    ptx, _, log = compile_program(program, architecture)
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, log
    assert not re.search("warning|Performance Loss|injected", log), log  # the last two: a wgmma was serialised
    return ptx


@pytest.mark.parametrize("variant", WINDOWED, ids=lambda variant: "-".join(map(str, variant)))
def test_tensor_core_kernels(variant):
    for architecture in ["90"] if variant.name == "hopper" else ARCHITECTURES:  # CuPy gives 90, after our 90a
        assert_clean(tile_program(variant, H100.shared_bytes), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_row_kernels_and_their_helpers(dtype, architecture):
    programs = [rows_program(dtype, d, d, 16)[0] for d in (64, 4096)]
    programs += [rows_program(dtype, 31, 1100, dtype.stored.itemsize)[0], merge_program(dtype, 72)]
    for program in programs + [align_program(dtype, 31)] * (dtype is not FP64):
        assert_clean(program, architecture)


def test_what_turing_runs():
    for program in HOLD, *(rows_program(dtype, 64, 64, 16)[0] for dtype in (FP16, BF16, INT8)):
        assert_clean(program, "75")


def forms(ptx):
    """Each tensor-core instruction, with its registers blanked but its flags kept."""
    found = re.findall(r"\b(?:mma\.sync|ldmatrix|wgmma\.mma_async)[^;]*", ptx)
    return {re.sub(r"%\w+", "%", text).replace(" p,", " 1,") for text in found}


def test_only_recorded_instructions_are_used():
    with np.load(MODEL / "ptx_h100.npz") as recordings:
        recorded = forms("".join(str(recordings[name]) for name in recordings if name.endswith(".ptx")))
    used = set()
    for variant in WINDOWED:
        if (variant.d, variant.height) == (64, 64):
            used |= forms(compile_program(tile_program(variant, H100.shared_bytes), "90")[0])
    assert len(used) == 11
    assert used <= recorded


def test_one_header_holds_all_assembly():
    assert [file.name for file in SOURCES.glob("*.cu*") if re.search(r"\basm\b", file.read_text())] == ["ptx.cuh"]
