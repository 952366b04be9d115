"""Parameters drawn from priors in each replicate. Credible intervals under the same prior have exact coverage."""

import numpy as np
import pytest
from scipy import stats
from support import assert_near, assert_reference, get_row, run

import mcstudy
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.model.priors import parse_prior
from mcstudy.study.study import Study

LEVELS = [0.5, 0.95]


def assert_calibrated(summary, equal_tailed=True):
    assert len(summary)
    for _, summary_row in summary.iterrows():
        assert summary_row.failed == 0
        assert_near(summary_row, "coverage", summary_row.level)
        if equal_tailed:
            assert_near(summary_row, "miss_low", (1 - summary_row.level) / 2)


@pytest.mark.parametrize(
    ("text", "cdf"),
    [
        ("normal(3, 2)", stats.norm(3, 2).cdf),
        ("half_normal(2)", stats.halfnorm(0, 2).cdf),
        ("lognormal(1, 0.5)", stats.lognorm(0.5, 0, np.e).cdf),
        ("logit_normal(1, 2)", lambda p: stats.norm(1, 2).cdf(np.log(p / (1 - p)))),
        ("uniform(-1, 4)", stats.uniform(-1, 5).cdf),
        ("beta(0.3, 2)", stats.beta(0.3, 2).cdf),
        ("gamma(0.5, 3)", stats.gamma(0.5, 0, 3).cdf),
    ],
)
def test_prior_draws_match_their_distribution(text, cdf):
    prior = parse_prior(text).prior
    values = prior.draw(BatchGenerator(derive_stream_key(text), 0, 20_000))
    assert stats.kstest(values, cdf).pvalue > 1e-4
    assert prior.low <= values.min() < values.max() <= prior.high


@pytest.mark.parametrize("interval", ["equal_tailed", "highest_density"])
@pytest.mark.parametrize(
    ("prior", "method"),
    [
        ("beta(1, 1)", {"name": "uniform_prior"}),
        ("beta(0.5, 0.5)", {"name": "jeffreys"}),
        ("beta(2, 7)", {"name": "beta_prior", "a": 2, "b": 7}),
        ("logit_normal(0, 3)", {"name": "logit_normal_prior", "prior_sd": 3}),
    ],
)
def test_proportion_credible_interval_is_calibrated(prior, method, interval):
    methods = [method | {"interval": interval}]
    summary = run("proportion", methods, {"n": 14}, priors={"p": prior}, levels=LEVELS).summary
    assert_calibrated(summary, interval == "equal_tailed")
    assert_near(summary.iloc[0], "bias", 0)
    if "logit" not in prior:
        assert_near(summary.iloc[0], "rejection", 0.05)


@pytest.mark.parametrize(
    ("name", "method", "n", "prior"),
    [
        ("binom_mean_clopper", "clopper_pearson", 5, "uniform(0, 1)"),
        ("binom_mean_wilson", "wilson", 5, "beta(1, 1)"),
        ("binom_mean_wald", "wald", 5, "beta(1, 1)"),
        ("bayes_prior_avg_wilson", "wilson", 14, "beta(0.5, 0.5)"),
    ],
)
def test_prior_averaged_coverage_matches_reference(name, method, n, prior):
    summary_row = get_row(run("proportion", [method], {"n": n}, priors={"p": prior}, levels=[0.95], replicates=200_000))
    assert_reference(name, summary_row.coverage, summary_row.coverage_mcse)


@pytest.mark.parametrize(
    ("method", "priors"),
    [
        ({"name": "bounded_sd_prior", "max_sd": 10}, {"sd": "uniform(0, 10)"}),
        ({"name": "known_sd_prior", "prior_mean": 400, "prior_sd": 20}, {"mean": "normal(400, 20)"}),
        (
            {"name": "normal_prior", "prior_mean": 400, "prior_sd": 3, "max_sd": 10},
            {"mean": "normal(400, 3)", "sd": "uniform(0, 10)"},
        ),
    ],
)
def test_normal_mean_credible_interval_is_calibrated(method, priors):
    summary = run("one_sample", [method], {"n": 3}, priors=priors, levels=LEVELS, replicates=30_000).summary
    assert_calibrated(summary)
    assert_near(summary.iloc[0], "rejection", 0.05)


def test_prior_in_percent_units_applies_to_untransformed_parameter():
    method = {"name": "known_sd_prior", "prior_mean": 600, "prior_sd": 30, "known_sd": 100 * np.log(2)}
    parameters = {"n": 4, "sd": 100, "units": "percent"}
    priors = {"mean": "lognormal(6, 0.3)"}
    results = run("one_sample", [method], parameters, priors=priors, levels=LEVELS)
    assert_calibrated(results.summary.query("scale == 'log'"))
    truths = results.summary.query("level == 0.5").set_index(["scale", "against"]).truth
    geometric = np.exp(6 + 0.3**2 / 2)
    expected = [geometric * np.exp(np.log(2) ** 2 / 2), geometric, 600, geometric]
    assert list(truths[[("raw", "own"), ("raw", "stated"), ("log", "own"), ("log", "stated")]]) == pytest.approx(
        expected, rel=4 * 0.31 / np.sqrt(100_000)
    )


