"""The values that fitted formulas are scored against."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats
from support import assert_near, get_row, run

from mcstudy.errors import InputError

ARM = {"arm": {"levels": ["control", "treated"], "per": "subject"}}
TRIAL = {"formula": "y ~ arm * visit + (1 | subject)", "index": ["subject", "visit"], "variables": ARM}
VALUES = {"n_subject": 20, "n_visit": 3, "sd_subject": 0.8, "b_arm": 0.3, "b_visit": 0.2, "b_arm_visit": -0.1}


def get_truths(model, parameters, methods=None, **settings):
    summary = run("formula", methods, parameters, model=model, replicates=8, **settings).summary
    return dict(zip(summary.estimand, summary.truth, strict=True))


def test_fitted_coefficients_are_matched_by_name_in_any_order():
    model = TRIAL | {"variables": ARM | {"x": {}}, "contrasts": {"final": "b_arm + 3 * b_arm_visit"}}
    truths = get_truths(model, VALUES, [{"name": "fit", "formula": "y ~ visit * arm + x + (x | subject)"}])
    expected = {name: value for name, value in VALUES.items() if not name.startswith("n_")}
    expected |= {"b_intercept": 0, "b_x": 0, "final": 0, "sd_subject_x": 0, "r_subject_x": math.nan, "sd": 1}
    assert truths == pytest.approx(expected, rel=0, abs=0, nan_ok=True)


def test_recoded_term_has_the_true_values_that_it_implies():
    truths = get_truths(TRIAL, VALUES, [{"name": "fit", "formula": "y ~ arm * C(visit) + (1 | subject)"}])
    assert [truths[name] for name in ("b_visit_1", "b_visit_2", "b_arm_visit_2")] == pytest.approx([0.2, 0.4, -0.2])


def test_levels_of_an_index_follow_the_cell():
    model = TRIAL | {"formula": "y ~ C(visit) * arm"}
    methods = [{"name": "fit", "formula": "y ~ C(visit)"}]
    results = run(
        "formula", methods, {"n_subject": 8, "b_visit_2": 1}, model=model, grid={"n_visit": [3, 4]}, replicates=2000
    )
    names = ["b_intercept", "b_visit_1", "b_visit_2", "b_visit_3", "joint_visit", "sd"]
    assert results.summary.query("n_visit == 4").estimand.tolist() == names
    assert results.summary.query("n_visit == 3").estimand.tolist() == [name for name in names if name != "b_visit_3"]
    assert not results.summary.failed.any()
    expected_power = stats.ncf.sf(stats.f.isf(0.05, 2, 21), 2, 21, 8 * 2 / 3)
    assert_near(get_row(results, n_visit=3, estimand="joint_visit"), "rejection", expected_power)


def test_fit_with_another_link_has_only_rejection_rates():
    model = {"formula": "y ~ x", "family": "poisson"}
    methods = [{"name": "fit", "family": family, "label": family} for family in ("gaussian", "negative_binomial")]
    results = run("formula", methods, {"n": 50, "b_x": 0.3}, model=model, estimands=["b_x"], replicates=50)
    linear = get_row(results, method="gaussian")
    assert np.isnan([linear.truth, linear.bias, linear.coverage]).all()
    assert linear.rejection > 0
    assert get_row(results, method="negative_binomial").truth == 0.3


def test_marginal_truths_with_a_random_slope_match_quadrature():
    model = {"formula": "y ~ visit + (visit | subject)", "family": "binomial", "index": ["subject", "visit"]}
    parameters = {"n_subject": 30, "n_visit": 4, "b_intercept": -1, "b_visit": 0.5}
    parameters |= {"sd_subject": 2, "sd_subject_visit": 0.7, "r_subject_visit": -0.4}
    visits = np.arange(4)
    sds = np.sqrt(4 + 0.49 * visits**2 - 2 * 0.4 * 2 * 0.7 * visits)
    means = integrate.quad_vec(lambda z: special.expit(-1 + 0.5 * visits + sds * z) * stats.norm.pdf(z), -10, 10)[0]
    expected = optimize.fsolve(lambda b: np.vander(visits, 2).T @ (means - special.expit(b[0] + b[1] * visits)), [0, 0])
    assert list(get_truths(model, parameters, ["gee"]).values()) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("family", "terms"), [("binomial", "(1 | subject)"), ("poisson", "(1 | subject)"), ("poisson", "(0 + x | subject)")]
)
def test_gee_converges_to_the_marginal_truth_with_a_drawn_predictor(family, terms):
    model = {"formula": f"y ~ x + {terms}", "family": family, "index": ["subject", "visit"]}
    parameters = {"n_subject": 500, "n_visit": 2, "b_intercept": -0.5, "b_x": 0.5}
    parameters |= {"sd_subject_x": 0.3} if "x" in terms else {"sd_subject": 1}
    summary = run(
        "formula", [{"name": "gee", "correlation": "independence"}], parameters, model=model, replicates=400
    ).summary
    assert (summary.bias.abs() < 4 * summary.bias_mcse + 0.1 * summary.empirical_se).all()


def test_percent_units_have_exact_truths_on_both_scales():
    model = TRIAL | {"formula": "y ~ arm + (1 | subject)"}
    parameters = {
        "n_subject": 60,
        "n_visit": 3,
        "units": "percent",
        "b_intercept": 400,
        "b_arm": 50,
        "sd_subject": 20,
        "sd": 10,
    }
    results = run(
        "formula", None, parameters, model=model, estimands=["b_arm"], null_values={"b_arm": 50}, replicates=2000
    )
    control_mean = 400 * math.exp((math.log(1.2) ** 2 + math.log(1.1) ** 2) / 2)
    assert get_row(results, scale="raw", against="own").truth == pytest.approx(0.5 * control_mean)
    assert get_row(results, scale="log", against="own").truth == pytest.approx(100 * math.log(1.5))
    assert get_row(results, scale="raw", against="stated").mean_estimate == pytest.approx(50, abs=1)
    assert results.summary.null_true.all()
    assert_near(get_row(results, scale="log", against="stated"), "rejection", 0.05)


def test_log_scale_truth_is_the_difference_of_mean_logs():
    model = {"formula": "y ~ arm", "variables": {"arm": {"levels": ["a", "b"]}}}
    parameters = {"n": 20, "b_intercept": 10, "b_arm": 5}
    summary_row = get_row(
        run("formula", None, parameters, model=model, scales=["log"], estimands=["b_arm"], replicates=8)
    )
    first, second = (stats.norm(mean).expect(lambda y: 100 * np.log(y), lb=1) for mean in (10, 15))
    assert abs(summary_row.truth - (second - first)) < 4 * summary_row.truth_mcse < 0.01


@pytest.mark.parametrize("inference", ["satterthwaite", "kenward_roger"])
def test_intervals_cover_a_parameter_drawn_from_a_prior(inference):
    parameters = {name: value for name, value in VALUES.items() if name not in ("b_arm", "sd_subject")}
    model = TRIAL | {"contrasts": {"final": "b_arm + 2 * b_arm_visit"}}
    priors = {"b_arm": "normal(0, 5)", "sd_subject": "uniform(1, 2)"}
    results = run(
        "formula", [{"name": "fit", "inference": inference}], parameters, model=model, priors=priors, replicates=3000
    )
    for estimand in ("b_arm", "final"):
        assert_near(get_row(results, estimand=estimand), "coverage", 0.9)


def test_one_sided_likelihood_ratio_test_of_a_shifted_null_is_a_t_test():
    method = {"name": "fit", "inference": "likelihood_ratio"}
    settings = {"estimands": ["b_x"], "null_values": {"b_x": 2}, "alternative": "less", "replicates": 3000}
    summary_row = get_row(run("formula", [method], {"n": 8, "b_x": 2}, model={"formula": "y ~ x"}, **settings))
    # The likelihood ratio statistic is n ln(1 + t² / (n - 2)).
    tail = stats.t.sf(math.sqrt(6 * math.expm1(special.ndtri(0.05) ** 2 / 8)), 6)
    assert_near(summary_row, "rejection", tail)
    assert_near(summary_row, "coverage", 1 - 2 * tail)


def test_fits_that_imply_different_true_values_of_one_coefficient_are_refused():
    model = {"formula": "y ~ x", "variables": {"x": {}, "w": {}, "z": "x + w"}}
    recoded, extended = ({"name": "fit", "formula": text, "label": text} for text in ("y ~ z + w", "y ~ x + w"))
    parameters = {"n": 30, "b_x": 1}
    assert get_truths(model, parameters, [recoded])["b_w"] == pytest.approx(-1)
    assert get_truths(model, parameters, [extended])["b_w"] == 0
    with pytest.raises(InputError, match="different true values for the estimand 'b_w'"):
        get_truths(model, parameters, [recoded, extended])
    assert get_truths(model, parameters, [recoded, extended], estimands=["b_intercept"]) == {"b_intercept": 0}
    assert get_truths(model, parameters, [recoded, recoded | {"label": "hc3", "inference": "hc3"}])["b_w"] < 0
