"""Masks from the user's own function, and the loading of the user's files."""

import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest

from attnbench import load_mask
from attnbench.errors import InputError
from attnbench.masks import user_rule
from attnbench.user_code import load_object
from tests.peak_memory import allocates_under

QUERY, KEY = np.indices((7, 9))
BAND = (QUERY >= KEY) & (QUERY - KEY < 3)
RULES = """
def band(q, k, width=3):
    return (q >= k) & (q - k < width)

def sliding(size):
    return lambda b, h, q, k: (q >= k) & (q - k < size)

def by_head(b, h, q, k):
    return band(q, k, h + 1)

def broken(q, k):
    return q >= missing
"""


@pytest.fixture
def rules(tmp_path):
    path = tmp_path / "c++ & more" / "rules.py"
    path.parent.mkdir()
    path.write_text(RULES)
    return path


@pytest.mark.parametrize(
    "rule",
    [
        lambda q, k: (q >= k) & (q - k < 3),
        lambda q, k: 0 <= q - k < 3,
        lambda q, k: 1 if q - k in (0, 1, 2) else 0,
        lambda q, k: BAND[q, k],
        lambda b, h, q, k: (q >= k) & (q - k < 3),
        lambda b, h, q, k: q >= k and q - k < 3,
    ],
)
def test_a_function_however_it_is_written(rule):
    assert np.array_equal(pickle.loads(pickle.dumps(load_mask(rule, shape=(7, 9)))).to_dense(), BAND)


POINTS = np.random.default_rng(0).random((9, 2))


@pytest.mark.parametrize("with_pytorch", [False, True])
@pytest.mark.parametrize(
    "rule",
    [
        lambda h, q, k: k in {0, 5} or q == k,
        lambda h, q, k: (q, k) in {(1, 2), (6, 0)},
        lambda h, q, k: (k <= q) | (h % 3 in {2}),
        lambda h, q, k: k <= q + {5: 2}.get(h, 0),
        lambda h, q, k: k in np.array([3]) or q == k,
        lambda h, q, k: np.linalg.norm(POINTS[q] - POINTS[k]) > 0.5,
        lambda h, q, k: True if h == 5 else k <= q,
    ],
)
def test_a_rule_written_for_one_pair_means_the_same_on_tables(rule, with_pytorch, monkeypatch):
    if with_pytorch:
        pytest.importorskip("torch")
    else:
        monkeypatch.setattr(user_rule, "sys", SimpleNamespace(modules={}))
        monkeypatch.setattr(user_rule, "find_spec", lambda name: None)
    keep = [[rule(5, q, k) for k in range(9)] for q in range(7)]
    assert np.array_equal(load_mask(lambda q, k: rule(5, q, k), shape=(7, 9)).to_dense(), keep)
    assert np.array_equal(load_mask(lambda b, h, q, k: rule(h, q, k), shape=(7, 9), head=5).to_dense(), keep)


def test_a_rule_of_the_key_alone():
    assert load_mask(lambda q, k: k < 2, shape=5).degrees.tolist() == [2] * 5


def test_flex_attentions_mask_mods():
    torch = pytest.importorskip("torch")
    from torch.nn.attention.flex_attention import and_masks, create_mask

    points = torch.cartesian_prod(torch.arange(5), torch.arange(4))

    def near(b, h, q, k):
        return (points[q] - points[k]).abs().max() <= 1  # right only for one pair at a time

    mask_mod = and_masks(near, lambda b, h, q, k: q >= k)
    assert np.array_equal(load_mask(mask_mod, shape=20).to_dense(), create_mask(mask_mod, 1, 1, 20, 20, "cpu")[0, 0])
    assert load_mask(lambda q, k: torch.abs(q - k) <= 1, shape=5).nnz == 13


