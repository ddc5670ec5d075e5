"""Choosing, planning and launching: what the kernels' results do not show."""

from dataclasses import replace

import numpy as np
import pytest

from attnbench import InputError, load_mask
from attnbench.errors import TooLargeError
from attnbench.kernels.cuda import tile_blocks
from attnbench.kernels.cuda.kernels import AUTO, DENSE, HOPPER, ROWS, TILE
from attnbench.kernels.cuda.row_plan import piece_length, plan_rows
from attnbench.kernels.cuda.tile_plan import plan_tiles
from attnbench.kernels.cuda.variant import NO_FLAGS, Flag, Variant
from attnbench.kernels.protocol import why_unsupported
from attnbench.problem.dtypes import BF16, FP16, FP32, FP64, INT8
from attnbench.problem.problem import Bias, EdgeBias, Problem
from attnbench.problem.tensors import Tensors
from tests.kernels.cuda.host_model import H100, host_gpu
from tests.kernels.cuda.reference import check, textbook, to_host
from tests.peak_memory import allocates_under

RTX_3090 = H100._replace(name="RTX 3090", capability=(8, 6), shared_bytes=101376)
T4 = H100._replace(name="T4", capability=(7, 5), shared_bytes=65536)


def problem_of(mask, dtype=FP16, d=64, batch=1, heads=1, padding=None):
    return Problem((load_mask(mask),), batch, heads, heads, d, d, dtype, d**-0.5, 1, padding)


def zeros_for(problem):
    lengths = problem.m, problem.n, problem.n, problem.m
    return Tensors(*(np.zeros((problem.batch, problem.heads, x, problem.d), problem.dtype.stored) for x in lengths))


@pytest.mark.parametrize(
    ("mask", "dtype", "d", "expected"),
    [
        ("causal:n=1024", FP16, 64, HOPPER),
        ("causal:n=1024", INT8, 64, TILE),
        ("random:n=512,density=0.1", BF16, 64, HOPPER),
        ("random:n=4096,density=0.01", FP16, 64, ROWS),
        ("dense:n=4096,m=1", FP16, 64, ROWS),
        ("causal:n=1024", FP64, 64, ROWS),
        ("causal:n=1024", FP32, 257, ROWS),
    ],
)
def test_auto_follows_the_mask(model, mask, dtype, d, expected):
    assert AUTO.ranking(problem_of(mask, dtype, d))[0] is expected


def test_the_tile_kernels_say_what_they_do_not_take():
    assert "use --dtype" in why_unsupported(TILE, problem_of("dense:n=8", FP64))
    assert "use --dtype" in why_unsupported(HOPPER, problem_of("dense:n=8", INT8))
    assert "lse in int8" in why_unsupported(TILE, replace(problem_of("dense:n=8", INT8), lse=True))
    assert "up to 256" in TILE.unsupported(problem_of("dense:n=8", d=257))


def test_auto_takes_the_fastest_kernel_that_has_every_feature(model):
    plain = problem_of("causal:n=1024")
    bias, edges = Bias((1, 1, 1024, 1024), FP16.stored), EdgeBias(1, plain.masks[0].csr()[0])
    for expected, features in [
        (HOPPER, {"bias": bias, "alibi": True, "softcap": 5, "sinks": True, "lse": True, "item_masks": True}),
        (TILE, {"backward": True, "bias": bias, "sinks": True, "term_gradients": ("sinks",)}),
        (ROWS, {"backward": True, "bias": bias, "term_gradients": ("bias",)}),
        (ROWS, {"backward": True, "dtype": FP32}),
        (ROWS, {"edge_bias": edges}),
    ]:
        assert AUTO.ranking(replace(plain, **features))[0] is expected


def test_older_and_newer_gpus_say_what_they_lack():
    with host_gpu(T4):
        assert "T4 is 7.5" in TILE.unavailable()
        assert AUTO.ranking(problem_of("dense:n=256")) == [ROWS, DENSE]
    with host_gpu(H100._replace(capability=(10, 0))):
        assert TILE.unavailable() is None
        assert "needs Hopper" in HOPPER.unavailable()


@pytest.mark.parametrize("dtype", [FP32, FP16, INT8])
def test_every_head_size_fits_the_smallest_shared_memory(dtype):
    for d in range(1, 257, 5):
        for dv in range(1, 257, 5):
            for height in tile_blocks.heights("tile", dtype, d, dv, NO_FLAGS):
                program = tile_blocks.forward_program(
                    Variant("tile", dtype, d, dv, height=height), RTX_3090.shared_bytes
                )
                assert program.shared <= RTX_3090.shared_bytes
            for by_keys in (False, True) if dtype is FP16 else ():
                of_pass = Variant("tile", dtype, d, dv, Flag.BACKWARD).of_pass(by_keys)
                for program in tile_blocks.backward_programs(of_pass, RTX_3090.shared_bytes):
                    assert program.shared <= RTX_3090.shared_bytes


