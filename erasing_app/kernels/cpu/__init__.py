"""Numba kernels that run on PyTorch's OpenMP threads."""
