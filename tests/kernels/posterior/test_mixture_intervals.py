"""Summaries of normal mixtures, against SciPy's distribution functions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from mcstudy.kernels.posterior.normal_mixtures import summarise_mixtures
from mcstudy.kernels.posterior.quadrature import Segments


@given(st.lists(st.tuples(st.floats(0.01, 1), st.floats(-50, 50), st.floats(-5, 5)), min_size=1, max_size=5))
def test_mixture_interval_has_nominal_tail_probabilities(components):
    weights, means, log_sds = np.array(components).T
    weights = weights / weights.sum()
    distributions = stats.norm(means, np.exp(log_sds))
    arguments = (
        Segments(np.array([len(means)])),
        np.log(weights),
        means,
        np.exp(log_sds),
        np.ones((1, 1)),
        np.array([3.0]),
    )
    mean, lower, upper, _, upper_tail = summarise_mixtures(*arguments, 0.9).ravel()
    assert mean == pytest.approx(weights @ means, abs=1e-12)
    assert (weights @ distributions.cdf(lower), weights @ distributions.sf(upper)) == pytest.approx(
        (0.05, 0.05), abs=1e-8
    )
    assert upper_tail == pytest.approx(weights @ distributions.sf(3), rel=1e-7, abs=1e-290)
