"""The bias correction of standardized effects, against SciPy."""

import numpy as np
from scipy import special

from mcstudy.estimators.effect_sizes import compute_hedges_factor


def test_hedges_factor_matches_gamma_function_ratio():
    df = np.geomspace(1.001, 1e7, 200)
    np.testing.assert_allclose(compute_hedges_factor(df), special.poch((df - 1) / 2, 0.5) / np.sqrt(df / 2), rtol=1e-10)
