"""Posteriors of individual responses, against fixed-grid quadrature and theory."""

import numpy as np
import pytest
from scipy import special, stats
from support import as_batch, assert_near, assert_reference, get_row, run, run_with_samples

import mcstudy
from mcstudy.catalogue.bayesian import responders_hierarchical, responders_mixture
from mcstudy.catalogue.bayesian.responders_error_posterior import IDENTICAL_REPEATS

OBSERVED = np.array([-1.2, 0.3, 0.8, 1.5, 2.1, 2.6, 3.4, 5.9])


def build_legendre_rule(upper_bound, count):
    nodes, weights = special.roots_legendre(count)
    return (nodes + 1) * upper_bound / 2, weights


def draw_repeats(n, repeats, effect):
    rng = np.random.default_rng(n)
    return rng.normal(effect * (np.arange(n) % 3 == 0)[:, None], 1.5, (n, repeats))


def test_posteriors_match_reference_values():
    fit = responders_hierarchical.hierarchical(as_batch(OBSERVED[:, None]), 1.5, 0.9, {}, max_sd=10)
    assert_reference("bayes_hier_mean", fit["best_response"].estimate[0])
    assert_reference("bayes_hier_prob", fit["first_response"].extras["chance_responds"][0])
    fit = responders_mixture.two_classes(as_batch(np.roll(OBSERVED, -3)[:, None]), 1.5, {})
    assert_reference("bayes_mixture_prob", fit["first_response"].extras["chance_responds"][0])
    assert np.isnan(fit["first_response"].extras["misclassified"]).all()


def build_error_grid(y, is_error_known):
    """Return a grid of error SDs, and their log weights given the repeats."""
    errors, weights = (np.array([1.5]), 1) if is_error_known else build_legendre_rule(4, 100)
    within_ss = ((y - y.mean(1, keepdims=True)) ** 2).sum()
    return errors, np.log(weights) - (y.size - len(y)) * np.log(errors) - within_ss / (2 * errors**2)


@pytest.mark.parametrize("is_error_known", [True, False])
@pytest.mark.parametrize(("n", "repeats", "effect"), [(2, 3, 2), (8, 2, 4), (60, 3, 0), (20, 3, 25)])
def test_hierarchical_posterior_matches_fixed_grid(n, repeats, effect, is_error_known):
    y = draw_repeats(n, repeats, effect)
    if is_error_known:
        fit = responders_hierarchical.hierarchical(as_batch(y), 1.5, 0.9, {}, max_sd=10, threshold=1)
    else:
        fit = responders_hierarchical.hierarchical_unknown_error(
            as_batch(y), 0.9, {}, max_sd=10, max_error=4, threshold=1
        )
    errors, log_weights = build_error_grid(y, is_error_known)
    taus, weights = build_legendre_rule(10, 400)
    means = y.mean(1)
    sampling_variance = errors[:, None] ** 2 / repeats
    total_variance = sampling_variance + taus**2
    log_posterior = (
        log_weights[:, None]
        + np.log(weights)
        - (n - 1) / 2 * np.log(total_variance)
        - n * means.var() / (2 * total_variance)
    )
    weights = special.softmax(log_posterior)
    shrinkage = sampling_variance / total_variance
    for name, observed_mean in (("first_response", means[0]), ("best_response", means.max())):
        components = stats.norm(
            shrinkage * means.mean() + (1 - shrinkage) * observed_mean,
            np.sqrt((1 - shrinkage) * sampling_variance + shrinkage**2 * total_variance / n),
        )
        actual = fit[name]
        expected = [
            (weights * values).sum()
            for values in (components.mean(), components.cdf(actual.lower), components.sf(actual.upper))
        ]
        assert [actual.estimate[0], 0.05, 0.05] == pytest.approx(expected, abs=1e-6)
        assert actual.extras["chance_responds"][0] == pytest.approx((weights * components.sf(1)).sum(), abs=1e-6)


@pytest.mark.parametrize("is_error_known", [True, False])
@pytest.mark.parametrize(("n", "repeats", "effect"), [(2, 3, 2), (9, 2, 4), (9, 4, -3), (35, 2, 0.5)])
def test_two_class_posterior_matches_fixed_grid(n, repeats, effect, is_error_known):
    y = draw_repeats(n, repeats, effect)
    if is_error_known:
        fit = responders_mixture.two_classes(as_batch(y), 1.5, {}, max_effect=14)
    else:
        fit = responders_mixture.two_classes_unknown_error(as_batch(y), {}, max_effect=14, max_error=4)
    errors, log_weights = build_error_grid(y, is_error_known)
    effects, effect_weights = build_legendre_rule(14, 120)
    proportions, proportion_weights = build_legendre_rule(1, 18)
    se = errors[:, None, None] / np.sqrt(repeats)
    means = y.mean(1)
    log_posterior = log_weights[:, None, None] + np.log(np.outer(effect_weights, proportion_weights))
    probabilities = []
    for observed_mean in means:
        responder_density = proportions * stats.norm.pdf(observed_mean, effects[:, None], se)
        marginal_density = responder_density + (1 - proportions) * stats.norm.pdf(observed_mean, 0, se) + 1e-300
        log_posterior = log_posterior + np.log(marginal_density)
        probabilities.append(responder_density / marginal_density)
    for name, subject in (("first_response", 0), ("best_response", means.argmax())):
        responder_mass = special.softmax(log_posterior) * probabilities[subject]
        assert fit[name].extras["chance_responds"][0] == pytest.approx(responder_mass.sum(), abs=1e-6)
        assert fit[name].estimate[0] == pytest.approx((responder_mass * effects[:, None]).sum(), abs=1e-6)


