"""Kernels compiled with Numba's bounds checking."""

import os
import subprocess
import sys

SCRIPT = """
import mcstudy
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key

for replicate_count in (1, 7, 9):
    rng = BatchGenerator(derive_stream_key(), 0, replicate_count)
    rng.gamma(0.5, size=3)
    rng.poisson(3, 3)
    rng.binomial(9, rng.random(3))
    rng.poisson(400 * rng.random(3))
    rng.permutation(3)
assert not mcstudy.run({"design": "paired", "methods": ["paired_t", "sign"], "replicates": 13}).summary.failed.any()
study = {"design": "two_groups", "methods": "welch", "parameters": {"units": "percent"}, "grid": {"n": [2, 3, 5, 6]}}
assert not mcstudy.run(study | {"replicates": 13}).summary.failed.any()
"""


def test_kernels_stay_in_bounds_for_sizes_that_are_not_simd_multiples():
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | {"NUMBA_BOUNDSCHECK": "1"}, check=True)
