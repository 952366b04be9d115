"""Regression fits against exact theory, dense formulas and statsmodels, and their invariances."""

import dataclasses

import numpy as np
import pytest
import statsmodels.api as sm
from estimators.regression_models.cases import CASES, INTERCEPT, TWO_INTERCEPTS, build_data, draw_variables, fit_case
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats

from mcstudy.estimators.regression_models import (
    RandomTerm,
    RegressionData,
    compute_likelihood_ratio,
    compute_profile_interval,
    fit_gee,
    fit_regression,
    fitting,
    split_replicates,
)

MODEL_KINDS = [
    "lm",
    "slope",
    "crossed",
    "nested_and_crossed",
    "logistic",
    "negative_binomial",
    "ordinal",
    "logistic_quadrature",
    "logistic_crossed",
    "gee_gaussian",
    "gee_poisson",
]


def summarize_last(fit):
    """Return the estimate, SE and df of the last coefficient."""
    estimate, se, df = fit.estimate_contrast(np.eye(len(fit.coefficients))[-1])
    return np.array([estimate, se, 0 * se if df is None else df])


def select_replicate(variables, replicate):
    """Return one replicate's observed rows."""
    columns = {name: values[:, [min(replicate, values.shape[1] - 1)]] for name, values in variables.items()}
    return {name: values[columns["observed"][:, 0]] for name, values in columns.items()}


def build_dense_design(data):
    """Return X, and each term's Z as (row, level, column), for data with one replicate."""
    indicators = [term.groups[:, None] == np.unique(term.groups) for term in data.random_terms]
    terms = zip(indicators, data.random_terms, strict=True)
    return np.hstack(data.columns), [levels[..., None] * np.hstack(term.columns)[:, None] for levels, term in terms]


@pytest.mark.parametrize("name", MODEL_KINDS)
def test_replicate_is_independent_of_its_block(name):
    variables = draw_variables(CASES[name], 19)
    kept = [17, 2, 11]
    subset = {key: values[:, kept] if values.shape[1] > 1 else values for key, values in variables.items()}
    expected = summarize_last(fit_case(CASES[name], variables))[:, kept]
    np.testing.assert_allclose(summarize_last(fit_case(CASES[name], subset)), expected, rtol=1e-13)


@pytest.mark.parametrize("name", MODEL_KINDS)
def test_mask_equals_deleting_and_shuffling_rows(name):
    case = dataclasses.replace(CASES[name], is_masked=True)
    variables = draw_variables(case, 3)
    variables["observed"][variables["subject"][:, 0] == 2] = False
    single = select_replicate(variables, 1)
    order = np.random.default_rng(0).permutation(len(single["y"]))
    expected = fit_case(case, {key: values[order] for key, values in single.items()})
    actual = fit_case(case, variables | {"x": np.where(variables["observed"], variables["x"], np.inf)})
    assert np.isfinite(summarize_last(expected)).all()
    np.testing.assert_allclose(summarize_last(actual)[:, 1], summarize_last(expected)[:, 0], rtol=1e-4)
    np.testing.assert_allclose(actual.deviance[1], expected.deviance[0], rtol=1e-9)


@pytest.mark.parametrize("name", MODEL_KINDS)
def test_fit_is_equivariant_to_origins_and_units(name):
    case = CASES[name]
    variables = draw_variables(case)
    changed = variables | {"x": 1e-9 * (variables["x"] + 2000), "time": 1e6 * (variables["time"] - 1e4)}
    scale = 1.0
    if case.family == "gaussian":
        scale = 1e-7
        changed |= {"y": scale * (variables["y"] + 1e6), "exposure": scale * variables["exposure"]}
    actual = summarize_last(fit_case(case, changed)) * np.array([[1e6 / scale], [1e6 / scale], [1]])
    np.testing.assert_allclose(actual, summarize_last(fit_case(case, variables)), rtol=1e-4)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(9, 17), st.integers(5, 8)),
    st.lists(
        st.sampled_from(
            [*TWO_INTERCEPTS, ("site", "one"), ("subject", "time"), ("item", "arm"), ("site", "x", "time", "arm")]
        ),
        min_size=1,
        max_size=4,
        unique=True,
    ),
    st.booleans(),
)
def test_sparse_reml_equals_dense_formulas_at_a_minimum(shape, terms, drops_rows):
    case = dataclasses.replace(CASES["nested_and_crossed"], shape=shape, terms=terms, drops_rows=drops_rows)
    variables = draw_variables(case, 2)
    fit = fit_case(case, variables)
    data = build_data(case, select_replicate(variables, 1))
    x, designs = build_dense_design(data)
    y = data.y[:, 0]
    covariance = fit.residual_sd[1] ** 2 * np.eye(len(y))
    for z, matrix in zip(designs, fit.random_covariances, strict=True):
        covariance += np.einsum("ila,ab,jlb->ij", z, matrix[..., 1], z)
    precision = np.linalg.inv(covariance)
    information = x.T @ precision @ x
    projection = precision - precision @ x @ np.linalg.solve(information, x.T @ precision)
    criterion = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(information)[1] + y @ projection @ y
    assert fit.deviance[1] == pytest.approx(criterion + (len(y) - 4) * np.log(2 * np.pi), abs=1e-7)
    np.testing.assert_allclose(fit.coefficients[:, 1], np.linalg.solve(information, x.T @ precision @ y), atol=1e-9)
    np.testing.assert_allclose(fit.covariance[..., 1], np.linalg.inv(information), atol=1e-9)
    for z, matrix in zip(designs, fit.random_covariances, strict=True):  # the Karush-Kuhn-Tucker conditions
        gradient = np.einsum("ila,ij,jlb->ab", z, projection - np.outer(projection @ y, projection @ y), z)
        assert np.linalg.eigvalsh(gradient)[0] > -5e-3
        assert np.abs(gradient @ matrix[..., 1]).max() < 1e-3


