"""Multiple imputation, against mice and theory."""

import numpy as np
import pandas as pd
import pytest
from model_reference import assert_model_reference
from scipy import special, stats
from support import assert_near, get_row, run

import mcstudy
from mcstudy.estimators.imputation import ImputationSettings, impute_arrays, pool_estimates


def run_formula(methods, missing, parameters, variables=None, formula="y ~ x", **settings):
    model = {"formula": formula, "missing": missing, "variables": variables or {}}
    return run("formula", methods, parameters, model=model, estimands=["b_x"], **settings)


def wrap_fit(**options):
    return {"name": "multiple_imputation", "method": "fit", **options}


@mcstudy.design(truth={"mean": 5.0})
def right_censored_pairs(rng, n=200):
    y1, y2 = rng.multivariate_normal([5, 5], [[1, 0.6], [0.6, 1]], n).T
    return {"y1": y1, "y2": np.ma.masked_where(rng.random(n) < special.expit(y1 - 5), y2), "true_y2": y2}


@mcstudy.method
def second_mean(y2):
    return {"mean": mcstudy.Estimate(y2.mean(), se=y2.std(ddof=1) / len(y2) ** 0.5, df=len(y2) - 1)}


# pool.scalar(c(1.2, 0.7, 1.9, 1.4), c(0.5, 0.6, 0.4, 0.7)^2, n = 30, k = 3), and with n = Inf  # mice 3.19
@pytest.mark.parametrize(
    ("complete_df", "expected"),
    [
        (27, [1.3, 0.623333333333, 6.24665914431]),
        (np.inf, [1.3, 0.623333333333, 12.260861943]),
    ],
)
def test_pooling_agrees_with_mice(complete_df, expected):
    pooled = pool_estimates(np.array([[1.2, 0.7, 1.9, 1.4]]), np.array([[0.5, 0.6, 0.4, 0.7]]), complete_df)
    assert np.ravel([pooled.estimate, pooled.se**2, pooled.df]) == pytest.approx(expected, rel=1e-9)


def test_users_method_is_corrected_by_a_variable_that_it_does_not_take():
    methods = [second_mean, {"name": "multiple_imputation", "method": second_mean, "imputations": 5}]
    results = run(right_censored_pairs, methods, replicates=1000)
    complete, imputed = (record for _, record in results.summary.iterrows())
    assert_model_reference("missing", "MARRIGHT", "bias", complete.bias, complete.bias_mcse)
    assert_near(imputed, "bias", 0)
    assert_near(imputed, "coverage", 0.9)


def test_improper_imputers_match_the_reference_values():
    methods = [
        wrap_fit(imputer="regression", imputations=1, label="regression"),
        wrap_fit(imputer="stochastic", imputations=5, label="stochastic"),
    ]
    results = run_formula(methods, {"x": 0.5}, {"n": 50, "b_x": 1}, replicates=10_000, levels=[0.95])
    single, stochastic = get_row(results, method="regression"), get_row(results, method="stochastic")
    assert_model_reference("missing", "norm.predict", "mean slope", single.mean_estimate, single.bias_mcse)
    assert_model_reference("missing", "norm.nob", "coverage", stochastic.coverage, stochastic.coverage_mcse)


@pytest.mark.parametrize(
    ("imputer", "variables", "missing"),
    [
        ("normal", {}, {"x": "expit(-1 + y)"}),
        ("pmm", {}, {"x": "expit(-1 + y / 2)"}),
        ("normal", {"x": {"levels": ["no", "yes"], "probabilities": [0.6, 0.4]}}, {"x": "expit(-1 + y)"}),
        ("normal", {}, {"x": 0.25, "y": "expit(-1 + z)"}),
    ],
)
def test_imputed_slope_is_nearly_unbiased_and_covers(imputer, variables, missing):
    parameters = {"n": 200, "b_x": 0.7, "b_z": 0.5}
    methods = [wrap_fit(imputer=imputer, imputations=5)]
    imputed = get_row(run_formula(methods, missing, parameters, variables, "y ~ x + z", replicates=1500))
    assert abs(imputed.bias) < 4 * imputed.bias_mcse + 0.7 / 200 * 3  # the bias of order 1 / n
    assert_near(imputed, "coverage", 0.9)