@pytest.mark.parametrize(
    ("n", "effect", "error"), [(3, 30, 0.5), (20, 30, 1), (20, -3, 0.3), (70, 11, 2), (300, -1, 1)]
)
def test_two_class_posterior_at_prior_boundary_matches_fixed_grid(n, effect, error):
    means = np.random.default_rng(n).normal(effect, error, n)
    proportions, proportion_weights = build_legendre_rule(1, n // 2 + 1)
    edges = np.geomspace(1e-9, 5, 300)
    edges = np.r_[0, edges, 10 - edges[-2::-1], 10]
    points, weights = build_legendre_rule(1, 8)
    effects = (edges[:-1, None] + np.diff(edges)[:, None] * points).reshape(-1, 1)
    log_posterior = np.log(np.outer(np.outer(np.diff(edges), weights), proportion_weights))
    log_odds = special.logit(proportions) + effects * (means[:, None, None] - effects / 2) / error**2
    log_posterior += n * np.log1p(-proportions) + sum(np.logaddexp(0, values) for values in log_odds)
    responder_mass = special.softmax(log_posterior) * special.expit(log_odds[0])
    actual = responders_mixture.two_classes(as_batch(means[:, None]), error, {})["first_response"]
    assert actual.extras["chance_responds"][0] == pytest.approx(responder_mass.sum(), abs=1e-6)
    assert actual.estimate[0] == pytest.approx((responder_mass * effects).sum(), abs=1e-6)


@pytest.mark.parametrize(
    "method", [responders_hierarchical.hierarchical_unknown_error, responders_mixture.two_classes_unknown_error]
)
def test_posterior_is_independent_of_other_replicates_in_block(method):
    y = np.random.default_rng(1).normal(1, 2, (6, 2, 900)) * np.geomspace(0.1, 30, 900)
    options = {"level": 0.9} if "level" in method.requested_arguments else {}
    full_block, subset = (
        method(values, truth={}, max_error=20, **options)["best_response"] for values in (y, y[..., 5::97])
    )
    assert full_block.estimate[5::97] == pytest.approx(subset.estimate, rel=1e-12)


def test_two_class_estimate_approaches_oracle_with_many_subjects():
    parameters = {"n": 3000, "effect": 3, "responses": 0, "share": 0.3}
    for sample, actual in run_with_samples("responders", "two_classes", "first_response", parameters, 3):
        probability = special.expit(special.logit(0.3) + 3 * (sample["y"][0].mean() - 1.5) / 2)
        assert actual.estimate == pytest.approx(3 * probability, abs=0.25)


def test_pooling_errors_match_theory():
    results = run("responders", None, {"effect": 0}, replicates=20_000)
    unpooled, fully_pooled, partially_pooled = (
        get_row(results, method=method, estimand="first_response")
        for method in ("no_pooling", "full_pooling", "hierarchical")
    )
    assert_near(unpooled, "rmse", np.sqrt(2))
    assert_near(fully_pooled, "rmse", np.sqrt(1.5**2 * 19 / 20 + 2 / 20))
    # Between the oracle estimator, which knows every parameter, and the unpooled mean.
    assert np.sqrt(1 / (1 / 2 + 1 / 1.5**2)) < partially_pooled.rmse < 0.85 * unpooled.rmse
    misclassification = get_row(results.extras, method="no_pooling", estimand="first_response")
    assert_near(misclassification, "value", np.arccos(1.5 / np.sqrt(1.5**2 + 2)) / np.pi)
    # The largest of 20 standard normal values averages 1.867475. The bias is the regression of the error on it.
    assert_near(get_row(results, method="no_pooling", estimand="best_response"), "bias", 1.867475 * 2 / np.sqrt(4.25))


@pytest.mark.parametrize(("shift", "factor"), [(1e9, 1), (0, 1e-6)])
def test_posterior_is_equivariant_to_shift_and_scale(shift, factor):
    y = as_batch(draw_repeats(8, 2, 4))
    original = responders_hierarchical.hierarchical_unknown_error(y, 0.9, {})["best_response"]
    transformed = responders_hierarchical.hierarchical_unknown_error(shift + factor * y, 0.9, {})["best_response"]
    assert (transformed.lower - shift) / factor == pytest.approx(original.lower, abs=1e-5)


def test_degenerate_samples_fail_with_reasons():
    y = np.stack([draw_repeats(5, 2, 3), np.ones((5, 2)), np.full((5, 2), np.nan)], -1)
    with np.errstate(all="ignore"):
        for fit in (
            responders_hierarchical.hierarchical_unknown_error(y, 0.9, {}),
            responders_mixture.two_classes_unknown_error(y, {}),
        ):
            assert list(fit["first_response"].failed[IDENTICAL_REPEATS]) == [False, True, False]
            assert list(np.isnan(fit["first_response"].estimate[::2])) == [False, True]
        assert responders_hierarchical.hierarchical(y, 1.0, 0.9, {})["first_response"].estimate[1] == 1
    with pytest.raises(mcstudy.InputError, match="repeats must be at least 2"):
        run("responders", ["hierarchical_unknown_error"], {"repeats": 1})
    with pytest.raises(mcstudy.RunError, match="too small beside the responses"):
        run("responders", ["two_classes"], {"error": 1e-6})
