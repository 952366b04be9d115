"""Clustered data, against lmerTest, statsmodels and a dense REML computation."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import argrelmin
from support import as_batch, assert_near, assert_reference, draw_samples, get_row, run, run_with_samples

import mcstudy
from mcstudy.catalogue.mixed.clustered import cluster_means, mixed, naive
from mcstudy.kernels.regression.least_squares import SINGULAR
from mcstudy.kernels.regression.random_intercept import fit_random_intercept
from mcstudy.kernels.statistics.clusters import compute_cluster_sums

UNEQUAL = {"clusters": 5, "clusters2": 4, "size": [2, 9, 1, 20], "size2": [3, 7], "icc": 0.4, "covariate_r": 0.5}
CLUSTER = np.repeat(np.arange(1, 8), [2, 5, 3, 1, 4, 6, 3])
X = np.arange(1, 25) * 7 % 11
Y = np.arange(1, 25) ** 2 % 13 + np.array([0, 9, -4, 3, 12, 2, 15])[CLUSTER - 1] + X / 2


def estimate_difference(method, y, x, cluster=CLUSTER):
    groups = (cluster <= 3, cluster > 3)
    arrays = {"y": y, "cluster": cluster} | ({} if x is None else {"x": x})
    arguments = {
        f"{name}{g}": as_batch(values[rows]) for name, values in arrays.items() for g, rows in enumerate(groups, 1)
    }
    return method.function(**arguments)["difference"]


def get_failure_reasons(estimate):
    return [reason for reason, failed in estimate.failed.items() if failed[0]]


def stack_groups(sample):
    names = [name for name in ("y", "cluster", "x") if f"{name}1" in sample]
    y, cluster, *x = (np.r_[sample[f"{name}1"], sample[f"{name}2"]] for name in names)
    return y, np.c_[np.ones(len(y)), np.arange(len(y)) >= len(sample["y1"]), *x], cluster


def compute_reml_deviance(ratio, y, design, cluster):
    """Compute the profiled REML deviance from the dense covariance matrix."""
    covariance = np.eye(len(y)) + ratio * (cluster[:, None] == cluster)
    cholesky_factor = np.linalg.cholesky(covariance)
    whitened, outcome = np.linalg.solve(cholesky_factor, design), np.linalg.solve(cholesky_factor, y)
    rss = np.linalg.lstsq(whitened, outcome)[1][0]
    determinants = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(whitened.T @ whitened)[1]
    return (len(y) - design.shape[1]) * np.log(rss) + determinants


def test_naive_test_has_inflated_size_and_cluster_methods_do_not():
    results = run("clustered", None, {"clusters": 10, "size": 50, "icc": 0.2}, replicates=20_000)
    summary_row = get_row(results, method="naive")
    assert_reference("cluster_naive_size", summary_row.rejection, summary_row.rejection_mcse)
    for method in ("cluster_means", "mixed"):
        assert_near(get_row(results, method=method), "rejection", 0.05)


# lmerTest 3.2.1: coef(summary(lmer(y ~ g + x + (1 | cluster))))["g", 1:3] with g = cluster > 3, then without x
@pytest.mark.parametrize(
    ("x", "expected"), [(X, [4.59501402, 5.44215226, 4.90022802]), (None, [4.22711118, 5.63026413, 4.89952517])]
)
def test_mixed_agrees_with_lmertest(x, expected):
    fit = estimate_difference(mixed, Y, x)
    assert np.ravel([fit.estimate, fit.se, fit.df]) == pytest.approx(expected, rel=1e-6)


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ConvergenceWarning")
def test_mixed_agrees_with_statsmodels():
    for sample, actual in run_with_samples("clustered", "mixed", "difference", UNEQUAL | {"icc": 0.7}, count=3):
        y, design, cluster = stack_groups(sample)
        fit = sm.MixedLM(y, design, cluster).fit(reml=True, method="bfgs", gtol=1e-8)
        # Its own SEs come from the joint Hessian, which lme4's and SAS's do not.
        covariance = fit.scale * np.eye(len(y)) + fit.cov_re[0, 0] * (cluster[:, None] == cluster)
        se = np.sqrt(np.linalg.inv(design.T @ np.linalg.solve(covariance, design))[1, 1])
        assert [actual.estimate, actual.se] == pytest.approx([fit.fe_params[1], se], rel=1e-5)


@pytest.mark.parametrize("parameters", [UNEQUAL, UNEQUAL | {"covariate_r": None}])
def test_naive_and_cluster_means_agree_with_statsmodels(parameters):
    parameters = {name: value for name, value in parameters.items() if value is not None}
    for method in ("naive", "cluster_means"):
        for sample, actual in run_with_samples("clustered", method, "difference", parameters, count=5):
            y, design, cluster = stack_groups(sample)
            if method == "cluster_means":
                y, design = (
                    np.array([values[cluster == j].mean(axis=0) for j in range(1, 10)]) for values in (y, design)
                )
            fit = sm.OLS(y, design).fit()
            expected = [fit.params[1], fit.bse[1], fit.pvalues[1]]
            assert [actual.estimate, actual.se, actual.p_value] == pytest.approx(expected, rel=1e-9)


def test_balanced_mixed_fit_equals_cluster_means_or_naive_at_zero_variance():
    methods = ("mixed", "cluster_means", "naive")
    results = run("clustered", list(methods), {"clusters": 4, "size": 5, "icc": 0.05}, replicates=301, keep="estimates")
    mixed_estimates, means, pooled = (results.estimates.query(f"method == '{name}'") for name in methods)
    is_zero_variance = means.se.to_numpy() < pooled.se.to_numpy()
    assert 0.1 < is_zero_variance.mean() < 0.9
    np.testing.assert_allclose(
        mixed_estimates.p_value, np.where(is_zero_variance, pooled.p_value, means.p_value), rtol=1e-6
    )
    assert get_row(results.extras, extra="zero_variance").value == pytest.approx(is_zero_variance.mean())


def test_reml_finds_global_minimum_of_bimodal_deviance():
    """Slopes that differ between and within clusters give the deviance two local minima."""
    rng = np.random.default_rng(1)
    cluster = np.repeat(np.arange(8), 3)
    cluster_effect = rng.normal(size=(8, 30))[cluster]
    x = rng.normal(size=cluster_effect.shape) + 2 * cluster_effect
    y = rng.normal(size=cluster_effect.shape) + x - 4 * cluster_effect
    fit = fit_random_intercept(
        [compute_cluster_sums(x[part], y[part], cluster[part]) for part in (cluster < 4, cluster >= 4)], True
    )
    grid = np.r_[0, np.logspace(-2, 3, 25)]
    bimodal_count = 0
    for r, ratio in enumerate(fit.ratio):
        data = y[:, r], np.c_[np.ones(24), cluster >= 4, x[:, r]], cluster
        deviances = np.array([compute_reml_deviance(grid_ratio, *data) for grid_ratio in grid])
        bimodal_count += len(argrelmin(np.r_[np.inf, deviances])[0]) > 1
        assert compute_reml_deviance(ratio, *data) <= deviances.min() + 1e-9
    assert bimodal_count


@given(st.permutations(range(24)), st.sampled_from([0, 1e9]), st.sampled_from([1e-6, 1, 1e6]))
def test_estimates_are_invariant_to_order_origin_and_unit(order, origin, unit):
    for method in (naive, cluster_means, mixed):
        transformed = estimate_difference(method, ((Y + origin) * unit)[order], (X + origin)[order], CLUSTER[order])
        original = estimate_difference(method, Y, X)
        expected = np.r_[original.estimate, original.se, original.df]
        assert np.r_[transformed.estimate / unit, transformed.se / unit, transformed.df] == pytest.approx(
            expected, rel=1e-6
        )


def test_degenerate_data_give_failure_reasons():
    for method in (naive, cluster_means, mixed):
        assert get_failure_reasons(estimate_difference(method, Y, 0.1 + (CLUSTER > 3)))[0] == SINGULAR
        with np.errstate(invalid="ignore"):
            assert np.isnan(estimate_difference(method, np.where(X == 3, np.nan, Y), X).estimate).all()
    assert get_failure_reasons(estimate_difference(mixed, CLUSTER**2, X))[0] == "no variation is left within clusters"
    assert get_failure_reasons(estimate_difference(mixed, 0 * Y, None))[0] == "no variation is left within clusters"
    assert (
        get_failure_reasons(estimate_difference(mixed, Y, X, 1 + 3 * (CLUSTER > 3)))[0]
        == "too few clusters to estimate their variance"
    )
    assert get_failure_reasons(estimate_difference(cluster_means, Y, None, 1 + 3 * (CLUSTER > 3)))[0].startswith(
        "too few observations"
    )


def test_few_unbalanced_clusters_give_at_least_1_df():
    estimates = run(
        "clustered", ["mixed"], {"clusters": 3, "size": [1, 2, 50]}, replicates=3000, keep="estimates"
    ).estimates
    assert ((estimates.upper - estimates.estimate) / estimates.se).max() == pytest.approx(
        np.tan(0.45 * np.pi)
    )  # t on 1 df


def test_singleton_clusters_give_equal_intervals_for_all_methods():
    results = run("clustered", None, {"size": 1, "icc": 0.5}, replicates=500)
    assert (results.summary.failed == 0).all()
    assert list(results.summary.width) == pytest.approx([results.summary.width[0]] * 3)


def test_covariate_explains_only_within_cluster_variance():
    parameters = {"clusters": 200, "size": 4, "icc": 0.2, "sd": 10, "covariate_r": 0.6}
    results = run("clustered", ["mixed", "anova_icc"], parameters, replicates=1000)
    assert_near(get_row(results, method="mixed"), "model_se", np.sqrt(2 / 200 * (20 + 80 * 0.64 / 4) * (1 + 1 / 1600)))
    assert get_row(results, method="anova_icc").truth == pytest.approx(0.2)


def test_user_design_clusters_may_differ_between_replicates():
    def draw_teams(rng):
        labels = rng.integers(4, size=(2, 20))
        y = rng.normal(size=(2, 20))
        return {f"{name}{g + 1}": values[g] for name, values in (("y", y), ("cluster", labels)) for g in (0, 1)}

    estimates = run(draw_teams, ["cluster_means"], replicates=4, keep="estimates", estimands=["difference"]).estimates
    for sample, actual in zip(
        draw_samples(draw_teams, count=4, methods=["cluster_means"]), estimates.itertuples(), strict=True
    ):
        means = [
            [sample[f"y{g}"][sample[f"cluster{g}"] == j].mean() for j in set(sample[f"cluster{g}"])] for g in (1, 2)
        ]
        assert actual.estimate == pytest.approx(np.mean(means[1]) - np.mean(means[0]))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"clusters": 2, "size": [1, 2, 3]}, "size must have at most 2 values, one for each cluster, got 3"),
        ({"clusters": 10**12}, "the limit is"),
        ({"clusters": 10**4, "size": 10**4}, "the limit is"),
        ({"size": 1e30}, "the limit is"),
        ({"icc": 1}, "icc must be below 1"),
    ],
)
def test_invalid_parameters_raise_input_error(parameters, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run("clustered", None, parameters)
