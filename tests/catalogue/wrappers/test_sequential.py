"""The method `sequential`, against rpact 4.4.0, exact theory and each sample's own looks."""

import math

import numpy as np
import pandas as pd
import pytest
from model_reference import assert_model_reference
from scipy import stats
from support import assert_near, assert_same, get_row, run, run_with_samples

import mcstudy
from mcstudy import Estimate
from mcstudy.errors import InputError
from mcstudy.estimators.boundaries import compute_boundaries

ONE_SIDED = {"alternative": "greater", "alpha": 0.025}


@mcstudy.method(batch=True)
def known_sd(y1, y2):
    return {"difference": Estimate(y2.mean(axis=0) - y1.mean(axis=0), se=math.sqrt(1 / len(y1) + 1 / len(y2)))}


def sequential(method="welch", **options):
    return {"name": "sequential", "method": method, **options}


def run_known_sd(n, difference, options, replicates=40_000, **settings):
    parameters = {"n": n, "sd": 1, "difference": difference}
    return run("two_groups", [sequential(known_sd, **options)], parameters, replicates=replicates, **settings)


def get_extra(results, name):
    return get_row(results.extras, extra=name)


def test_power_matches_the_reference():
    actual = get_row(run_known_sd(120, 0.4, {}, **ONE_SIDED))
    assert_model_reference("sequential", "no futility; two normal", "power", actual.rejection, actual.rejection_mcse)


@pytest.mark.parametrize("alternative", ["greater", "less"])
def test_size_and_expected_sample_size_with_futility_match_the_reference(alternative):
    results = run_known_sd(120, 0, {"futility": [0, 0.5]}, alternative=alternative, alpha=0.025)
    assert_model_reference(
        "sequential", "futility at", "size", get_row(results).rejection, get_row(results).rejection_mcse
    )
    sample_size = get_extra(results, "sample_size")
    assert_model_reference("sequential", "futility at", "mean total n", sample_size.value, sample_size.value_mcse)
    assert_near(get_extra(results, "stopped_at_1"), "value", 0.5 + stats.norm.sf(3.710303))


def test_size_of_unadjusted_looks_matches_the_reference():
    actual = get_row(run_known_sd(50, 0, {"looks": 5, "spending": "none"}))
    assert_model_reference("sequential", "unadjusted", "size", actual.rejection, actual.rejection_mcse)


def test_pocock_constant_boundary_matches_the_reference():
    # Unadjusted looks at the boundary's nominal alpha are Pocock's test.
    boundary = 2.413176
    assert_model_reference("sequential", "constant boundary", "z boundary", boundary)
    results = run_known_sd(50, 0, {"looks": 5, "spending": "none"}, alpha=2 * stats.norm.sf(boundary))
    assert_near(get_row(results), "rejection", 0.05)


def test_naive_coverage_and_bias_match_the_reference():
    options = {"looks": 2, "spending": "none"}
    actual = get_row(run_known_sd(100, 0.4, options, alternative="greater", alpha=stats.norm.sf(2.17827)))
    assert_model_reference("sequential", "at stopping", "coverage", actual.coverage, actual.coverage_mcse)
    assert_near(actual, "bias", 0.1 * stats.norm.pdf(2.17827 - 2))  # half the first look's SE × φ(c - its mean z)


def test_inflation_factor_of_the_reference_gives_its_power():
    inflation = 1.011853
    assert_model_reference("sequential", "power 0.9", "maximum n", inflation)
    difference = (stats.norm.isf(0.025) + stats.norm.isf(0.1)) * math.sqrt(2 * inflation / 30)
    assert_near(get_row(run_known_sd(30, difference, {}, replicates=200_000, **ONE_SIDED)), "rejection", 0.9)


def test_two_sided_power_and_stopping_probabilities_match_rpact():
    # getPowerMeans(getDesignGroupSequential(kMax=4, alpha=0.05, sided=2, typeOfDesign="asP"), alternative=0.4,
    #               maxNumberOfSubjects=240, normalApproximation=TRUE)
    results = run_known_sd(120, 0.4, {"looks": 4, "spending": "pocock"})
    assert_near(get_row(results), "rejection", 0.80916224)
    assert_near(get_extra(results, "sample_size"), "value", 159.84107775)
    for number, expected in enumerate([0.20639961, 0.25482891, 0.20712539], 1):
        assert_near(get_extra(results, f"stopped_at_{number}"), "value", expected)