@pytest.mark.parametrize(("dtype", "d", "dv", "tile"), [("fp32", 256, 128, 64), ("fp16", 128, 128, 128)])
def test_shorter_steps_in_little_shared_memory(dtype, d, dv, tile):
    with host_gpu(RTX_3090) as gpu:
        check(gpu, "cuda-tile", dtype, np.tri(20, 150, 130, bool), d=d, dv=dv, tile=tile)


@pytest.mark.parametrize(("kernel", "tuning"), [(TILE, {"tile": 32}), (ROWS, {"piece": 0}), (ROWS, {"piece": 10**6})])
def test_bad_tuning_values_are_refused(model, kernel, tuning):
    problem = problem_of("dense:n=8")
    with pytest.raises(InputError, match=f"{next(iter(tuning))} must be"):
        kernel.prepare(problem, zeros_for(problem), **tuning)


@pytest.mark.parametrize("kernel", [ROWS, TILE])
def test_a_mask_keeps_its_plan_on_the_device(model, kernel):
    problem = problem_of("causal:n=100")
    kernel.prepare(problem, zeros_for(problem))
    uploads = model.uploads
    again = problem_of(problem.masks[0])
    kernel.prepare(again, zeros_for(again))
    assert model.uploads == uploads > 0


def test_old_paddings_do_not_pile_up_on_the_device(model):
    mask, alive = load_mask("causal:n=100"), []
    for step in range(30):
        problem = problem_of(mask, padding=np.arange(100)[None] == step)
        TILE.prepare(problem, zeros_for(problem))
        alive.append(len(model.arrays))
    assert alive[-1] == alive[20]


def test_padded_keys_cost_no_arithmetic(model):
    padding = np.random.default_rng(0).permutation(1024)[None] < 512
    problem = problem_of("dense:n=1024", padding=padding)
    assert plan_tiles(model, problem, 64).fill == 1
    pieces = plan_rows(model, problem, 4096).pieces
    assert (pieces[..., 2] - pieces[..., 1] == 512).all()
    problem = problem_of("random:n=1024,density=0.05", padding=padding)
    pieces = plan_rows(model, problem, 24).pieces
    assert (pieces[..., 2] - pieces[..., 1]).sum() == problem.pairs


def test_memory_follows_the_structure_of_a_long_causal_mask(model):
    problem = problem_of("causal:n=131072")
    plan_tiles(model, problem_of("causal:n=256"), 128)  # Numba's own memory is not the plan's
    with allocates_under(100e6):
        plan = plan_tiles(model, problem, 128)
    assert plan.fill > 0.99
    assert sum(array.nbytes for array in plan.arrays) < 10e6
    assert plan_rows(model, problem, 4096).keys.size == 131072


def test_pieces_are_short_on_small_graphs_and_long_on_large_ones():
    small, large = problem_of("powerlaw:n=2000,degree=4"), problem_of("powerlaw:n=2000,degree=32", heads=128)
    assert piece_length(small, H100) == 24
    assert piece_length(large, H100) in (64, 128)


def test_a_few_long_windows_are_spread_over_the_gpu(model):
    assert plan_tiles(model, problem_of("dense:n=65536,m=64"), 64).jobs >= 64
    assert plan_tiles(model, problem_of("dense:n=4096", heads=64), 128).slots == 0


def test_running_out_of_memory_names_the_size():
    problem = problem_of("dense:n=2048", d=31, heads=16)
    with host_gpu(memory=1_000_000), pytest.raises(TooLargeError, match=r"needs 2.1 MB of GPU memory, and 1 MB"):
        TILE.prepare(problem, zeros_for(problem))


@pytest.mark.parametrize("kernel", [ROWS, TILE, HOPPER])
@pytest.mark.parametrize("far_axis", [0, 1, 2])
def test_offsets_beyond_32_bits(gpu, kernel, far_axis):
    """Small tensors, whose batch items, heads or positions lie 2^32 elements apart in memory that is never touched."""
    if reason := kernel.unavailable():
        pytest.skip(reason)
    try:
        memory = (
            np.empty(2**32 + 4096, np.float16) if gpu.xp.ndarray is np.ndarray else gpu.empty((2**32 + 4096,), "f2")
        )
    except (MemoryError, TooLargeError):
        pytest.skip("needs 9 GB of address space")
    strides = [512, 256, 128]
    strides[far_axis] = 2**33
    views = [gpu.xp.lib.stride_tricks.as_strided(memory[1024 * i :], (2, 2, 2, 64), (*strides, 2)) for i in range(4)]
    values = np.random.default_rng(0).normal(size=(3, 2, 2, 2, 64)).astype(np.float16)
    for view, value in zip(views, values, strict=False):
        view[...] = gpu.upload(value)
    kernel.prepare(problem_of("dense:n=2", batch=2, heads=2), Tensors(*views)).call()
    gold, _ = textbook(*values.astype(float), True, 0.125)
    np.testing.assert_allclose(to_host(views[3].copy()), gold, atol=4e-3)
