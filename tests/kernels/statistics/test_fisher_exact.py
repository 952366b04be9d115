"""Fisher's exact test, against SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import as_batch

from mcstudy.kernels.statistics.contingency import compute_fisher_p

ALTERNATIVES = ("two-sided", "less", "greater")


@given(st.lists(st.integers(0, 12) | st.integers(0, 3000), min_size=4, max_size=4), st.sampled_from(ALTERNATIVES))
def test_fisher_p_matches_scipy_for_any_table(cells, alternative):
    expected = stats.fisher_exact(np.reshape(cells, (2, 2)), alternative).pvalue
    assert compute_fisher_p(*as_batch(cells), alternative)[0] == pytest.approx(expected, rel=1e-9, abs=1e-280)


def test_fisher_p_terminates_for_large_and_invalid_tables():
    large_table = [[5e8 + 2e4, 5e8 - 2e4], [5e8, 5e8]]
    assert compute_fisher_p(*as_batch(np.ravel(large_table)), "two-sided")[0] == pytest.approx(
        stats.chi2_contingency(large_table)[1], rel=1e-6
    )
    assert [compute_fisher_p(*as_batch([1e9, 0, 0, 1e9]), alternative)[0] for alternative in ALTERNATIVES] == [0, 1, 0]
    for invalid_count in (np.nan, np.inf, -1, 0.5):
        assert np.isnan(compute_fisher_p(*as_batch([3, invalid_count, 2, 4]), "two-sided")).all()
