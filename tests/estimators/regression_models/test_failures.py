"""Samples that a regression cannot fit are failures of that replicate alone, and invalid models are refused."""

import numpy as np
import pytest
from estimators.regression_models.cases import CASES, draw_variables, fit_case

from mcstudy.errors import InputError
from mcstudy.estimators.regression_models import (
    RandomTerm,
    RegressionData,
    compute_likelihood_ratio,
    failures,
    fit_gee,
    fit_regression,
    validate_model,
    validate_size,
)

ALL_KINDS = ["lm", "slope", "logistic", "negative_binomial", "ordinal", "logistic_laplace", "poisson_slope"]
ALL_KINDS += ["gee_gaussian", "gee_binomial"]
DISCRETE_KINDS = ["logistic", "poisson", "negative_binomial", "logistic_laplace", "poisson_slope", "gee_binomial"]


def assert_only_failure(name, variable, replace, reason, **options):
    """Replace `variable` in replicate 1, and check that it alone fails, for `reason`."""
    variables = draw_variables(CASES[name], 3)
    expected = fit_case(CASES[name], variables, **options)
    variables[variable][:, 1] = replace(
        {key: values[:, min(1, values.shape[1] - 1)] for key, values in variables.items()}
    )
    fit = fit_case(CASES[name], variables, **options)
    assert {key: mask.tolist() for key, mask in fit.failed.items() if mask.any()} == {reason: [False, True, False]}
    contrast = fit.estimate_contrast(np.ones(len(fit.coefficients)))
    assert np.isnan([*fit.coefficients[:, 1], contrast.estimate[1], contrast.se[1], fit.deviance[1]]).all()
    assert not fit.singular[1]
    np.testing.assert_allclose(fit.coefficients[:, ::2], expected.coefficients[:, ::2], rtol=1e-9)


@pytest.mark.parametrize("name", ALL_KINDS)
def test_collinear_sample_is_rank_deficient(name):
    assert_only_failure(name, "x", lambda row: 0.1 + 3 * row["time"] - row["arm"], failures.RANK_DEFICIENT)


@pytest.mark.parametrize("name", ALL_KINDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_predictor_fails(name, value):
    assert_only_failure(name, "x", lambda row: np.where(row["item"] == 2, value, row["x"]), failures.NOT_FINITE)


@pytest.mark.parametrize("name", DISCRETE_KINDS)
@pytest.mark.parametrize("kept_arms", [[1], []])
def test_group_without_events_is_separated(name, kept_arms):
    assert_only_failure(name, "y", lambda row: row["y"] * np.isin(row["arm"], kept_arms), failures.SEPARATED)


@pytest.mark.parametrize("name", ["logistic", "logistic_crossed", "ordinal"])
def test_outcome_determined_by_a_covariate_is_separated(name):
    assert_only_failure(name, "y", lambda row: row["x"] > 0.2, failures.SEPARATED)


@pytest.mark.parametrize("name", ["logistic_laplace", "logistic_quadrature", "logistic_crossed"])
def test_outcome_constant_within_clusters_is_separated(name):
    assert_only_failure(name, "y", lambda row: row["subject"] % 3 == 0, failures.SEPARATED_BY_GROUP)


def test_outcome_determined_within_each_cluster_is_separated():
    reason = failures.SEPARATED_BY_GROUP
    assert_only_failure("logistic_laplace", "y", lambda row: row["x"] > np.sin(row["subject"]), reason)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("logistic", 2, failures.INVALID_BINOMIAL),
        ("binomial_trials", 4, failures.INVALID_BINOMIAL),
        ("poisson", -1, failures.INVALID_COUNT),
        ("negative_binomial", 0.5, failures.INVALID_COUNT),
        ("ordinal", 64, failures.INVALID_CATEGORY),
        ("ordinal", np.nan, failures.INVALID_CATEGORY),
        ("poisson", np.nan, failures.NOT_FINITE),
        ("slope", np.inf, failures.NOT_FINITE),
    ],
)
def test_invalid_outcome_fails(name, value, reason):
    assert_only_failure(name, "y", lambda row: np.where(row["item"] == 2, value, row["y"]), reason)


@pytest.mark.parametrize("name", ["slope", "crossed", "gee_gaussian"])
def test_perfect_fit_fails(name):
    assert_only_failure(name, "y", lambda row: 0.7 + row["x"] / 3, failures.ZERO_RESIDUAL)


def test_no_variation_within_clusters_fails():
    assert_only_failure("intercept", "y", lambda row: np.sin(row["subject"]), failures.NOT_CONVERGED)


def test_single_category_fails():
    assert_only_failure("ordinal", "y", lambda row: 2, failures.ONE_CATEGORY)


@pytest.mark.parametrize("name", ["lm", "slope", "logistic_laplace"])
def test_sample_without_observed_rows_fails(name):
    assert_only_failure(name, "observed", lambda row: False, failures.TOO_FEW_ROWS)


def test_one_row_in_each_cluster_does_not_identify_the_variances():
    assert_only_failure(
        "large_variance", "observed", lambda row: row["item"] == row["subject"] % 5, failures.NOT_IDENTIFIED
    )


