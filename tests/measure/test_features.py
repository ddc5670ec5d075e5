"""The harness fails a kernel that declares a term, or the backward pass, and gets it wrong."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import attnbench
from attnbench import InputError, Kernel
from attnbench.kernels.registry import find_kernel
from attnbench.problem.problem import FEATURES
from attnbench.stages import stage
from tests.measure.plain import Plain, with_terms
from tests.measure.test_harness import assert_wrong, run

TERMS = {"bias": "normal", "edge_bias": "normal", "alibi": True, "softcap": 50, "sinks": True}


class Baseline(Kernel):
    """numpy-dense on a changed problem, with `after(tensors)` at the end of each call."""

    name, features = "changed", FEATURES

    def __init__(self, after=lambda tensors: None, **changes):
        self.after, self.changes = after, changes

    def prepare(self, problem, tensors):
        unused = {
            "slopes" if name == "alibi" else name: None
            for name in self.changes
            if hasattr(tensors, name) or name == "alibi"
        }
        prepared = find_kernel("numpy-dense", "cpu").prepare(
            replace(problem, **self.changes), replace(tensors, **unused)
        )
        return prepared._replace(call=lambda: (prepared.call(), self.after(tensors))[0])


@pytest.mark.parametrize(
    ("dtype", "mask"), [("fp32", "causal:n=96"), ("bf16", "dense:n=700,m=8"), ("bf16", "window:n=64,radius=1")]
)
@pytest.mark.parametrize("term", TERMS)
def test_ignoring_a_term_fails(term, dtype, mask):
    for terms in ({term: TERMS[term]}, TERMS):
        assert run(Baseline(), mask, dtype=dtype, d=16, **terms)["status"] == "ok"
        assert_wrong(run(Baseline(**{term: None}), mask, dtype=dtype, d=16, **terms))


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(("term", "mode"), [("bias", "forward"), ("edge_bias", "backward"), ("sinks", "forward")])
def test_reading_a_term_in_set_up_fails(term, mode, dtype):
    class CopiesTheTerm(Baseline):
        def prepare(self, problem, tensors):
            return super().prepare(problem, replace(tensors, **{term: getattr(tensors, term).copy()}))

    assert_wrong(run(CopiesTheTerm(), d=16, dtype=dtype, mode=mode, **{term: TERMS[term]}), "rewritten in place")


@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo("f4").min])
def test_a_row_that_a_finite_bias_hides_whole_excuses_no_other(hidden):
    """As a model's additive mask does for padded queries."""
    inputs = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 40, 8)), strict=True))
    inputs["bias"] = np.where(np.tri(40) * (np.arange(40) > 3), 0, hidden)
    assert run(Baseline(), None, inputs=inputs, return_lse=True)["status"] == "ok"
    spoilt = run(Baseline(lambda t: np.multiply(t.out, 1.01, out=t.out)), None, inputs=inputs)
    assert_wrong(spoilt, "is off by")
    assert spoilt["reason"].startswith("row")  # on these inputs, and not on a probe


def test_a_wrong_or_missing_lse_fails():
    assert run(Baseline(), return_lse=True, dtype="bf16")["status"] == "ok"
    assert_wrong(run(Baseline(lse=False), return_lse=True), "in lse, row 0 of head 0, batch item 0 holds NaN")
    assert_wrong(run(Baseline(lambda t: np.add(t.lse, 0.03, out=t.lse)), return_lse=True, dtype="bf16"), "in lse")


def test_the_first_items_mask_for_all_fails():
    def rule(item, head, query, key):
        return key <= query + 9 * (item == 2)

    inputs = dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 3, 1, 40, 8)), strict=True))
    inputs["mask"] = rule(*np.ogrid[:3, :1, :40, :40])
    assert run(Baseline(), None, inputs=inputs)["status"] == "ok"
    first = attnbench.load_mask("causal:n=40")
    assert_wrong(run(Baseline(masks=(first,), item_masks=False), None, inputs=inputs), "batch item 2")
    assert run(Plain(), None, inputs=inputs)["reason"] == "it does not take item_masks"


def test_a_rule_is_evaluated_for_the_real_counts(tmp_path):
    (tmp_path / "rule.py").write_text("def keep(b, h, i, j): return j <= i + 9 * (b == 3) + (h == 2)")
    results = attnbench.run(f"{tmp_path}/rule.py:keep:n=20", batch=[1, 4], heads=3, kernel="numpy-dense", iters=1)
    b, h, i, j = np.ogrid[:4, :3, :20, :20]
    kept = j <= i + 9 * (b == 3) + (h == 2)
    assert [(r["status"], r["pairs"]) for r in results] == [("ok", kept[:1].sum()), ("ok", kept.sum())]


