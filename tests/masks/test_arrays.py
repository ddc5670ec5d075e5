"""`load_mask` on the caller's own arrays."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

from attnbench import load_mask
from attnbench.errors import EmptyMaskError, InputError

KEEP = np.random.default_rng(0).random((6, 8)) < 0.4


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("make", [sp.coo_array, sp.coo_matrix])
@pytest.mark.parametrize("dtype", [bool, np.int8, complex])
def test_every_sparse_format(kind, make, dtype):
    matrix = make(KEEP.astype(dtype))
    matrix = matrix.tobsr((2, 2)) if kind == "bsr" else matrix.asformat(kind)
    assert np.array_equal(load_mask(matrix).to_dense(), KEEP)


@pytest.mark.parametrize(("values", "zeros"), [([1, 1, -1, 1], 0), ([0, 1, 0, 1], 1)])
def test_an_untidy_csr_is_read_and_left_as_it_was(values, zeros):
    matrix = sp.csr_array((values, [2, 0, 0, 1], [0, 3, 4]), shape=(2, 3))
    before = pickle.dumps(matrix)
    mask = load_mask(matrix)
    assert pickle.dumps(matrix) == before
    matrix.indices[:] = 0
    assert mask.to_dense().tolist() == [[True, False, True], [False, True, False]]
    assert mask.stored_zeros == zeros


def test_a_stored_zero_is_an_entry_but_a_stored_false_is_not():
    numbers = sp.csr_array(([0.0, 1.0], [0, 1], [0, 2]))
    assert [load_mask(x).nnz for x in (numbers, numbers.astype(bool))] == [2, 1]
    assert load_mask(numbers, drop_zeros=True).nnz == 1


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, lambda x: x.astype(np.uint8), lambda x: 1.0 * x])
def test_dense_arrays(convert):
    assert np.array_equal(load_mask(convert(KEEP[::-1, ::2])).to_dense(), KEEP[::-1, ::2])


def test_a_mask_passes_through():
    mask = load_mask(KEEP)
    assert load_mask(mask) is mask


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (np.zeros((2, 2), bool), EmptyMaskError, "no entries"),
        (sp.csr_array((2, 2)), EmptyMaskError, "no entries"),
        (np.ones((2, 2, 2), bool), InputError, "give a list of masks"),
        (sp.coo_array(np.ones(3)), InputError, "two axes"),
        (np.ones((0, 2), bool), InputError, "not 0 x 2"),
        (np.where(KEEP, 0, -1e9), InputError, "additive mask"),
        (np.full((2, 2), np.nan), InputError, "holds nan"),
        (None, InputError, "not NoneType"),
        ([[True], [True, False]], InputError, "cannot be read as an array"),
        (sp.csr_array(([1], [7], [0, 1]), shape=(1, 2)), InputError, "damaged"),
    ],
)
def test_refusals(source, error, message):
    with pytest.raises(error, match=message):
        load_mask(source)
