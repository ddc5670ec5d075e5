"""Tiny models of Transformers, built from a config, give the same results inside `use_attnbench`."""

import pytest
import torch
from torch.testing import assert_close

from attnbench.pytorch import use_attnbench

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = torch.arange(3, 43).view(2, 20)
KEPT = (torch.arange(20) < torch.tensor([[20], [13]])).long()


def bert():
    model = transformers.BertModel(transformers.BertConfig(**SIZES, initializer_range=0.3)).eval()

    def forward_and_backward():
        out = model(TOKENS, KEPT).last_hidden_state
        return out, torch.autograd.grad(out.sin().mean(), list(model.encoder.parameters()))

    return forward_and_backward


def llama():
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=2, initializer_range=0.3, pad_token_id=0)
    model = transformers.LlamaForCausalLM(config).eval()
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return lambda: [model.generate(TOKENS, attention_mask=x, **options).logits for x in (KEPT.flip(1), KEPT | 1)]


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4)
    model = transformers.T5Model(config).eval()
    return torch.no_grad()(lambda: model(TOKENS, KEPT, decoder_input_ids=TOKENS[:, :7]).last_hidden_state)


def whisper():
    sizes = {"d_model": 24, "encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.WhisperConfig(**sizes, encoder_attention_heads=3, decoder_attention_heads=3, init_std=0.3)
    config.max_source_positions = 25
    encoder, sound = transformers.WhisperModel(config).encoder.eval(), torch.randn(1, 80, 50)
    return torch.no_grad()(lambda: encoder(sound).last_hidden_state)


@pytest.mark.parametrize("make", [bert, llama, t5, whisper])
def test_a_model_runs_unchanged(make):
    torch.manual_seed(0)
    run = make()
    with use_attnbench() as calls:
        got = run()
    assert calls.taken >= 2
    assert not calls.reasons
    assert_close(got, run(), rtol=1e-4, atol=1e-4)
