"""The samplers, quantile tables and exact moments of the standardized distributions, against SciPy."""

import numpy as np
import pytest
from scipy import integrate, stats
from support import assert_near, draw_samples, get_row, run

import mcstudy
from mcstudy.kernels.sampling import quantile_tables
from mcstudy.kernels.sampling.pair_samplers import evaluate_quantile_table
from mcstudy.model.distributions import parse_distribution

TABLE_FAMILIES = [
    (quantile_tables.fit_gamma_table, stats.gamma, 0.25, 1e4),
    (quantile_tables.fit_t_table, stats.t, 0.5, 1e4),
    (quantile_tables.fit_weibull_table, stats.weibull_min, 0.25, 1e3),
    (quantile_tables.fit_lognormal_table, stats.lognorm, 1e-3, 3),
]
SKEWED = {
    "weibull(0.5)": stats.weibull_min(0.5),
    "weibull(1)": stats.weibull_min(1),
    "weibull(1.5)": stats.weibull_min(1.5),
    "weibull(20)": stats.weibull_min(20),
    "skew_normal(4)": stats.skewnorm(4),
    "skew_normal(-30)": stats.skewnorm(-30),
    "skew_normal(0)": stats.norm(),
}


@pytest.mark.parametrize(("fit_table", "family", "lowest", "highest"), TABLE_FAMILIES)
def test_quantile_tables_are_accurate_in_probability_and_in_the_far_tails(fit_table, family, lowest, highest):
    rng = np.random.default_rng(1)
    probabilities = np.concatenate([rng.uniform(0, 0.5, 2000), 2 ** rng.uniform(-53, -1, 2000), [2.0**-53]])
    for shape in np.geomspace(lowest, highest, 9).clip(lowest, highest):
        for sign, compute_tail in ((1, family.cdf), (-1, family.sf)):
            quantiles = evaluate_quantile_table(fit_table(shape), 2 * sign * probabilities)
            errors = np.abs(compute_tail(quantiles, shape) - probabilities)
            assert (errors <= np.minimum(1e-9, 1e-6 * probabilities)).all(), shape


def test_inaccurate_fit_is_rejected():
    assert quantile_tables.fit_quantile_table(lambda p: np.minimum(p, 0.3), lambda p: 1 - p) is None


@pytest.mark.parametrize("text", SKEWED)
def test_cdf_and_log_mgf_match_numerical_integration(text):
    distribution, reference = parse_distribution(text), SKEWED[text]
    mean, sd = reference.mean(), reference.std()
    x = np.array([-1.0, -0.2, 0.3, 2.5])
    np.testing.assert_allclose(distribution.compute_mid_cdf(x), reference.cdf(mean + sd * x), atol=1e-12)
    points, weights = distribution.compute_quadrature(low=-0.2)
    assert weights.sum() == pytest.approx(reference.sf(mean - 0.2 * sd), rel=1e-10)
    points, weights = distribution.compute_quadrature()
    assert (weights @ points, weights @ points**2) == pytest.approx((0, 1), abs=1e-9)
    for t in (-2.0, 0.01, 0.7):
        if t > 0 and text == "weibull(0.5)":
            assert np.isnan(distribution.compute_log_mgf(t))
            continue
        expected = sum(
            integrate.quad(lambda y, t=t: np.exp(t * (y - mean) / sd + reference.logpdf(y)), *bounds)[0]
            for bounds in ((max(reference.support()[0], -20), mean), (mean, mean + 5 * sd), (mean + 5 * sd, np.inf))
        )
        assert distribution.compute_log_mgf(np.array([t, t])) == pytest.approx(np.log(expected), rel=1e-6, abs=1e-10)


@pytest.mark.parametrize("text", ["weibull(1.5)", "-skew_normal(4)"])
def test_true_values_are_exact_in_percent_units(text):
    parameters = {"distribution": text, "units": "percent", "sd": 40}
    results = run("one_sample", ["t"], parameters, replicates=50_000, scales=["raw", "log", "root"])
    for scale in ("raw", "log", "root"):
        result_row = get_row(results, scale=scale, against="own")
        assert result_row.truth_mcse == 0
        assert_near(result_row, "bias", 0)


def test_each_group_has_its_own_distribution():
    parameters = {"n": 30_000, "distribution": ["normal", "-gamma(2)", "uniform"], "means": 0, "sd": 1}
    normal, reflected_gamma, uniform = draw_samples("k_groups", parameters, 1)[0]["y"].reshape(3, -1)
    assert stats.kstest(normal, stats.norm.cdf).pvalue > 1e-5
    assert stats.kstest(-reflected_gamma, stats.gamma(2, -(2**0.5), 0.5**0.5).cdf).pvalue > 1e-5
    assert stats.kstest(uniform, stats.uniform(-(3**0.5), 12**0.5).cdf).pvalue > 1e-5


def test_true_values_follow_each_group_distribution():
    parameters = {"distribution": ["normal", "uniform"], "units": "percent", "sd": 100 * np.expm1(0.8)}
    results = run("k_groups", ["unadjusted"], parameters, replicates=20_000, scales=["raw"])
    result_row = get_row(results, estimand="difference_1_2", against="own")
    half_width = 0.8 * 3**0.5
    assert result_row.truth == pytest.approx(400 * (np.sinh(half_width) / half_width - np.exp(0.32)))
    assert_near(result_row, "bias", 0)


def test_pilot_data_in_a_list_set_their_own_group_mean_and_sd(tmp_path):
    (tmp_path / "pilot.csv").write_text("a,b\n1,10\n2,30\n6,20\n")
    distributions = [f"{tmp_path}/pilot.csv:a", "normal", f"{tmp_path}/pilot.csv:b"]
    first, second, third = draw_samples("k_groups", {"distribution": distributions, "n": 200}, 1)[0]["y"].reshape(3, -1)
    assert (set(first), set(third)) == ({1, 2, 6}, {10, 20, 30})
    assert abs(second.mean() - 400) < 5 * 50 / 200**0.5


def test_distribution_list_must_have_one_entry_for_each_group():
    with pytest.raises(mcstudy.InputError, match=r"distribution must be .* a list of 3"):
        run("k_groups", parameters={"distribution": ["normal", "t(5)"], "groups": 3})


@pytest.mark.parametrize(
    ("text", "expected"),
    list(
        {
            "uniform": 408.09473299092144,
            "laplace": 398.88809975087355,
            "exponential": 418.64174802195845,
            "t(5)": 359.8035552895972,
            "lognormal(1)": 371.57925329816123,
            "weibull(2)": 461.9868843109527,
            "skew_normal(4)": 368.98435996713056,
            "contaminated": 471.8340512930989,
            "fleishman(1,2)": 381.11394259519074,
        }.items()
    ),
)
def test_samples_match_pinned_values(text, expected):
    """A change to these values needs a new STREAM_VERSION."""
    assert draw_samples("one_sample", {"distribution": text}, 2)[1]["y"][-1] == pytest.approx(expected, rel=1e-12)
