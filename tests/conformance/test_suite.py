from pathlib import Path

import pytest

from attnbench import InputError
from attnbench.conformance import CASES, FEATURE_CASES, check_case
from attnbench.problem.dtypes import DTYPES
from tests.conformance.broken import Faulty, sound

# fault -> a case and a type that must expose it
FAULTS = {
    "averages_v": ("dense", "int8"),
    "cached_result": ("dense", "fp32"),
    "causal_top_left": ("causal-2x5", "bf16"),
    "changes_q": ("dense", "fp32"),
    "constant": ("dense", "int8"),
    "divides_empty_rows": ("empty-rows", "fp32"),
    "drops_channel_tail": ("d-72", "bf16"),
    "drops_ragged_tile": ("length-1025", "fp32"),
    "drops_zero_scores": ("zero-scores", "fp32"),
    "finite_mask_value": ("low-scores", "fp32"),
    "first_heads_mask": ("mask-per-head", "int8"),
    "first_items_padding": ("padding", "int8"),
    "fixed_scale": ("scale", "bf16"),
    "half_precision_inside": ("dense", "fp32"),
    "ignores_strides": ("layout-bshd", "fp32"),
    "kv_head_modulo": ("grouped-queries", "int8"),
    "loses_one_key_of_long_rows": ("count-long-row", "int8"),
    "maximum_before_mask": ("masked-high-scores", "fp32"),
    "maximum_starts_at_zero": ("low-scores", "fp32"),
    "multiplies_idle_values": ("nan-in-unused-keys", "fp32"),
    "no_maximum": ("high-scores", "fp32"),
    "rounds_against_row_maximum": ("heavy-first-key", "int8"),
    "sixteen_bit_keys": ("long-row", "bf16"),
    "skips_empty_rows": ("causal-5x2", "int8"),
    "swaps_probability_columns": ("dense", "int8"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_caught_where_the_kernel_without_it_passes(fault):
    assert check_case(sound, *FAULTS[fault]).status == "passed"
    assert check_case(Faulty(fault), *FAULTS[fault]).status == "failed"


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
@pytest.mark.parametrize("case", [name for name in CASES if name.startswith("count-")])
def test_counting_finds_one_lost_key_and_says_where(case, dtype):
    class LosesOneKey(Faulty):
        def keys(self, problem, item, head):
            keep = super().keys(problem, item, head)
            keep[3, keep[3].nonzero()[0][700]] = False
            return keep

    outcome = check_case(LosesOneKey("one key"), case, dtype)
    assert outcome.status == "failed"
    assert outcome.reason.startswith("row 3 of head ")
    assert "of the keys in range(" in outcome.reason
    assert outcome.error < outcome.tolerance  # the usual measure cannot see it


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernel", ["auto", "numba-tile", "numba-rows", "numpy-flash", "numpy-dense"])
def test_built_in_kernels_conform(kernel, dtype):
    expected = "unsupported" if kernel.startswith("numpy") and dtype == "int8" else "passed"
    outcomes = {case: check_case(kernel, case, dtype, threads=2) for case in CASES}
    assert {case: outcome for case, outcome in outcomes.items() if outcome.status != expected} == {}


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
@pytest.mark.parametrize("mode", ["forward", "backward"])
def test_the_baseline_conforms_with_every_feature(dtype, mode):
    cases = FEATURE_CASES | (CASES if (mode, dtype) in [("backward", "fp32"), ("backward", "fp16")] else {})
    outcomes = {case: check_case("numpy-dense", case, dtype, threads=1, mode=mode) for case in cases}
    assert {case: outcome for case, outcome in outcomes.items() if outcome.status != "passed"} == {}


def test_a_kernel_gets_no_feature_that_it_does_not_declare():
    outcomes = [check_case(sound, case) for case in FEATURE_CASES] + [check_case(sound, "dense", mode="backward")]
    assert {outcome.status for outcome in outcomes} == {"unsupported"}
    assert outcomes[-1].reason == "it does not take backward"


def test_the_sound_kernel_conforms_in_int8():
    assert {check_case(sound, case, "int8").status for case in CASES} == {"passed"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"case": "dens"}, "did you mean dense"),
        ({"dtype": "float32"}, "fp32"),
        ({"backend": "gpu"}, "not a gpu kernel"),
        ({"kernel_args": {"tile": 4}}, "no tuning value 'tile'"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(InputError, match=words):
        check_case(**{"kernel": f"{Path(__file__).parent}/broken.py:sound", "case": "dense"} | arguments)
