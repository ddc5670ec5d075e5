"""The Python API: the kernels on the caller's own arrays and tensors."""