@pytest.mark.parametrize("sd", [0.2, 30.0, 3000.0])
def test_balanced_clusters_give_anova_f_test(sd):
    generator = np.random.default_rng(1)
    cluster = np.repeat(np.arange(12), 10)
    y = generator.normal(0, sd, (12, 200))[cluster] + generator.normal(size=(120, 200))
    columns = [np.ones(120), cluster % 3 == 1, cluster % 3 == 2]
    data = RegressionData(y, columns, [RandomTerm(cluster, columns[:1])])
    means = y.reshape(4, 3, 10, -1).mean(axis=2)
    is_interior = 10 * means.var(axis=0, ddof=1).mean(axis=0) > y.reshape(12, 10, -1).var(axis=1, ddof=1).mean(axis=0)
    between = stats.f_oneway(*means.swapaxes(0, 1)).pvalue
    pooled = stats.f_oneway(*(y[cluster % 3 == arm] for arm in range(3))).pvalue
    fit = fit_regression(data)
    test = fit.test_joint(np.eye(3)[1:])
    assert (fit.singular == ~is_interior).all()
    np.testing.assert_allclose(test.denominator_df, np.where(is_interior, 9, 117), rtol=2e-3)
    np.testing.assert_allclose(test.p_value, np.where(is_interior, between, pooled), atol=1e-4)
    adjusted = fit_regression(data, inference="kenward_roger").test_joint(np.eye(3)[1:])
    np.testing.assert_allclose(adjusted.denominator_df, 9, rtol=2e-3)
    np.testing.assert_allclose(adjusted.p_value[is_interior], between[is_interior], atol=1e-4)


def test_unequal_clusters_give_the_lower_of_two_minima():
    generator = np.random.default_rng(3)
    cluster = np.repeat(np.arange(14), [1, 1, 1, 1, 1, 40, 40] * 2)
    y = generator.normal(size=(14, 4000))[cluster] + generator.normal(size=(len(cluster), 4000))
    x = np.column_stack([np.ones(len(y)), cluster >= 7])
    fit = fit_regression(RegressionData(y, list(x.T), [RandomTerm(cluster, [x[:, 0]])]))
    contrasts = linalg.null_space(x.T)
    eigenvalues, eigenvectors = np.linalg.eigh(contrasts.T @ (cluster[:, None] == cluster) @ contrasts)
    variances = 1 + np.r_[0, np.geomspace(1e-3, 100, 200)][:, None] * eigenvalues
    rss = (1 / variances) @ np.square(eigenvectors.T @ contrasts.T @ y)
    df = len(eigenvalues)
    grid = (
        np.log(variances).sum(axis=1)[:, None] + df * (1 + np.log(2 * np.pi * rss / df)) + np.log(linalg.det(x.T @ x))
    )
    has_two_minima = (np.diff(np.sign(np.diff(grid, axis=0)), axis=0) < 0).any(axis=0)
    assert has_two_minima.sum() > 5
    np.testing.assert_array_less(fit.deviance, grid.min(axis=0) + 1e-7)
    np.testing.assert_array_less(grid.min(axis=0), fit.deviance + 0.01)


def test_hc3_and_f_test_equal_statsmodels():
    variables = draw_variables(CASES["lm"])
    data = build_data(CASES["lm"], select_replicate(variables, 3))
    model = sm.OLS(data.y - data.offset, np.hstack(data.columns))
    for inference, covariance_type in (("t", "nonrobust"), ("hc3", "HC3")):
        expected = model.fit(cov_type=covariance_type, use_t=True)
        fit = fit_case(CASES["lm"], variables, inference=inference)
        np.testing.assert_allclose(fit.covariance[..., 3], expected.cov_params(), rtol=1e-10)
        expected_p = expected.f_test((np.eye(4)[1:3], [0.3, 0.1])).pvalue
        assert fit.test_joint(np.eye(4)[1:3], [0.3, 0.1]).p_value[3] == pytest.approx(expected_p)


