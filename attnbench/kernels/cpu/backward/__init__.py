"""The backward pass of the Numba kernels. docs/backward.md explains how its parts fit together."""
