"""Multinomial sampling and enumeration, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mcstudy.kernels.sampling.multinomial import draw_multinomial, enumerate_multinomial
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key


@pytest.mark.parametrize("n", [9, 401, 2001])
def test_multinomial_counts_have_expected_moments(n):
    probabilities = np.array([0, 0.2, 0.5, 0, 0.3, 0])
    counts = draw_multinomial(BatchGenerator(derive_stream_key("table"), 0, 20_001), n, probabilities)
    assert (counts.sum(0) == n).all()
    assert not counts[probabilities == 0].any()
    covariance = n * (np.diag(probabilities) - np.outer(probabilities, probabilities))
    assert (abs(counts.mean(1) - n * probabilities) <= 4 * np.sqrt(np.diag(covariance) / 20_001)).all()
    np.testing.assert_allclose(np.cov(counts), covariance, atol=4 * covariance.max() * np.sqrt(2 / 20_001))


@pytest.mark.parametrize("probabilities", [(0.3, 0.3, 0.4), (0.97, 0.02, 0.01), (0.01, 0.98, 0.01)])
@pytest.mark.parametrize("n", [43, 64, 130])
def test_multinomial_counts_have_expected_joint_distribution_in_any_block(n, probabilities):
    def draw_counts(start, count):
        return draw_multinomial(BatchGenerator(derive_stream_key("table"), start, count), n, np.array(probabilities))

    counts = draw_counts(0, 1_000_001)
    np.testing.assert_array_equal(np.hstack([draw_counts(r, 1) for r in range(20)]), counts[:, :20])
    a, b = np.indices((n + 1, n + 1)).reshape(2, -1)
    expected = counts.shape[1] * stats.multinomial.pmf(np.column_stack([a, b, n - a - b]), n, probabilities)
    observed = np.bincount((counts[0] * (n + 1) + counts[1]).astype(int), minlength=len(a))
    is_frequent = expected > 5
    assert (
        stats.chisquare(
            *([*frequencies[is_frequent], frequencies[~is_frequent].sum()] for frequencies in (observed, expected))
        ).pvalue
        > 1e-4
    )


@given(st.integers(1, 7), st.lists(st.integers(0, 4), min_size=2, max_size=5).filter(any))
def test_enumeration_lists_each_table_once(n, weights):
    probabilities = np.array(weights) / sum(weights)
    counts, enumerated = enumerate_multinomial(n, probabilities)
    assert len(np.unique(counts.T, axis=0)) == len(enumerated)
    assert enumerated.sum() == pytest.approx(1)
    np.testing.assert_allclose(enumerated, stats.multinomial.pmf(counts.T, n, probabilities), rtol=1e-9)