@pytest.mark.parametrize(
    "text",
    [
        "{}:band:m=7,n=9",
        "{}:band,m=7,n=9",
        "{}:sliding:size=3,m=7,n=9",
        "{}:by_head:head=2,m=7,n=9",
        "dense:m=7,n=9&{0}:band:width=5&{0}:band+{0}:band:width=1",
    ],
)
def test_a_rule_in_a_file(rules, text):
    mask = pickle.loads(pickle.dumps(load_mask(text.format(rules))))
    assert np.array_equal(mask.to_dense(), BAND)
    assert np.array_equal(mask.rule(np.asarray)(QUERY, KEY), BAND)


def test_a_rule_is_evaluated_in_bounded_memory():
    with allocates_under(20e6):
        assert (
            load_mask(lambda q, k: abs(q - k) <= 9, shape=12000).digest == load_mask("window:n=12000,radius=9").digest
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "name the rule and the size"),
        (":band", "size is missing"),
        (":bend:n=9", "did you mean band?"),
        (":band:n=9,wide=1", "unexpected keyword argument 'wide'"),
        (":band:n=9,head=1", "for a rule of (batch, head, query, key)"),
        (":band:n=9000000", "too many"),
        (":sliding:n=9", "not (size); give any other argument as key=value"),
        (":by_head:n=9", "depends on its head index"),
        (":broken:n=9", "NameError: name 'missing' is not defined (rules.py, line 12: return q >= missing)"),
    ],
)
def test_a_bad_rule_in_a_file(rules, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_mask(f"{rules}{text}")


@pytest.mark.parametrize(
    ("rule", "shape", "message"),
    [
        (lambda q, k: q >= k, None, "shape=(m, n)"),
        (lambda q, k: q - k, 4, "returned -1"),
        (lambda q, k: None, 4, "returned None"),
        (lambda b, h, q, k: k <= q + b, 4, "depends on its batch index"),
        (lambda q, k: q > k or q < k, 100000, "write it with &, | and ~"),
        (lambda q, k: q > k or 1 / 0, 4, "ZeroDivisionError"),
    ],
)
def test_a_bad_function(rule, shape, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_mask(rule, shape=shape)


def test_a_users_file_runs_once_for_each_content_and_imports_its_neighbours(tmp_path):
    (tmp_path / "neighbour_of_mine.py").write_text("ONE = 1")
    mine = tmp_path / "mine.py"
    mine.write_text("from neighbour_of_mine import ONE\nvalue = [ONE + 1]")
    assert load_object(mine, "value") is load_object(mine, "value")
    mine.write_text("from neighbour_of_mine import ONE\nvalue = [ONE + 2]")
    assert load_object(mine, "value") == [3]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "SyntaxError"),
        ("\nimport not_there", "'not_there' (mine.py, line 2"),
        ("raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_users_file_that_fails_shows_its_real_error(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    for _ in range(2):
        with pytest.raises(InputError, match=re.escape(message)):
            load_object(tmp_path / "mine.py", "x")


def swallowing(b, h, q, k):
    try:
        return k <= q + np.arange(100)[h + 1] // 99
    except Exception:
        return k <= q


@pytest.mark.parametrize(
    "rule",
    [
        lambda b, h, q, k: (k <= q) | (h == 37),
        lambda b, h, q, k: (k <= q) | ((q == 3) & (np.arange(64)[h] == 63)),
        lambda b, h, q, k: k <= q + {11: 1}.get(h, 0),
        lambda b, h, q, k: (k <= q) | np.isin(h, [5, 7]),
        lambda b, h, q, k: k <= q + (f"{h}" == "5"),
        lambda b, h, q, k: k <= q + (h // 9 if isinstance(h, int | np.integer) else 0),
        lambda b, h, q, k: k <= q or (q == 7 and h > 40),
        swallowing,
    ],
)
def test_no_use_of_an_unnamed_index_goes_unseen(rule):
    with pytest.raises(InputError, match="depends on its head index"):
        load_mask(rule, shape=9)
    assert np.array_equal(load_mask(rule, shape=9, head=0).to_dense(), np.tri(9))


def test_a_rule_whose_table_holds_one_item_needs_no_index():
    lengths = np.array([3])
    assert load_mask(lambda b, h, q, k: k < lengths[b], shape=5).nnz == 15
