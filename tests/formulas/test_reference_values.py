"""Power, SDs and true values against exact theory."""

import math

import pytest
from model_reference import assert_model_reference
from scipy import special
from support import get_row, run

ARM = {"arm": {"levels": ["control", "treated"]}}
STEPPED_WEDGE = {"index": ["cluster", "period", "person"], "variables": {"treated": "period > cluster % 4"}}
STEPPED_WEDGE_VALUES = {"n_cluster": 12, "n_period": 5, "n_person": 20, "b_treated": 0.25, "sd": 0.95**0.5}


def assert_measure(summary_row, measure, scenario, description):
    assert_model_reference("formula", scenario, description, summary_row[measure], summary_row[f"{measure}_mcse"])


def run_estimand(model, parameters, estimand, method="fit", replicates=20_000):
    return run("formula", [method], parameters, model=model, estimands=[estimand], replicates=replicates)


def test_power_with_correlated_predictors():
    parameters = {"n": 100, "b_x1": 0.3, "b_x2": 0.2, "r_x1_x2": 0.5}
    assert_measure(
        get_row(run_estimand({"formula": "y ~ x1 + x2"}, parameters, "b_x1")), "rejection", "OLS y~x1", "power"
    )


@pytest.mark.parametrize(
    ("family", "parameters", "scenario", "measure"),
    [
        ("binomial", {"n": 200, "b_intercept": "log(3 / 7)", "b_arm": "log(2)"}, "arm,binomial", "rejection"),
        ("poisson", {"n": 100, "b_intercept": "log(2)", "b_arm": "log(1.4)"}, "arm,poisson", "rejection"),
        (
            "negative_binomial",
            {"n": 400, "b_intercept": "log(2)", "b_arm": "log(0.7)", "theta": 1},
            "glm.nb",
            "empirical_se",
        ),
        (
            "ordinal",
            {"n": 400, "b_arm": "log(2)", "category_probabilities": [0.2, 0.3, 0.3, 0.2]},
            "clm",
            "empirical_se",
        ),
    ],
)
def test_two_arms_in_each_family(family, parameters, scenario, measure):
    model = {"formula": "y ~ arm", "family": family, "variables": ARM}
    summary_row = get_row(run_estimand(model, parameters, "b_arm", replicates=10_000))
    assert_measure(summary_row, measure, scenario, "")
    assert abs(summary_row.bias) < 4 * summary_row.bias_mcse + 0.05 * summary_row.empirical_se


def test_cluster_trial_power_and_boundary_rate():
    variables = {"arm": {"levels": ["control", "treated"], "per": "cluster"}}
    model = {"formula": "y ~ arm + (1 | cluster)", "index": ["cluster", "person"], "variables": variables}
    parameters = {"n_cluster": 12, "n_person": 10, "b_arm": 0.6, "sd_cluster": 0.05**0.5, "sd": 0.95**0.5}
    results = run_estimand(model, parameters, "b_arm")
    assert get_row(results).failed == 0
    assert_measure(get_row(results), "rejection", "6 clusters", "power")
    assert_measure(get_row(results.extras, extra="singular"), "value", "6 clusters", "estimated as 0")


def test_random_slope_power_and_sd():
    model = {"formula": "y ~ t + (t | subject)", "index": ["subject", "t"]}
    parameters = {"n_subject": 30, "n_t": 10, "b_t": 0.1, "sd_subject": 1, "sd_subject_t": 0.2, "r_subject_t": 0.3}
    summary_row = get_row(run_estimand(model, parameters, "b_t"))
    assert_measure(summary_row, "empirical_se", "30 subjects", "empirical SD")
    assert_measure(summary_row, "rejection", "30 subjects", "power")


def test_crossed_power():
    variables = {"cond": {"levels": ["a", "b"], "per": "item"}}
    model = {"formula": "y ~ cond + (1 | subject) + (1 | item)", "index": ["subject", "item"], "variables": variables}
    parameters = {"n_subject": 40, "n_item": 20, "b_cond": 0.6, "sd_subject": 0.5, "sd_item": 0.5}
    assert_measure(
        get_row(run_estimand(model, parameters, "b_cond", replicates=10_000)), "rejection", "20 items", "power"
    )


@pytest.mark.parametrize(
    ("random_terms", "sds", "scenario"),
    [
        ("(1 | cluster)", {"sd_cluster": 0.05**0.5}, "(with REML variances"),
        ("(1 | cluster / period)", {"sd_cluster": 0.2, "sd_cluster_period": 0.1}, "cluster-period variance 0.01"),
    ],
)
def test_stepped_wedge_matches_hussey_and_hughes(random_terms, sds, scenario):
    model = STEPPED_WEDGE | {"formula": f"y ~ treated + C(period) + {random_terms}"}
    summary_row = get_row(run_estimand(model, STEPPED_WEDGE_VALUES | sds, "b_treated", replicates=4000))
    # The reference takes the variances as known, which is the power of a z test with the estimator's true SD.
    z = 0.25 / summary_row.empirical_se
    power = special.ndtr(z - special.ndtri(0.975))
    power_mcse = z * summary_row.empirical_se_mcse / summary_row.empirical_se / math.sqrt(2 * math.pi)
    assert_model_reference("formula", scenario, "power", power, power_mcse)
    if len(sds) == 1:
        assert_measure(summary_row, "empirical_se", "cluster variance 0.05, residual 0.95; GLS", "SD of the effect")


def test_gee_and_glmm_have_different_true_values():
    variables = {"arm": {"levels": ["control", "treated"], "per": "cluster"}}
    model = {
        "formula": "y ~ arm + (1 | cluster)",
        "family": "binomial",
        "index": ["cluster", "person"],
        "variables": variables,
    }
    parameters = {"n_cluster": 100, "n_person": 8, "b_intercept": "log(3 / 7)", "b_arm": "log(2)", "sd_cluster": 1}
    results = run("formula", ["fit", "gee"], parameters, model=model, replicates=1500)
    marginal = get_row(results, estimand="marginal_b_arm")
    assert marginal.truth_mcse == 0
    assert_model_reference("formula", "u~N(0,1)", "marginal", marginal.truth)
    assert get_row(results, estimand="b_arm").truth == pytest.approx(math.log(2))
    for summary_row in (marginal, get_row(results, estimand="b_arm")):
        assert abs(summary_row.bias) < 4 * summary_row.bias_mcse + 0.05 * summary_row.empirical_se
