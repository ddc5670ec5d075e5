"""Each pattern against its rule written out pair by pair."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench import load_mask
from attnbench.errors import EmptyMaskError, InputError, TooLargeError
from attnbench.masks.patterns.catalogue import PATTERNS
from attnbench.masks.picture import text_picture
from attnbench.masks.text import files_of, names_file, relative_to
from tests.peak_memory import allocates_under

quickly = settings(max_examples=40, deadline=None, derandomize=True)

# p is the query's position, and a (from 0) and b (from 1) stand for the keys' values.
ANY_SHAPE = {
    "dense": lambda p, k, a, b: True,
    "causal": lambda p, k, a, b: k <= p,
    "window:radius={a}": lambda p, k, a, b: abs(p - k) <= a,
    "window:left={a},right={b}": lambda p, k, a, b: p - a <= k <= p + b,
    "window:left={a}": lambda p, k, a, b: p - a <= k <= p,
    "window:right={a}": lambda p, k, a, b: p <= k <= p + a,
    "dilated:radius={a},dilation={b}": lambda p, k, a, b: abs(p - k) in range(0, a + 1, b),
    "prefix:length={a}": lambda p, k, a, b: k in range(a) or k <= p,
    "global:count={b}": lambda p, k, a, b: p in range(b) or k in range(b),
    "block:size={b}": lambda p, k, a, b: p >= 0 and int(p / b) == int(k / b),
    "longformer:radius={a}": lambda p, k, a, b: abs(p - k) <= a or 0 in (p, k),
    "longformer:radius={a},globals={b}": lambda p, k, a, b: abs(p - k) <= a or p in range(b) or k < b,
    "global:count=1+window:radius={a}&causal": lambda p, k, a, b: 0 in (p, k) or 0 <= p - k <= a,
    "causal&block:size={b}+window:right=0": lambda p, k, a, b: k <= p and p // b == k // b,
}
NO_TALLER = {
    "global:every={b}": lambda p, k, a, b: not (p % b and k % b),
    "longformer:radius={a},every={b}": lambda p, k, a, b: abs(p - k) <= a or not (p % b and k % b),
    "bigbird:block={b},radius={a},random=0": lambda p, k, a, b: abs(p // b - k // b) <= a or min(p, k) < b,
}


def assert_follows(text, rule):
    """The runs, and the formula after a trip to another process."""
    mask = pickle.loads(pickle.dumps(load_mask(text)))
    m, n = mask.shape
    keep = np.array([[rule(query + n - m, key) for key in range(n)] for query in range(m)])
    assert mask.digest == load_mask(keep).digest
    assert np.array_equal(mask.rule(np.asarray)(*np.indices((m, n))), keep)
    assert np.array_equal(mask.causal().rule(np.asarray)(*np.indices((m, n))), np.tril(keep, n - m))


@pytest.mark.parametrize(("template", "rule"), (ANY_SHAPE | NO_TALLER).items())
@quickly
@given(m=st.integers(1, 16), n=st.integers(1, 16), a=st.integers(0, 18), b=st.integers(1, 18))
def test_pattern(template, rule, m, n, a, b):
    m = min(m, n) if template in NO_TALLER else m
    assert_follows(f"{template.format(a=a, b=b)}&dense:n={n},m={m}", lambda p, k: rule(p, k, a, b))


@quickly
@given(st.lists(st.integers(1, 5), min_size=2, max_size=3), st.integers(0, 5), st.integers(0, 3))
def test_grids(sides, radius, fewer_rows):
    points = list(np.ndindex(*sides))
    name, axes = ("neighborhood", "height width") if len(sides) == 2 else ("stencil", "depth height width")
    keys = ",".join(f"{axis}={side}" for axis, side in zip(axes.split(), sides, strict=True))
    assert_follows(
        f"{name}:{keys},radius={radius},m={max(1, len(points) - fewer_rows)}",
        lambda p, k: all(abs(x - y) <= radius for x, y in zip(points[p], points[k], strict=True)),
    )


@quickly
@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.sampled_from("/,"))
def test_documents_and_chosen_tokens(numbers, separator):
    owner = [document for document, length in enumerate(numbers) for _ in range(length)]
    listed = separator.join(map(str, numbers))
    assert_follows(f"documents:lengths={listed},m={len(owner) // 2 + 1}", lambda p, k: owner[p] == owner[k])
    assert_follows(f"global:tokens={listed},n=9", lambda p, k: p in numbers or k in numbers)


def test_a_count_of_documents_is_equal_unless_seeded():
    assert load_mask("documents:n=10,count=3").digest == load_mask("documents:lengths=3/3/4").digest
    seeded = load_mask("documents:n=100,count=7,seed=1")
    lengths = np.diff([*np.unique(seeded.starts), 100])
    assert len(lengths) == 7
    assert np.ptp(lengths) > 1
    assert seeded.digest == load_mask(f"documents:lengths={'/'.join(map(str, lengths))}").digest


@pytest.mark.parametrize(
    "texts",
    [
        ("stencil:side=4", "stencil:n=64", "stencil:n=64,depth=4", "stencil:depth=4,height=4,width=4,radius=1"),
        ("neighborhood:n=12,width=4,radius=1", "neighborhood:height=3,width=4,radius=1"),
        ("window:n=9,radius=2&causal", " Window: N = 9, radius=2, & CAUSAL ", "causal:n=9&window:n=9,left=2"),
        ("random:n=40,density=0.25", "random:n=40,sparsity=0.75,seed=0", "random:n=40,density=0.025e+1"),
    ],
)
def test_ways_to_say_the_same(texts):
    assert len({load_mask(text).digest for text in texts}) == 1


RANDOM = [
    "random:n=90,m=50,density=0.1",
    "random:n=90,density=0.8",
    "block:n=90,m=101,size=8,density=0.3",
    "bigbird:n=90,m=61,block=4",
    "bigbird:n=90,sparsity=0.7",
    "powerlaw:n=90,m=40,degree=6",
    "documents:n=90,count=5",
]


@pytest.mark.parametrize("text", RANDOM)
def test_random_patterns_follow_their_seed_and_their_rule(text):
    first, again, other = (load_mask(f"{text},seed={seed}") for seed in (1, 1, 2))
    assert first.digest == again.digest != other.digest
    rule = pickle.loads(pickle.dumps(first)).rule(np.asarray)
    assert np.array_equal(rule(*np.indices(first.shape)), first.to_dense())


def test_rules_work_on_tensors():
    torch = pytest.importorskip("torch")
    fixed = [f"{template.format(a=3, b=4)}&dense:n=20,m=15" for template in ANY_SHAPE | NO_TALLER]
    for text in [*fixed, *RANDOM, "stencil:side=3", "neighborhood:side=5,radius=1", "global:n=9,tokens=2/5"]:
        mask = load_mask(text)
        table = torch.vmap(torch.vmap(mask.rule(torch.as_tensor), (None, 0)), (0, None))(*map(torch.arange, mask.shape))
        assert np.array_equal(table, mask.to_dense()), text


@pytest.mark.parametrize("density", [0.001, 0.3, 0.97, 1])
def test_random_has_the_exact_count_spread_evenly(density):
    keep = load_mask(f"random:m=800,n=1000,density={density}").to_dense()
    assert keep.sum() == round(density * keep.size)
    counts = keep.reshape(4, 200, 4, 250).sum((1, 3))
    assert np.abs(counts - 50000 * density).max() <= 4 * (50000 * density * (1 - density)) ** 0.5


def test_random_blocks_are_whole():
    tiles = load_mask("block:n=80,size=8,density=0.25").to_dense().reshape(10, 8, 10, 8)
    assert tiles.all((1, 3)).sum() == tiles.any((1, 3)).sum() == 25
    bigbird, fixed = (load_mask(f"bigbird:n=512,block=4,random={count}").to_dense() for count in (3, 0))
    assert np.array_equal(bigbird, bigbird[::4, ::4].repeat(4, 0).repeat(4, 1))
    assert (bigbird >= fixed).all()
    assert 0.9 * 3 * 128 < (bigbird > fixed).sum() / 16 <= 3 * 128


def test_powerlaw_is_symmetric_with_hubs():
    mask = load_mask("powerlaw:n=4000,degree=10")
    assert (mask.to_scipy() != mask.to_scipy().T).nnz == 0
    assert 9 < mask.degrees.mean() <= 10
    assert mask.degrees.max() > 50 * np.median(mask.degrees)
    assert load_mask("powerlaw:n=4000,degree=10,exponent=0").degrees.max() < 40


@pytest.mark.parametrize("name", ["window", "global", "random", "bigbird"])
@pytest.mark.parametrize("n", [512, 1000, 2048])
@pytest.mark.parametrize("sparsity", [0, 0.5, 0.8, 0.9, 0.98])
def test_sparsity_in_place_of_sizes(name, n, sparsity):
    tolerance = 0.03 * (1 - sparsity) + 1 / n if name == "bigbird" and n % 64 else 2 / n
    assert 1 - load_mask(f"{name}:n={n},sparsity={sparsity}").nnz / n**2 == pytest.approx(sparsity, abs=tolerance)


@pytest.mark.parametrize(
    ("text", "nnz"),
    [
        ("dense:n=131072", 2**34),
        ("causal:n=131072", 2**16 * (2**17 + 1)),
        ("window:n=131072,left=1023+global:count=4&causal", 1028 * 131072 - 1028 * 1027 // 2),
        ("bigbird:n=131072,random=0", 64 * 64 * (5 * 2048 - 6)),
        ("documents:n=131072,count=2&causal", 2**16 * (2**16 + 1)),
    ],
)
def test_memory_follows_runs(text, nnz):
    with allocates_under(40e6):
        assert load_mask(text).nnz == nnz


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("casual:n=8", "did you mean causal?"),
        ("neighbourhood:side=8", "did you mean neighborhood?"),
        ("causal", "size is missing: give n="),
        ("causal:m=3", "size is missing"),
        ("causal:1024", "should be key=value"),
        ("causal n=8", "a colon goes between"),
        ("causal:n=8+", "a pattern is missing"),
        ("causal:n=8&dense:n=9", "both n=8 and n=9"),
        ("causal:n=8,N=8", "given twice"),
        ("causal:n=0", "n must be a whole number from 1"),
        ("causal:n=1,024", "not '1,024'"),
        ("causal:n=99999999999999999999", "n must be"),
        ("window:n=8,radious=2", "did you mean radius?"),
        ("window:n=8", "window: give one of radius="),
        ("window:n=8,radius=-1", "radius must be"),
        ("window:n=8,radius=1,left=2", "radius= and left= cannot be given together"),
        ("window:n=8,sparsity=90", "from 0 to 1"),
        ("random:n=8,density=nan", "from 0 to 1"),
        ("dilated:n=8", "radius= is missing"),
        ("global:n=8,tokens=8", "the last is 7"),
        ("documents:n=8,lengths=3/4", "both n=8 and n=7"),
        ("documents:n=8,count=9", "count must be from 1 to n"),
        ("documents:n=8,m=9,count=2", "cannot be more than n"),
        ("stencil:n=10", "does not fill a grid"),
        ("bigbird:n=512,block=64,sparsity=0.9", "bring the sparsity down to 0.4688"),
    ],
)
def test_a_bad_pattern_names_its_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_mask(text)


@pytest.mark.parametrize(
    "text",
    [
        "random:n=3000000,density=0.5",
        "dilated:n=3000000,radius=3000000",
        "global:n=3000000,every=2",
        "powerlaw:n=3000000,degree=3000000",
        "block:n=3000000,size=2,density=0.5",
        "bigbird:n=3000000,block=1,random=1000000",
    ],
)
def test_a_pattern_too_large_is_refused_with_its_size(text):
    with pytest.raises(TooLargeError, match=r"needs [\d.]+ TB"):
        load_mask(text)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.data())
def test_any_keys_give_a_mask_or_a_refusal(data):
    name = data.draw(st.sampled_from(list(PATTERNS)))
    code = PATTERNS[name].build.__code__
    keys = st.sampled_from(["m", *code.co_varnames[1 : code.co_argcount]])
    written = data.draw(st.dictionaries(keys, st.sampled_from(["0", "1", "2", "3", "9", "0.5", "70"]), max_size=3))
    try:
        mask = load_mask(f"{name}:n=27," + ",".join(f"{key}={value}" for key, value in written.items()))
    except InputError:
        return
    assert load_mask(np.broadcast_to(mask.rule(np.asarray)(*np.indices(mask.shape)), mask.shape)).digest == mask.digest


def test_an_empty_pattern_is_refused():
    with pytest.raises(EmptyMaskError, match="no entries"):
        load_mask("random:n=8,density=0")


def test_a_shape_serves_only_where_the_text_has_no_size():
    assert load_mask("window:radius=1", shape=(3, 5)).shape == (3, 5)
    assert load_mask("causal:n=4", shape=9).shape == (4, 4)


def test_an_existing_path_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dense:n=4").write_text("%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 1\n")
    assert load_mask("dense:n=4").nnz == 1
    for missing in ("dense.mtx", "masks/causal", "nothing", "c++/a.mtx", "a&b.mtx", "run:3.mtx", ""):
        assert names_file(missing), missing
        with pytest.raises(FileNotFoundError, match="no such file"):
            load_mask(missing)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.mtx", "/base/a.mtx"),
        ("/a.mtx", "/a.mtx"),
        ("causal:n=4&dense", "causal:n=4&dense"),
        ("suitesparse:HB/nos5", "suitesparse:HB/nos5"),
        ("my.py:rule:n=4&causal+sub/b.py:f", "/base/my.py:rule:n=4&causal+/base/sub/b.py:f"),
        ("causal:n=4&my.py:rule", "causal:n=4&/base/my.py:rule"),
    ],
)
def test_paths_from_another_folder(text, expected):
    assert relative_to(text, Path("/base")) == expected


def test_the_manual_shows_every_pattern_as_it_is():
    page = (Path(__file__).parents[2] / "docs/patterns.md").read_text()
    shown = re.findall(r"\$ attnbench mask show --size (\d+) '?(\S+?)'?\n(┌.*?┘)", page, re.DOTALL)
    assert {text.partition(":")[0] for _, text, _ in shown} == set(PATTERNS)
    for size, text, picture in shown:
        if "seed" not in text:  # NumPy does not promise the same draws in every version
            assert text_picture(load_mask(text), int(size)) == picture


def test_the_files_that_a_text_names(tmp_path):
    (rules := tmp_path / "a+b.py").touch()
    assert files_of(f"{rules}:band:n=8&causal+other.py:rule") == [str(rules), "other.py"]
    assert files_of("~/causal:n=8.mtx") == [str(Path.home() / "causal:n=8.mtx")]
    assert files_of("window:n=8,radius=1&causal") == files_of("suitesparse:HB/bcsstk33") == []