@pytest.mark.parametrize(("dtype", "factor"), [("fp32", 1.001), ("fp16", 1.03), ("bf16", 1.2)])
@pytest.mark.parametrize("name", ["grad_q", "grad_k", "grad_v"])
def test_one_wrong_gradient_of_three_fails(name, dtype, factor):
    def spoil(tensors):
        getattr(tensors, name)[0, 0, 50] *= factor

    assert_wrong(run(Baseline(spoil), mode="backward", dtype=dtype), f"in {name}, row 50 of head 0")


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_the_backward_pass_is_counted_and_padded_keys_must_get_zeros(layout):
    options = {"mode": "backward", "lengths": [90, 96], "heads": 4, "kv_heads": 2, "d": 8, "dv": 4, "layout": layout}
    result = run(Baseline(), **options | TERMS)
    assert (result["status"], result["mode"], result["flops"]) == ("ok", "backward", 2 * (24 + 8) * result["pairs"])
    assert_wrong(run(Baseline(lambda t: t.grad_k[0, 1, 93].fill(1e-20)), **options), "takes no part, and is not zero")


def test_a_files_own_values_are_the_edge_bias(tmp_path):
    matrix = scipy.sparse.random_array((30, 30), density=0.3, rng=0).tocoo()
    scipy.io.mmwrite(tmp_path / "m.mtx", matrix)
    seen = []
    result = run(Baseline(lambda tensors: seen.append(tensors.edge_bias)), tmp_path / "m.mtx", edge_bias="values")
    assert result["status"] == "ok"
    np.testing.assert_allclose(seen[0][0], matrix.tocsr().data, rtol=1e-6)
    scipy.io.mmwrite(tmp_path / "m.mtx", 2 * matrix)
    assert run("numpy-dense", tmp_path / "m.mtx", edge_bias="values")["key"] != result["key"]


def test_an_inputs_file_needs_no_other_option(tmp_path):
    rng, seen = np.random.default_rng(0), []
    arrays = dict(zip("qkv", rng.standard_normal((3, 2, 3, 20, 4)), strict=True)) | {"bias": rng.random((3, 1, 20))}
    np.savez(tmp_path / "x.npz", **arrays, mask=rng.random((2, 1, 1, 20)) < 0.7, causal=True, scale=0.3)

    class Spy(Baseline):
        def prepare(self, problem, tensors):
            prepared = super().prepare(problem, tensors)
            prepared.call()
            seen.extend([problem, tensors.out.copy()])
            return prepared

    result = run(Spy(), None, inputs=tmp_path / "x.npz", dtype="fp64")
    assert [result[name] for name in ("status", "causal", "scale", "bias")] == ["ok", True, 0.3, "inputs"]
    kept = np.load(tmp_path / "x.npz")["mask"] & np.tri(20, dtype=bool)
    assert result["pairs"] == 3 * kept.sum()
    np.testing.assert_allclose(seen[1], with_terms(seen[0], arrays)[0], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"softcap": 0}, "softcap: should be greater than 0"),
        ({"edge_bias": "values"}, "has no values"),
        ({"mode": "backward", "dtype": "int8"}, "int8 has no backward pass"),
        ({"inputs": dict.fromkeys(["q", "k", "v", "bias"], np.ones((96, 3)))}, "must broadcast"),
        ({"inputs": dict.fromkeys("qkv", np.ones((96, 3))) | {"bias": np.nan}}, "bias holds NaN"),
        ({"inputs": [np.ones((96, 3))] * 2}, "must hold arrays named q, k and v"),
    ],
)
def test_bad_input_names_its_cause(options, words):
    with pytest.raises(InputError, match=words):
        run("numpy-dense", **options)


def test_stages_are_measured_apart_from_the_timing():
    def marks(q, k, v, mask):
        with stage("fill"):
            np.ones(1000)
        with stage("attend"):
            return attnbench.attention(q, k, v, mask, kernel="numpy-dense")

    marked, plain = run(marks, "causal:n=32"), run(Plain(), "causal:n=32")
    assert {"fill", "attend"} <= set(marked["stages_ms"])
    assert min(marked["first_call_s"], *marked["stages_ms"].values()) > 0
    assert plain["stages_ms"] is None


def test_int8s_output_scale_is_not_applied_to_the_lse():
    class WithLse(Plain):
        features = ("lse",)

        def prepare(self, problem, tensors):
            def call():
                plain.call()
                arrays = {name: getattr(tensors, name) * getattr(tensors.scales, name) for name in "qkv"}
                tensors.lse[...] = with_terms(problem, arrays)[1]

            plain = super().prepare(problem, tensors)
            return plain._replace(call=call)

    assert run(WithLse(), dtype="int8", return_lse=True)["status"] == "ok"


def test_a_gradient_too_large_for_its_type_is_bad_input_and_unused_arrays_are_named():
    q, k, v = np.random.default_rng(0).uniform(-1, 1, (3, 96, 64))
    result = run(
        "numpy-dense", inputs={"q": 4 * q, "k": 4 * k, "v": 6e4 * v, "attn_mask": q}, dtype="fp16", mode="backward"
    )
    assert (result["cause"], "too large for fp16" in result["reason"]) == ("input", True)
    assert "Unused in arrays: attn_mask." in result["note"]
