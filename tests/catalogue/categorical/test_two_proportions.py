"""Two proportions, against SciPy, statsmodels and published values."""

import itertools

import numpy as np
import pytest
from scipy import optimize, special, stats
from statsmodels.stats.contingency_tables import Table2x2
from statsmodels.stats.proportion import confint_proportions_2indep, proportions_ztest
from support import as_batch, assert_near, assert_reference, get_row, run, run_with_samples

import mcstudy
from mcstudy.catalogue.categorical import two_proportions
from mcstudy.catalogue.categorical.tables import EMPTY_MARGIN
from mcstudy.estimators.binomial import compute_pooled_z

CELL = {"n": 14, "n2": 23, "p": 0.3, "p2": 0.55}
TESTS = ["pearson", "likelihood_ratio", "yates", "fisher"]


def iterate_tables(method, estimand="risk_difference", **study_keys):
    """Yield each replicate's table, with the second group first, and its stored estimate."""
    for sample, actual in run_with_samples("two_proportions", method, estimand, CELL, 30, **study_keys):
        k1, k2 = int(sample["events1"]), int(sample["events2"])
        yield np.array([[k2, CELL["n2"] - k2], [k1, CELL["n"] - k1]]), actual


@pytest.mark.parametrize(("method", "statsmodels_name"), [("wald", "wald"), ("newcombe", "newcomb")])
def test_intervals_match_statsmodels(method, statsmodels_name):
    for table, actual in iterate_tables(method):
        expected = confint_proportions_2indep(table[0, 0], 23, table[1, 0], 14, method=statsmodels_name, alpha=0.1)
        assert (actual.lower, actual.upper) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("method", "correction", "power"), [("pearson", 0, 1), ("yates", 1, 1), (TESTS[1], 0, 0)])
def test_chi_square_tests_match_scipy(method, correction, power):
    for table, actual in iterate_tables(method):
        assert actual.p_value == pytest.approx(stats.chi2_contingency(table, correction, power).pvalue, rel=1e-9)


@pytest.mark.parametrize(("alternative", "statsmodels_name"), [("less", "smaller"), ("greater", "larger")])
def test_one_sided_tests_have_correct_direction(alternative, statsmodels_name):
    for table, actual in iterate_tables("pearson", alternative=alternative):
        assert actual.p_value == pytest.approx(
            proportions_ztest(table[:, 0], [23, 14], alternative=statsmodels_name)[1]
        )
    for table, actual in iterate_tables("fisher", alternative=alternative):
        assert actual.p_value == pytest.approx(stats.fisher_exact(table, alternative).pvalue, rel=1e-9)
    results = run("two_proportions", TESTS, {"p": 0.2, "p2": 0.8}, alternative=alternative, exact=True)
    assert list(results.summary.rejection.round()) == [alternative == "greater"] * 4


@pytest.mark.parametrize("null_value", [-0.2, 0.1])
def test_shifted_null_uses_restricted_maximum_likelihood_risks(null_value):
    for table, actual in iterate_tables("pearson", null_values={"risk_difference": null_value}):

        def compute_score(p, table=table):
            return sum(yes / q - no / (1 - q) for (yes, no), q in zip(table, (p + null_value, p), strict=True))

        p = optimize.brentq(compute_score, max(0, -null_value) + 1e-12, min(1, 1 - null_value) - 1e-12, xtol=1e-14)
        z = (actual.estimate - null_value) / np.sqrt(p * (1 - p) / 14 + (p + null_value) * (1 - p - null_value) / 23)
        assert actual.p_value == pytest.approx(2 * stats.norm.sf(abs(z)), rel=1e-9)


def test_ratios_match_statsmodels():
    for table, actual in iterate_tables("odds_ratio", "log_odds_ratio"):
        assert bool(actual.failed) == (table == 0).any()
        if not actual.failed:
            assert (actual.lower, actual.upper) == pytest.approx(Table2x2(table).log_oddsratio_confint(0.1), abs=1e-9)
    for table, actual in iterate_tables("risk_ratio", "log_risk_ratio"):
        if not actual.failed:
            assert (actual.lower, actual.upper) == pytest.approx(Table2x2(table).log_riskratio_confint(0.1), abs=1e-9)
    for table, actual in iterate_tables({"name": "odds_ratio", "add_half": True}, "log_odds_ratio"):
        assert actual.estimate == pytest.approx(Table2x2(table + 0.5).log_oddsratio, abs=1e-9)


def test_results_match_published_values():
    table = (as_batch(15), as_batch(28), 100, 100)
    assert_reference("chi_pearson", compute_pooled_z(*table)[0] ** 2)
    for name, result in {
        "chi_pearson_p": two_proportions.pearson(*table, 0.0, "two-sided"),
        "chi_lr_p": two_proportions.likelihood_ratio(*table, "two-sided"),
        "chi_yates_p": two_proportions.yates(*table, "two-sided"),
        "chi_fisher_p": two_proportions.fisher(*table, "two-sided"),
    }.items():
        assert_reference(name, np.asarray(result["risk_difference"].p)[0])
    lower, upper = two_proportions.newcombe(as_batch(48), as_batch(56), 80, 70)["risk_difference"].limits(0.95)
    assert_reference("binom_newcombe_lower", lower[0])
    assert_reference("binom_newcombe_upper", upper[0])


def test_exact_sizes_count_an_empty_margin_as_a_failure():
    results = run("two_proportions", TESTS, {"p": 0.1}, exact=True)
    # Textbooks count a table with no events as not rejecting; here the chi-square tests exclude it as a failure.
    valid_probability = 1 - 0.9**40 - 0.1**40
    for method, size in zip(TESTS, (0.039, 0.085, 0.004, 0.012), strict=True):
        summary_row = get_row(results, method=method)
        assert summary_row.rejection * (1 if method == "fisher" else valid_probability) == pytest.approx(size, abs=5e-4)
        assert (summary_row.failed, summary_row.rejection_mcse, summary_row.null_true) == (
            0 if method == "fisher" else 2,
            0,
            True,
        )
    assert set(results.failures.reason) == {EMPTY_MARGIN}


def test_exact_power_equals_sum_over_tables_and_agrees_with_sampling():
    cell = {"n": 7, "n2": 9, "p": 0.2, "p2": 0.7}
    expected = sum(
        stats.binom.pmf(a, 7, 0.2) * stats.binom.pmf(b, 9, 0.7)
        for a, b in itertools.product(range(8), range(10))
        if stats.fisher_exact([[a, 7 - a], [b, 9 - b]]).pvalue <= 0.05
    )
    assert get_row(run("two_proportions", ["fisher"], cell, exact=True)).rejection == pytest.approx(expected, rel=1e-9)
    assert_near(get_row(run("two_proportions", ["fisher"], cell)), "rejection", expected)


def test_ratio_truth_is_nan_when_a_risk_is_zero():
    methods = [{"name": "odds_ratio", "add_half": True}]
    assert np.isnan(get_row(run("two_proportions", methods, {"p": 0, "p2": 0.4}, exact=True)).truth)
    summary_row = get_row(run("two_proportions", methods, {"p": 0.1, "p2": 0.4}, exact=True))
    assert summary_row.truth == pytest.approx(special.logit(0.4) - special.logit(0.1))


def test_enumerating_too_many_tables_raises_input_error():
    with pytest.raises(mcstudy.InputError, match="exact: there are 10,000,200,001 possible samples"):
        run("two_proportions", None, {"n": 100_000}, exact=True)
