"""Tabulated survival functions, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from mcstudy.kernels.special.tail_probabilities import compute_t_sf


@pytest.mark.parametrize("df", [1, 2.5, 36, 1e7])
def test_t_survival_function_matches_scipy_inside_and_outside_the_table(df):
    t = np.append(np.linspace(-36, 36, 1001), [32, 0, np.inf, -np.inf, np.nan])
    np.testing.assert_allclose(compute_t_sf(t, df), stats.t.sf(t, df), rtol=1e-10)
