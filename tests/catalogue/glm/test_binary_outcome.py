"""The binary outcome's true values and methods, against statsmodels and reference values."""

import math

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import integrate, special, stats
from statsmodels.stats.contingency_tables import Table2x2
from support import assert_near, assert_reference, get_row, run, run_with_samples

import mcstudy

# logit p = -1 + ln(3) group + x
STRONG_COVARIATE = {"n": 50, "risk": special.expit(-1), "odds_ratio": 3, "covariate_odds_ratio": math.exp(2)}
SPARSE = {"n": 10, "risk": 0.1, "odds_ratio": (0.3 / 0.7) / (0.1 / 0.9)}
CONFOUNDED = STRONG_COVARIATE | {"n2": 35, "imbalance": 0.8}


def test_conditional_odds_ratio_is_biased_away_from_1_and_marginal_truth_is_nearer_1():
    results = run(
        "binary_outcome", ["logistic", "unadjusted"], STRONG_COVARIATE, replicates=100_000, estimands=["*odds_ratio"]
    )
    summary_row = get_row(results, method="logistic")
    assert summary_row.truth == pytest.approx(math.log(3))
    assert_reference("bin_logor_mean", summary_row.mean_estimate, summary_row.mean_estimate_mcse)
    assert_reference("bin_marginal_or", math.exp(get_row(results, method="unadjusted").truth))


def test_separation_is_a_counted_failure_for_logistic_but_not_for_firth():
    results = run("binary_outcome", ["logistic", "firth"], SPARSE, replicates=100_000, estimands=["log_odds_ratio"])
    failure_rate = get_row(results, method="logistic").failed / 100_000
    assert_reference("bin_separation", failure_rate, math.sqrt(failure_rate * (1 - failure_rate) / 100_000))
    assert get_row(results.failures, method="logistic").reason.startswith("separation")
    assert get_row(results, method="firth").failed == 0


def test_exact_enumeration_agrees_with_simulation():
    settings = {"design": "binary_outcome", "methods": ["firth"], "parameters": SPARSE, "estimands": ["log_odds_ratio"]}
    enumerated = get_row(run(**settings, exact=True))
    sampled = get_row(run(**settings, replicates=50_000))
    for measure in ("bias", "coverage", "rejection"):
        assert_near(sampled, measure, enumerated[measure])
    with pytest.raises(mcstudy.InputError, match="covariate"):
        run("binary_outcome", None, STRONG_COVARIATE, exact=True)


def test_null_covariate_is_fitted_only_when_requested():
    grid = {"null_covariate": [False, True]}
    results = run("binary_outcome", ["logistic"], SPARSE, replicates=20_000, grid=grid)
    separation_failures = results.failures[results.failures.reason.str.contains("covariates split")]
    assert get_row(separation_failures, estimand="log_odds_ratio").null_covariate
    assert get_row(results, estimand="covariate_slope").null_covariate


@pytest.mark.parametrize("ratio", [4, 1e9])
def test_marginal_risk_truth_matches_integration_over_both_groups(ratio):
    results = run("binary_outcome", ["unadjusted"], CONFOUNDED | {"covariate_odds_ratio": ratio}, replicates=10)

    def compute_weighted_risk(x):
        density = (50 * stats.norm.pdf(x, -0.8 * 35 / 85) + 35 * stats.norm.pdf(x, 0.8 * 50 / 85)) / 85
        return density * special.expit(-1 + math.log(3) + math.log(ratio) / 2 * x)

    expected = integrate.quad(compute_weighted_risk, -12, 12, epsabs=1e-13)[0]
    assert get_row(results, estimand="marginal_risk2").truth == pytest.approx(expected, rel=1e-10)


def fit_reference(sample):
    x = np.r_[sample["x1"], sample["x2"]]
    matrix = np.c_[np.ones(85), np.arange(85) >= 50, x]
    return sm.Logit(np.r_[sample["y1"], sample["y2"]], matrix).fit(disp=0, tol=1e-12), x


