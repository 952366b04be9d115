import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import assert_near, assert_reference, draw_samples, get_row, run

import mcstudy
from mcstudy.estimators.magnitudes import describe, magnitude, term

CHANGE_SCORES = {"mean": 0, "sd": 0.364**0.5}


def run_magnitude_rates(parameters, smallest=0.2, method="student", **keys):
    return run("two_groups", [method], parameters, smallest_effect={"difference": smallest}, **keys).magnitudes


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("name", "n", "effect", "inference", "outcome"),
    [
        ("mbi_clin_peak", 50, 0, "clinical", "type_1_authors"),
        ("mbi_unclear", 10, 0, "non_clinical", "unclear"),
        ("mbi_type2_authors", 10, 0.3, "clinical", "type_2_authors"),
        ("mbi_type2_critics", 10, 0.3, "clinical", "type_2_critics"),
    ],
)
def test_rates_match_reference_values_for_either_sign(name, n, effect, inference, outcome, sign):
    table = run_magnitude_rates(CHANGE_SCORES | {"n": n, "difference": sign * effect}, sign * 0.2)
    rate_row = get_row(table, inference=inference, outcome=outcome)
    assert_reference(name, rate_row.rate, rate_row.rate_mcse)


@pytest.mark.parametrize("difference", [0, 30, -30])
def test_rates_match_scipy_probabilities_with_varying_df(difference):
    parameters = {"n": 4, "n2": 9, "sd": 30, "sd2": 15, "difference": difference}
    drawn_samples = draw_samples("two_groups", parameters, 1500)
    y1, y2 = (np.array([sample[name] for sample in drawn_samples]) for name in ("y1", "y2"))
    test = stats.ttest_ind(y2, y1, axis=1, equal_var=False)
    estimate = y2.mean(axis=1) - y1.mean(axis=1)
    posterior = stats.t(test.df, estimate, estimate / test.statistic)
    p_benefit = posterior.sf(20)
    p_harm = posterior.cdf(-20)
    lower, upper = test.confidence_interval(0.9)
    unclear = (lower < -20) & (upper > 20)
    use = (p_benefit > 0.25) & (p_harm < 0.005)
    use_by_odds_ratio = use | ((p_benefit > 0.25) & (p_benefit / (1 - p_benefit) / (p_harm / (1 - p_harm)) > 66))
    expected = {
        ("non_clinical", "unclear"): unclear,
        ("non_clinical", "beneficial"): lower > 20,
        ("non_clinical", "harmful_or_trivial"): (lower < -20) & (abs(upper) < 20),
        ("non_clinical", "trivial"): (lower > -20) & (upper < 20),
        ("clinical", "use"): use,
        ("clinical", "clear"): use | (p_benefit <= 0.25),
        ("odds_ratio", "use"): use_by_odds_ratio,
    }
    if difference:
        expected["non_clinical", "type_2_authors"] = upper < 20 if difference > 0 else lower > -20
        expected["non_clinical", "type_2_critics_likely"] = unclear | (
            (p_benefit if difference > 0 else p_harm) <= 0.75
        )
        expected["clinical", "type_2_authors"] = p_benefit <= 0.25 if difference > 0 else use
    else:
        expected["non_clinical", "type_1_authors"] = (lower > 20) | (upper < -20)
        expected["non_clinical", "type_1_critics_possibly"] = ~unclear & (np.maximum(p_benefit, p_harm) > 0.25)
    table = run_magnitude_rates(parameters, 20, "welch", replicates=1500)
    actual = table.set_index(["inference", "outcome"]).rate
    assert {key: actual[key] for key in expected} == pytest.approx({key: mask.mean() for key, mask in expected.items()})
    assert table.outcome.str.startswith("type_1" if difference else "type_2").sum() == 0


@pytest.mark.parametrize("smallest", [10, -10])
def test_in_percent_units_a_truth_at_the_threshold_is_missed_in_5_percent(smallest):
    table = run_magnitude_rates({"units": "percent", "sd": 20, "difference": smallest}, smallest, replicates=40_000)
    assert_near(get_row(table, scale="log", inference="non_clinical", outcome="type_2_authors"), "rate", 0.05)
    raw = get_row(table, scale="raw", inference="non_clinical", outcome="type_2_authors")
    assert raw.rate == pytest.approx(0.05, abs=0.01)  # the t test is approximate for lognormal data


