"""The Mask type against plain boolean arrays."""

import pickle
import weakref
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.errors import InputError, TooLargeError
from attnbench.masks import cells
from attnbench.masks import mask as mask_module
from attnbench.masks.mask import MAX_SIDE, Mask, concatenated_ranges
from attnbench.masks.picture import density_grid, text_picture

quickly = settings(max_examples=80, deadline=None, derandomize=True)


@st.composite
def arrays(draw, count=1, longest=12):
    shape, rng = (
        (draw(st.integers(1, longest)), draw(st.integers(1, longest))),
        np.random.default_rng(draw(st.integers(0, 99))),
    )
    return [rng.random(shape) < draw(st.sampled_from([0, 0.1, 0.5, 0.9, 1])) for _ in range(count)]


def assert_is(mask, keep):
    """The very arrays that a walk along each row gives."""
    offsets, starts, stops = [0], [], []
    for row in keep.tolist():
        starts += [key for key, kept in enumerate(row) if kept and not [False, *row][key]]
        stops += [key + 1 for key, kept in enumerate(row) if kept and not [*row, False][key + 1]]
        offsets.append(len(starts))
    assert mask.shape == keep.shape
    assert (mask.offsets.tolist(), mask.starts.tolist(), mask.stops.tolist()) == (offsets, starts, stops)


@quickly
@given(arrays())
def test_every_constructor_gives_the_same_runs(drawn):
    (keep,), rng = drawn, np.random.default_rng(0)
    rows, keys = np.nonzero(keep)
    indptr = np.searchsorted(rows, np.arange(len(keep) + 1))
    jumbled = rng.permutation(np.tile(np.arange(len(rows)), 2))
    by_row = jumbled[np.argsort(rows[jumbled], kind="stable")]
    assert_is(Mask.from_dense(keep), keep)
    assert_is(Mask.from_dense(np.asfortranarray(keep)), keep)
    assert_is(Mask.from_csr(keep.shape, indptr, keys), keep)
    assert_is(Mask.from_csr(keep.shape, 2 * indptr, keys[by_row]), keep)
    assert_is(Mask.from_entries(keep.shape, rows[jumbled], keys[jumbled]), keep)
    assert_is(Mask.from_runs(keep.shape, rows[jumbled], keys[jumbled], keys[jumbled] + 1), keep)


@quickly
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-3, 11), st.integers(-3, 11)), min_size=1, max_size=8))
def test_runs_may_overlap_be_empty_or_reach_outside(runs):
    keep = np.array([[any(r == row and a <= key < b for r, a, b in runs) for key in range(8)] for row in range(4)])
    assert_is(Mask.from_runs((4, 8), *np.array(runs).T), keep)
    ranges = np.array([[a <= key < b for key in range(8)] for _, a, b in runs])
    assert_is(Mask.from_ranges(ranges.shape, *np.array(runs).T[1:]), ranges)


@quickly
@given(arrays(count=2), st.sampled_from([1, 5, 1 << 16]))
def test_set_operations_whatever_the_block_size(drawn, block_work):
    (a, b), (m, n) = drawn, drawn[0].shape
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask_module, "_BLOCK_WORK", block_work)
        one, other = Mask.from_dense(a), Mask.from_dense(b)
        assert_is(one | other, a | b)
        assert_is(one & other, a & b)
        assert_is(~one, ~a)
        assert_is(one.causal(), np.tril(a, n - m))
        assert_is(Mask.stack([one, other]), np.vstack([a, b]))


@quickly
@given(arrays(count=2))
def test_counts_and_conversions(drawn):
    (keep, other), mask = drawn, Mask.from_dense(drawn[0])
    assert mask.nnz == keep.sum()
    assert mask.degrees.tolist() == keep.sum(1).tolist()
    assert mask.key_degrees.tolist() == keep.sum(0).tolist()
    assert mask.degrees_without(other[0]).tolist() == (keep & ~other[0]).sum(1).tolist()
    assert mask.csr()[1].tolist() == np.nonzero(keep)[1].tolist()
    assert np.array_equal(mask.to_dense(), keep)
    assert np.array_equal(mask.to_scipy().toarray(), keep)
    assert (mask.digest == Mask.from_dense(other).digest) == np.array_equal(keep, other)
    rows = np.arange(2 * len(keep))[::-3] % len(keep)
    assert_is(mask.take_rows(rows), keep[rows])
    assert_is(mask.slice_rows(len(keep) // 2, len(keep)), keep[len(keep) // 2 :])


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 4)), max_size=6))
@quickly
def test_concatenated_ranges(ranges):
    found = concatenated_ranges(*np.array(ranges, np.int32).reshape(-1, 2).T)
    assert found.tolist() == [x for start, length in ranges for x in range(start, start + length)]


def test_the_widest_mask_does_not_overflow():
    corners = Mask.from_entries((3, MAX_SIDE), np.array([0, 1, 2]), np.array([MAX_SIDE - 1, 0, MAX_SIDE - 1]))
    assert (corners.starts.tolist(), corners.nnz) == ([MAX_SIDE - 1, 0, MAX_SIDE - 1], 3)
    assert (~corners).nnz == 3 * MAX_SIDE - 3
    assert (corners | ~corners).stops.tolist() == [MAX_SIDE] * 3
    assert (density_grid(corners, 3, 2) > 0).tolist() == [[False, True], [True, False], [False, True]]


