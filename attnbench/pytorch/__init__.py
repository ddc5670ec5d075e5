"""attnbench inside PyTorch models."""

from attnbench.pytorch.recording import capture
from attnbench.pytorch.redirect import use_attnbench
from attnbench.pytorch.sdpa import scaled_dot_product_attention

__all__ = ["capture", "scaled_dot_product_attention", "use_attnbench"]
