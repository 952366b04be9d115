"""One proportion, against SciPy, statsmodels and published values."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint, proportions_ztest
from support import assert_near, assert_reference, get_row, run, run_with_samples

import mcstudy

ORACLES = {
    "wald": "normal",
    "wilson": "wilson",
    "agresti_coull": "agresti_coull",
    "clopper_pearson": "beta",
    "jeffreys": "jeffreys",
}


def enumerate_estimates(method, n, p=0.5, **study_keys):
    """Return the stored estimates for each count from 0 to `n`."""
    results = run("proportion", [method], {"n": n, "p": p}, exact=True, keep="estimates", **study_keys)
    return results.estimates.sort_values("replicate")


@pytest.mark.parametrize("method", ORACLES)
def test_intervals_match_statsmodels(method):
    for n in (1, 23):
        expected = proportion_confint(np.arange(n + 1), n, 0.1, ORACLES[method])
        np.testing.assert_allclose(
            enumerate_estimates(method, n)[["lower", "upper"]].T, expected, rtol=1e-9, atol=1e-15
        )
    for n, p in ((10**9, 0.3), (10**9, 2e-9)):
        for sample, actual in run_with_samples("proportion", method, "p", {"n": n, "p": p}, 8):
            expected = proportion_confint(sample["events"], n, 0.1, ORACLES[method])
            assert (actual.lower, actual.upper) == pytest.approx(expected, rel=1e-9, abs=1e-20)


@pytest.mark.parametrize(
    ("alternative", "statsmodels_alternative"), [("two-sided",) * 2, ("less", "smaller"), ("greater", "larger")]
)
def test_p_values_match_statsmodels_and_scipy(alternative, statsmodels_alternative):
    study_keys = {"null_values": {"p": 0.3}, "alternative": alternative}
    counts = range(18)
    wald = [proportions_ztest(k, 17, 0.3, statsmodels_alternative)[1] for k in counts[1:-1]]
    np.testing.assert_allclose(enumerate_estimates("wald", 17, **study_keys).p_value[1:-1], wald, rtol=1e-9)
    score = [proportions_ztest(k, 17, 0.3, statsmodels_alternative, prop_var=0.3)[1] for k in counts]
    np.testing.assert_allclose(enumerate_estimates("wilson", 17, **study_keys).p_value, score, rtol=1e-9)
    exact = [stats.binomtest(k, 17, 0.3, alternative).pvalue for k in counts]
    np.testing.assert_allclose(enumerate_estimates("clopper_pearson", 17, **study_keys).p_value, exact, rtol=1e-9)
    posterior = stats.beta(np.add(counts, 1), np.subtract(18, counts))
    tail = {"less": posterior.sf(0.3), "greater": posterior.cdf(0.3)}
    expected = tail.get(alternative, 2 * np.minimum(*tail.values()))
    np.testing.assert_allclose(enumerate_estimates("uniform_prior", 17, **study_keys).p_value, expected, rtol=1e-9)


@pytest.mark.parametrize(("n", "p"), [(10**6, 0.3), (10**9, 0.5), (10**9, 0.37), (10**6, 3e-6), (10**11, 0.5)])
def test_exact_test_matches_scipy_for_large_n(n, p):
    for sample, actual in run_with_samples("proportion", "clopper_pearson", "p", {"n": n, "p": p}, 25):
        assert actual.p_value == pytest.approx(stats.binomtest(int(sample["events"]), n, p).pvalue, rel=1e-9)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("p", [0, 1])
def test_methods_do_not_fail_when_p_is_zero_or_one(p, exact):
    boundary_adjusted = {"name": "jeffreys", "label": "moved", "to_boundary": True}
    shortest = {"name": "uniform_prior", "interval": "highest_density"}
    summary = run("proportion", [*ORACLES, boundary_adjusted, shortest], {"p": p}, exact=exact, replicates=50).summary
    assert not summary.failed.any()
    assert list(summary.coverage) == [method != "jeffreys" for method in summary.method]
    assert not summary.query("method in ('wald', 'wilson', 'clopper_pearson')").rejection.any()


def test_wald_interval_with_no_events_misses_without_failing():
    enumerated, sampled = (get_row(run("proportion", ["wald"], {"p": 0.05}, exact=exact)) for exact in (True, False))
    assert enumerated.coverage == pytest.approx(0.6256, abs=5e-5)
    assert enumerated.failed == sampled.failed == 0
    assert_near(sampled, "coverage", enumerated.coverage)


@pytest.mark.parametrize(
    ("name", "n", "p"),
    [
        *((f"binom_wald_n{n}", n, 0.5) for n in (10, 12, 17, 40)),
        *((f"binom_wald_n{n}", n, 0.005) for n in (591, 592)),
        ("binom_wald_n20", 20, 0.05),
        ("binom_agresti_n20", 20, 0.05),
    ],
)
def test_exact_coverage_matches_reference(name, n, p):
    method = "wald" if "wald" in name else "agresti_coull"
    assert_reference(name, get_row(run("proportion", [method], {"n": n, "p": p}, exact=True, levels=[0.95])).coverage)


def test_exact_size_at_one_half_matches_reference():
    assert_reference("coin_size", get_row(run("proportion", ["clopper_pearson"], exact=True)).rejection)


@pytest.mark.parametrize(
    ("name", "method", "events", "n", "bound_names"),
    [
        ("binom_wilson_{}", "wilson", 15, 148, "lower upper"),
        ("binom_clopper_{}", "clopper_pearson", 15, 148, "lower upper"),
        ("binom_wald_3of14", "wald", 3, 14, "upper"),
        ("bayes_equal_{}", "uniform_prior", 3, 14, "lower upper"),
        ("bayes_hpd_{}", {"name": "uniform_prior", "interval": "highest_density"}, 3, 14, "lower upper"),
        ("bayes_jeffreys_{}", {"name": "jeffreys", "interval": "highest-density"}, 3, 14, "upper"),
        ("bayes_logitnormal_{}", "logit_normal_prior", 3, 14, "upper"),
    ],
)
def test_intervals_match_published_values(name, method, events, n, bound_names):
    estimates = enumerate_estimates(method, n, levels=[0.95]).sort_values("estimate")
    for bound_name in bound_names.split():
        assert_reference(name.format(bound_name), estimates.iloc[events][bound_name])


@pytest.mark.parametrize(
    ("study_keys", "message"),
    [
        ({"methods": [{"name": "beta_prior", "a": -1}]}, "a must be at least 0"),
        ({"methods": [{"name": "jeffreys", "interval": "shortest"}]}, "highest_density"),
        ({"parameters": {"n": 10**8}, "exact": True}, "exact: there are 100,000,001 possible samples"),
        ({"methods": ["clopper_pearson"], "null_values": {"p": 1.5}}, "null_values.p must be between 0 and 1"),
    ],
)
def test_invalid_input_raises_input_error(study_keys, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run("proportion", **study_keys)
