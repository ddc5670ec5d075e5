import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnbench
from attnbench.pytorch import capture, use_attnbench
from attnbench.sweeps.config import load_cases

Q, K, V = torch.arange(3 * 2 * 4 * 80.0).sin().view(3, 2, 4, 10, 8)
PADDED = (torch.arange(10) < torch.tensor([[10], [6]]))[:, None, None]


def model():
    bias = torch.arange(100.0).cos().view(10, 10).masked_fill(~PADDED, torch.finfo(torch.float32).min)
    return [
        scaled_dot_product_attention(Q[:, :, :4], K[:, :2], V[:, :2], is_causal=True, enable_gqa=True),
        scaled_dot_product_attention(Q, K, V, PADDED.expand(2, 4, 10, 10), scale=0.5),
        scaled_dot_product_attention(Q, K, V, bias),
        scaled_dot_product_attention(Q.bfloat16(), K.bfloat16(), V.bfloat16()).float(),
    ]


def test_each_file_gives_the_models_output_and_runs_with_no_other_option(tmp_path):
    with capture(tmp_path / "layers") as captured:
        outputs = model()
    for path, out, tolerance in zip(captured.files, outputs, [1e-5, 1e-5, 1e-5, 1e-2], strict=True):
        with np.load(path) as file:
            arguments = {name: file[name] if file[name].ndim else file[name].item() for name in file.files}
        np.testing.assert_allclose(attnbench.attention(**arguments, kernel="numpy-dense"), out, atol=tolerance)
    (result,) = attnbench.run(inputs=str(captured.files[2]), kernel="numpy-dense")
    assert (result["status"], result["batch"], result["heads"]) == ("ok", 2, 4)
    cases = load_cases(str(tmp_path / "layers" / "sweep.yaml"))
    assert {case.inputs for case in cases} == {path.name for path in captured.files}


@pytest.mark.parametrize(("limits", "written"), [({"most_calls": 3}, 3), ({"most_bytes": 17_000}, 2)])
def test_it_stops_writing_at_its_limits(tmp_path, limits, written):
    with use_attnbench() as calls, capture(tmp_path, **limits) as captured:
        for _ in range(20):
            scaled_dot_product_attention(Q[:1], K[:1], V[:1])
    assert (len(captured.files), captured.skipped, calls.taken) == (written, 20 - written, 20)
    assert sorted(tmp_path.iterdir()) == [*captured.files, tmp_path / "sweep.yaml"]
    assert sum(path.stat().st_size for path in captured.files) <= limits.get("most_bytes", 1e9)


def test_an_earlier_capture_is_not_overwritten(tmp_path):
    with capture(tmp_path):
        model()
    with pytest.raises(attnbench.InputError, match="earlier capture"), capture(tmp_path):
        model()
