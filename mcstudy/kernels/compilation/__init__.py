"""Numba options, the disk cache of compiled kernels, and intrinsics."""
