"""Elementary functions on lanes, against NumPy."""

import numpy as np

from mcstudy.kernels.compilation.jit import kernel
from mcstudy.kernels.mixed_models.arithmetic import compute_exp, compute_log
from mcstudy.kernels.mixed_models.lanes import pack_tiles, unpack_tiles, view_lanes


@kernel
def apply_exp_and_log(tiles):
    values = view_lanes(tiles)
    for tile in range(len(values)):
        values[tile, 0] = compute_exp(values[tile, 0])
        values[tile, 1] = compute_log(values[tile, 1])


def evaluate_exp_and_log(exponents, arguments):
    tiles = pack_tiles(np.array([exponents, arguments], float))
    apply_exp_and_log(tiles)
    return unpack_tiles(tiles, len(exponents))


def test_exp_and_log_are_accurate_over_their_ranges():
    exponents = np.r_[np.linspace(-690, 690, 20_001), np.random.default_rng(0).normal(size=20_000)]
    arguments = np.exp(exponents)
    actual = evaluate_exp_and_log(exponents, arguments)
    np.testing.assert_allclose(actual, [arguments, np.log(arguments)], rtol=1e-15)


def test_exp_clips_and_log_gives_nan_outside_their_ranges():
    exponentials, logarithms = evaluate_exp_and_log([-np.inf, -800, np.inf, np.nan], [0, -1, np.inf, np.nan])
    np.testing.assert_allclose(exponentials, np.exp([-700, -700, 700, np.nan]))
    assert np.isnan(logarithms).all()
