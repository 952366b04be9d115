"""Combined z scores, against SciPy and theory."""

import numpy as np
import pytest
from scipy import stats
from support import as_batch, assert_near, assert_reference, get_row, run, run_with_samples

from mcstudy.catalogue.meta_analysis import combined_studies


def get_p_value(result):
    (estimate,) = result.values()
    return np.asarray(estimate.p)[0]


def test_stouffer_matches_scipy_and_power_matches_normal_theory():
    assert_reference(
        "stouffer", get_p_value(combined_studies.stouffer(as_batch(stats.norm.isf([0.04, 0.1])), "greater"))
    )
    for sample, actual in run_with_samples("combined_studies", "stouffer", "mean_effect", alternative="greater"):
        expected = stats.combine_pvalues(stats.norm.sf(sample["z"]), method="stouffer").pvalue
        assert actual.p_value == pytest.approx(expected, rel=1e-9)
    results = run("combined_studies", None, {"studies": 2, "n": 50, "effect": 0.2, "heterogeneity": 0.3})
    z = stats.norm.isf(0.025)
    sd = np.sqrt(1 + 0.09 * 25)
    assert_near(get_row(results, method="stouffer"), "rejection", stats.norm.sf([z - 2**0.5, z + 2**0.5], 0, sd).sum())
    assert_near(get_row(results, method="compare_results"), "rejection", 2 * stats.norm.sf(z / sd))
