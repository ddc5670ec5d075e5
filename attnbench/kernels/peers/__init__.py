"""PyTorch's kernels. Only `prepare` imports PyTorch, which takes seconds."""