@pytest.mark.parametrize(("estimand", "term"), [("log_odds_ratio", 1), ("covariate_slope", 2)])
def test_logistic_agrees_with_statsmodels(estimand, term):
    for sample, actual in run_with_samples("binary_outcome", "logistic", estimand, CONFOUNDED, count=5):
        fit, _ = fit_reference(sample)
        expected = [fit.params[term], *fit.conf_int(0.1)[term], fit.pvalues[term]]
        np.testing.assert_allclose([actual.estimate, actual.lower, actual.upper, actual.p_value], expected, 1e-5, 1e-7)


@pytest.mark.parametrize(
    ("method", "estimand", "at"),
    [("logistic", "risk_difference", "mean"), ("averaged_risks", "marginal_risk_difference", "overall")],
)
def test_risk_difference_matches_statsmodels_plus_covariate_sampling_variance(method, estimand, at):
    for sample, actual in run_with_samples("binary_outcome", method, estimand, CONFOUNDED, count=5):
        fit, x = fit_reference(sample)
        reference = fit.get_margeff(at=at, dummy=True)
        a, b, c = fit.params
        risks = special.expit(a + b * np.c_[[0, 1]] + c * (x.mean() if at == "mean" else x))
        influence = np.diff(risks * (1 - risks), axis=0)[0] * c * x if at == "mean" else risks[1] - risks[0]
        sampling_variance = sum(len(values) * values.var(ddof=1) for values in np.split(influence, [50])) / 85**2
        assert actual.estimate == pytest.approx(reference.margeff[0], rel=1e-9)
        assert actual.se**2 == pytest.approx(reference.margeff_se[0] ** 2 + sampling_variance, rel=1e-6)


@pytest.mark.parametrize("added", [0, 0.5])
@pytest.mark.parametrize("name", ["odds", "risk"])
def test_unadjusted_table_agrees_with_statsmodels(name, added):
    method = {"name": "unadjusted", "added": added}
    for sample, actual in run_with_samples("binary_outcome", method, f"marginal_log_{name}_ratio", CONFOUNDED, count=5):
        table = Table2x2(np.array([[y.sum(), len(y) - y.sum()] for y in (sample["y2"], sample["y1"])]) + added)
        np.testing.assert_allclose([actual.lower, actual.upper], getattr(table, f"log_{name}ratio_confint")(0.1), 1e-9)


def test_confounding_leaves_adjusted_coverage_nominal_and_unadjusted_coverage_low():
    parameters = CONFOUNDED | {"n": 500, "n2": 300, "covariate_odds_ratio": 30}
    summary = run("binary_outcome", ["logistic", "averaged_risks", "unadjusted"], parameters, replicates=8000).summary
    for _, summary_row in summary.query("method != 'unadjusted'").iterrows():
        assert_near(summary_row, "coverage", 0.9)
    assert get_row(summary, method="unadjusted", estimand="marginal_risk_difference").coverage < 0.05


def test_coverage_is_nominal_with_priors():
    priors = {"risk": "beta(20, 20)", "covariate_odds_ratio": "uniform(2, 6)"}
    results = run("binary_outcome", ["averaged_risks"], {"n": 200}, priors=priors, replicates=3000)
    assert_near(get_row(results, estimand="marginal_risk1"), "coverage", 0.9)


def test_logistic_accepts_user_design_with_or_without_covariate():
    def draw_confounded(rng, adjust=0):
        x1, x2 = rng.normal(size=150), rng.normal(1, size=150)
        arrays = {"y1": rng.random(150) < special.expit(x1), "y2": rng.random(150) < special.expit(x2)}
        return arrays | ({"x1": x1, "x2": x2} if adjust else {})

    design = mcstudy.design(draw_confounded, truth={"log_odds_ratio": 0})
    results = run(design, ["logistic"], grid={"adjust": [0, 1]}, estimands=["log_odds_ratio"], replicates=1000)
    assert get_row(results, adjust=0).rejection > 0.8
    assert_near(get_row(results, adjust=1), "rejection", 0.05)
