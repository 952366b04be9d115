"""Every distribution of `BatchGenerator`, on millions of draws. Each check has a false-positive rate of about 1e-5."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from support import draw_samples

import mcstudy
from mcstudy.kernels import cross_products
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.model.distributions import parse_distribution
from mcstudy.model.subjects import select_generator

ALPHA = 1e-5
N = 500
REPLICATE_COUNT = 4000
ONES = np.ones((N, 1))  # multiplying a parameter by this selects the kernels for array parameters


class ContaminatedNormal(stats.rv_continuous):
    def _cdf(self, x):
        return 0.95 * special.ndtr(x) + 0.05 * special.ndtr(x / 3)


def draw_from_statistics(rng, sizes, term_count):
    """Return the observations of `term_count` terms that are drawn as sufficient statistics, in one column."""
    rng.allows_deferred = True
    values = select_generator(rng, sizes, term_count).normal(size=(np.sum(sizes), term_count))
    return values.observations.reshape(-1, rng.replicates)


DISTRIBUTIONS = {
    "normal": (lambda rng: rng.normal(3, 2, N), stats.norm(3, 2)),
    "uniform": (lambda rng: rng.uniform(-1, 4, N), stats.uniform(-1, 5)),
    "gamma": (lambda rng: rng.gamma(2.5, 3, N), stats.gamma(2.5, scale=3)),
    "gamma, shape below 1": (lambda rng: rng.gamma(0.3, size=N), stats.gamma(0.3)),
    "gamma, large shape": (lambda rng: rng.gamma(1e6, size=N), stats.gamma(1e6)),
    "exponential": (lambda rng: rng.exponential(2, N), stats.expon(scale=2)),
    "laplace": (lambda rng: rng.laplace(1, 2, N), stats.laplace(1, 2)),
    "t": (lambda rng: rng.standard_t(3, N), stats.t(3)),
    "beta": (lambda rng: rng.beta(0.5, 2, N), stats.beta(0.5, 2)),
    "binomial": (lambda rng: rng.binomial(20, 0.05, N), stats.binom(20, 0.05)),
    "binomial, large n": (lambda rng: rng.binomial(10**7, 0.7, N), stats.binom(10**7, 0.7)),
    "binomial, array of p": (lambda rng: rng.binomial(50, 0.8 * ONES), stats.binom(50, 0.8)),
    "poisson": (lambda rng: rng.poisson(4, N), stats.poisson(4)),
    "poisson, large mean": (lambda rng: rng.poisson(1e5, N), stats.poisson(1e5)),
    "poisson, array of small means": (lambda rng: rng.poisson(0.3 * ONES), stats.poisson(0.3)),
    "poisson, array of large means": (lambda rng: rng.poisson(70 * ONES), stats.poisson(70)),
    "integers": (lambda rng: rng.integers(-3, 11, N), stats.randint(-3, 11)),
    "gamma, array of shapes": (lambda rng: rng.gamma(0.3 * ONES), stats.gamma(0.3)),
    "lognormal": (lambda rng: rng.lognormal(1, 0.5, N), stats.lognorm(0.5, scale=np.e)),
    "weibull": (lambda rng: rng.weibull(1.5, N), stats.weibull_min(1.5)),
    "weibull, array of shapes": (lambda rng: rng.weibull(0.2 * ONES), stats.weibull_min(0.2)),
    "skew-normal": (
        lambda rng: parse_distribution("skew_normal(4)").draw(rng, stats.skewnorm.mean(4), stats.skewnorm.std(4), N),
        stats.skewnorm(4),
    ),
    "contaminated": (
        lambda rng: parse_distribution("contaminated(0.05, 3)").draw(rng, 0, 1.4**0.5, N),
        ContaminatedNormal()(),
    ),
    "normal, from statistics": (lambda rng: draw_from_statistics(rng, N, 1), stats.norm),
    "normal, from statistics of small clusters": (lambda rng: draw_from_statistics(rng, [10] * 25, 2), stats.norm),
    "normal, from statistics of many terms": (lambda rng: draw_from_statistics(rng, 44, 17), stats.norm),
}


def create_generator(first_replicate=0, replicate_count=REPLICATE_COUNT, key="test"):
    return BatchGenerator(derive_stream_key(key), first_replicate, replicate_count)


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < stats.norm.isf(ALPHA / 20) / np.sqrt(a.size)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_draws_follow_their_distribution_into_the_tails_and_are_uncorrelated(name):
    draw_values, distribution = DISTRIBUTIONS[name]
    rng = create_generator()
    values = draw_values(rng)
    next_call_values = draw_values(rng)
    other_key_values = draw_values(create_generator(key="other"))
    tail_areas = np.array([1e-5, 1e-4, 1e-3])
    edges = np.unique(distribution.ppf([*tail_areas, *np.linspace(0.01, 0.99, 99), *(1 - tail_areas)]))
    edges = edges[distribution.sf(edges) > 1e-6]
    counts = np.diff(np.sort(values, axis=None).searchsorted(edges, "right"), prepend=0, append=values.size)
    expected_counts = values.size * np.diff(distribution.cdf(edges), prepend=0, append=1)
    assert stats.chisquare(counts, expected_counts).pvalue > ALPHA
    assert stats.binomtest(counts[0], values.size, distribution.cdf(edges[0])).pvalue > ALPHA
    assert stats.binomtest(counts[-1], values.size, distribution.sf(edges[-1])).pvalue > ALPHA

    low, high = distribution.ppf([0.01, 0.99])
    for transform in (lambda x: x.clip(low, high), lambda x: np.abs(x.clip(low, high) - distribution.median())):
        x = transform(values)
        assert_uncorrelated(x[:, 1:], x[:, :-1])
        assert_uncorrelated(x[1:], x[:-1])
        assert_uncorrelated(x[1:, :-1], x[:-1, 1:])
        assert_uncorrelated(x, transform(next_call_values))
        assert_uncorrelated(x, transform(other_key_values))


def test_normal_pair_from_one_word_is_independent_in_the_tails():
    extreme_count = joint_count = total_count = 0
    for first_replicate in range(0, 100_000, 2000):
        z = np.abs(create_generator(first_replicate, 2000).normal(size=1000))
        extreme_count += (z > 5).sum()
        joint_count += ((z[::2] > 3) & (z[1::2] > 3)).sum()
        total_count += z.size
    assert stats.binomtest(extreme_count, total_count, 2 * stats.norm.sf(5)).pvalue > ALPHA
    assert stats.binomtest(joint_count, total_count // 2, (2 * stats.norm.sf(3)) ** 2).pvalue > ALPHA
    edges = stats.norm.ppf(np.linspace(0, 1, 33)).clip(-10, 10)
    z = create_generator().normal(size=1000)
    assert stats.chisquare(np.histogram2d(z[::2].ravel(), z[1::2].ravel(), [edges, edges])[0].ravel()).pvalue > ALPHA


@given(st.integers(0, 10**12), st.integers(1, 40), st.integers(1, 30), st.data())
def test_draws_are_independent_of_block_and_are_a_prefix_of_a_larger_sample(first_replicate, replicate_count, n, data):
    index = data.draw(st.integers(0, replicate_count - 1))
    samplers = (BatchGenerator.standard_normal, BatchGenerator.random, lambda rng, size: rng.gamma(0.7, size=size))
    for draw_values in samplers:
        expected = draw_values(create_generator(first_replicate + index, 1), n + 3)[:n, 0]
        actual = draw_values(create_generator(first_replicate, replicate_count), n)[:, index]
        assert np.array_equal(actual, expected)


def test_draws_match_pinned_values():
    """Stored results are extended and replayed from these streams, so a change needs a new STREAM_VERSION."""
    rng = create_generator(10**9, 2, "frozen")
    actual = [rng.normal(size=2), rng.random(2), rng.gamma(0.5, size=2), rng.gamma(0.1, size=2)]
    actual += [rng.binomial(30, 0.4, 2), rng.poisson(9, 2), rng.exponential(size=2), rng.permutation(50)]
    expected = [
        [-0.4291737500396969, 0.7361964488076297],
        [0.8681080027934135, 0.8466598273161431],
        [0.055562766307061605, 0.43476460671340317],
        [0.016475338232098503, 1.7940460893551684e-05],
        [15, 11],
        [6, 8],
        [0.22224980085182489, 2.6167964970832487],
        [43, 25],
    ]
    np.testing.assert_allclose([values[-1] for values in actual], expected, rtol=1e-11)  # tables depend on SciPy


@pytest.mark.parametrize("name", ["uniform", "laplace", "gamma", "skew-normal", "contaminated"])
def test_pair_from_one_word_is_independent(name):
    draw_values, distribution = DISTRIBUTIONS[name]
    edges = distribution.ppf([0.003, 0.03, *np.linspace(0.1, 0.9, 9), 0.97, 0.997])
    bins = np.digitize(draw_values(create_generator()), edges)
    assert stats.chi2_contingency(np.bincount((14 * bins[::2] + bins[1::2]).ravel()).reshape(14, 14)).pvalue > ALPHA


@pytest.mark.parametrize(("n", "term_count"), [(12, 1), (16, 3), (3000, 2)])
def test_drawn_statistics_have_their_exact_distributions(n, term_count):
    rng = create_generator(0, 1_000_000 // term_count)
    rng.allows_deferred = True
    means, products = cross_products(select_generator(rng, n, term_count).normal(size=(n, term_count)))
    probabilities = [special.ndtr(means[-1] * n**0.5), special.chdtr(n - 1, products[-1, -1])]
    if term_count > 1:
        r = products[0, -1] / np.sqrt(products[0, 0] * products[-1, -1])
        probabilities.append(special.stdtr(n - 2, r * np.sqrt((n - 2) / (1 - r * r))))
    edges = np.array([0, 1e-4, 1e-3, *np.linspace(0.01, 0.99, 50), 1 - 1e-3, 1 - 1e-4, 1])
    for values in probabilities:
        assert stats.chisquare(np.histogram(values, edges)[0], np.diff(edges) * len(values)).pvalue > ALPHA
    assert stats.chisquare(np.histogramdd(probabilities, 6, [(0, 1)] * len(probabilities))[0].ravel()).pvalue > ALPHA


def test_permutations_are_uniform_and_keep_rows_together():
    rng = create_generator(0, 1_000_000)
    _, counts = np.unique(4 ** np.arange(4) @ rng.permutation(4), return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > ALPHA
    values = create_generator(0, 5).normal(size=(6, 2))
    order = create_generator(0, 5).permutation(6)
    np.testing.assert_array_equal(create_generator(0, 5).permutation(values)[..., 3], values[order[:, 3], :, 3])
    np.testing.assert_array_equal(create_generator(0, 5).permutation(list("abcdef")), np.array(list("abcdef"))[order])


@pytest.mark.parametrize("is_per_replicate", [False, True])
def test_multivariate_normal_has_its_mean_and_covariance(is_per_replicate):
    mean, cov = np.array([1.0, -2e-6, 3e6]), np.array([[4, 1e-6, -1e6], [1e-6, 1e-12, 0], [-1e6, 0, 1e12]])
    scales = np.linspace(1, 2, REPLICATE_COUNT) if is_per_replicate else np.ones(1)
    values = create_generator().multivariate_normal(mean, np.squeeze(cov[..., None] * scales**2), 300)
    z = np.einsum("ij,njr->inr", np.linalg.inv(np.linalg.cholesky(cov)), (values - mean[:, None]) / scales)
    for j in range(3):
        assert stats.chisquare(np.histogram(special.ndtr(z[j]), 100, (0, 1))[0]).pvalue > ALPHA
        assert_uncorrelated(z[j], z[j - 1])


def test_multivariate_normal_accepts_a_singular_covariance_and_rejects_an_invalid_one():
    first, second, third = create_generator().multivariate_normal([0, 0, 5], [[1, 2, 0], [2, 4, 0], [0, 0, 0]])
    np.testing.assert_allclose(second, 2 * first, atol=1e-12)
    assert (third == 5).all()
    for cov in ([[1, 2], [2, 1]], [[1, 0.5], [0, 1]], [[1, 0], [0, np.nan]], [[1]]):
        with pytest.raises(ValueError, match="cov"):
            create_generator().multivariate_normal([0, 0], cov)


def test_user_designs_keep_the_samples_of_version_0_1_0():
    def own(rng, n=3):
        return {"y": np.r_[rng.normal(size=n), rng.gamma(2.0), rng.random()]}

    def own_batch(rng, n=3):
        return {"y": rng.normal(size=n)}

    for design, expected in (
        (mcstudy.design(own), [2.6413178026079915, 0.41412852881829576, 1.0292863440708515]),
        (mcstudy.design(own_batch, batch=True), [1.9729039719901056, 4.024961735170909, 0.48240072224411906]),
    ):
        actual = draw_samples(design, count=3, seed=5, methods=["one_sample.t"])
        assert [sample["y"].sum() for sample in actual] == expected


def invert_by_outward_search(distribution, start, u):
    """Invert `u` with the counts in the order start, start + 1, start - 1, start + 2 and so on."""
    counts = start + np.arange(1, 4002) // 2 * np.resize([-1, 1], 4001)
    return counts[np.searchsorted(np.cumsum(distribution.pmf(counts)), u)]


@pytest.mark.parametrize("max_trials", [1, 12, 3000, 200_000])
def test_counts_with_array_parameters_match_outward_search_from_the_mean(max_trials):
    rng = np.random.default_rng(max_trials)
    uniforms = create_generator(0, 150).random()
    trial_counts = rng.integers(0, max_trials + 1, 150)
    probabilities = rng.random(150) ** 2
    minority_counts = [
        invert_by_outward_search(stats.binom(n, p), int(n * p), u)
        for n, p, u in zip(trial_counts, np.minimum(probabilities, 1 - probabilities), uniforms, strict=True)
    ]
    expected = np.where(probabilities > 0.5, trial_counts - minority_counts, minority_counts).tolist()
    assert create_generator(0, 150).binomial(trial_counts, probabilities).tolist() == expected
    means = trial_counts * probabilities + 200
    expected = [
        invert_by_outward_search(stats.poisson(mean), int(mean), u) for mean, u in zip(means, uniforms, strict=True)
    ]
    assert create_generator(0, 150).poisson(means).tolist() == expected


@pytest.mark.parametrize(("n", "p", "expected"), [(5, 0.0, 0), (5, 1.0, 5), (0, 0.5, 0)])
def test_degenerate_count_distributions_give_constants(n, p, expected):
    assert (create_generator().binomial(n, p, 3) == expected).all()
    assert (create_generator().binomial(n, p * ONES[:3]) == expected).all()
    assert not create_generator().poisson(0 * ONES[:3]).any()


@pytest.mark.parametrize(
    ("draw_values", "message"),
    [
        (lambda rng: rng.normal(0, -1), "scale must be non-negative, got scale=-1"),
        (lambda rng: rng.exponential(np.array([[1], [-2], [-3]])), "scale must be non-negative, got scale=-2"),
        (lambda rng: rng.gamma(np.nan), "shape must be positive and finite, and scale non-negative, got shape=nan"),
        (lambda rng: rng.poisson(np.array([np.nan])), "lam must be in [0, 1e12], got lam=nan"),
        (lambda rng: rng.binomial(3, 1.5), "and p in [0, 1], got n=3, p=1.5"),
        (lambda rng: rng.binomial(np.array([[3], [4.5]]), 0.5), "and p in [0, 1], got n=4.5, p=0.5"),
        (lambda rng: rng.integers(3, 3), "high must exceed low, by at most 2**32, got low=3, high=3"),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), "2 non-negative probabilities that sum to 1, got p=[0.5 0.6]"),
        (lambda rng: rng.normal(size=2.5), "size must be a non-negative integer or a tuple of them, got size=2.5"),
        (lambda rng: rng.normal(size=10**8), "100,000,000 values; the limit is 10,000,000"),
    ],
)
def test_invalid_parameter_raises_error_with_its_value(draw_values, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        draw_values(create_generator())


def test_normal_with_zero_sd_returns_the_mean_and_consumes_a_stream():
    rng = create_generator(replicate_count=9)
    reference_rng = create_generator(replicate_count=9)
    np.testing.assert_array_equal(rng.normal(3, 0, (2, 5)), np.full((2, 5, 9), 3.0), strict=True)
    reference_rng.normal(3, 1, (2, 5))
    np.testing.assert_array_equal(rng.normal(size=4), reference_rng.normal(size=4))
