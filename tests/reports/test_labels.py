from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.reports.labels import shortened

ATTENTION = "body_encoder_layer_0_self_attention_multihead_attention_q_fully_connected.smtx"
DLMC = [
    f"data/dlmc/magnitude_pruning/0.5/{ATTENTION}",
    f"data/dlmc/magnitude_pruning/0.9/{ATTENTION}",
    "data/dlmc/magnitude_pruning/0.9/body_encoder_layer_0_ffn_conv1_fully_connected.smtx",
]


def test_long_names_keep_what_tells_them_apart():
    assert list(shortened(["data/cora.mtx", "data/pubmed.mtx"], 24).values()) == ["cora.mtx", "pubmed.mtx"]
    for others in ([], ["data/cora.mtx"]):
        labels = [shortened(DLMC + others, 24)[name] for name in DLMC]
        assert max(map(len, labels)) <= 24
        assert [("0.5" in label, "0.9" in label, "ffn" in label) for label in labels] == [
            (1, 0, 0),
            (0, 1, 0),
            (0, 1, 1),
        ]


def test_a_short_name_stays_whole_beside_a_long_one():
    assert (
        shortened(["causal:n=64", "causal:n=64; window:n=64,radius=4", "dense:n=8"], 20)["causal:n=64"] == "causal:n=64"
    )


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text("ab1./_:", min_size=1, max_size=12), max_size=6), st.integers(1, 8))
def test_names_stay_distinct(names, width):
    assert len(set(shortened(names, width).values())) == len(names)


def test_a_case_shows_only_the_options_that_vary(summary_of, result):
    summary = summary_of([result("data/a.mtx", d=d, dv=d, causal=True) for d in (32, 64)])
    assert [summary.labels[case] for case in summary.by_case] == ["d=32", "d=64"]
    assert summary.labels.shared == "data/a.mtx fp32 causal threads=2"


def test_a_pattern_keeps_its_name_among_others():
    labels = shortened(["random:n=8192,density=0.01", "random:n=512,density=0.1", "window:n=8192,radius=128"], 20)
    assert all(label.startswith(name[:6]) for name, label in labels.items())


def test_the_baseline_may_be_the_best_of_all_peers(summary_of, result):
    times = {"auto": 1.0, "numpy-flash": 2.0, "openvino": 3.0, "torch-sdpa": 4.0}
    results = [
        result("a.mtx") | {"kernel": kernel, "median_ms": ms, "repeat_medians_ms": [ms]} for kernel, ms in times.items()
    ]
    summary = summary_of(results, baseline="peers")
    assert summary.baseline_words == "the best peer"
    assert [summary.speedup(one) for one in summary.measurements if one.kernel == "auto"] == [3]
