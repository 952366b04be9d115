import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_reference import assert_model_reference
from scipy import integrate, stats
from statsmodels.duration.hazard_regression import PHReg
from support import assert_near, draw_samples, get_row, run

import mcstudy
from mcstudy.catalogue.survival.methods import cox
from mcstudy.estimators.maximum_test import compute_maximum_p_value

TRIAL = pd.DataFrame(
    {
        "group": [1] * 10 + [2] * 11,
        "time": [1, 2, 2, 3, 4, 4, 5, 7, 8, 9, 2, 3, 3, 4, 6, 6, 7, 9, 10, 11, 12],
        "event": [1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 1, 0, 1, 0],
    }
)
COVARIATE = [
    1.2,
    0.3,
    0.8,
    -0.5,
    0.1,
    1.5,
    -0.7,
    -1.1,
    0.4,
    -0.2,
    0.9,
    -0.3,
    1.1,
    0.2,
    -0.8,
    0.6,
    0,
    -1.4,
    0.5,
    -0.6,
    -1,
]
DELAYED_EFFECT = {"n": 150, "hazard_ratio": 0.6, "delay": 6, "accrual": 12, "follow_up": 24, "horizon": 24}


def analyse_trial(method, table=TRIAL, horizon=6):
    study = {"design": "survival", "methods": [method], "parameters": {"horizon": horizon}}
    return mcstudy.analyse(study, table).iloc[-1]


# R's survival 3.8: coxph(Surv(time, event) ~ group [+ x], ties = ...), and from survreg(..., dist = ...) the log
# hazard ratio -coefficient / scale with its delta-method SE.
@pytest.mark.parametrize(
    ("method", "unadjusted", "adjusted"),
    [
        ("cox", [-0.891850245, 0.555583992], [-0.704580646, 0.564494977]),
        ({"name": "cox", "ties": "breslow"}, [-0.839858089, 0.551612708], [-0.638283887, 0.561448154]),
        ("weibull", [-0.87212676, 0.530740987], [-0.644568629, 0.53699966]),
        ("exponential", [-0.617328344, 0.51754917], [-0.428435762, 0.527774245]),
    ],
)
def test_regressions_match_r_on_tied_times(method, unadjusted, adjusted):
    for table, expected in ((TRIAL, unadjusted), (TRIAL.assign(x=COVARIATE), adjusted)):
        assert list(analyse_trial(method, table)[["estimate", "se"]]) == pytest.approx(expected, rel=1e-7)


def test_logrank_and_rmst_match_r():
    # survdiff(rho = 0 and 1)$pvalue; summary(survfit(...), rmean = 6)$table
    assert analyse_trial("logrank").p_value == pytest.approx(0.0993713364)
    assert analyse_trial({"name": "logrank", "rho": 1}).p_value == pytest.approx(0.134456638)
    assert list(analyse_trial("rmst")[["estimate", "se"]]) == pytest.approx([1.04242424, 0.716441658])


# summary(survfit(..., conf.type = ..., conf.int = 0.9)[2], times = 6)
@pytest.mark.parametrize(
    ("transform", "limits"),
    [
        ("plain", [0.25183805, 0.770889222]),
        ("log", [0.307835101, 0.849457284]),
        ("log_log", [0.239452684, 0.730022121]),
    ],
)
def test_kaplan_meier_matches_r(transform, limits):
    actual = analyse_trial({"name": "kaplan_meier", "transform": transform})[["estimate", "se", "lower", "upper"]]
    assert list(actual) == pytest.approx([0.511363636, 0.157780353, *limits])


@settings(max_examples=15)
@given(
    seed=st.integers(0, 2**32),
    n=st.integers(15, 40),
    tied_count=st.sampled_from([0, 3, 70]),
    unit=st.sampled_from([1e-30, 1e30]),
)
def test_cox_matches_statsmodels_in_blocks_that_mix_tied_and_untied_replicates(seed, n, tied_count, unit):
    rng = np.random.default_rng(seed)
    times = rng.exponential(1.0, (2 * n + 1, 70))
    times[:, :tied_count] = np.ceil(4 * times[:, :tied_count])
    events = (rng.random(times.shape) < 0.8).astype(float)
    actual = cox(times[:n] * unit, events[:n], times[n:] * unit, events[n:], None)["log_hazard_ratio"]
    for r in (0, 69):
        expected = PHReg(times[:, r], np.arange(2 * n + 1)[:, None] >= n, events[:, r], ties="efron").fit()
        assert [actual.estimate[r], actual.se[r]] == pytest.approx([expected.params[0], expected.bse[0]], abs=1e-6)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("alternative", ["two-sided", "greater", "less"])
