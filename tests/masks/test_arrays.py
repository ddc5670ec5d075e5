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
        (np.ones((2, 2, 2), bool), InputError, "a mask for each head or batch item"),
        (sp.coo_array(np.ones(3)), InputError, "two axes"),
        (np.ones((0, 2), bool), InputError, "not 0 x 2"),
        (np.where(KEEP, 0, -1e9), InputError, "additive mask"),
        (np.full((2, 2), np.nan), InputError, "holds nan"),
        (np.array([[0, 1, 2], [1, 2, 0]]), InputError, "use attnbench.load_graph"),
        (None, InputError, "not NoneType"),
        ([[True], [True, False]], InputError, "cannot be read as an array"),
        (sp.csr_array(([1], [7], [0, 1]), shape=(1, 2)), InputError, "damaged"),
    ],
)
def test_refusals(source, error, message):
    with pytest.raises(error, match=message):
        load_mask(source)


def test_a_mask_that_holds_stored_zeros_cannot_drop_them_later():
    numbers = sp.csr_array(([0.0, 1.0], [0, 1], [0, 1, 2]))
    for mask in (load_mask(numbers), load_mask(numbers).causal(), load_mask(numbers).T):
        with pytest.raises(InputError, match="load it with drop_zeros=True"):
            load_mask(mask, drop_zeros=True)
    assert load_mask(load_mask(numbers, drop_zeros=True), drop_zeros=True).nnz == 1


@pytest.mark.parametrize("drop_zeros", [False, True])
def test_values_come_in_the_order_of_the_entries(drop_zeros):
    matrix = sp.coo_array(([5, 0, 2, 3, 4, -4], ([1, 0, 0, 1, 1, 1], [2, 1, 0, 2, 0, 0])))
    assert load_mask(matrix).values is None
    mask = load_mask(matrix, drop_zeros, keep_values=True)
    assert mask.values.tolist() == ([2, 0, 8] if drop_zeros else [2, 0, 0, 8])
    assert np.array_equal(mask.values, matrix.toarray()[mask.to_dense()])


@pytest.mark.parametrize("source", [KEEP, sp.csr_array(KEEP), "causal:n=4", load_mask(sp.csr_array(2.0 * KEEP))])
def test_a_source_with_no_values_says_so(source):
    with pytest.raises(InputError, match="has no values"):
        load_mask(source, keep_values=True)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "bfloat16", "float32"])
def test_tensors(dtype):
    torch = pytest.importorskip("torch")
    dense = torch.from_numpy(KEEP).to(getattr(torch, dtype))
    sparse = [dense.to_sparse_coo(), dense.to_sparse_csr(), dense.to_sparse_csc()]
    for tensor in [dense, dense[None, None], *sparse, dense.to_sparse_bsr((2, 4)), dense.to_sparse_bsc((2, 4))]:
        assert np.array_equal(load_mask(tensor).to_dense(), KEEP)
    weights = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], [1.0, 2, 3], requires_grad=True)
    assert load_mask(weights, keep_values=True).values.tolist() == [2, 4]
