import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import assert_reference

import mcstudy


def test_half_width_matches_reference_value():
    actual = mcstudy.from_p(2.5, 0.12, 18)
    assert_reference("ci_from_p", actual.upper - 2.5)
    assert_reference("ci_from_p", 2.5 - actual.lower)


def test_interval_matches_scipy_t_interval():
    test = stats.ttest_1samp([-3, -5, 1, -4, -2], 0)
    actual = mcstudy.from_p(-2.6, test.pvalue, 4, level="95%")
    assert (actual.lower, actual.upper) == pytest.approx(test.confidence_interval(0.95), rel=1e-9)


def test_ratios_percents_and_correlations_are_transformed():
    p = 2 * stats.norm.sf(math.log(1.5) / 0.2)
    expected = stats.lognorm.interval(0.9, 0.2, scale=1.5)
    ratio, percent = mcstudy.from_p(1.5, p, kind="ratio"), mcstudy.from_p(50, p, kind="percent")
    assert (ratio.lower, ratio.upper) == pytest.approx(expected)
    assert (1 + percent.lower / 100, 1 + percent.upper / 100) == pytest.approx(expected)
    test = stats.pearsonr(range(7), [2, 1, 4, 3, 7, 2, 5])
    r = mcstudy.from_p(test.statistic, 2 * stats.norm.sf(math.atanh(test.statistic) * 2), kind="r")
    assert (r.lower, r.upper) == pytest.approx(test.confidence_interval(0.9))
    assert r.magnitude == "large"


def test_smallest_ratio_below_1_makes_lower_values_beneficial():
    actual = mcstudy.from_p(0.7, 0.03, kind="ratio", smallest_effect=0.9)
    assert actual.inference.beneficial == pytest.approx(stats.norm.cdf(math.log(0.9), math.log(0.7), actual.se))


@given(st.floats(1e-6, 1e6), st.floats(1e-6, 0.99), st.floats(1, 1000))
def test_lower_limit_is_0_at_level_1_minus_p(estimate, p, df):
    assert mcstudy.from_p(estimate, p, df, level=1 - p).lower == pytest.approx(0, abs=1e-5 * estimate)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((1, 0), {}, "<0.0005"),
        ((1, 1), {}, "p must be below 1"),
        ((1, ">0.05"), {}, "p must be a number"),
        ((1, math.nan), {}, "p must be a finite number"),
        ((0, 0.5), {}, "no effect"),
        ((1, 0.5), {"kind": "ratio"}, "no effect"),
        ((-1, 0.5), {"kind": "ratio"}, "estimate must be above 0"),
        ((1, 0.5), {"kind": "r"}, "estimate must be below 1"),
        ((1, 0.5), {"kind": "ration"}, "Did you mean 'ratio'"),
        ((1, 0.5, 0), {}, "df must be at least 1"),
        ((1, 0.5), {"level": 0}, "level must"),
        ((2, 0.5), {"kind": "ratio", "smallest_effect": 1}, "smallest_effect must not be 1"),
        ((1, "<0.05"), {"smallest_effect": 1}, "requires an exact p"),
    ],
)
def test_from_p_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(mcstudy.InputError, match=message):
        mcstudy.from_p(*arguments, **options)


def test_from_p_command_prints_interval_and_rejects_invalid_p(command):
    status, out, _ = command("from-p", "--estimate", -2.5, "--p", 0.12, "--df", 18, "--smallest-effect", -1)
    assert status == 0
    assert "-5.156 to 0.156" in out
    assert "likely beneficial" in out
    assert "no wider than" in command("from-p", "--estimate", 2, "--p", "< 0.05")[1]
    assert command("from-p", "--estimate", 2, "--p", 1.5) == (2, "", "p must be below 1, not 1.5.\n")


def test_interval_for_r_with_df_is_that_of_scipy():
    x, noise = np.random.default_rng(1).normal(size=(2, 30))
    test = stats.pearsonr(x, x + 0.5 * noise)
    for p in (test.pvalue, "<0.001"):
        actual = mcstudy.from_p(test.statistic, p, 28, kind="r", level=0.95)
        assert (actual.lower, actual.upper) == pytest.approx(test.confidence_interval(0.95))
    with pytest.raises(mcstudy.InputError, match="df is n - 2"):
        mcstudy.from_p(test.statistic, 0.04, 28, kind="r")


def test_interval_for_a_large_standardized_effect_has_nominal_coverage():
    t_values = stats.nct.ppf([0.04, 0.06, 0.94, 0.96], 18, 2 * 5**0.5)  # d = 2, with 10 in each group
    intervals = [
        mcstudy.from_p(t / 5**0.5, 2 * stats.t.sf(t, 18), 18, kind="standardized", smallest_effect=2) for t in t_values
    ]
    assert [interval.lower < 2 < interval.upper for interval in intervals] == [False, True, True, False]
    assert [interval.inference.beneficial for interval in intervals] == pytest.approx([0.04, 0.06, 0.94, 0.96])
