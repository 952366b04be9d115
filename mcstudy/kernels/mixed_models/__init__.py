"""Kernels for regression and mixed models, which fit `LANE_COUNT` replicates at once in SIMD registers."""