@pytest.mark.parametrize(("units", "scale"), [("raw", "raw"), ("percent", "log")])
def test_exact_intervals_keep_nominal_coverage_under_priors(units, scale):
    priors = {"mean": "gamma(40, 10)", "difference": "uniform(-20, 30)", "sd": "lognormal(3, 0.5)"}
    results = run("two_groups", ["student", "f_ratio"], {"n": 5, "units": units}, priors=priors, levels=LEVELS)
    assert_calibrated(results.summary[results.summary.scale == scale])
    assert get_row(results, method="f_ratio", scale=scale, against="own", level=0.5).null_true  # sd2 follows sd's draw
    assert not get_row(results, method="student", scale=scale, against="own", level=0.5).null_true


def test_identical_priors_draw_independently():
    one_prior, two_priors = (dict.fromkeys(names, "beta(2, 2)") for names in (["p"], ["p", "p2"]))
    nulls = [
        get_row(run("two_proportions", ["wald"], priors=priors, replicates=50)).null_true
        for priors in (one_prior, two_priors)
    ]
    assert nulls == [True, False]
    cell_keys = {
        Study.read({"design": "two_proportions", "priors": priors}).cells[0].key for priors in (one_prior, two_priors)
    }
    assert len(cell_keys) == 2  # equal keys would mix their stored tallies


def test_prior_averaged_power_matches_theory():
    summary_row = get_row(
        run("combined_studies", ["stouffer"], {"studies": 2, "n": 25}, priors={"effect": "normal(0, 0.4)"})
    )
    assert_near(summary_row, "rejection", 2 * stats.norm.sf(stats.norm.isf(0.025) / np.sqrt(1 + 25 * 0.4**2)))


@pytest.mark.parametrize(
    ("method", "priors", "replicates"),
    [
        ({"name": "hierarchical"}, {"error": "gamma(4, 0.5)"}, 20_000),
        ({"name": "hierarchical_unknown_error", "max_error": 4}, {"error": "uniform(0, 4)"}, 4000),
    ],
)
def test_hierarchical_intervals_are_calibrated_under_selection(method, priors, replicates):
    settings = {"priors": priors | {"responses": "uniform(0, 3)"}, "replicates": replicates}
    assert_calibrated(run("responders", [method | {"max_sd": 3}], {"n": 5}, **settings).summary)


def test_two_class_estimates_are_unbiased_over_prior():
    priors = {"share": "beta(1, 1)", "effect": "uniform(0, 10)"}
    results = run("responders", ["two_classes"], {"n": 6, "responses": 0}, priors=priors, replicates=20_000)
    for name in ("first_response", "best_response"):
        assert_near(get_row(results, estimand=name), "bias", 0)


def test_paired_risk_difference_is_unbiased_with_priors():
    priors = {"p": "beta(2, 6)", "p2": "beta(3, 3)", "correlation": "uniform(0, 0.8)"}
    summary_row = get_row(run("paired_binary", ["mcnemar"], priors=priors, replicates=10_000))
    assert_near(summary_row, "bias", 0)
    assert summary_row.truth == pytest.approx(0.25, abs=4 * 0.24 / 100)


@pytest.mark.parametrize(
    ("design", "settings", "message"),
    [
        ("proportion", {"priors": {"p": "normal(0.5, 0.1)"}}, "can give values that p cannot take"),
        ("proportion", {"priors": {"n": "uniform(5, 9)"}}, "a real-valued parameter"),
        ("proportion", {"priors": {"p": "beta(1)"}}, r"should be written as beta\(a, b\)"),
        ("proportion", {"priors": {"p": "beta(1, 1)"}, "exact": True}, "exact cannot be combined"),
        ("one_sample", {"priors": {"mean": "normal(9, 1)"}, "parameters": {"units": "percent"}}, "must be above 0"),
        ("one_sample", {"priors": {"mean": "normal(400, 9)"}, "scales": ["root"]}, "needs a closed form"),
        ("contingency", {"priors": {"table": "beta(1, 1)"}}, "priors.table can give .* table must be"),
        (
            "two_groups",
            {"priors": {"sd": "gamma(9, 5)"}, "parameters": {"sd2": "2 * sd"}},
            "uses sd, which is not a number",
        ),
    ],
)
def test_invalid_priors_raise_input_error(design, settings, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run(design, **settings)


@pytest.mark.parametrize(("centre", "is_defined"), [(0, False), (30, True)])
def test_relative_bias_is_undefined_when_truths_average_zero(centre, is_defined):
    summary_row = get_row(run("two_groups", ["welch"], priors={"difference": f"normal({centre}, 20)"}, replicates=5000))
    assert np.isfinite(summary_row.relative_bias) == is_defined


def test_normal_prior_far_from_the_bound_of_a_percent_effect_gives_assurance():
    parameters = {"units": "percent", "cv": 1, "n": 50}  # the interval is then almost a point at the true effect
    keys = {"scales": ["log"], "equivalence_margins": {"effect": [-10, 10]}, "replicates": 4000}
    results = run("crossover", ["anova"], parameters, priors={"effect": "normal(-5, 8)"}, **keys)
    half_width = 100 * stats.t.ppf(0.95, 98) * 0.01 / np.sqrt(50)
    expected = np.diff(stats.norm(-5, 8).cdf([-10 + 0.9 * half_width, 10 - 1.1 * half_width])).item()
    assert results.extras.value.item() == pytest.approx(expected, abs=4 * results.extras.value_mcse.item())