def test_grouping_that_is_also_a_fixed_effect_is_not_identified():
    groups = np.arange(40) % 2
    y = np.random.default_rng(0).normal(size=(40, 30))
    fit = fit_regression(RegressionData(y, [np.ones(40), groups], [RandomTerm(groups, [np.ones(40)])]))
    assert fit.failed[failures.NOT_IDENTIFIED].all()


def test_unit_leverage_fails_under_hc3():
    def select_one_row(row):
        return np.arange(len(row["x"])) == np.argmax(row["observed"])

    assert_only_failure("lm", "x", select_one_row, failures.UNIT_LEVERAGE, inference="hc3")


def test_coefficient_of_one_cluster_fails_under_mancl_derouen():
    reason = failures.INFLUENTIAL_CLUSTER
    assert_only_failure("gee_gaussian", "x", lambda row: row["subject"] == 5, reason, correction="mancl_derouen")


@pytest.mark.parametrize("unit", [1.0, 0.1, 7e5])
def test_sandwich_variance_of_a_constant_group_is_exactly_zero(unit):
    arm = np.arange(40) // 20
    y = unit * (3 + arm[:, None] * np.random.default_rng(0).integers(0, 5, (40, 50)))
    data = RegressionData(y, [np.ones(40), arm])
    for fit in (fit_gee(data, np.arange(40) // 4), fit_regression(data, inference="hc3")):
        assert (fit.estimate_contrast([1, 0]).se == 0).all()
        assert (fit.estimate_contrast([0, 1]).se > 1e-3 * unit).all()
        assert fit.test_joint([1, 0]).failed[failures.SINGULAR_TEST].all()


def test_joint_test_with_more_constraints_than_clusters_fails():
    generator = np.random.default_rng(0)
    data = RegressionData(generator.normal(size=(30, 2)), list(generator.normal(size=(4, 30))))
    test = fit_gee(data, np.arange(30) % 3, correlation="independence").test_joint(np.eye(4))
    assert test.failed[failures.SINGULAR_TEST].all()
    assert np.isnan(test.p_value).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("binomal", None, 1, []), "Did you mean 'binomial'"),
        (("ordinal", None, 1, [1]), "fixed effects only"),
        (("gaussian", "kenward_roger", 1, []), "Choose from: t, hc3, wald, likelihood_ratio"),
        (("poisson", "satterthwaite", 1, [1]), "Choose from: wald, likelihood_ratio"),
        (("binomial", None, 26, [1]), "from 1 to 25, got 26"),
        (("binomial", None, 5, [2]), "one intercept"),
        (("gaussian", None, 5, [1]), "one intercept"),
        (("gaussian", None, 1, [11]), "66 variances and covariances"),
    ],
)
def test_invalid_options_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        validate_model(*arguments)


def test_size_limit_refuses_large_unbalanced_crossing_only():
    rows = np.arange(6000)
    generator = np.random.default_rng(0)
    ones = [np.ones(len(rows))]
    validate_size(2, [RandomTerm(rows // 3, ones), RandomTerm(rows // 6, ones)])
    with pytest.raises(InputError, match="1,500 and 1,000 levels"):
        validate_size(2, [RandomTerm(rows // 4, ones), RandomTerm(generator.permutation(rows // 6), ones)])
    with pytest.raises(InputError, match="201 fixed effects"):
        validate_size(201, [])


def test_misuse_raises():
    y = np.random.default_rng(0).normal(size=(12, 3))
    ones = [np.ones(12)]
    mixed = RegressionData(y, ones, [RandomTerm(np.arange(12) // 3, ones)])
    with pytest.raises(ValueError, match=r"a column shaped \(12, 2\)"):
        fit_regression(RegressionData(y, [np.ones((12, 2))]))
    with pytest.raises(ValueError, match="needs groups shaped"):
        fit_regression(RegressionData(y, ones, [RandomTerm(np.arange(11), ones)]))
    with pytest.raises(ValueError, match="maximum likelihood fit"):
        compute_likelihood_ratio(mixed, fit_regression(mixed), [1])
    with pytest.raises(ValueError, match="independent rows"):
        fit_regression(mixed).test_joint([[1], [2]])
    with pytest.raises(InputError, match="one intercept"):
        fit_regression(RegressionData(y, ones, [RandomTerm(np.arange(12) // 3, [y])]), "poisson", None, 5)
    with pytest.raises(InputError, match="trials applies only"):
        fit_regression(RegressionData(y, ones, trials=ones[0]), "poisson")
    with pytest.raises(InputError, match="neither random terms"):
        fit_gee(mixed, np.arange(12))


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_zero_covariance_matrix_has_no_rounding_error(family):
    # Rounding error would give a correlation where both SDs are 0.
    rng = np.random.default_rng(3)
    x = rng.normal(size=(42, 200))
    y = rng.normal(size=x.shape) if family == "gaussian" else rng.poisson(3.0, x.shape)
    columns = [np.ones(42), x]
    fit = fit_regression(RegressionData(y, columns, [RandomTerm(np.arange(42) // 7, columns)]), family)
    magnitudes = np.abs(fit.random_covariances[0]).max(axis=(0, 1))
    is_negligible = magnitudes < 1e-14
    assert is_negligible.sum() > 20
    assert not magnitudes[is_negligible].any()
