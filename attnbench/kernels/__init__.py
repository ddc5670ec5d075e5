"""Kernels, their protocol and their plans."""
