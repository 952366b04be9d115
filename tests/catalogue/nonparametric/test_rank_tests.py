"""The rank tests, against SciPy on the same samples, R, all permutations of small samples, and reference values."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import as_batch, assert_reference, draw_samples, get_row, run, run_with_samples

from mcstudy.catalogue.nonparametric.distribution_tests import kolmogorov_smirnov, moses, wald_wolfowitz
from mcstudy.catalogue.nonparametric.friedman import friedman, kendall_w
from mcstudy.catalogue.nonparametric.k_sample_tests import (
    jonckheere_terpstra,
    kruskal_wallis,
    median_test,
    median_test_of_groups,
)
from mcstudy.catalogue.nonparametric.mann_whitney import mann_whitney
from mcstudy.catalogue.nonparametric.signed_rank import sign, sign_of_one_sample, signed_rank, signed_rank_of_one_sample
from mcstudy.errors import InputError

TWO_SIDED = "two-sided"
for_all_alternatives = pytest.mark.parametrize("alternative", [TWO_SIDED, "less", "greater"])
with_and_without_ties = pytest.mark.parametrize("rounding", [0, 40])
FIELD = np.array([[12, 15, 14, 10, 18, 15], [16, 19, 15, 21, 17, 15], [22, 18, 25, 20, 19, 24]])
FIELD_GROUPS = as_batch(FIELD.ravel()), as_batch(np.repeat([1, 2, 3], 6))


def approximate_value(value):
    return pytest.approx(value, rel=1e-9, abs=1e-300)


def get_estimate(result):
    return next(iter(result.values()))


def get_p_values(result):
    return np.asarray(get_estimate(result).p)


def has_ties(*groups):
    return len(np.unique(np.concatenate(groups))) < sum(map(len, groups))


def split_by_group(sample):
    return [sample["y"][sample["group"] == code] for code in np.unique(sample["group"])]


def enumerate_splits(values, n1):
    """Return every assignment of `n1` of the `values` to the first group, one per replicate."""
    masks = [np.isin(np.arange(len(values)), indices) for indices in itertools.combinations(range(len(values)), n1)]
    return np.array([values[mask] for mask in masks]).T, np.array([values[~mask] for mask in masks]).T


def assert_exact_p_values(p):
    """Assert that, over equally probable samples, each p value equals the proportion that are no larger."""
    assert len(np.unique(p)) > 3
    np.testing.assert_allclose(p, np.sort(p).searchsorted(p * (1 + 1e-10), "right") / len(p), rtol=1e-9)


@for_all_alternatives
@pytest.mark.parametrize(("n", "n2", "rounding"), [(9, 14, 0), (49, 49, 0), (50, 50, 0), (9, 14, 40), (6, 7, 4)])
def test_mann_whitney_is_exact_only_for_small_untied_samples(n, n2, rounding, alternative):
    parameters = {"n": n, "n2": n2, "difference": 20, "rounding": rounding}
    tie_states = set()
    for sample, actual in run_with_samples(
        "two_groups", "mann_whitney", "superiority", parameters, alternative=alternative
    ):
        tie_states.add(tied := has_ties(*sample.values()))
        scipy_method = "asymptotic" if tied or n >= 50 else "exact"
        expected = stats.mannwhitneyu(sample["y2"], sample["y1"], alternative=alternative, method=scipy_method)
        assert (actual.estimate, actual.p_value) == approximate_value((expected.statistic / (n * n2), expected.pvalue))
    assert tie_states == {0: {False}, 40: {True}, 4: {False, True}}[rounding]


@for_all_alternatives
@pytest.mark.parametrize(("n", "n2"), [(4, 7), (6, 3)])
def test_mann_whitney_exact_option_matches_scipy_on_tied_samples(n, n2, alternative):
    parameters = {"n": n, "n2": n2, "rounding": 40}
    study_keys = {"alternative": alternative, "count": 10}
    for options, oracle in (
        ({"exact": True}, {"method": stats.PermutationMethod(np.inf)}),
        ({"exact": False, "continuity": False}, {"method": "asymptotic", "use_continuity": False}),
    ):
        for sample, actual in run_with_samples(
            "two_groups", {"name": "mann_whitney"} | options, "superiority", parameters, **study_keys
        ):
            expected = stats.mannwhitneyu(sample["y2"], sample["y1"], alternative=alternative, **oracle)
            assert actual.p_value == approximate_value(expected.pvalue)


def test_mann_whitney_is_accurate_in_far_tail_and_for_large_samples():
    low = as_batch(np.arange(60))
    assert get_p_values(mann_whitney(low, low + 99, "greater", exact=True)) == approximate_value(
        1 / 96614908840363322603893139521372656
    )
    y1, y2 = np.random.default_rng(1).normal(size=(2, 200_000)).round(2)
    expected = stats.mannwhitneyu(y2, y1, use_continuity=False)
    result = mann_whitney(as_batch(y1), as_batch(y2), TWO_SIDED, continuity=False, effect_size=True)
    assert get_p_values(result) == approximate_value(expected.pvalue)
    assert abs(get_estimate(result).extras["r"]) == approximate_value(
        stats.norm.isf(expected.pvalue / 2) / 400_000**0.5
    )


@pytest.mark.parametrize(
    ("name", "design", "method", "parameters"),
    [
        ("mw_size", "two_groups", "mann_whitney", {"n": 10}),
        ("mw_unequal_sd", "two_groups", "mann_whitney", {"n": 20, "n2": 10, "sd": 1, "sd2": 3}),
        ("mw_power", "two_groups", "mann_whitney", {"n": 15, "difference": 50}),
        ("ks_power", "two_groups", "kolmogorov_smirnov", {"n": 15, "difference": 50}),
        ("signed_rank_size", "paired", "signed_rank", {"n": 12}),
        ("friedman_size", "repeated_measures", "friedman", {"n": 10}),
    ],
)
def test_rejection_rates_match_reference_values(name, design, method, parameters):
    summary_row = get_row(run(design, [method], parameters, replicates=300_000))
    assert_reference(name, summary_row.rejection, summary_row.rejection_mcse)
    assert summary_row.null_true == ("power" not in name)


def test_expected_mean_rank_difference_matches_reference():
    parameters = {"n": 20, "difference": 25}
    assert_reference("two_rank_truth", 40 * (get_row(run("two_groups", ["mann_whitney"], parameters)).truth - 0.5))
    differences = [
        sample["y2"].mean() - sample["y1"].mean() for sample in draw_samples("two_groups", parameters, 10_000, "rank")
    ]
    assert_reference("two_rank_truth", np.mean(differences), stats.sem(differences))


@for_all_alternatives
@with_and_without_ties
@pytest.mark.parametrize(("n", "n2"), [(15, 15), (7, 12), (100, 99), (120, 90)])
def test_kolmogorov_smirnov_matches_scipy(n, n2, rounding, alternative):
    parameters = {"n": n, "n2": n2, "difference": 15, "rounding": rounding}
    for sample, actual in run_with_samples(
        "two_groups", "kolmogorov_smirnov", "equal_distributions", parameters, 10, alternative=alternative
    ):
        expected = stats.ks_2samp(sample["y1"], sample["y2"], alternative, method="exact")
        z = expected.statistic * (n * n2 / (n + n2)) ** 0.5
        asymptotic_p = stats.kstwobign.sf(z) if alternative == TWO_SIDED else np.exp(-2 * z * z)
        assert actual.p_value == approximate_value(expected.pvalue if n * n2 <= 10_000 else asymptotic_p)


@pytest.mark.parametrize(("n1", "n2"), [(6, 6), (8, 4), (5, 7)])
def test_two_group_tests_are_exact_over_all_splits(n1, n2):
    y1, y2 = enumerate_splits(np.arange(12.0), n1)
    for result in (moses(y1, y2), moses(y1, y2, trim=0), wald_wolfowitz(y1, y2), kolmogorov_smirnov(y1, y2, TWO_SIDED)):
        assert_exact_p_values(get_p_values(result))


def test_moses_matches_r():
    controls = np.array([4, 6, 7, 8, 9, 10, 11, 13])
    assert_reference(
        "moses_p", get_p_values(moses(as_batch(controls), as_batch(np.setdiff1d(np.arange(1, 17), controls))))[0]
    )
    # DescTools::MosesTest(y1, y2, extreme = 0), and 1 and 2
    y1, y2 = as_batch([12, 15, 14, 10, 18, 15, 13, 16, 14, 15, 11]), as_batch([9, 19, 15, 21, 7, 15, 22, 10, 20])
    for trim, span, p in ((0, 14, 0.012383900928793), (0.05, 11, 0.034889259347464), (0.2, 7, 0.011919504643963)):
        assert (
            get_estimate(moses(y1, y2, trim)).extras["span"][0],
            get_p_values(moses(y1, y2, trim))[0],
        ) == approximate_value((span, p))


def test_wald_wolfowitz_matches_r():
    result = wald_wolfowitz(as_batch([1, 2, 3, 8, 9, 10, 15, 16]), as_batch([4, 5, 6, 7, 11, 12, 13, 14]))
    assert_reference("runs_p", get_p_values(result)[0])
    # DescTools::RunsTest(y1, y2, alternative = "less", exact = TRUE), and with exact = FALSE, correct = TRUE
    y1, y2 = as_batch([1.1, 2.3, 2.9, 3.5, 4.2, 7.7, 8.1]), as_batch([3.1, 5.2, 5.9, 6.4, 7.1, 8.8, 9.3, 9.9, 10.4])
    assert get_p_values(wald_wolfowitz(y1, y2)) == approximate_value(0.10839160839161)
    assert get_p_values(wald_wolfowitz(y1, y2, exact=False)) == approximate_value(0.1056300086424)


small_tied_group = st.lists(st.integers(0, 3), min_size=1, max_size=6)


@settings(max_examples=150, deadline=None)
@given(small_tied_group, small_tied_group)
def test_wald_wolfowitz_orders_ties_to_maximize_runs(y1, y2):
    orders = []
    for value in sorted({*y1, *y2}):
        size = (y1 + y2).count(value)
        orders.append(
            [[i in ones for i in range(size)] for ones in itertools.combinations(range(size), y2.count(value))]
        )
    max_runs = max(len(list(itertools.groupby(itertools.chain(*order)))) for order in itertools.product(*orders))
    assert get_estimate(wald_wolfowitz(as_batch(y1), as_batch(y2))).extras["runs"] == max_runs


@with_and_without_ties
def test_median_tests_match_scipy(rounding):
    parameters = {"n": 11, "n2": 16, "difference": 30, "rounding": rounding}
    for continuity in (True, False):
        method = {"name": "median_test", "continuity": continuity}
        for sample, actual in run_with_samples("two_groups", method, "equal_medians", parameters):
            assert actual.p_value == approximate_value(
                stats.median_test(*sample.values(), correction=continuity).pvalue
            )
    for sample, actual in run_with_samples(
        "k_groups", "median_test", "equal_medians", {"n": [8, 9, 13], "rounding": rounding}
    ):
        assert actual.p_value == approximate_value(stats.median_test(*split_by_group(sample)).pvalue)


def test_alternative_greater_means_second_sample_is_greater():
    low = as_batch(np.arange(12))
    for test in (mann_whitney, kolmogorov_smirnov, median_test, sign, signed_rank):
        assert get_p_values(test(low, low + 99, "greater")) < 0.001
        assert get_p_values(test(low, low + 99, "less")) > 0.999


@for_all_alternatives
@pytest.mark.parametrize(("n", "rounding"), [(12, 0), (49, 0), (50, 0), (12, 1), (25, 20)])
def test_signed_rank_and_sign_match_scipy(n, rounding, alternative):
    parameters = {"n": n, "change": 8, "rounding": rounding}
    study_keys = {"alternative": alternative, "count": 12}
    for sample, actual in run_with_samples("paired", "signed_rank", "rank_biserial", parameters, **study_keys):
        changes = sample["post"] - sample["pre"]
        scipy_method = "asymptotic" if n >= 50 or has_ties(abs(changes), [0]) else "exact"
        assert actual.p_value == approximate_value(
            stats.wilcoxon(changes, None, "wilcox", True, alternative, scipy_method).pvalue
        )
        ranks = stats.rankdata(abs(changes[changes != 0]))
        assert actual.estimate == pytest.approx(ranks @ np.sign(changes[changes != 0]) / ranks.sum())
    for sample, actual in run_with_samples("paired", "sign", "chance_of_rise", parameters, **study_keys):
        positive_count = (sample["post"] > sample["pre"]).sum()
        nonzero_count = (sample["post"] != sample["pre"]).sum()
        expected = stats.binomtest(positive_count, nonzero_count, alternative=alternative)
        assert (actual.estimate, actual.p_value) == approximate_value((expected.statistic, expected.pvalue))


def test_exact_signed_rank_is_exact_with_zeros_and_ties():
    changes = np.array(list(itertools.product([-1.0, 1.0], repeat=9))).T * as_batch([0, 0, 1, 1, 1, 2, 3, 3, 5])
    assert_exact_p_values(get_p_values(signed_rank(0 * changes, changes, "greater", exact=True)))


def test_decimal_rounding_error_does_not_break_ties():
    pre, post = np.random.default_rng(2).integers(4000, 4012, size=(2, 30, 50)).astype(float)
    assert get_p_values(signed_rank(pre * 0.1, post * 0.1, TWO_SIDED)) == approximate_value(
        get_p_values(signed_rank(pre, post, TWO_SIDED))
    )
    for test in (sign_of_one_sample, signed_rank_of_one_sample):
        assert get_p_values(test(pre * 0.1, 400.4, TWO_SIDED)) == approximate_value(
            get_p_values(test(pre, 4004, TWO_SIDED))
        )


@pytest.mark.parametrize("n", [3, 8, 25, 200])
def test_one_sample_tests_and_median_interval_match_scipy(n):
    study_keys = {"null_values": {"median": 390}}
    for sample, actual in run_with_samples("one_sample", "sign", "median", {"n": n}, **study_keys):
        expected = stats.quantile_test(sample["y"], q=390)
        interval = np.where(n == 3, [-np.inf, np.inf], expected.confidence_interval(0.9))
        assert (actual.estimate, actual.lower, actual.upper) == approximate_value((np.median(sample["y"]), *interval))
        assert actual.p_value == approximate_value(expected.pvalue)
    for sample, actual in run_with_samples(
        "one_sample", "signed_rank", "pseudomedian", {"n": n}, null_values={"pseudomedian": 390}
    ):
        assert actual.p_value == approximate_value(stats.wilcoxon(sample["y"] - 390, correction=True).pvalue)


@with_and_without_ties
@pytest.mark.parametrize("n", [[7, 9], [5, 12, 8], [4, 6, 5, 30, 7]])
def test_kruskal_wallis_and_jonckheere_match_scipy(n, rounding):
    parameters = {"n": n, "means": [400 + 10 * j for j in range(len(n))], "rounding": rounding}
    for sample, actual in run_with_samples("k_groups", "kruskal_wallis", "equal_distributions", parameters):
        assert actual.p_value == approximate_value(stats.kruskal(*split_by_group(sample)).pvalue)
    method = {"name": "jonckheere_terpstra", "exact": False}
    for sample, actual in run_with_samples(
        "k_groups", method, "ordered_superiority", parameters, alternative="greater"
    ):
        assert has_ties(sample["y"]) == bool(rounding)
        expected = stats.kendalltau(sample["group"], sample["y"], method="asymptotic", alternative="greater")
        assert actual.p_value == approximate_value(expected.pvalue)
        signs = [np.sign(b[:, None] - a).ravel() for a, b in itertools.combinations(split_by_group(sample), 2)]
        assert actual.estimate == approximate_value((1 + np.concatenate(signs).mean()) / 2)


def test_exact_jonckheere_matches_r():
    # DescTools::JonckheereTerpstraTest(y, rep(1:3, c(5, 4, 7)), alternative = "increasing")
    y = as_batch([1.1, 2.3, 2.9, 3.5, 4.2, 7.7, 8.1, 3.1, 5.2, 5.9, 6.4, 7.1, 8.8, 9.3, 9.9, 10.4])
    assert get_p_values(
        jonckheere_terpstra(y, as_batch(np.repeat([1, 2, 3], [5, 4, 7])), "greater")
    ) == approximate_value(0.00027125652125648)


@pytest.mark.parametrize("values", [[1, 2, 3, 4, 5, 6, 7], [1, 1, 2, 3, 3, 3, 4]])
def test_exact_kruskal_wallis_is_exact_over_all_permutations(values):
    y, group = np.array(list(itertools.permutations(values)), float).T, as_batch([1, 1, 2, 2, 3, 3, 3])
    exact = get_p_values(kruskal_wallis(y, group, TWO_SIDED, exact=True))
    assert_exact_p_values(exact)
    assert (np.diff(exact[get_p_values(kruskal_wallis(y, group, TWO_SIDED)).argsort()]) >= 0).all()


def test_exact_friedman_is_exact_over_all_permutations():
    subjects = map(itertools.permutations, [(1, 2, 3), (5, 5, 7), (1, 4, 9), (2, 2, 2), (0, 1, 2)])
    y = np.moveaxis(np.array(list(itertools.product(*subjects)), float), 0, -1)
    exact = get_p_values(friedman(y, TWO_SIDED, exact=True))
    assert_exact_p_values(exact)
    assert (np.diff(exact[get_p_values(friedman(y, TWO_SIDED)).argsort()]) >= 0).all()


@with_and_without_ties
@pytest.mark.parametrize("trials", [3, 6, 33])
def test_friedman_and_kendall_w_match_scipy(trials, rounding):
    parameters = {"n": 9, "trials": trials, "rounding": rounding}
    for sample, actual in run_with_samples("repeated_measures", "kendall_w", "concordance", parameters, 10):
        expected = stats.friedmanchisquare(*sample["y"].T)
        assert (actual.estimate, actual.p_value) == approximate_value(
            (expected.statistic / (9 * (trials - 1)), expected.pvalue)
        )


@pytest.mark.parametrize("order", [np.arange(18), np.random.default_rng(3).permutation(18)])
def test_field_example_matches_reference_in_any_row_order(order):
    y, group = (array[order] for array in FIELD_GROUPS)
    assert_reference("kruskal_h", stats.chi2.isf(get_p_values(kruskal_wallis(y, group, TWO_SIDED))[0], 2))
    assert_reference("median_chi", stats.chi2.isf(get_p_values(median_test_of_groups(y, group, TWO_SIDED))[0], 2))
    assert_reference("jonckheere_z", stats.norm.isf(get_p_values(jonckheere_terpstra(y, group, "greater"))[0]))
    assert_reference("kendall_w", get_estimate(kendall_w(as_batch(FIELD.T), TWO_SIDED)).estimate[0])


def run_all_tests(y):
    """Return the name and estimate of each method for `y`, shaped (18, replicate)."""
    halves = (y[:9], y[9:], TWO_SIDED)
    groups = (y, FIELD_GROUPS[1], TWO_SIDED)
    trials = (y.reshape(6, 3, -1), TWO_SIDED)
    calls = [(method, halves) for method in (mann_whitney, kolmogorov_smirnov, median_test, sign, signed_rank)]
    calls += [(method, halves[:2]) for method in (moses, wald_wolfowitz)]
    calls += [(method, groups) for method in (kruskal_wallis, jonckheere_terpstra, median_test_of_groups)]
    calls += [(method, (y, 5.0, TWO_SIDED)) for method in (sign_of_one_sample, signed_rank_of_one_sample)]
    calls += [(friedman, trials), (kendall_w, trials)]
    calls += [
        (method, (*arguments, True)) for method, arguments in calls if method in (mann_whitney, signed_rank, friedman)
    ]
    with np.errstate(all="ignore"):  # as in the evaluator
        return [(method.attribute, get_estimate(method(*arguments))) for method, arguments in calls]


@pytest.mark.parametrize("replicate_count", [1, 11])
@pytest.mark.parametrize("nan_index", [0, 8, 17])
def test_nan_fails_only_its_replicate(nan_index, replicate_count):
    y = np.random.default_rng(4).normal(size=(18, replicate_count))
    expected = run_all_tests(y.copy())
    y[nan_index, 0] = np.nan
    for (name, with_nan), (_, without_nan) in zip(run_all_tests(y), expected, strict=True):
        assert list(with_nan.failed["a value is NaN"]) == [True] + [False] * (replicate_count - 1), name
        assert np.asarray(with_nan.p)[1:] == approximate_value(np.asarray(without_nan.p)[1:]), name


def test_constant_data_fail_or_give_p_value_of_one():
    failing = {"median_test", "median_test_of_groups", "sign", "signed_rank", "moses", "kendall_w"}
    for name, estimate in run_all_tests(np.full((18, 9), 5.0)):
        assert any(mask.all() for mask in estimate.failed.values()) == (name in failing), name
        assert name in failing or (np.asarray(estimate.p) == 1).all(), name


@pytest.mark.parametrize(
    ("design", "method", "n", "message"),
    [
        ("two_groups", {"name": "mann_whitney", "exact": True}, 101, "at most 10,000, not 10,201"),
        ("two_groups", {"name": "mann_whitney", "exact": "yes"}, 10, "exact"),
        ("two_groups", {"name": "moses", "trim": 0.5}, 10, "trim must be below 0.5"),
        ("k_groups", {"name": "kruskal_wallis", "exact": True}, 7, "three groups of 6"),
        ("repeated_measures", {"name": "friedman", "exact": True}, 31, "not 31 in 3"),
    ],
)
def test_invalid_options_raise_input_error(design, method, n, message):
    with pytest.raises(InputError, match=message):
        run(design, [method], {"n": n}, replicates=10)
