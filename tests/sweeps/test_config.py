import json

import pytest

from attnbench import InputError
from attnbench.sweeps.config import config_schema, load_cases, shipped_configs
from attnbench.sweeps.sweep import shard_of


def cases(folder, text, **overrides):
    (folder / "sub").mkdir(exist_ok=True)
    (folder / "sub/c.yaml").write_text(text)
    return load_cases("sub/c.yaml", overrides)


def test_grids_defaults_lists_and_exclusions(folder):
    found = cases(
        folder,
        """
        tolerance: 1e-3
        label: 64:16
        kernel: [auto, numpy-dense]
        exclude: [{mask: "*n=16*", d: 8}, {kernel: numpy-dense, d: 8}]
        grids:
          - {mask: {pattern: window, n: [8, 16], radius: 2}, d: [4, 8]}
          - {mask: "window:n=8,radius=[2, 3]", lengths: [[1, 2]], kernel-arg: {tile: [16]}}
        """,
    )
    assert [(c.mask, c.d, c.excluded) for c in found] == [
        ("window:n=8,radius=2", 4, ()),
        ("window:n=8,radius=2", 8, ("numpy-dense",)),
        ("window:n=8,radius=2", None, ()),
        ("window:n=16,radius=2", 4, ()),
        ("window:n=8,radius=3", None, ()),
    ]
    last = found[-1]
    assert (last.tolerance, last.label, last.lengths, last.kernel_arg) == (1e-3, "64:16", (1, 2), (("tile", 16),))


def test_folders_and_globs_start_from_the_config(folder):
    (folder / "sub/m/deep").mkdir(parents=True)
    for name in ("a.mtx", "deep/b.smtx", "README"):
        (folder / "sub/m" / name).touch()
    found = cases(folder, "mask: m")
    assert [case.mask for case in found] == ["m/a.mtx", "m/deep/b.smtx"]
    assert found[0].source("m/a.mtx") == str(folder / "sub/m/a.mtx")
    assert [case.mask for case in cases(folder, "mask: m/**/*.smtx")] == ["m/deep/b.smtx"]
    assert [(c.mask, c.d) for c in cases(folder, "mask: gone/", mask=["sub/m/deep"], d=[3])] == [
        ("sub/m/deep/b.smtx", 3)
    ]


def test_inputs_may_be_a_glob_or_a_folder(folder):
    (folder / "sub/layers").mkdir(parents=True)
    for name in ("0.npz", "1.npz", "sweep.yaml"):
        (folder / "sub/layers" / name).touch()
    for inputs in ("layers/*.npz", "layers/*", "layers"):
        found = cases(folder, f"mask: causal:n=8\ninputs: [uniform, {inputs}]")
        assert [case.inputs for case in found] == ["uniform", "layers/0.npz", "layers/1.npz"]
    assert found[-1].source("layers/1.npz") == str(folder / "sub/layers/1.npz")


def test_options_alone_make_a_grid():
    found = load_cases(None, {"d": [32, 128], "mask": ["causal:n=[8,9]", "a.mtx"], "kernel": [("auto", "mine.py")]})
    assert [(c.mask, c.d) for c in found] == [(m, d) for m in ("causal:n=8", "causal:n=9", "a.mtx") for d in (32, 128)]
    assert {case.kernel for case in found} == {("auto", "mine.py")}


THOUSAND = str(list(range(1, 1001))).replace(" ", "")
TOO_LARGE = {
    "a mapping": f"mask: {{pattern: window, n: {THOUSAND}, left: {THOUSAND}, right: {THOUSAND}}}",
    "a string": f'mask: "window:n={THOUSAND},left={THOUSAND},right={THOUSAND}"',
    "strings in a mapping": f'mask: {{pattern: window, n: "{THOUSAND}", left: "{THOUSAND}", right: [1, 2]}}',
    "two options": f'mask: "window:n={THOUSAND},left={THOUSAND}"\nd: [1, 2]',
    "two grids": f'mask: "window:n={THOUSAND},left={THOUSAND}"\ngrids: [{{d: 1}}, {{d: 2}}]',
    "tunings": f"mask: a.mtx\nkernel_arg: {{a: &x {THOUSAND}, b: *x, c: *x}}",
    "an exclusion": f"mask: a.mtx\nexclude: {{kernel_arg: {{a: &x {THOUSAND}, b: *x, c: *x}}}}",
    "merges": "<<: [&a0 {d: 8}, " + ", ".join(f"&a{i + 1} {{<<: [*a{i}, *a{i}]}}" for i in range(40)) + "]",
    "a cycle": "&a {<<: *a}",
    "depth": "[" * 1000,
}


@pytest.mark.parametrize("kind", TOO_LARGE)
def test_a_config_past_a_limit_is_refused_before_any_value_is_made(folder, kind, monkeypatch):
    monkeypatch.delattr("attnbench.sweeps.config.product")
    with pytest.raises(InputError, match=r"c\.yaml.*(the limit is|too large|too deeply)"):
        cases(folder, TOO_LARGE[kind])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("mask: a.mtx\nhedas: 2", "line 2: unknown key 'hedas'; did you mean heads"),
        ("d: 1\nmask: a.mtx\nd: 2", "line 3: d is given twice"),
        ("mask: a.mtx\nd:\n - 8\n - true", "line 4: d: should be a valid integer"),
        ("mask: none/*.mtx", r"line 1: mask: none/\*.mtx matches no file"),
        ("mask: [window:n=64,radius=8]", "line 1: .*quote"),
        ("{mask: window:n=64,radius=8}", "line 1: .*quote"),
        ("mask: *.mtx", "line 1: not YAML.*quotes"),
        ("mask: a.mtx\nd: []", "line 2: the list is empty"),
        ("d: 8\nmask: window:n=8,radus=2", "line 2: mask: .*radius"),
        ("mask: a.mtx\nkernel_arg: {block-size: 4}", "line 2: kernel_arg: .*not 'block-size'"),
        ("mask: a.mtx\ninputs: gone.npz", "line 2: inputs: gone.npz: no such file"),
        ("d: 8", "mask is needed"),
        ("", "is empty"),
    ],
)
def test_faults_are_reported_with_their_place(folder, text, words):
    with pytest.raises(InputError, match=rf"c\.yaml.*{words}"):
        cases(folder, text)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("count", [1, 3, 40])
def test_shards_hold_each_case_once(first, count):
    every = load_cases("fp16-padding")
    sharded = [case for index in range(first, first + count) for case in shard_of(every, f"{index}/{count}")]
    assert sorted(sharded, key=every.index) == every


def test_shipped_configs(folder):
    (folder / "dlmc").mkdir()
    (folder / "dlmc/a.smtx").touch()
    counts = {name: len(load_cases(name)) for name in shipped_configs()}
    assert counts.items() >= {"peers": 15, "flash-blas": 2, "int8-fmha": 22, "patterns": 72, "dlmc": 1}.items()
    assert json.loads(shipped_configs()["smoke"].with_name("schema.json").read_text()) == config_schema()
