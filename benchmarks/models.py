"""Real models with PyTorch's attention and with attnbench's: `python benchmarks/models.py [NAME ...]`.

Needs PyTorch and Transformers 5.27 or later, and downloads four models from Hugging Face.
"""

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor

from attnbench.pytorch import use_attnbench

ROUNDS = 5
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
Step = Callable[[], Tensor]


def padded_batch(batch: int, length: int) -> dict[str, Tensor]:
    lengths = torch.linspace(length // 4, length, batch)[:, None]
    kept = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1000, 20000, (batch, length)) * kept, "attention_mask": kept}


def minilm() -> Step:
    model, inputs = transformers.AutoModel.from_pretrained(MINILM), padded_batch(8, 256)
    return torch.no_grad()(lambda: model(**inputs).last_hidden_state)


def minilm_training() -> Step:
    model = transformers.AutoModel.from_pretrained(
        MINILM, attention_probs_dropout_prob=0, hidden_dropout_prob=0
    ).train()
    inputs, target = padded_batch(4, 256), torch.randn(4, 256, 384)

    def step() -> Tensor:
        model.zero_grad()
        torch.nn.functional.mse_loss(model(**inputs).last_hidden_state, target).backward()
        return model.encoder.layer[0].attention.self.query.weight.grad

    return step


def smollm_prompt() -> Step:
    model = transformers.AutoModel.from_pretrained(SMOLLM, dtype=torch.float32)
    prompt = torch.randint(1000, 20000, (1, 512))
    return torch.no_grad()(lambda: model(prompt).last_hidden_state)


def smollm_generating(prompt: int = 128) -> Step:
    """16 tokens after a prompt, whose own pass is not timed."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32).requires_grad_(False)
    prompted = model(torch.randint(1000, 20000, (1, prompt)))
    cache = prompted.cache

    def step() -> Tensor:
        logits = prompted.logits
        for _ in range(16):
            logits = model(logits[:, -1:].argmax(-1), cache=cache).logits
        cache.crop(-16)
        return logits

    return step


def smollm_generating_long() -> Step:
    return smollm_generating(1024)


def t5() -> Step:
    model, inputs = transformers.AutoModel.from_pretrained("google-t5/t5-small"), padded_batch(2, 512)
    answer = torch.randint(1000, 20000, (2, 128))
    return torch.no_grad()(lambda: model(**inputs, decoder_input_ids=answer).last_hidden_state)


def whisper_encoder() -> Step:
    encoder, sound = transformers.AutoModel.from_pretrained("openai/whisper-tiny").encoder, torch.randn(1, 80, 3000)
    return torch.no_grad()(lambda: encoder(sound).last_hidden_state)


def timed(step: Step) -> tuple[Tensor, float, float]:
    """The step's result, its seconds, and those of them that attention takes, forward and backward."""
    attend, seconds = torch.nn.functional.scaled_dot_product_attention, 0.0

    def clock(sign: int) -> None:
        nonlocal seconds
        seconds += sign * time.perf_counter()

    def watched(*args: Any, **kwargs: Any) -> Tensor:
        clock(-1)
        out = attend(*args, **kwargs)
        clock(1)
        if out.grad_fn is not None:
            out.grad_fn.register_prehook(lambda *_: clock(-1))
            out.grad_fn.register_hook(lambda *_: clock(1))
        return out

    torch.nn.functional.scaled_dot_product_attention = watched
    try:
        start = time.perf_counter()
        return step(), time.perf_counter() - start, seconds
    finally:
        torch.nn.functional.scaled_dot_product_attention = attend


def compare(name: str, step: Step) -> None:
    calls, runs = use_attnbench(), ([], [])
    for _ in range(1 + ROUNDS):  # the two take turns, so that a drifting machine does not favour one
        for block, own in zip((nullcontext(), calls), runs, strict=True):
            with block:
                own.append(timed(step))
    (whole, inside), (our_whole, our_inside) = (
        [1e3 * statistics.median(run[column] for run in own[1:]) for column in (1, 2)] for own in runs
    )
    want, got = (own[-1][0] for own in runs)
    print(
        f"{name:22} attention {inside:6.1f} -> {our_inside:5.1f} ms ({inside / our_inside:.2f}x), "
        f"model {whole:5.0f} -> {our_whole:4.0f} ms ({whole / our_whole:.2f}x), "
        f"relative difference {(got - want).norm() / want.norm():.0e}, {calls.passed_on} calls passed on",
        flush=True,
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for make in (
        minilm,
        minilm_training,
        smollm_prompt,
        smollm_generating,
        smollm_generating_long,
        t5,
        whisper_encoder,
    ):
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            compare(make.__name__, make())
