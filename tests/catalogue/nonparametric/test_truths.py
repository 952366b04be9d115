"""True values of the nonparametric estimands, against theory and large samples."""

import numpy as np
import pytest
from scipy import stats
from support import assert_near, draw_samples, get_row, run


def get_truth_rows(design, methods, parameters, **study_keys):
    summary = run(design, methods, parameters, replicates=study_keys.pop("replicates", 20), **study_keys).summary
    return summary.query("against == 'own'").set_index("estimand")


@pytest.mark.parametrize("extra", [{}, {"rounding": 30}, {"distribution": "fleishman(1, 2)"}, {"units": "percent"}])
@pytest.mark.parametrize(
    ("design", "methods"),
    [
        ("two_groups", ["mann_whitney", "kolmogorov_smirnov", "median_test"]),
        ("paired", ["sign", "signed_rank"]),
        ("k_groups", ["kruskal_wallis", "jonckheere_terpstra", "median_test"]),
        ("repeated_measures", ["friedman"]),
    ],
)
def test_nulls_hold_exactly_for_identical_populations(design, methods, extra):
    actual = get_truth_rows(design, methods, extra)
    assert actual.null_true.all()
    assert (actual.truth_mcse == 0).all()


def test_equal_means_do_not_imply_equal_distributions_or_medians():
    methods = ["mann_whitney", "kolmogorov_smirnov", "median_test"]
    unequal_sds = get_truth_rows("two_groups", methods, {"sd2": 100})
    assert list(unequal_sds.null_true) == [True, False, True]
    crossing = (8 / 3 * np.log(2)) ** 0.5  # where the two densities meet
    assert unequal_sds.truth.equal_distributions == pytest.approx(
        stats.norm.cdf(crossing) - stats.norm.cdf(crossing / 2)
    )
    assert not get_truth_rows("two_groups", methods, {"distribution2": "exponential"}).null_true.any()
    assert not get_truth_rows(
        "paired", ["sign", "signed_rank"], {"distribution2": "exponential", "error2": 60}
    ).null_true.any()
    assert get_truth_rows(
        "two_groups", methods, {"distribution": "gamma(1)", "distribution2": "exponential"}
    ).null_true.all()


@pytest.mark.parametrize(
    "extra",
    [
        {"rounding": 60},
        {"rounding": 150, "units": "percent"},
        {"distribution": "poisson(2)"},
        {"distribution": "poisson(4)", "rounding": 50},  # with values halfway between multiples
        {"distribution": "fleishman(1, 2)"},
    ],
)
def test_true_distances_match_a_large_sample(extra):
    parameters = {"difference": 20, "n": 100_000, "n2": 200_000} | extra
    actual = get_truth_rows(
        "two_groups", ["kolmogorov_smirnov", "median_test"], parameters, replicates=1, scales=["raw"]
    ).truth
    y1, y2 = draw_samples("two_groups", parameters, 1)[0].values()
    tolerance = 4 * (0.25 / len(y1) + 0.25 / len(y2)) ** 0.5
    median = np.median([*y1, *y2])
    assert actual.equal_distributions == pytest.approx(stats.ks_2samp(y1, y2).statistic, abs=tolerance)
    assert actual.equal_medians == pytest.approx(abs((y2 > median).mean() - (y1 > median).mean()), abs=tolerance)


@pytest.mark.parametrize("extra", [{}, {"rounding": 40}])
def test_unbiased_estimates_have_zero_bias(extra):
    for design, method, parameters in (
        ("two_groups", "mann_whitney", {"difference": 30, "sd2": 80}),
        ("paired", "sign", {"change": 15, "n": 40}),
        ("k_groups", "jonckheere_terpstra", {"means": [400, 440, 430], "n": [5, 9, 20]}),
    ):
        assert_near(get_row(run(design, [method], parameters | extra, replicates=20_000)), "bias", 0.0)


@pytest.mark.parametrize("extra", [{}, {"rounding": 40}])
def test_kendall_w_and_rank_biserial_converge_to_true_values(extra):
    for design, method, parameters in (
        ("paired", "signed_rank", {"change": 15}),
        ("repeated_measures", "kendall_w", {"means": [400, 440, 430], "structure": "autoregressive"}),
    ):
        assert_near(get_row(run(design, [method], parameters | extra | {"n": 20_000}, replicates=30)), "bias", 0.0)


@pytest.mark.parametrize("rounding", [0.01, 1, 70])
def test_superiority_of_rounded_outcomes_matches_sum_over_categories(rounding):
    edges = (np.arange(-300 // rounding, 1100 // rounding) + 0.5) * rounding
    first = stats.norm.cdf(edges, 400, 50)
    second = stats.norm.cdf(edges, 430, 80)
    actual = get_row(
        run("two_groups", ["mann_whitney"], {"difference": 30, "sd2": 80, "rounding": rounding}, replicates=9)
    )
    assert actual.truth == pytest.approx(np.diff(second) @ (first[1:] + first[:-1]) / 2, abs=1e-7)
    assert get_truth_rows(
        "two_groups", ["mann_whitney"], {"mean": 420, "sd2": 80, "rounding": rounding}
    ).null_true.all()


def test_superiority_without_closed_form_is_nan_under_priors():
    study_keys = {"priors": {"difference": "normal(0, 30)"}, "replicates": 5000}
    assert_near(get_row(run("two_groups", ["mann_whitney"], **study_keys)), "bias", 0.0)
    actual = get_truth_rows("two_groups", ["welch", "mann_whitney"], {"distribution": "t(5)"}, **study_keys)
    assert list(actual.truth.isna()) == [False, True]


@pytest.mark.parametrize(
    ("parameters", "scale", "median", "pseudomedian"),
    [
        ({}, "raw", 400, 400),
        ({"distribution": "t(3)"}, "raw", 400, 400),
        ({"distribution": "exponential"}, "raw", 350 + 50 * np.log(2), 350 + 25 * stats.gamma.median(2)),
        ({"units": "percent"}, "root", 20, None),
        ({"mean": 30}, "log", 100 * np.log(stats.truncnorm.median(-0.6, np.inf, 30, 50)), None),
        ({"distribution": "poisson(4)"}, "raw", 400, 400),
    ],
)
def test_true_median_and_pseudomedian_match_theory(parameters, scale, median, pseudomedian):
    results = run("one_sample", ["sign", "signed_rank"], parameters | {"n": 3}, scales=[scale], replicates=100)
    for name, expected in (("median", median), ("pseudomedian", pseudomedian)):
        if expected:
            summary_row = get_row(results, estimand=name)
            assert (summary_row.truth, summary_row.truth_mcse) == (pytest.approx(expected, rel=1e-6), 0)