@pytest.mark.parametrize(("units", "scale", "smallest"), [("raw", "raw", 40), ("percent", "log", 10)])
def test_magnitude_of_a_mean_is_measured_from_null_value(units, scale, smallest):
    keys = {"smallest_effect": {"mean": smallest}, "null_values": {"mean": 400}, "replicates": 40_000}
    table = run("one_sample", ["t"], {"mean": 440, "units": units}, **keys).magnitudes
    assert_near(get_row(table, scale=scale, inference="non_clinical", outcome="type_2_authors"), "rate", 0.05)


def test_percent_smallest_effect_of_a_mean_requires_null_value():
    with pytest.raises(mcstudy.InputError, match=r"null_values\.mean"):
        run("one_sample", ["t"], {"units": "percent"}, smallest_effect={"mean": 10})


def test_error_rates_with_priors_are_conditional_on_applicable_replicates():
    keys = {"priors": {"difference": "normal(0, 0.3)"}, "replicates": 40_000}
    actual = run_magnitude_rates(CHANGE_SCORES, **keys).query("inference == 'non_clinical'").set_index("outcome").rate
    trivial = 1 - 2 * stats.norm.sf(0.2 / 0.3)
    mixture = trivial * actual.type_1_authors + (1 - trivial) * actual.type_2_authors
    assert actual.clear_but_wrong == pytest.approx(mixture, rel=0.02)


def test_percent_threshold_follows_mean_drawn_from_prior():
    keys = {"priors": {"mean": "uniform(100, 900)"}, "replicates": 20_000, "scales": ["raw"]}
    table = run_magnitude_rates({"units": "percent", "sd": 5, "difference": 2}, 2, **keys)
    assert get_row(table, inference="non_clinical", outcome="type_2_authors").rate == pytest.approx(0.05, abs=0.01)


def test_magnitude_rules_change_error_rate():
    table = run_magnitude_rates(CHANGE_SCORES | {"difference": 0.2}, magnitude_rules={"clear": 0.2}, replicates=20_000)
    assert_near(get_row(table, inference="non_clinical", outcome="type_2_authors"), "rate", 0.2)


def test_term_and_magnitude_follow_thresholds_and_reject_invalid_values():
    probabilities = [0.004, 0.006, 0.06, 0.26, 0.76, 0.96, 0.996]
    expected = "most unlikely, very unlikely, unlikely, possibly, likely, very likely, most likely"
    assert ", ".join(map(term, probabilities)) == expected
    assert [magnitude(d) for d in (0.19, -0.2, 0.6, 1.99, 4)] == [
        "trivial",
        "small",
        "moderate",
        "large",
        "extremely large",
    ]
    assert (magnitude(-0.7, "r"), magnitude(0.8, "cohen")) == ("very large", "large")
    for call in (lambda: term(np.nan), lambda: magnitude(1.1, "r"), lambda: describe(1, np.nan, 5, 1)):
        with pytest.raises(mcstudy.InputError):
            call()


@pytest.mark.parametrize(
    ("estimate", "se", "non_clinical", "clinical"),
    [
        (2, 1, "likely beneficial", "likely beneficial: use"),
        (0, 2, "unclear", "unclear"),
        (0, 0.3, "most likely trivial", "most likely trivial: do not use"),
        (-1, 1, "possibly harmful", "possibly harmful: do not use"),
        (1, 0, "most likely beneficial", "most likely beneficial: use"),
    ],
)
def test_describe_returns_expected_conclusions(estimate, se, non_clinical, clinical):
    actual = describe(estimate, se, None, 1)
    assert (actual.non_clinical, actual.clinical) == (non_clinical, clinical)


@given(st.floats(-5, 5), st.floats(0.01, 5), st.floats(1, 200), st.floats(0.01, 3))
def test_probabilities_match_t_distribution_and_are_symmetric_in_sign(estimate, se, df, smallest):
    actual = describe(estimate, se, df, smallest)
    posterior = stats.t(df, estimate, se)
    assert (actual.beneficial, actual.harmful) == pytest.approx((posterior.sf(smallest), posterior.cdf(-smallest)))
    assert describe(-estimate, se, df, -smallest) == actual
