"""Sorting networks, against NumPy."""

import numpy as np
import pytest

from mcstudy.kernels.ranking.sorting import sort_pooled, sort_with_tags

SHAPES = [(1, 9), (2, 1), (3, 33), (17, 7), (20, 131), (129, 65), (601, 70), (4096, 9), (5001, 3), (8193, 8)]


@pytest.mark.parametrize("n", range(1, 15))
def test_network_sorts_every_binary_sequence(n):
    """By the zero-one principle, such a network sorts any sequence."""
    bits = np.arange(2**n) >> np.arange(n)[:, None] & 1
    assert np.array_equal(sort_pooled(bits), np.sort(bits, axis=0))


def test_pooled_sort_matches_numpy_at_every_length():
    rng = np.random.default_rng(5)
    for n in [*range(15, 270), 513, 1025, 2500, 8192]:
        y = rng.normal(size=(n, 41)).round(rng.integers(3))
        y[rng.integers(n), :5] = np.inf
        assert np.array_equal(sort_pooled(y[:9], y[9:]), np.sort(y, axis=0))


@pytest.mark.parametrize("shape", SHAPES)
def test_tags_are_permuted_with_their_values(shape):
    rng = np.random.default_rng(1)
    y = rng.normal(size=shape)
    tags = rng.integers(100, size=shape)
    sorted_values, sorted_tags = sort_with_tags([y], tags)
    assert np.array_equal(sorted_values, np.sort(y, axis=0))
    assert np.array_equal(sorted_tags, np.take_along_axis(tags, y.argsort(axis=0), axis=0))
