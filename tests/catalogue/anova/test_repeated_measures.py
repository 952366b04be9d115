"""Repeated-measures ANOVA and sphericity, against R and theory."""

import numpy as np
import pytest
from scipy import stats
from support import as_batch, assert_reference, draw_samples, get_row, run, run_with_samples

from mcstudy.catalogue.anova.repeated_measures import partial_eta_squared, rm_anova
from mcstudy.catalogue.anova.sphericity import greenhouse_geisser, huynh_feldt, mauchly
from mcstudy.errors import RunError

_INDICES = np.arange(1, 49)
Y = (_INDICES**2 % 23 + (_INDICES % 4) * (_INDICES % 5)).reshape(12, 4)
NONSPHERICAL = np.cumsum(Y * [1, 2, 3, 4], axis=1)[:, ::-1] - [110, 60, 25, 0]


def call_method(method, *arrays):
    (estimate,) = method.function(*map(as_batch, arrays), "two-sided").values()
    return estimate


# summary(car::Anova(lm(y ~ 1), idata = data.frame(t = factor(1:4)), idesign = ~t, type = 3))
@pytest.mark.parametrize("origin", [0, 1e9])
@pytest.mark.parametrize(
    ("y", "method", "p", "epsilon"),
    [
        (Y, rm_anova, 0.0316704500840037, 1),
        (Y, greenhouse_geisser, 0.0341686211796623, 0.95371796855953),
        (Y, huynh_feldt, 0.0316704500840037, 1),
        (NONSPHERICAL, rm_anova, 0.146854839660889, 1),
        (NONSPHERICAL, greenhouse_geisser, 0.179829752955934, 0.558489789461999),
        (NONSPHERICAL, huynh_feldt, 0.173064033683638, 0.647240171683867),
    ],
)
def test_repeated_measures_tests_match_r(y, method, p, epsilon, origin):
    estimate = call_method(method, y + origin)
    assert np.asarray(estimate.p) == pytest.approx(p, rel=1e-9)
    assert estimate.extras.get("epsilon", 1) == pytest.approx(epsilon, rel=1e-9)


def test_partial_eta_squared_matches_r_sums_of_squares():
    (estimate,) = partial_eta_squared.function(as_batch(NONSPHERICAL)).values()
    assert estimate.estimate == pytest.approx(1968 / (1968 + 11323), rel=1e-9)


def test_mauchly_matches_r():
    # mauchly.test(lm(y ~ 1), X = ~1), whose p has a further term beyond three trials
    assert np.asarray(call_method(mauchly, Y[:, :3]).p) == pytest.approx(0.773264619611578, rel=1e-9)
    assert call_method(mauchly, Y).extras["w"] == pytest.approx(0.932393755454783, rel=1e-9)
    trials = [[12, 15, 14, 10, 18, 15], [16, 19, 15, 21, 17, 15], [22, 18, 25, 20, 19, 24]]
    assert_reference("mauchly_w", call_method(mauchly, np.transpose(trials)).extras["w"][0])


def test_sizes_without_sphericity_match_reference():
    parameters = {"n": 12, "trials": 5, "correlation": 0.8, "structure": "autoregressive"}
    results = run("repeated_measures", None, parameters, replicates=200_000)
    for method, name in (("rm_anova", "rm_plain"), ("greenhouse_geisser", "rm_gg"), ("huynh_feldt", "rm_hf")):
        summary_row = get_row(results, method=method)
        assert_reference(name, summary_row.rejection, summary_row.rejection_mcse)


def test_critical_values_on_corrected_df_agree_with_p_values():
    parameters = {"n": 6, "trials": 6, "sd": [1, 2, 3, 4, 5, 20]}
    results = run("repeated_measures", ["greenhouse_geisser"], parameters, replicates=3000, keep="estimates")
    for summary_row in results.p_values.itertuples():
        assert summary_row.rejection == pytest.approx(
            (results.estimates.p_value <= summary_row.threshold).mean(), abs=1e-12
        )


@pytest.mark.parametrize("method", ["rm_anova", "greenhouse_geisser", "huynh_feldt"])
def test_two_trials_are_equivalent_to_paired_t_test(method):
    for sample, actual in run_with_samples(
        "repeated_measures", method, "equal_means", {"n": 2, "means": [0, 30]}, count=5
    ):
        assert actual.p_value == pytest.approx(stats.ttest_rel(*sample["y"].T).pvalue, rel=1e-9)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"means": [1, 2, 4, 8], "correlation": -0.2}, True),
        ({"distribution": "exponential", "rounding": 20}, True),
        ({"structure": "autoregressive", "correlation": 0}, True),
        ({"structure": "autoregressive"}, False),
        ({"sd": [50, 50, 51]}, False),
    ],
)
def test_sphericity_null_is_true_only_for_spherical_populations(parameters, expected):
    assert get_row(run("repeated_measures", ["mauchly"], parameters, replicates=10)).null_true == expected


def test_mauchly_fails_with_fewer_subjects_than_trials():
    with pytest.raises(RunError, match="fewer subjects than trials"):
        run("repeated_measures", ["mauchly"], {"n": 4, "trials": 5})


@pytest.mark.parametrize(("structure", "lag_2_correlation"), [("exchangeable", -0.4), ("autoregressive", 0.16)])
def test_draws_have_specified_moments(structure, lag_2_correlation):
    parameters = {"n": 200_000, "means": [0, 1, 5], "sd": [1, 2, 3], "correlation": -0.4, "structure": structure}
    y = draw_samples("repeated_measures", parameters | {"distribution": "uniform"}, 1)[0]["y"]
    z = (y - [0, 1, 5]) / [1, 2, 3]
    tolerance = 4.5 / np.sqrt(len(y))
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=tolerance)
    np.testing.assert_allclose(
        np.cov(z.T), [[1, -0.4, lag_2_correlation], [-0.4, 1, -0.4], [lag_2_correlation, -0.4, 1]], atol=tolerance * 1.5
    )
