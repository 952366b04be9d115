import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import assert_near, assert_same, get_row, run

import mcstudy
from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES
from mcstudy.scoring.histograms import MAX_BINS, HistogramDistribution, build_histogram, merge_histograms

MEASURES = list(HISTOGRAM_MEASURES)


def compute_expected(estimates):
    errors = estimates.estimate - estimates.truth
    centre = estimates.truth + errors.mean()
    return {
        "mse": (errors**2).mean(),
        "median_bias": errors.median(),
        "median_width": (estimates.upper - estimates.lower).median(),
        "bias_eliminated_coverage": ((estimates.lower <= centre) & (centre <= estimates.upper)).mean(),
    }


@given(st.integers(0, 1000), st.integers(1, 20_000), st.integers(1, 9), st.sampled_from([0, 3, 1e9]), st.booleans())
def test_merged_histogram_is_independent_of_the_split(seed, count, piece_count, location, has_ties):
    rng = np.random.default_rng(seed)
    values = location + np.round(rng.standard_t(2, count), 3 if has_ties else 15)
    pieces = [piece for piece in np.split(values, np.sort(rng.integers(0, count, piece_count))) if len(piece)]
    merged = build_histogram(pieces[0], None)
    for piece in pieces[:0:-1]:
        merged = merge_histograms([merged, build_histogram(piece, np.ones(len(piece)))])
    np.testing.assert_array_equal(merged, build_histogram(values, None))
    assert len(merged) <= MAX_BINS
    median = HistogramDistribution(merged).compute_quantiles(0.5)
    assert abs(median - np.median(values)) <= (1e-6 if count <= MAX_BINS else 0.4 / count**0.5)


def test_point_mass_at_a_boundary_and_infinite_values_give_exact_medians():
    values = np.maximum(np.random.default_rng(1).normal(-0.5, 1, 50_000), 0) - 0.3
    assert HistogramDistribution(build_histogram(values, None)).compute_quantiles(0.5) == -0.3
    widths = np.where(values > 1, np.inf, 2.0)
    assert HistogramDistribution(build_histogram(widths, None)).compute_quantiles([0.5, 0.999]).tolist() == [2, np.inf]


@pytest.mark.parametrize(
    ("replicates", "settings"),
    [
        (1000, {"parameters": {"units": "percent", "sd": 40, "difference": 20}, "levels": [0.8, 0.95]}),
        (30_000, {"parameters": {"units": "percent", "sd": 40, "difference": 20}, "alternative": "greater"}),
        (5000, {"priors": {"difference": "normal(0, 30)"}}),
    ],
)
def test_measures_match_the_stored_estimates(replicates, settings):
    results = run("two_groups", ["welch"], replicates=replicates, measures=MEASURES, keep="estimates", **settings)
    keys = ["scale", "against", "level"]
    for values, estimates in results.estimates.groupby(keys, observed=True):
        actual = get_row(results, **dict(zip(keys, values, strict=True)))
        for name, expected in compute_expected(estimates).items():
            tolerance = (1e-7 if replicates <= MAX_BINS else 0.1) * actual[f"{name}_mcse"]
            assert actual[name] == pytest.approx(expected, abs=tolerance), (values, name)
        assert actual.mse_mcse == pytest.approx(stats.sem((estimates.estimate - estimates.truth) ** 2), rel=1e-3)


def test_medians_and_their_mcses_match_normal_theory():
    results = run("one_sample", ["t"], {"n": 10, "sd": 2}, estimands="mean", replicates=400_000, measures=MEASURES)
    actual = get_row(results)
    assert_near(actual, "median_bias", 0)
    assert_near(actual, "median_width", 2 * stats.t.ppf(0.95, 9) * 2 * (stats.chi2.median(9) / 90) ** 0.5)
    # The MCSE rests on about 1,100 spacings, so its own relative SE is 3%.
    assert actual.median_bias_mcse == pytest.approx((np.pi / 2 * 0.4 / 400_000) ** 0.5, rel=0.12)


@pytest.mark.parametrize("exact", [True, False])
def test_binomial_measures_match_the_enumerated_distribution(exact):
    actual = get_row(run("proportion", ["wilson"], {"n": 30, "p": 0.22}, exact=exact, measures=MEASURES))
    limits = np.array([stats.binomtest(k, 30).proportion_ci(0.9, "wilson") for k in range(31)])
    median_count = int(stats.binom.median(30, 0.22))
    assert_near(actual, "median_bias", median_count / 30 - 0.22)  # P(count <= 6) is close to 0.5
    assert_near(actual, "median_width", np.ptp(limits[median_count]))
    is_covered = (limits[:, 0] <= 0.22) & (limits[:, 1] >= 0.22)
    assert_near(actual, "bias_eliminated_coverage", stats.binom.pmf(np.arange(31), 30, 0.22) @ is_covered)


def test_measures_are_the_same_after_shards_and_resumes(tmp_path):
    study = {"design": "two_groups", "methods": ["welch"], "replicates": 40_000, "measures": MEASURES}
    expected = mcstudy.run(study, jobs=1)
    for shard in ("2/3", "1/3", "3/3"):
        mcstudy.run(study, tmp_path / "shards", jobs=1, shard=shard)
    assert_same(mcstudy.merge(tmp_path / "shards"), expected)
    mcstudy.run(study | {"measures": []}, tmp_path / "resumed", jobs=1, replicates=500)
    mcstudy.run(study, tmp_path / "resumed", jobs=1, replicates=7001)
    assert_same(mcstudy.run(study, tmp_path / "resumed", jobs=1), expected)


def test_summarise_is_exact_for_many_replicates():
    estimates = run("two_groups", ["welch"], replicates=20_000, keep="estimates").estimates
    estimates = estimates.assign(truth=estimates.truth + 20)
    actual = get_row(mcstudy.summarise(estimates, "estimate", truth="truth", lower="lower", upper="upper", level=0.9))
    for name, expected in compute_expected(estimates).items():
        assert actual[name] == pytest.approx(expected, rel=1e-12), name
