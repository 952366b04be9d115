"""Deferred arrays against NumPy on their observations, and the sharing of statistics."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcstudy.kernels import cross_products, mean_variance
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.kernels.statistics.deferred import ReducedArray, StackedArray
from mcstudy.kernels.statistics.sharing import StatisticsCache, active_cache
from mcstudy.model.subjects import select_generator

WEIGHTS = np.arange(1.0, 6.0)  # one for each replicate
AFFINE_OPERATIONS = [
    lambda x, y: 3 - y / 2 + x[:, 0] * WEIGHTS,
    lambda x, y: -x + y[:, None],
    lambda x, y: x[:, [2, 0]].mean(axis=1),
    lambda x, y: x - x.sum(axis=1, keepdims=True),
]
OTHER_OPERATIONS = [
    lambda x, y: y * y,
    lambda x, y: 1 / y,
    lambda x, y: y[:7],
    lambda x, y: y[:, 0],
    lambda x, y: x[..., 1],
    lambda x, y: y + np.arange(len(y))[:, None],
    lambda x, y: y.mean(axis=1),
    lambda x, y: y.std(axis=0),
    lambda x, y: np.median(y, axis=0),
    lambda x, y: np.add.accumulate(y),
    lambda x, y: np.concatenate([y, x[:, 1]]),
    lambda x, y: y > 400,
]


def draw_variables(sizes=30, replicate_count=5, first_replicate=0):
    parent = BatchGenerator(derive_stream_key("deferred"), first_replicate, replicate_count)
    parent.allows_deferred = True
    rng = select_generator(parent, sizes, 4)
    n = int(np.sum(sizes))
    return rng.normal(0.0, 1.0, (n, 3)), rng.normal(400.0, 50.0, n)


@pytest.mark.parametrize("operation", AFFINE_OPERATIONS + OTHER_OPERATIONS)
def test_operations_match_numpy_and_only_affine_ones_stay_deferred(operation):
    x, y = draw_variables()
    actual = operation(x, y)
    assert isinstance(actual, ReducedArray) == (operation in AFFINE_OPERATIONS) == (not y.basis.is_expanded)
    np.testing.assert_allclose(actual, operation(np.array(x), np.array(y)), rtol=1e-11, atol=1e-11)


def test_variables_of_different_subjects_combine_as_observations():
    first, second = draw_variables()[1], draw_variables(first_replicate=5)[1]
    np.testing.assert_array_equal(first - second, np.array(first) - np.array(second))
    np.testing.assert_array_equal(cross_products(first, second)[1], cross_products(*map(np.array, (first, second)))[1])


@given(st.lists(st.integers(18, 60), min_size=1, max_size=4), st.sampled_from([1, 3, 8, 261]))
def test_statistics_match_those_of_the_observations_in_any_block(sizes, replicate_count):
    x, y = draw_variables(sizes, replicate_count)
    mean, variance = mean_variance(y)
    products = cross_products(x, y)[1]
    np.testing.assert_allclose([mean, variance], [np.mean(np.array(y), 0), np.var(np.array(y), 0, ddof=1)], rtol=1e-12)
    expected_products = np.cov(np.column_stack([x[..., -1], y[..., -1]]).T) * (len(y) - 1)
    np.testing.assert_allclose(products[..., -1], expected_products, rtol=1e-10, atol=1e-9)
    np.testing.assert_array_equal(draw_variables(sizes, 1, replicate_count - 1)[1][:, 0], y[:, -1])


def test_stacked_array_returns_a_group_for_its_slice_and_observations_otherwise():
    first, second = draw_variables()[1], np.ones((4, 5))
    stacked = StackedArray([first, second])
    assert stacked[0:30] is first
    assert stacked[30:34] is second
    np.testing.assert_array_equal(stacked[28:32], np.vstack([first[28:], second[:2]]))


def test_drawing_more_terms_than_declared_raises():
    parent = BatchGenerator(derive_stream_key(), 0, 2)
    parent.allows_deferred = True
    with pytest.raises(ValueError, match="at most 1 terms"):
        select_generator(parent, 30, 1).normal(size=(30, 2))


def test_cache_shares_results_only_for_the_arrays_of_the_sample():
    sample_array, scratch = np.random.default_rng(1).normal(size=(2, 6, 3))
    with active_cache.set(StatisticsCache([sample_array])):
        assert mean_variance(sample_array) is mean_variance(sample_array)
        assert not mean_variance(sample_array)[0].flags.writeable
        before = mean_variance(scratch)[0]
        scratch += 1
        np.testing.assert_allclose(mean_variance(scratch)[0], before + 1)
    assert mean_variance(sample_array)[0].flags.writeable