@pytest.mark.parametrize("limits", ["naive", "repeated"])
def test_each_sample_stops_where_scipy_p_value_first_crosses_the_boundary(limits):
    fractions = (11 / 36, 22 / 36, 1.0)  # 4 + 7 and 8 + 14 of 13 + 23
    nominal_alphas = 2 * stats.norm.sf(compute_boundaries("pocock", fractions, 0.05, 2))
    nominal_levels = 1 - 2 * stats.norm.sf(compute_boundaries("pocock", fractions, 0.1, 2))
    method = sequential(looks=[0.3, 0.6, 1], spending="pocock", limits=limits)
    parameters = {"n": 13, "n2": 23, "difference": 60}
    stopping_looks = set()
    for sample, actual in run_with_samples("two_groups", method, "difference", parameters, count=30):
        for look, (n1, n2) in enumerate([(4, 7), (8, 14), (13, 23)]):
            test = stats.ttest_ind(sample["y2"][:n2], sample["y1"][:n1], equal_var=False)
            if test.pvalue <= nominal_alphas[look]:
                break
        stopping_looks.add(look)
        expected = test.confidence_interval(0.9 if limits == "naive" else nominal_levels[look])
        assert (actual.lower, actual.upper) == pytest.approx(tuple(expected), rel=1e-7)
    assert stopping_looks == {0, 1, 2}


@pytest.mark.parametrize(
    ("difference", "futility", "settings"),
    [
        (0.4, None, {}),
        (-0.3, [0, 0.5], {"alternative": "less"}),
        (0.9, 0, ONE_SIDED | {"null_values": {"difference": 0.5}}),
    ],
)
def test_stagewise_limits_are_exact_and_the_estimate_is_median_unbiased(difference, futility, settings):
    options = {"spending": "pocock", "limits": "stagewise", "futility": futility}
    results = run_known_sd(60, difference, options, replicates=20_000, keep="estimates", **settings)
    assert_near(get_row(results), "miss_low", 0.05)
    assert_near(get_row(results), "miss_high", 0.05)
    assert (results.estimates.estimate > difference).mean() == pytest.approx(0.5, abs=4 * 0.5 / math.sqrt(20_000))


@pytest.mark.parametrize("limits", ["naive", "repeated", "stagewise"])
def test_one_look_is_the_inner_method_on_every_scale(limits):
    methods = ["welch", sequential(looks=1, limits=limits)]
    summary = run("two_groups", methods, {"units": "percent", "difference": 10}, replicates=500).summary
    columns = ["coverage", "rejection", "mean_estimate", "width"]
    expected, actual = (summary[summary.method == label][columns] for label in ("welch", "sequential"))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_survival_power_events_and_duration_match_rpact():
    # getPowerSurvival(getDesignGroupSequential(kMax=3, alpha=0.025, typeOfDesign="asOF"), lambda2=0.1, hazardRatio=0.7,
    #                  directionUpper=FALSE, accrualTime=c(0, 12), maxNumberOfSubjects=400, maxNumberOfEvents=240)
    parameters = {"n": 200, "median": math.log(2) / 0.1, "hazard_ratio": 0.7, "accrual": 12, "events": 240}
    results = run("survival", [sequential("logrank")], parameters, replicates=3000, alternative="less", alpha=0.025)
    assert_near(get_row(results), "rejection", 0.783815307)
    assert_near(get_extra(results, "events"), "value", 206.664509982)
    assert_near(get_extra(results, "duration"), "value", 15.426490266)
    assert_near(get_extra(results, "sample_size"), "value", 397.954356945)


def test_survival_looks_without_an_event_target_keep_the_size():
    results = run("survival", [sequential("logrank", spending="pocock")], {"accrual": 12}, replicates=4000)
    assert_near(get_row(results), "rejection", 0.05)


def test_unreached_event_target_fails_only_trials_that_continue_to_it():
    parameters = {"n": 50, "events": 99, "dropout_hazard": 0.02, "hazard_ratio": 0.3}
    results = run("survival", [sequential("logrank", spending="pocock")], parameters, replicates=200)
    assert 0 < get_row(results).failed < 100
    assert results.failures.reason.str.match(r"the target number of events is never reached \(look [23]\)").all()


@pytest.mark.parametrize(
    ("design", "method", "estimand", "parameters"),
    [
        ("k_groups", "anova", None, {"n": 12}),
        ("factorial", "type_3", None, {"n": 12}),
        ("crossover", "anova", "effect", {"n": 12}),
        ("clustered", "cluster_means", "difference", {"clusters": 12}),
        ("one_sample", "t", "mean", {"n": 12}),
    ],
)
def test_first_look_has_the_first_part_of_each_group(design, method, estimand, parameters):
    settings = {"replicates": 4000} | ({"estimands": [estimand]} if estimand else {})
    results = run(design, [sequential(method, looks=2, spending="none")], parameters, **settings)
    null_estimand = results.summary[results.summary.null_true.fillna(False)].estimand.iloc[0]
    assert not results.summary.failed.any()
    assert_near(get_row(results.extras, extra="stopped_at_1", estimand=null_estimand), "value", 0.05)


