"""attnbench inside PyTorch models."""
