import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_reference import assert_model_reference
from scipy import optimize, stats
from support import assert_near, draw_samples, get_row, run

import mcstudy
from mcstudy.kernels.statistics.heterogeneity import Criterion, fit_random_effects

STUDIES = pd.DataFrame(
    {"y": [0.12, 0.85, -0.31, 0.47, 1.2, 0.05, 0.4], "variance": [0.02, 0.11, 0.06, 0.015, 0.3, 0.04, 0.009]}
)
# metafor 4.8: f <- rma(y, variance, method = ..., test = "z" or "knha", level = 90); predict(f, pi.type = "Riley")
# gives the estimate, its limits, p, tau2 and the prediction limits.
METAFOR = {
    ("reml", False): [0.2976067, 0.08134956, 0.5138638, 0.02359879, 0.07475366, -0.3137184, 0.9089318],
    ("reml", True): [0.2976067, 0.004681845, 0.5905316, 0.09578583, 0.07475366, -0.3315201, 0.9267335],
    ("dersimonian_laird", False): [0.2935431, 0.09748533, 0.4896008, 0.01378874, 0.05613363, -0.2408856, 0.8279717],
    ("dersimonian_laird", True): [0.2935431, 0.01094706, 0.5761391, 0.09009313, 0.05613363, -0.2666382, 0.8537244],
    ("paule_mandel", False): [0.3099101, 0.04589031, 0.5739300, 0.05351373, 0.1281933, -0.4807432, 1.1005635],
    ("paule_mandel", True): [0.3099101, -0.001994897, 0.6218152, 0.1017381, 0.1281933, -0.4807432, 1.1005635],
}
HARTUNG_KNAPP = {"name": "random_effects", "hartung_knapp": True, "label": "hartung_knapp"}


def analyse_studies(method, table=STUDIES, **settings):
    return mcstudy.analyse({"design": "meta_analysis", "methods": [method], **settings}, table).set_index("estimand")


@pytest.mark.parametrize(("estimator", "hartung_knapp"), METAFOR)
def test_random_effects_match_metafor(estimator, hartung_knapp):
    analysis = analyse_studies({"name": "random_effects", "estimator": estimator, "hartung_knapp": hartung_knapp})
    actual = [
        *analysis.loc["effect", ["estimate", "lower", "upper", "p_value"]],
        analysis.estimate["tau2"],
        *analysis.loc["new_effect", ["lower", "upper"]],
    ]
    assert actual == pytest.approx(METAFOR[estimator, hartung_knapp], rel=2e-6, abs=1e-8)
    # confint(f)$random[1, ] and f$QEp
    assert list(analysis.loc["tau2", ["lower", "upper", "p_value"]]) == pytest.approx(
        [0.01957852, 0.7960216, 0.006800005]
    )


def test_common_effect_matches_metafor():
    # rma(y, variance, method = "EE", level = 90)
    actual = analyse_studies("common_effect").loc["effect", ["estimate", "lower", "upper", "p_value"]]
    assert list(actual) == pytest.approx([0.3178373, 0.2198649, 0.4158097, 9.493922e-08])


@given(seed=st.integers(0, 2**32), study_count=st.integers(2, 12), unit=st.sampled_from([1e-40, 1.0, 1e40]))
def test_reml_minimizes_its_criterion_in_any_unit(seed, study_count, unit):
    rng = np.random.default_rng(seed)
    variances = rng.uniform(0.02, 0.3, (study_count, 35))
    y = rng.normal(1000, np.sqrt(variances + 0.05))

    def compute_criterion(tau2):
        weights = 1 / (variances[:, -1] + tau2)
        residuals = y[:, -1] - np.average(y[:, -1], weights=weights)
        return -np.log(weights).sum() + np.log(weights.sum()) + weights @ residuals**2

    expected = optimize.minimize_scalar(compute_criterion, bounds=(0, 10), options={"xatol": 1e-10}).fun
    actual = fit_random_effects(y * unit, variances * unit**2, Criterion.REML).tau2[-1] / unit**2
    assert compute_criterion(actual) <= expected + 1e-8


