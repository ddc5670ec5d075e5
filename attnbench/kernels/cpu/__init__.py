"""The Numba kernels."""