def test_user_method_receives_the_size_and_prior_draw_of_its_look():
    @mcstudy.design(truth=lambda shift: {"shift": shift})
    def shifted(rng, n=10, shift=0.0):
        return {"y": rng.normal(shift, 1, n)}

    def z_test(y, n, shift, truth):
        assert len(y) == n
        assert truth["shift"] == shift
        return Estimate(y.mean(), se=n**-0.5)

    settings = {"priors": {"shift": "normal(0, 1)"}, "null_values": {"shift": 0}, "replicates": 200}
    results = run(shifted, [sequential(z_test, spending="pocock")], **settings)
    assert not get_row(results).failed
    assert 3 < get_extra(results, "sample_size").value < 10


def test_results_do_not_depend_on_the_other_methods_or_on_workers():
    inner = {"name": "bootstrap", "resamples": 199}
    study = {"design": "two_groups", "replicates": 1100, "parameters": {"difference": 40}}
    study["methods"] = [sequential(inner, spending="pocock")]
    assert_same(mcstudy.run(study, jobs=1, progress=False), mcstudy.run(study, jobs=2, progress=False))


def test_plan_for_subjects_matches_rpact():
    # getSampleSizeMeans(getDesignGroupSequential(kMax=3, alpha=0.025, beta=0.1, typeOfDesign="asOF"), alternative=0.5)
    # gives 172.1 subjects in all.
    study = {"design": "two_groups", "methods": [sequential("student")], "parameters": {"difference": 25}}
    plan = mcstudy.plan(study | ONE_SIDED | {"plan": {"solve": "n", "at_least": 0.9}}, jobs=1, progress=False)
    assert abs(plan.plan.n.item() - 86.04) < 2.5


def test_analyse_takes_rows_in_order_of_arrival():
    y = np.concatenate([np.arange(6.0), np.zeros(6), np.arange(6.0) + 50, np.zeros(6)])
    table = pd.DataFrame({"group": np.repeat(["a", "b"], 12), "y": y})
    (actual,) = mcstudy.analyse({"design": "two_groups", "methods": [sequential(looks=2)]}, table).itertuples()
    assert (actual.estimate, actual.significant, actual.look, actual.sample_size) == (50, True, 1, 12)


def test_cell_with_too_few_subjects_fails_with_the_reason():
    results = run("two_groups", [sequential(looks=5)], grid={"n": [3, 20]}, replicates=20)
    assert get_row(results.failures).reason == "there are too few subjects for 5 distinct looks"
    assert get_row(results.failures)["count"] == 20


def fixed_null_test(y1, y2):
    return {"difference": Estimate(p=stats.ttest_ind(y1, y2).pvalue)}


@pytest.mark.parametrize(
    ("design", "method", "settings", "message"),
    [
        ("proportion", sequential("wilson"), {}, "no order of arrival"),
        ("two_groups", {"name": "sequential"}, {}, "requires the option method"),
        ("two_groups", sequential("welsh"), {}, "Did you mean 'welch'"),
        ("two_groups", sequential(looks=[0.5, 0.9]), {}, "end at 1"),
        ("two_groups", sequential(looks=[0.6, 0.3, 1]), {}, "increase"),
        ("two_groups", sequential(looks=2.5), {}, "integer"),
        ("two_groups", sequential(spending="haybittle"), {}, "obrien_fleming"),
        ("two_groups", sequential(futility=[0]), {}, "needs 2 z bounds"),
        ("two_groups", sequential(futility=[-1, 0]), {}, r"apply to \|z\|"),
        ("two_groups", sequential(futility=[0, 3]), ONE_SIDED, "below the boundary"),
        ("two_groups", sequential(spending="none", limits="repeated"), {}, "requires a spending function"),
        ("two_groups", sequential("f_ratio", limits="stagewise"), {}, "an estimate with an se"),
        ("two_groups", sequential(lambda y1, y2: {"difference": y2.mean() - y1.mean()}), {}, "requires a p value"),
        ("two_groups", sequential(sequential()), {}, "requires a p value"),
        ("two_groups", sequential(fixed_null_test), ONE_SIDED, "no `alternative`"),
        ("two_groups", sequential(fixed_null_test), {"null_values": {"difference": 5}}, "no `null_value`"),
    ],
)
def test_invalid_study_is_refused(design, method, settings, message):
    with pytest.raises(InputError, match=message):
        run(design, [method], replicates=10, **settings)
