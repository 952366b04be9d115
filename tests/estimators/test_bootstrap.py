"""Test the bootstrap against SciPy on the same resamples, and against its definition."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import assert_near, get_row, run

import mcstudy
from mcstudy.estimators import bootstrap as bootstrap_module
from mcstudy.estimators import resampling
from mcstudy.estimators.means import estimate_mean_by_bootstrap
from mcstudy.kernels import resample, resampled_means
from mcstudy.kernels.sampling.continuous import generate_word
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key

INTERVALS = ["percentile", "bca", "t"]


def bootstrap_means(groups, rng, null_value, alternative, resamples, interval):
    options = {"null_value": null_value, "alternative": alternative, "resamples": resamples, "interval": interval}
    return estimate_mean_by_bootstrap(*groups, rng=rng, **options)


def create_generator(replicate_count, first=0):
    return BatchGenerator(derive_stream_key("bootstrap"), first, replicate_count)


def draw_skewed(*shape):
    return np.random.default_rng(shape).exponential(size=shape)


def estimate_welch_difference(a, b):
    se = np.sqrt(a.var(axis=0, ddof=1) / len(a) + b.var(axis=0, ddof=1) / len(b))
    return mcstudy.Estimate(b.mean(axis=0) - a.mean(axis=0), se=se)


@pytest.mark.parametrize("n", [1, 2, 7, 8191, 8193])
def test_resample_indices_are_base_n_digits_of_unbiased_words(n):
    seeds = create_generator(1).seeds()
    digits = 4 if n <= 8192 else 2
    indices = resample(np.arange(n, dtype=float)[:, None], seeds, 9, first=3)[:, 0]

    def compute_word(seed, index):
        with np.errstate(over="ignore"):
            return int(generate_word.py_func(np.uint64(seed), index))

    for i in range(0, n, digits):
        for b in range(9):
            bits = compute_word(compute_word(seeds[0], i), 3 + b)
            while bits * n**digits % 2**64 < 2**64 % n**digits:
                bits = compute_word(bits, 1)
            expected = np.unravel_index(bits * n**digits >> 64, [n] * digits)
            assert tuple(indices[i : i + digits, b]) == expected[: n - i]


def test_resamples_are_uniformly_distributed():
    indices = resample(np.broadcast_to(np.arange(5.0)[:, None], (5, 100)), create_generator(100).seeds(), 999)
    codes = np.ravel_multi_index(indices.reshape(5, -1).astype(int), [5] * 5)
    assert stats.chisquare(np.bincount(codes, minlength=5**5)).pvalue > 1e-4


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (7, 2), (30, 2, 3), (70, 2), (8195, 1)])
def test_fused_means_equal_means_of_resamples(shape):
    y = draw_skewed(*shape)
    seeds = create_generator(shape[-1]).seeds()
    np.testing.assert_allclose(resampled_means(y, seeds, 259, 2), resample(y, seeds, 261).mean(axis=0)[..., 2:], 1e-11)


def test_percentile_limits_are_the_25th_and_975th_of_999():
    y = draw_skewed(11, 3)
    medians = np.sort(np.median(resample(y, create_generator(3).seeds(), 999), axis=0))
    fit = mcstudy.bootstrap(lambda a: np.median(a, axis=0), y, rng=create_generator(3))
    np.testing.assert_array_equal(fit.limits(0.95), medians[:, [24, 974]].T)
    np.testing.assert_array_equal(fit.limits(0.90), medians[:, [49, 949]].T)
    assert np.isinf(fit.limits(0.999)).all()
    assert fit.p is None


def test_bca_interval_matches_scipy_up_to_interpolation():
    y1, y2 = draw_skewed(9, 1), draw_skewed(14, 1)
    rng = create_generator(1)
    differences = -resampled_means(y1, rng.seeds(), 9999)[0] + resampled_means(y2, rng.seeds(), 9999)[0]
    data = (y1[:, 0], y2[:, 0])

    def compute_difference(a, b, axis):
        return b.mean(axis) - a.mean(axis)

    previous_result = stats.bootstrap(data, compute_difference, n_resamples=9, method="percentile")
    previous_result.bootstrap_distribution = differences
    expected = stats.bootstrap(
        data, compute_difference, n_resamples=0, bootstrap_result=previous_result, confidence_level=0.9
    )
    actual = bootstrap_means([y1, y2], create_generator(1), 0.0, "two-sided", 9999, "bca")
    ranks = np.searchsorted(np.sort(differences), [np.ravel(actual.limits(0.9)), expected.confidence_interval])
    assert np.abs(ranks[0] - ranks[1]).max() <= 2  # SciPy uses index (B - 1) q, and mcstudy (B + 1) q - 1


def test_bootstrap_t_follows_its_definition():
    y1, y2 = draw_skewed(8, 4), draw_skewed(11, 4)
    rng = create_generator(4)
    fit = estimate_welch_difference(y1, y2)
    resampled_fit = estimate_welch_difference(resample(y1, rng.seeds(), 999), resample(y2, rng.seeds(), 999))
    t = np.sort((resampled_fit.estimate - fit.estimate[:, None]) / resampled_fit.se)
    actual = mcstudy.bootstrap(estimate_welch_difference, y1, y2, rng=create_generator(4), interval="t")
    np.testing.assert_allclose(actual.limits(0.95), fit.estimate - fit.se * t[:, [974, 24]].T, 1e-9)


@pytest.mark.parametrize("interval", INTERVALS)
def test_results_are_independent_of_fusion_and_chunk_size(interval, monkeypatch):
    y1, y2 = draw_skewed(8, 5), draw_skewed(11, 5)
    fused = bootstrap_means([y1, y2], create_generator(5), 0.2, "less", 199, interval)
    monkeypatch.setattr(resampling, "_MAX_CHUNK_VALUES", 100)
    monkeypatch.setattr(bootstrap_module, "_MAX_CACHED_VALUES", 200)
    options = {"resamples": 199, "interval": interval, "null_value": 0.2, "alternative": "less"}
    general = mcstudy.bootstrap(
        estimate_welch_difference, y1[:, 2:], y2[:, 2:], rng=create_generator(3, first=2), **options
    )
    np.testing.assert_allclose(general.limits(0.9), np.array(fused.limits(0.9))[:, 2:], 1e-9)
    np.testing.assert_allclose(general.p, fused.p[2:], 1e-9)


@settings(max_examples=60, deadline=None)
@given(
    st.sampled_from(INTERVALS),
    st.integers(2, 12),
    st.sampled_from([19, 99, 250]),
    st.sampled_from([0.005, 0.025, 0.05, 0.3]),
    st.booleans(),
)
def test_p_is_at_most_alpha_iff_interval_excludes_null_value(interval, n, resamples, tail, tied):
    y = np.round(draw_skewed(n, 60), 0 if tied else 9)
    fits = {
        side: bootstrap_means([y], create_generator(60), 1.0, side, resamples, interval)
        for side in ("greater", "less", "two-sided")
    }
    lower, upper = fits["less"].limits(1 - 2 * tail)
    assert (lower <= upper).all()
    np.testing.assert_array_equal(fits["greater"].p <= tail + 1e-12, lower > 1)
    np.testing.assert_array_equal(fits["less"].p <= tail + 1e-12, upper < 1)
    np.testing.assert_array_equal(fits["two-sided"].p <= 2 * tail + 1e-12, (lower > 1) | (upper < 1))


@pytest.mark.parametrize("interval", INTERVALS)
def test_bootstrap_handles_constant_missing_and_shifted_data(interval):
    y = draw_skewed(9, 3)
    y[:, 0] = 0.1
    y[4, 1] = np.nan
    fit = bootstrap_means([y], create_generator(3), 0.1, "two-sided", 999, interval)
    assert (fit.limits(0.9)[0][0], fit.limits(0.9)[1][0], fit.p[0]) == (0.1, 0.1, 1)
    assert list(np.any(list(fit.failed.values()), axis=0)) == [False, True, False]
    shifted_fit = bootstrap_means([y + 1e9], create_generator(3), 0.1, "two-sided", 999, interval)
    np.testing.assert_allclose(
        np.array(shifted_fit.limits(0.9))[:, 2] - 1e9, np.array(fit.limits(0.9))[:, 2], atol=1e-5
    )


def test_tuples_are_resampled_jointly_and_groups_independently():
    y = draw_skewed(12, 2)
    assert not np.any(mcstudy.bootstrap(lambda a, b: (a - b).std(axis=0), (y, y), rng=create_generator(2)).limits(0.9))
    assert np.all(mcstudy.bootstrap(lambda a, b: (a - b).std(axis=0), y, y, rng=create_generator(2)).limits(0.9))


def test_failed_resamples_are_excluded_and_counted():
    y = draw_skewed(6, 1)
    means = np.sort(resampled_means(y, create_generator(1).seeds(), 999)[0])

    def run_bootstrap_failing_above(rank):
        threshold = (means[rank - 1] + means[rank]) / 2
        statistic = lambda m: mcstudy.Estimate(m, failed={"too high": m > threshold})  # noqa: E731
        return mcstudy.bootstrap(statistic, y, rng=create_generator(1), of_means=True), means[means <= threshold]

    fit, valid_means = run_bootstrap_failing_above(799)
    rank = (len(valid_means) + 1) // 20
    assert tuple(np.ravel(fit.limits(0.9))) == (valid_means[rank - 1], valid_means[-rank])
    assert fit.extras["undefined_resamples"] == pytest.approx(1 - len(valid_means) / 999)
    assert run_bootstrap_failing_above(300)[0].failed["most resamples have no estimate"].all()


def test_memory_does_not_grow_with_n_times_resamples():
    y = draw_skewed(20_000, 1)
    mcstudy.bootstrap(lambda a: a.max(axis=0), y[:5], rng=create_generator(1))
    tracemalloc.start()
    mcstudy.bootstrap(lambda a: a.max(axis=0), y, rng=create_generator(1)).limits(0.9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6  # all the resamples would take 160 MB


@pytest.mark.parametrize(
    ("statistic", "groups", "options", "message"),
    [
        (np.mean, [draw_skewed(5, 2)], {}, "axis=0"),
        (lambda a: a[0], [draw_skewed(5, 2)], {"interval": "t"}, "se="),
        (lambda a: a[0], [draw_skewed(5, 2)], {"interval": "bac"}, "Did you mean 'bca'"),
        (lambda a: a[0], [draw_skewed(5, 2)], {"resamples": 5}, "resamples must be at least 19"),
        (lambda a: a[0], [draw_skewed(5)], {}, "shaped as the method received them"),
        (lambda a, b: a[0], [(draw_skewed(5, 2), draw_skewed(6, 2))], {}, "equal length"),
    ],
)
def test_bootstrap_rejects_invalid_arguments(statistic, groups, options, message):
    with pytest.raises(mcstudy.InputError, match=message):
        mcstudy.bootstrap(statistic, *groups, rng=create_generator(2), **options)


@pytest.mark.parametrize(("batch", "replicates"), [(True, 3000), (False, 300)])
def test_median_coverage_equals_that_of_sign_test_interval(batch, replicates):
    @mcstudy.method(batch=batch)
    def median(y, rng):
        return {"mean": mcstudy.bootstrap(lambda a: np.sort(a, axis=0)[4], y, rng=rng, resamples=499)}

    # For n = 9, P(resampled median <= y(2)) = 0.030 and P(<= y(3)) = 0.145, so the 84% limits are y(3) and y(7).
    summary_row = get_row(run("one_sample", [median], {"n": 9}, levels=[0.84], replicates=replicates))
    assert_near(summary_row, "coverage", 1 - 2 * stats.binom.cdf(2, 9, 0.5))


def test_percentile_interval_undercovers_on_normal_data_but_bootstrap_t_does_not():
    methods = ["bootstrap", {"name": "bootstrap", "interval": "t", "label": "t"}]
    results = run("one_sample", methods, {"n": 15}, replicates=6000)
    # Percentile limits are close to z limits with the SD's divisor n.
    assert_near(get_row(results, method="bootstrap"), "coverage", 1 - 2 * stats.t.sf(1.6449 * np.sqrt(14 / 15), 14))
    assert_near(get_row(results, method="t"), "coverage", 0.9)
    assert_near(get_row(results, method="t"), "rejection", 0.05)


def test_paired_data_are_resampled_by_subject():
    method = {"name": "bootstrap", "interval": "t", "resamples": 199}
    summary_row = get_row(run("paired", [method], {"change": 10}, null_values={"change": 10}, replicates=4000))
    assert_near(summary_row, "coverage", 0.9)
    assert_near(summary_row, "rejection", 0.05)
