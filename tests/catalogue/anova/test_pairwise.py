"""Pairwise comparisons and their familywise rates, against SciPy, statsmodels and theory."""

import itertools

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from support import assert_near, assert_reference, draw_samples, get_row, run

from mcstudy.errors import InputError

UNBALANCED = {"n": [5, 12, 8, 7], "means": [0, 1.5, 0, -1], "sd": 1}
PAIRS = list(itertools.combinations(range(4), 2))
NAMES = [f"difference_{i + 1}_{j + 1}" for i, j in PAIRS]


def iterate_estimates_and_groups(method, parameters, count, **study_keys):
    estimates = run("k_groups", [method], parameters, replicates=count, keep="estimates", **study_keys).estimates
    for replicate, sample in enumerate(draw_samples("k_groups", parameters, count), 1):
        groups = [sample["y"][sample["group"] == code] for code in (1, 2, 3, 4)]
        yield estimates[estimates.replicate == replicate].set_index("estimand"), groups


def compute_pooled_differences(groups):
    """Return the pairwise differences, their SEs and the df."""
    df = sum(map(len, groups)) - len(groups)
    variance = sum(group.var() * len(group) for group in groups) / df
    differences = [groups[j].mean() - groups[i].mean() for i, j in PAIRS]
    return np.array(differences), np.sqrt([variance * (1 / len(groups[i]) + 1 / len(groups[j])) for i, j in PAIRS]), df


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
@pytest.mark.parametrize("method", ["unadjusted", "bonferroni", "holm"])
def test_adjusted_p_values_match_statsmodels_with_ties(method, alternative):
    for actual, groups in iterate_estimates_and_groups(
        method, UNBALANCED | {"n": 5, "rounding": 1}, 4, alternative=alternative
    ):
        differences, se, df = compute_pooled_differences(groups)
        p = stats.t.cdf(differences / se, df) if alternative == "less" else 2 * stats.t.sf(abs(differences / se), df)
        expected = p if method == "unadjusted" else multipletests(p, method=method)[1]
        np.testing.assert_allclose(actual.p_value[NAMES], expected, rtol=1e-9)
        assert actual.p_value.equal_means == pytest.approx(expected.min(), rel=1e-9)
        assert actual.p_value.familywise == pytest.approx(expected[NAMES.index("difference_1_3")], rel=1e-9)


def test_bonferroni_interval_and_shifted_null_match_formulas():
    for actual, groups in iterate_estimates_and_groups(
        "bonferroni", UNBALANCED, 3, null_values={"difference_1_2": 0.5}
    ):
        differences, se, df = compute_pooled_differences(groups)
        np.testing.assert_allclose(actual.upper[NAMES], differences + stats.t.isf(0.1 / 12, df) * se, rtol=1e-9)
        p = np.minimum(12 * stats.t.sf(abs((differences - [0.5, 0, 0, 0, 0, 0]) / se), df), 1)
        np.testing.assert_allclose(actual.p_value[NAMES], p, rtol=1e-9)


def test_tukey_kramer_matches_scipy():
    ((actual, groups),) = iterate_estimates_and_groups("tukey", UNBALANCED, 1)
    expected = stats.tukey_hsd(*groups)
    lower = expected.confidence_interval(0.9).low
    np.testing.assert_allclose(actual.p_value[NAMES], [expected.pvalue[j, i] for i, j in PAIRS], atol=1e-10)
    np.testing.assert_allclose(actual.lower[NAMES], [lower[j, i] for i, j in PAIRS], atol=1e-9)


def test_familywise_error_under_complete_null_matches_reference():
    methods = {"unadjusted": "fwer_none", "bonferroni": "fwer_bonferroni", "holm": "fwer_bonferroni"}
    results = run("k_groups", list(methods), {"n": 10, "groups": 4}, estimands=["familywise"], replicates=300_000)
    for method, name in methods.items():
        summary_row = get_row(results, method=method)
        assert summary_row.null_true
        assert_reference(name, summary_row.rejection, summary_row.rejection_mcse)


def test_familywise_error_under_partial_null_counts_only_true_nulls():
    parameters = {"n": 10, "means": [0, 0, 0, 50], "sd": 1}
    results = run("k_groups", ["tukey", "holm"], parameters, estimands=["familywise"], levels=[0.5, 0.99])
    # Three groups have equal means. Holm rejects the other three pairs before it tests theirs.
    critical_values = {
        "tukey": stats.studentized_range.isf(0.05, 4, 36),
        "holm": np.sqrt(2) * stats.t.isf(0.05 / 6, 36),
    }
    for method, critical_value in critical_values.items():
        assert_near(
            get_row(results, method=method, level=0.5), "rejection", stats.studentized_range.sf(critical_value, 3, 36)
        )
    for level in (0.5, 0.99):
        assert_near(get_row(results, method="tukey", level=level), "coverage", level)


def test_familywise_error_on_rank_scale_counts_only_true_nulls():
    parameters = {"n": 10, "means": [0, 0, 50], "sd": 1}
    results = run("k_groups", ["unadjusted"], parameters, scales=["rank"], replicates=2000)
    assert (
        get_row(results, estimand="familywise").rejection == get_row(results, estimand="difference_1_2").rejection > 0
    )


def test_familywise_error_is_zero_without_true_nulls():
    results = run("k_groups", ["tukey", "holm"], {"means": [0, 100, 200]}, estimands=["familywise"], replicates=500)
    assert (results.summary[["rejection", "failed"]] == 0).all().all()


def test_familywise_estimand_fails_when_means_do_not_exist():
    results = run("k_groups", ["tukey"], {"distribution": "t(1)"}, replicates=100)
    assert get_row(results, estimand="familywise").failed == 100
    assert get_row(results, estimand="equal_means").failed == 0


def test_more_than_50_groups_raise_input_error():
    with pytest.raises(InputError, match="at most 50 groups"):
        run("k_groups", ["tukey"], {"groups": 51})