def test_likelihood_ratio_with_shifted_null_is_a_function_of_f():
    variables = draw_variables(CASES["lm"])
    data = build_data(CASES["lm"], variables)
    weights, null_values = [[0, 1, 2, 0], [0, 0, 1, -3]], np.linspace(-1, 1, 10).reshape(2, 5)
    wald = fit_regression(data).test_joint(weights, null_values)
    test = compute_likelihood_ratio(data, fit_regression(data, inference="likelihood_ratio"), weights, null_values)
    expected = variables["observed"].sum(axis=0) * np.log1p(2 * wald.statistic / wald.denominator_df)
    np.testing.assert_allclose(test.chi_square, expected, rtol=1e-9)


@pytest.mark.parametrize("name", ["slope", "logistic", "negative_binomial", "ordinal", "poisson_slope"])
def test_likelihood_ratio_is_zero_with_all_coefficients_at_their_estimates(name):
    variables = draw_variables(CASES[name])
    fit = fit_case(CASES[name], variables, inference="likelihood_ratio")
    identity = np.eye(len(fit.coefficients))
    data = build_data(CASES[name], variables)
    np.testing.assert_allclose(compute_likelihood_ratio(data, fit, identity, fit.coefficients).statistic, 0, atol=1e-7)
    assert (compute_likelihood_ratio(data, fit, identity, fit.coefficients + 0.3).statistic > 0.01).all()


def test_profile_interval_of_linear_model_has_closed_form():
    data = build_data(CASES["lm"], draw_variables(CASES["lm"]))
    weights = [0, 1, -2, 0]
    estimate, se, df = fit_regression(data).estimate_contrast(weights)
    margin = se * np.sqrt(df * np.expm1(stats.chi2.ppf(0.9, 1) / (df + 4)))
    actual = compute_profile_interval(data, fit_regression(data, inference="likelihood_ratio"), weights, 0.9)
    np.testing.assert_allclose(actual, [estimate - margin, estimate + margin], atol=1e-5)


@pytest.mark.parametrize("name", ["crossed_slopes", "logistic", "sparse_ordinal", "logistic_quadrature"])
def test_profile_interval_inverts_the_likelihood_ratio_test(name):
    variables = draw_variables(CASES[name], 20)
    data = build_data(CASES[name], variables)
    fit = fit_case(CASES[name], variables, inference="likelihood_ratio")
    weights = np.eye(len(fit.coefficients))[-2]
    lower, upper = compute_profile_interval(data, fit, weights, 0.99)
    assert ((lower < fit.coefficients[-2]) & (fit.coefficients[-2] < upper)).all()
    for endpoint in (lower, upper):
        np.testing.assert_allclose(compute_likelihood_ratio(data, fit, weights, endpoint).p_value, 0.01, rtol=1e-3)


@pytest.mark.parametrize("name", ["gee_gaussian", "gee_binomial", "gee_poisson"])
def test_mancl_derouen_equals_statsmodels(name):
    case = CASES[name]
    variables = draw_variables(case)
    fit = fit_case(case, variables, correlation="exchangeable", correction="mancl_derouen")
    single = select_replicate(variables, 2)
    structure = sm.cov_struct.Exchangeable()
    family = getattr(sm.families, case.family.capitalize())()
    x = np.hstack(build_data(case, single).columns)
    model = sm.GEE(single["y"][:, 0], x, single["subject"][:, 0], family=family, cov_struct=structure)
    # statsmodels corrects the correlation for df, so it is held at the estimate that is compared with geepack's.
    structure.dep_params = fit.working_correlation[2]
    structure.update = lambda parameters: None
    expected = model.fit(cov_type="bias_reduced", ctol=1e-11, maxiter=200)
    np.testing.assert_allclose(fit.covariance[..., 2], expected.cov_params(), rtol=1e-6, atol=1e-10)