def test_maximum_p_value_is_uniform_under_its_null(alternative):
    rng = np.random.default_rng(1)
    directions = np.array([[1, 0, 0], [0.85, 0.5, 0], [0.95, -0.3, 0], [0.9, 0.3, 0.3]])
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    statistics = directions @ rng.normal(size=(3, 30_000))
    p = compute_maximum_p_value(statistics, np.repeat(directions[..., None], 30_000, axis=-1), alternative)
    assert stats.kstest(p, "uniform").pvalue > 1e-4


@pytest.mark.parametrize(
    ("shape", "hazard_ratio", "covariate_hazard_ratio"), [(1, 0.6, 1), (0.5, 3, 2), (2.5, 0.3, 0.4)]
)
def test_truths_match_numerical_integration(shape, hazard_ratio, covariate_hazard_ratio):
    def compute_survival(time, ratio):
        before, total = (math.log(2) * (t / 12) ** shape for t in (min(time, 5), time))
        hazard = before + ratio * (total - before)
        return integrate.quad(lambda x: math.exp(-hazard * covariate_hazard_ratio**x - x * x / 2), -9, 9)[
            0
        ] / math.sqrt(2 * math.pi)

    area = integrate.quad(lambda t: compute_survival(t, hazard_ratio) - compute_survival(t, 1), 5, 15)[0]
    parameters = {"shape": shape, "hazard_ratio": hazard_ratio, "covariate_hazard_ratio": covariate_hazard_ratio}
    results = run("survival", ["rmst", "kaplan_meier"], parameters | {"delay": 5, "horizon": 15}, replicates=2000)
    assert list(results.summary.truth) == pytest.approx(
        [area, compute_survival(15, 1), compute_survival(15, hazard_ratio)]
    )
    for _, summary_row in results.summary.iterrows():
        assert_near(summary_row, "bias", 0)


def test_delayed_effect_matches_the_reference_values_and_has_no_true_hazard_ratio():
    results = run(
        "survival", ["logrank", "maxcombo", "cox"], DELAYED_EFFECT, alternative="less", alpha=0.025, replicates=8000
    )
    for method, measure in (("logrank", ": log-rank"), ("maxcombo", "MaxCombo")):
        actual = get_row(results, method=method)
        assert_model_reference("survival", "150 in each", measure, actual.rejection, actual.rejection_mcse)
    assert math.isnan(get_row(results, method="cox").truth)
    assert get_row(results, method="cox").null_true == False  # noqa: E712  # it could also be missing
    actual = get_row(run("survival", ["rmst"], DELAYED_EFFECT, alternative="greater", alpha=0.025, replicates=8000))
    assert_model_reference("survival", "150 in each", "RMST", actual.rejection, actual.rejection_mcse)
    assert_model_reference("survival", "delayed effect", "true RMST", actual.truth)


def test_mean_number_of_events_matches_the_reference_value():
    parameters = {"n": 250, "hazard_ratio": 0.7, "accrual": 24, "follow_up": 12, "dropout_hazard": -math.log(0.95) / 12}
    actual = get_row(run("survival", ["logrank"], parameters, replicates=5000).extras, extra="events")
    assert_model_reference("survival", "250 in each", "", actual.value, actual.value_mcse)


def test_kaplan_meier_coverage_matches_the_reference_value():
    parameters = {"n": 30, "follow_up": 1e6, "horizon": -12 * math.log2(0.8)}
    actual = get_row(run("survival", ["kaplan_meier"], parameters, replicates=50_000), estimand="survival1")
    assert_model_reference("survival", "n=30;", "", actual.coverage, actual.coverage_mcse)


