"""The GPU kernels: CUDA sources, their plans, and their launch from CuPy."""