@pytest.mark.parametrize("count", [3, 6])
def test_normal_imputer_draws_from_the_posterior_predictive_distribution(count):
    x, y = np.arange(count), np.array([1.0, 0, 3, 2, 6, 4])[:count]
    arrays = {"x": np.r_[x, 9.0][:, None], "y": np.ma.masked_invalid(np.r_[y, np.nan])[:, None]}
    settings = ImputationSettings(imputation_count=20_000, imputer="normal", iteration_count=1)
    imputed = impute_arrays(arrays, settings, np.array([1], np.uint64))[0]["y"]
    assert (imputed[:-1] == y[:, None]).all()
    fit = stats.linregress(x, y)
    scale = fit.stderr * np.sqrt(x.var() * (count + 1) + (9 - x.mean()) ** 2)
    assert stats.kstest(imputed[-1], stats.t(count - 2, fit.intercept + 9 * fit.slope, scale).cdf).pvalue > 1e-4


def test_matching_draws_equally_from_the_five_nearest_or_from_all_tied_donors():
    settings = ImputationSettings(imputation_count=5000, imputer="pmm", iteration_count=1)
    y = np.ma.masked_invalid([*(np.arange(20) + np.arange(20) % 2 / 1000), np.nan])
    for x, expected in [([*range(20), 7.1], y.data[5:10]), ([0] * 10 + [1] * 10 + [9], y.data[10:20])]:
        arrays = {"x": np.array(x, float)[:, None], "y": y[:, None]}
        donors, counts = np.unique(
            impute_arrays(arrays, settings, np.array([2], np.uint64))[0]["y"][-1], return_counts=True
        )
        assert list(donors) == list(expected)
        assert stats.chisquare(counts).pvalue > 1e-4


def test_analyse_imputes_the_blank_cells_of_a_sample():
    study = {
        "design": "formula",
        "methods": ["fit", wrap_fit(label="imputed")],
        "model": {
            "formula": "y ~ x + sex",
            "variables": {"sex": {"levels": ["f", "m"], "probabilities": [0.5, 0.5]}},
            "missing": {"x": 0.3, "sex": 0.2},
        },
        "parameters": {"n": 80, "b_x": 1},
        "estimands": ["b_x"],
    }
    table = mcstudy.sample(study)
    assert table.x.isna().any()
    assert set(table.sex.dropna()) == {"f", "m"}
    expected = mcstudy.run(study | {"keep": "estimates"}, replicates=2, jobs=1, progress=False).estimates.query(
        "replicate == 1"
    )
    actual = mcstudy.analyse(study, table)
    for method in ("fit", "imputed"):
        assert get_row(actual, method=method).se == pytest.approx(get_row(expected, method=method).se)


def test_array_that_determines_the_missing_values_is_a_failure():
    @mcstudy.design(batch=True, truth={"mean": 0.0})
    def with_copy(rng):
        y = rng.normal(size=30)
        return {"y": np.ma.masked_where(rng.random(30) < 0.3, y), "complete": y}

    table = pd.DataFrame({"y": [1, 2, np.nan, 4, 7], "complete": [1, 2, 3, 4, 7]})
    study = {"design": with_copy, "methods": [{"name": "multiple_imputation", "method": "t", "variables": ["y"]}]}
    assert mcstudy.analyse(study, table).failure.isna().all()
    del study["methods"][0]["variables"]
    assert "determine an incomplete one exactly" in mcstudy.analyse(study, table).failure[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variables": ["y"]}, "'x' has missing values, so list it"),
        ({"variables": ["w"]}, "variable in the variables of multiple_imputation"),
        ({"by_group": True}, "by_group must be true or false"),
        ({"imputations": 0}, "imputations"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run_formula([wrap_fit(**options)], {"x": 0.3}, {"n": 30})