def test_equal_variances_match_the_exact_reference_values():
    parameters = {"studies": 5, "effect": 0.3, "tau": 0.2, "variances": 0.04}
    results = run("meta_analysis", ["random_effects", HARTUNG_KNAPP, "common_effect"], parameters, replicates=100_000)
    for method, estimand, column, measure in [
        ("common_effect", "effect", "coverage", "fixed-effect"),
        ("hartung_knapp", "effect", "coverage", "Hartung-Knapp"),
        ("random_effects", "tau2", "mean_estimate", "mean estimate"),
        ("random_effects", "tau2", "rejection", "Cochran"),
        ("random_effects", "new_effect", "coverage", "prediction"),
    ]:
        actual = get_row(results, method=method, estimand=estimand)
        assert_model_reference("meta", "each sampling", measure, actual[column], actual[f"{column}_mcse"])
    at_zero = get_row(results.extras, method="random_effects", extra="zero_tau2")
    assert_model_reference("meta", "each sampling", "estimated as 0", at_zero.value, at_zero.value_mcse)


@pytest.mark.parametrize(("estimator", "measure"), [("paule_mandel", "Paule-Mandel"), ("reml", "REML")])
def test_unequal_variances_match_the_simulated_reference_values(estimator, measure):
    parameters = {"effect": 0.3, "tau": 0.1**0.5, "variances": [0.01, 0.05, 0.1, 0.2, 0.4]}
    results = run("meta_analysis", [HARTUNG_KNAPP | {"estimator": estimator}], parameters, replicates=50_000)
    actual = get_row(results, estimand="effect")
    assert_model_reference("meta", "v=0.01", measure, actual.coverage, actual.coverage_mcse)
    assert_near(get_row(results, estimand="tau2"), "coverage", 0.9)


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
def test_shifted_nulls_have_nominal_size(alternative):
    parameters = {"studies": 4, "effect": 0.3, "tau": 0.5}
    null_values = {"effect": 0.3, "tau2": 0.25}
    results = run(
        "meta_analysis",
        [HARTUNG_KNAPP],
        parameters,
        null_values=null_values,
        alternative=alternative,
        replicates=20_000,
    )
    for estimand in null_values:
        assert_near(get_row(results, estimand=estimand), "rejection", 0.05)


def test_standardized_outcome_is_a_scaled_noncentral_t():
    drawn = draw_samples("meta_analysis", {"studies": 2, "n": [4, 30], "effect": 0.8, "tau": 0}, count=5000)
    g, variance = (np.array([sample[name][0] for sample in drawn]) for name in ("y", "variance"))
    correction = 0.8686267  # Hedges' J for 6 df
    assert stats.kstest(g / correction * np.sqrt(2), stats.nct(6, 0.8 * np.sqrt(2)).cdf).pvalue > 1e-4
    np.testing.assert_allclose(variance, 2 / 4 + g**2 / 16)


def test_log_odds_ratios_are_consistent_and_finite_with_empty_cells():
    parameters = {"outcome": "log_odds_ratio", "effect": 0.5, "tau": 0}
    large = get_row(run("meta_analysis", ["common_effect"], parameters | {"n": 5000}, replicates=4000))
    assert_near(large, "coverage", 0.9)
    sparse = run("meta_analysis", None, parameters | {"n": 5, "risk": 0.02}, replicates=500).summary
    assert (sparse.failed == 0).all()


def test_two_studies_have_no_prediction_interval_and_a_zero_variance_fails():
    analysis = analyse_studies("random_effects", STUDIES[:2])
    assert list(analysis.failure.fillna("")) == ["", "", "a prediction interval needs at least 3 studies"]
    assert analyse_studies("random_effects", STUDIES.assign(variance=0.0)).failure.str.contains("not positive").all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n": 10, "variances": 0.1}, "n replaces variances"),
        ({"studies": 3, "variances": [0.1, 0.2]}, "list of 3"),
        ({"outcome": "standardized"}, "needs n"),
        ({"n": 10, "risk": 0.1}, "risk applies only"),
    ],
)
def test_contradictory_parameters_are_rejected(parameters, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run("meta_analysis", None, parameters)