def compute_negative_binomial_deviance(parameters, x, y, designs, is_exact):
    """Integrate out random intercepts: on a grid if `is_exact`, and otherwise by Laplace's approximation."""
    eta, sds, theta = x @ parameters[:4], parameters[4:-1], parameters[-1]
    z = np.hstack([design[..., 0] * sd for design, sd in zip(designs, sds, strict=True)])
    if is_exact:
        grid = np.linspace(-8, 8, 321)
        rows = stats.nbinom.logpmf(y[:, None], theta, theta / (theta + np.exp(eta[:, None] + sds[0] * grid)))
        return -2 * special.logsumexp(designs[0][..., 0].T @ rows + stats.norm.logpdf(grid), axis=1, b=0.05).sum()

    def compute_score(u):
        mean = np.exp(eta + z @ u)
        weights = (y + theta) * theta * mean / (mean + theta) ** 2
        return u - z.T @ (theta * (y - mean) / (mean + theta)), np.eye(len(u)) + z.T * weights @ z

    mode = optimize.root(compute_score, np.zeros(z.shape[1]), jac=True, tol=1e-13).x
    log_likelihood = stats.nbinom.logpmf(y, theta, theta / (theta + np.exp(eta + z @ mode))).sum()
    return -2 * log_likelihood + mode @ mode + np.linalg.slogdet(compute_score(mode)[1])[1]


@pytest.mark.parametrize(("terms", "points"), [(INTERCEPT, 1), (INTERCEPT, 21), (TWO_INTERCEPTS, 1)])
def test_negative_binomial_mixed_model_minimizes_dense_deviance(terms, points):
    options = {"shape": (14, 8), "intercept": 2.0, "terms": terms, "options": {"quadrature_points": points}}
    case = dataclasses.replace(CASES["logistic_crossed"], family="negative_binomial", theta=4.0, **options)
    variables = draw_variables(case, 2)
    fit = fit_case(case, variables)
    data = build_data(case, select_replicate(variables, 0))
    x, designs = build_dense_design(data)
    assert not fit.singular[0]
    sds = [np.sqrt(matrix[0, 0, 0]) for matrix in fit.random_covariances]
    parameters = np.array([*fit.coefficients[:, 0], *sds, fit.theta[0]])
    arguments = (x, data.y[:, 0], designs, points > 1)
    assert fit.deviance[0] == pytest.approx(compute_negative_binomial_deviance(parameters, *arguments), abs=1e-7)
    gradient = sm.tools.numdiff.approx_fprime(
        parameters, compute_negative_binomial_deviance, 1e-5, arguments, centered=True
    )
    np.testing.assert_allclose(gradient, 0, atol=1e-3)
    hessian = sm.tools.numdiff.approx_hess3(parameters, compute_negative_binomial_deviance, 1e-3, arguments)
    np.testing.assert_allclose(fit.covariance[..., 0], 2 * linalg.inv(hessian)[:4, :4], atol=1e-5)


@pytest.mark.parametrize("intercept_column", [1.0, 2.0])  # any column but ones takes the general kernel
def test_large_poisson_counts_give_least_squares_on_log_cluster_means(intercept_column):
    generator = np.random.default_rng(4)
    cluster = np.repeat(np.arange(20), 5)
    y = generator.poisson(1e5 * np.exp(generator.normal(0, 0.5, (20, 30))[cluster]))
    ones = np.ones(100)
    fit = fit_regression(
        RegressionData(y, [ones, cluster % 2], [RandomTerm(cluster, [intercept_column * ones])]), "poisson"
    )
    means = RegressionData(np.log(y.reshape(20, 5, -1).mean(axis=1)), [ones[:20], np.arange(20) % 2])
    expected = fit_regression(means, inference="likelihood_ratio")
    np.testing.assert_allclose(summarize_last(fit), summarize_last(expected), rtol=2e-4, atol=1e-5)


def test_underdispersed_counts_give_the_poisson_fit_with_infinite_theta():
    generator = np.random.default_rng(2)
    data = RegressionData(generator.binomial(6, 0.6, (60, 9)), [np.ones(60), generator.normal(size=(60, 9))])
    fit, expected = fit_regression(data, "negative_binomial"), fit_regression(data, "poisson")
    assert fit.singular.all()
    assert (fit.theta == np.inf).all()
    np.testing.assert_allclose(summarize_last(fit), summarize_last(expected), atol=1e-7)
    np.testing.assert_allclose(fit.deviance, expected.deviance, rtol=1e-12)


def test_gee_with_one_row_in_each_cluster_is_hc3():
    data = build_data(CASES["lm"], draw_variables(CASES["lm"]))
    fit = fit_gee(data, np.arange(len(data.y)), correction="mancl_derouen")
    np.testing.assert_allclose(fit.covariance, fit_regression(data, inference="hc3").covariance, rtol=1e-9)


def test_split_replicates_bounds_the_block_and_keeps_every_replicate(monkeypatch):
    data = build_data(CASES["slope"], draw_variables(CASES["slope"], 21))
    assert len(list(split_replicates(data))) == 1
    monkeypatch.setattr(fitting, "_MAX_WORKING_VALUES", 1)
    pieces = [summarize_last(fit_regression(piece)) for piece in split_replicates(data)]
    assert len(pieces) == 3
    np.testing.assert_allclose(np.hstack(pieces), summarize_last(fit_regression(data)), rtol=1e-13)
