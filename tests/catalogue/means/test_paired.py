"""The paired design, against SciPy and theory."""

import numpy as np
import pytest
from scipy import stats
from support import assert_near, get_row, run, run_with_samples


def test_paired_t_matches_scipy():
    for sample, actual in run_with_samples("paired", "paired_t", "change", {"n": 7, "change": 10, "error2": 35}):
        test = stats.ttest_rel(sample["post"], sample["pre"])
        expected = [*test.confidence_interval(0.9), test.pvalue]
        assert [actual.lower, actual.upper, actual.p_value] == pytest.approx(expected, rel=1e-9)


def test_paired_power_matches_noncentral_t_and_unpaired_power_is_low():
    results = run("paired", ["paired_t", "unpaired"], {"n": 12, "change": 20, "error2": 15}, replicates=20_000)
    distribution = stats.nct(11, 20 / 25 * np.sqrt(12))
    critical_value = stats.t.isf(0.025, 11)
    assert_near(
        get_row(results, method="paired_t"),
        "rejection",
        distribution.sf(critical_value) + distribution.cdf(-critical_value),
    )
    assert get_row(results, method="unpaired").rejection < 0.05


def test_corrected_standardized_change_is_unbiased():
    summary_row = get_row(
        run("paired", ["standardized_change"], {"n": 8, "change": 30, "sd": 40, "error": 30}, replicates=40_000)
    )
    assert summary_row.truth == pytest.approx(0.6)
    assert_near(summary_row, "bias", 0)
