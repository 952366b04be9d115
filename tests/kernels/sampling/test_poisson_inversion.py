"""Poisson draws by inversion, against SciPy's quantile function."""

import numpy as np
from scipy import stats

from mcstudy.kernels.compilation.jit import as_readonly_float_array
from mcstudy.kernels.sampling import discrete


def test_poisson_inversion_matches_scipy_quantiles():
    rng = np.random.default_rng(1)
    uniforms = np.r_[rng.random(1000), 1e-16, 1 - 1e-16]
    means = np.r_[0, 199 * rng.random(999) ** 3, 150, 3]
    counts = discrete.invert_poisson(uniforms.copy(), as_readonly_float_array(means))
    np.testing.assert_array_equal(counts[:-1], stats.poisson.ppf(uniforms, means)[:-1])
    assert 20 < counts[-1] <= 200
