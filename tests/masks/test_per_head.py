"""`load_masks` against NumPy's broadcasting, and against FlexAttention's own tables."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import load_mask
from attnbench.errors import EmptyMaskError, InputError
from attnbench.masks.per_head import load_masks

BATCH, HEADS, M, N = SHAPE = 4, 3, 5, 7
KEEP = np.random.default_rng(0).random(SHAPE) < 0.5


def assert_is(found, keep, shape=SHAPE):
    """The same table, from the fewest masks."""
    keep, masks = np.broadcast_to(keep, shape), found.masks
    table = np.array([mask.to_dense() for mask in masks]).reshape(shape[0] if found.item_masks else 1, -1, *shape[2:])
    assert np.array_equal(np.broadcast_to(table, shape), keep)
    assert table.shape[:2] == (
        1 if (keep == keep[:1]).all() else shape[0],
        1 if (keep == keep[:, :1]).all() else shape[1],
    )
    assert len(set(masks)) == len({mask.to_dense().tobytes() for mask in masks})


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.tuples(*[st.booleans()] * 4), st.integers(0, 3), st.sampled_from(["array", "list", "view", "copy", "ones"]))
def test_booleans_broadcast(varies, dropped, form):
    keep = KEEP[tuple(slice(None if along else 1) for along in varies)][(0,) * dropped]
    view = np.broadcast_to(keep, SHAPE)
    source = {"array": keep, "list": keep.tolist(), "view": view, "copy": view.copy(), "ones": keep.astype(int)}[form]
    found = load_masks(source, BATCH, HEADS, (M, N))
    assert_is(found, keep)
    assert_is(found.causal(), keep & np.tri(M, N, N - M, dtype=bool))


def test_lists_of_any_sources():
    own = load_mask(KEEP[0, 0])
    found = load_masks([own, None, KEEP[0, 0].tolist()], BATCH, HEADS, (M, N))
    assert_is(found, np.stack([KEEP[0, 0], np.ones((M, N), bool), KEEP[0, 0]]))
    assert found.masks[0] is own
    by_item = [["dense"], list(KEEP[1]), KEEP[2], [own]]
    expected = np.broadcast_arrays(True, KEEP[1], KEEP[2], KEEP[0, 0])
    assert_is(load_masks(by_item, BATCH, HEADS, (M, N)), np.stack(expected))


def test_counts_that_are_not_given_are_the_sources_own():
    assert load_masks(KEEP)[1:] == (True, BATCH, HEADS)
    assert load_masks(["causal:n=4"] * 2)[1:] == (False, 1, 2)
    assert load_masks(lambda b, h, q, k: k <= q + b + h, shape=(M, N))[1:] == (False, 1, 1)


@pytest.mark.parametrize(
    ("rule", "evaluations"),
    [
        (lambda b, h, q, k: k <= q, 1),
        (lambda b, h, q, k: k < np.array([7, 7, 7, 2])[b], BATCH),
        (lambda b, h, q, k: abs(q - k) <= np.array([1, 1, 9])[h], HEADS),
        (lambda b, h, q, k: KEEP[b, h, q, k], BATCH * HEADS),
        (lambda b, h, q, k: k <= q + (h if b == 3 else 0), BATCH - 1 + HEADS),
    ],
)
def test_a_mask_mod_is_evaluated_for_each_index_that_it_reads(rule, evaluations):
    finished = []

    def counted(b, h, q, k):
        finished.append(rule(b, h, q, k))
        return finished[-1]

    found = load_masks(counted, BATCH, HEADS, (M, N))
    assert_is(found, np.reshape([rule(*at) for at in np.ndindex(SHAPE)], SHAPE))
    assert len(finished) == evaluations
    for mask in found.masks:
        assert np.array_equal(mask.rule(np.asarray)(*np.indices((M, N))), mask.to_dense())


def test_a_rule_in_a_file_gets_the_indices_that_its_text_does_not_name(tmp_path):
    (tmp_path / "rules.py").write_text("def wider(b, h, q, k):\n    return k <= q + b + 2 * h")
    b, h, q, k = np.ogrid[:BATCH, :HEADS, :M, :N]
    assert_is(load_masks(f"{tmp_path}/rules.py:wider:m=5,n=7", BATCH, HEADS), k <= q + b + 2 * h)
    assert_is(load_masks(f"dense:m=5,n=7&{tmp_path}/rules.py:wider:head=1", BATCH, HEADS), k <= q + b + 2)


def test_combined_mask_mods_of_pytorch_are_evaluated_once_where_that_is_enough():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    calls = []
    rule = flex.and_masks(flex.noop_mask, lambda b, h, q, k: calls.append(q) or q >= k)
    assert_is(load_masks(rule, BATCH, HEADS, (M, N)), np.tri(M, N, dtype=bool))
    assert len(calls) == 1


@pytest.mark.parametrize("block", [1, 4, (2, 3), 128])
def test_a_block_mask(block):
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

    lengths = torch.tensor([23, 9])

    def rule(b, h, q, k):
        return (k < lengths[b]) & ((abs(q - k) <= 5 * h) | (k % 9 == 0))

    shape = 2, 3, 18, 23
    blocks, keep = create_block_mask(rule, *shape, "cpu", block), create_mask(rule, *shape, "cpu").numpy()
    assert_is(load_masks(blocks), keep, shape)
    assert np.array_equal(load_mask(blocks, batch=1, head=2).to_dense(), keep[1, 2])
    with pytest.raises(InputError, match="as in batch=0"):
        load_mask(blocks)
    listed = BlockMask.from_kv_blocks(torch.tensor([1, 2]), torch.tensor([[1, 0], [1, 0]]), BLOCK_SIZE=2)
    assert np.array_equal(load_mask(listed).to_dense(), np.kron([[0, 1], [1, 1]], np.ones((2, 2))))


def test_stacks_of_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(KEEP)
    for source in (tensor, tensor.to_sparse_coo(), list(tensor), [list(item) for item in tensor]):
        assert_is(load_masks(source, BATCH, HEADS, (M, N)), KEEP)


def test_masks_may_be_empty_until_entries_are_required():
    nothing = np.zeros((M, N), bool)
    load_masks([nothing, ~nothing]).require_entries()
    found = load_masks([nothing, nothing])
    with pytest.raises(EmptyMaskError):
        found.require_entries()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (KEEP[:2], "2 masks for a batch of 4"),
        (["dense"] * 2, "2 masks for 3 heads"),
        (KEEP[None], "at most four axes"),
        (KEEP[:0], "is empty"),
        (KEEP[..., :6], "the mask is 5 x 6, but q and k have 5 and 7 rows"),
        ("causal:n=4", "the mask is 4 x 4"),
        (np.zeros((M, N)), "additive mask"),
        (np.where(KEEP, 0, -np.inf), "additive mask"),
        (True, "not bool"),
        ([], "two axes"),
    ],
)
def test_refusals(source, message):
    with pytest.raises(InputError, match=message):
        load_masks(source, BATCH, HEADS, (M, N))