def test_plans_are_kept_but_not_pickled():
    mask = Mask.from_ranges((4, 4), 0, 4)
    assert mask.cached("plan", lambda: [1]) is mask.cached("plan", list)
    assert pickle.loads(pickle.dumps(mask)).cached("plan", list) == []


def test_changing_a_conversion_leaves_the_mask_alone():
    mask = Mask.from_ranges((2, 2), 0, 2)
    mask.to_scipy().indices[:] = 0
    assert mask.csr()[1].tolist() == [0, 1, 0, 1]


def test_refusals():
    huge = Mask.from_ranges((10**5, 10**9), 0, 10**9)
    for convert in (huge.to_dense, huge.to_scipy):
        with pytest.raises(TooLargeError, match=r"needs \d+ TB"):
            convert()
    with pytest.raises(InputError, match="cannot be combined"):
        huge | Mask.from_ranges((2, 2), 0, 2)
    with pytest.raises(InputError, match="not 0 x 3"):
        Mask.from_dense(np.zeros((0, 3), bool))


@quickly
@given(arrays(longest=30), st.fractions(1, 9, max_denominator=7), st.integers(1, 9))
def test_cell_counts(drawn, height, width):
    (keep,) = drawn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_RUNS_AT_ONCE", 7)
        entries, pairs = cells.count_cells(Mask.from_dense(keep), Fraction(height), width)
    expected = np.zeros((2, *entries.shape), int)
    for row, key in np.ndindex(keep.shape):
        expected[:, row // height, key // width] += keep[row, key], 1
    assert np.array_equal([entries, pairs], expected)


@quickly
@given(arrays(longest=100))
def test_bitmap_lookup(drawn):
    (keep,) = drawn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_LARGEST_DENSE_TABLE", 0)
        rule = cells.lookup_rule(Mask.from_dense(keep), np.asarray)
    assert np.array_equal(rule(*np.indices(keep.shape)), keep)


def test_density_grid_shrinks_and_enlarges():
    triangle = Mask.from_dense(np.tri(4, dtype=bool))
    assert density_grid(triangle, 2, 2).tolist() == [[0.75, 0], [1, 0.75]]
    assert np.array_equal(density_grid(triangle, 8, 12), np.tri(4).repeat(2, 0).repeat(3, 1))


def test_a_lone_entry_shows_beside_a_dense_part():
    mask = Mask.from_runs(
        (10**5, 10**5), np.r_[:50000, 99999], np.r_[[0] * 50000, 99999], np.r_[[50000] * 50000, 10**5]
    )
    assert text_picture(mask, 4).splitlines() == ["┌────┐", "│██  │", "│   ░│", "└────┘"]


def test_many_ranges_are_concatenated_in_parts():
    random = np.random.default_rng(0)
    starts, lengths = random.integers(0, 1000, 200_000), random.integers(0, 4, 200_000)
    lengths[60_000:140_000] = 0  # a whole part with nothing in it
    want = [start + i for start, length in zip(starts, lengths, strict=True) for i in range(length)]
    assert concatenated_ranges(starts, lengths).tolist() == want


def test_what_a_user_keeps_with_a_mask_does_not_displace_its_own():
    mask = Mask.from_dense(np.ones((2, 2), bool))
    mask.cached("csr", mask.to_scipy)
    mask.cached("causal", lambda: True)
    assert mask.csr()[1].tolist() == [0, 1, 0, 1]
    assert mask.causal().nnz == 3


def test_only_the_plans_that_were_used_last_stay_but_what_a_user_keeps_does():
    mask = Mask.from_ranges((4, 4), 0, 4)
    own, busy = [mask.cached(key, object) for key in range(100)], mask.cached_plan("busy", object)
    plans = []
    for batch in range(100):
        plans.append(weakref.ref(mask.cached_plan(batch, set)))
        assert mask.cached_plan("busy", object) is busy
    assert [plan() is not None for plan in plans] == [False] * 85 + [True] * 15
    assert [mask.cached(key, object) for key in range(100)] == own


@quickly
@given(arrays(longest=30), st.sampled_from([1, 10]))
def test_the_transpose(drawn, width):
    keep = drawn[0].repeat(width, axis=1)
    assert_is(Mask.from_dense(keep).T, keep.T)


def test_transposing_follows_the_runs_and_not_the_entries():
    n = 300_000
    assert Mask.from_ranges((n, n), 0, np.arange(n) + 1).T.digest == Mask.from_ranges((n, n), np.arange(n), n).digest


@quickly
@given(arrays())
def test_the_index_of_each_entry(drawn):
    (keep,), mask = drawn, Mask.from_dense(drawn[0])
    rows, keys = np.nonzero(keep)
    assert mask.entry_indices(rows[::-1], keys[::-1]).tolist() == list(range(len(rows)))[::-1]
    for absent in [*np.argwhere(~keep)[:9], (0, -1), (-1, 0), (len(keep), 0), (0, 2**32), (2**32, 0)]:
        with pytest.raises(InputError, match="has no entry"):
            mask.entry_indices(*absent)
