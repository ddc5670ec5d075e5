import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import attnbench
from attnbench.kernels.plan.division import divide, loose_entries
from attnbench.kernels.plan.pieces import cut
from attnbench.kernels.plan.ranks import keys_before
from attnbench.kernels.plan.windows import estimate_fill, plan_windows

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@st.composite
def dense_masks(draw):
    m, n = draw(st.integers(1, 300)), draw(st.sampled_from([1, 7, 64, 300, 5000]))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    keep = random.random((m, n)) < draw(st.sampled_from([0, 0.01, 0.5]))
    keep |= abs(np.arange(m)[:, None] * n // m - np.arange(n)) <= draw(st.integers(0, 40))
    keep[random.random(m) < draw(st.sampled_from([0, 0.3]))] = False
    keep[0, 0] = True
    return keep[random.permutation(m)] if draw(st.booleans()) else keep


def times_covered(windows, shape):
    covered = np.zeros(shape, int)
    for window, rows in enumerate(windows.rows):
        for span in range(*windows.offsets[window : window + 2]):
            lanes = np.flatnonzero(np.unpackbits(windows.bits[span].view(np.uint8), bitorder="little"))
            assert len(lanes)
            assert (rows[lanes] >= 0).all()
            covered[rows[lanes], windows.starts[span] : windows.stops[span]] += 1
    return covered


@seeded
@given(keep=dense_masks(), height=st.sampled_from([2, 16, 64, 128]))
def test_a_plan_holds_each_row_and_entry_once(keep, height):
    windows = plan_windows(attnbench.load_mask(keep), height)
    assert sorted(windows.rows[windows.rows >= 0]) == list(range(len(keep)))
    assert np.array_equal(times_covered(windows, keep.shape), keep)
    assert list(windows.key_counts) == [keep[rows[rows >= 0]].any(axis=0).sum() for rows in windows.rows]
    assert windows.fill == pytest.approx(keep.sum() / windows.key_counts.sum() / height)


@seeded
@given(keep=dense_masks(), entry=st.sampled_from([1, 4, 30]), partial=st.sampled_from([0, 20]))
def test_a_division_gives_each_entry_to_one_kernel(keep, entry, partial):
    windows = plan_windows(attnbench.load_mask(keep), 16)
    division = divide(windows, key=20, window=10, entry=entry, row=1, partial=partial)
    tiled, (rows, offsets, keys) = division.tiled(windows), loose_entries(windows, division)
    covered = times_covered(tiled, keep.shape)
    np.add.at(covered, (np.repeat(rows, np.diff(offsets)), keys), 1)
    assert np.array_equal(covered, keep)
    assert {*rows, *tiled.rows.ravel()} - {-1} == set(range(len(keep)))


@seeded
@given(keep=dense_masks(), seed=st.integers(0, 1000))
def test_ranks_count_the_keys_before(keep, seed):
    keys = np.random.default_rng(seed).integers(0, keep.shape[1], len(keep))
    wanted = [row[:key].sum() for row, key in zip(keep, keys, strict=True)]
    assert list(keys_before(attnbench.load_mask(keep), np.arange(len(keep)), keys)) == wanted


@seeded
@given(lengths=st.lists(st.integers(0, 500), min_size=1), longest=st.integers(1, 200))
def test_pieces_tile_their_items(lengths, longest):
    pieces = cut(np.array(lengths), longest)
    assert pieces.length.max() <= longest
    assert list(pieces.counts) == [max(1, -(-length // longest)) for length in lengths]
    covered = [(item, first + i) for item, first, length in zip(*pieces[:3], strict=True) for i in range(length)]
    assert covered == [(item, i) for item, length in enumerate(lengths) for i in range(length)]


@pytest.mark.parametrize(
    ("pattern", "least"),
    [
        ("neighborhood:side=96,radius=6", 0.42),
        ("neighborhood:side=70,radius=4", 0.29),  # a side that no patch divides
        ("stencil:side=24", 0.125),
        ("dilated:n=4096,radius=512,dilation=4", 0.8),
        ("longformer:n=4096,radius=256,every=256", 0.8),
    ],
)
def test_rows_are_grouped_well(pattern, least):
    mask = attnbench.load_mask(pattern)
    assert plan_windows(mask, 64).fill >= least
    assert estimate_fill(mask, 64) == pytest.approx(plan_windows(mask, 64).fill, rel=0.1)


@pytest.mark.parametrize("radius", [20, 300])
def test_a_shuffled_band_is_recovered(radius):
    band, random = attnbench.load_mask(f"window:n=6000,radius={radius}"), np.random.default_rng(0)
    shuffled = scipy.sparse.csr_array(band.to_scipy()[random.permutation(6000)][:, random.permutation(6000)])
    assert plan_windows(attnbench.load_mask(shuffled), 32).fill > 0.9 * plan_windows(band, 32).fill


def test_a_plan_grows_with_runs_not_entries():
    mask = attnbench.load_mask("causal:n=131072")
    assert len(plan_windows(mask, 64).starts) <= 131072