@pytest.mark.parametrize(
    ("shape", "method", "scenario", "column", "measure"),
    [
        (1, "cox", "g=1; censored at 5; Cox", "empirical_se", "SD"),
        (1.5, "exponential", "g=1.5; censored at 5; exp", "bias", "bias"),
        (1.5, "exponential", "g=1.5; censored at 5; exp", "empirical_se", "SD"),
        (1.5, "exponential", "g=1.5; censored at 5; exp", "coverage", "coverage"),
        (1.5, "weibull", "g=1.5; censored at 5; Weibull", "bias", "bias"),
        (1.5, "cox", "g=1.5; censored at 5; Cox", "empirical_se", "SD"),
        (1.5, "cox", "g=1.5; censored at 5; Cox", "coverage", "coverage"),
    ],
)
def test_morris_white_crowther_example_is_reproduced(shape, method, scenario, column, measure):
    median = (10 * math.log(2)) ** (1 / shape)
    parameters = {"n": 150, "median": median, "shape": shape, "hazard_ratio": math.exp(-0.5), "follow_up": 5}
    actual = get_row(run("survival", [method], parameters, levels=0.95, replicates=4000))
    assert_model_reference("survival", scenario, measure, actual[column], actual[f"{column}_mcse"])


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_bias_under_heavy_ties_matches_the_reference_value(ties):
    parameters = {"median": math.log(2) / 0.3, "hazard_ratio": 2, "rounding": 1, "follow_up": 5}
    actual = get_row(run("survival", [{"name": "cox", "ties": ties}], parameters, replicates=20_000))
    assert_model_reference("survival", "rounded up", ties, actual.bias, actual.bias_mcse)


def test_event_driven_power_and_plan_match_the_reference_values():
    parameters = {
        "median": 12 * math.log(2) / -math.log(0.6),
        "hazard_ratio": math.log(0.8) / math.log(0.6),
        "accrual": 12,
    }
    test = {"alternative": "less", "alpha": 0.025}
    actual = get_row(run("survival", ["logrank"], parameters | {"events": 40}, **test, replicates=20_000))
    assert_model_reference("survival", "40th event", "", actual.rejection, actual.rejection_mcse)
    study = {"design": "survival", "methods": ["logrank"], **test, "replicates": 4000}
    study |= {"parameters": {"n": 258, "hazard_ratio": 0.7, "accrual": 24}}
    solution = get_row(
        mcstudy.plan(study | {"plan": {"solve": "events", "at_least": 0.9}}, jobs=1, progress=False).plan
    )
    # Schoenfeld's formula is an approximation, so the plan's range, not its value, must hold it.
    assert_model_reference("survival", "1:1", "Schoenfeld", solution.value, (solution.upper - solution.lower) / 5)


def test_exported_event_driven_sample_omits_later_entrants():
    parameters = {"accrual": 100, "events": 30, "median": 3}
    table = mcstudy.sample({"design": "survival", "parameters": parameters})
    drawn = draw_samples("survival", parameters, count=1)[0]
    assert len(table) == np.count_nonzero(np.r_[drawn["time1"], drawn["time2"]]) < 200
    assert table.event.sum() == 30
    assert (table.entry + table.time).max() == pytest.approx((table.entry + table.time)[table.event == 1].max())


@pytest.mark.parametrize("method", ["cox", "weibull", "exponential"])
@pytest.mark.parametrize("covariate", [{}, {"x": COVARIATE}])
def test_group_without_events_is_a_failure(method, covariate):
    table = TRIAL.assign(event=TRIAL.event * (TRIAL.group == 1), **covariate)
    assert analyse_trial(method, table).failure == "a group has no events"


@pytest.mark.parametrize("covariate", [{}, {"x": COVARIATE}])
def test_separated_groups_are_a_failure_of_cox(covariate):
    table = TRIAL.assign(time=TRIAL.time + 20 * (TRIAL.group - 1), **covariate)
    assert "no finite maximum" in analyse_trial("cox", table).failure


def test_unreached_target_short_follow_up_and_negative_times_are_failures():
    failures = run("survival", ["cox"], {"n": 10, "events": 16, "dropout_hazard": 0.02}, replicates=500).failures
    assert failures.sort_values("count").reason.iloc[-1] == "the target number of events is never reached"
    for method in ("rmst", "kaplan_meier"):
        assert "horizon is past" in analyse_trial(method, horizon=13).failure
    assert analyse_trial("cox", TRIAL.assign(time=TRIAL.time - 2)).failure == "a time is negative"


def test_kaplan_meier_plot_draws_the_estimate_of_its_replicate():
    results = run("survival", ["kaplan_meier"], {"n": 20, "accrual": 20, "horizon": 7}, replicates=3, keep="estimates")
    times, probabilities = results.plot("kaplan_meier", replicate=2).axes[0].lines[0].get_data()
    expected = get_row(results.estimates, estimand="survival1", replicate=2).estimate
    assert np.asarray(probabilities)[np.asarray(times) <= 7][-1] == pytest.approx(expected)
