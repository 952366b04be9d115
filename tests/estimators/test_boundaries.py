"""Group-sequential boundaries and stagewise inference, against rpact 4.4.0 and SciPy."""

import math

import numpy as np
import pytest
from model_reference import assert_model_reference
from scipy import stats

from mcstudy.estimators.boundaries import compute_boundaries, compute_spent_alpha
from mcstudy.estimators.stagewise import StoppingRule, compute_stagewise_offsets

THIRDS = (1 / 3, 2 / 3, 1.0)


def list_equal_fractions(count):
    return tuple(np.arange(1, count + 1) / count)


@pytest.mark.parametrize("look", [1, 2, 3])
def test_obrien_fleming_boundaries_match_the_reference(look):
    boundary = compute_boundaries("obrien_fleming", THIRDS, 0.025, 1)[look - 1]
    assert_model_reference("sequential", "no futility", f"z boundary at look {look}", boundary)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        # getDesignGroupSequential(kMax=5, alpha=0.05, sided=2, typeOfDesign="asOF")$criticalValues
        (("obrien_fleming", list_equal_fractions(5), 0.05, 2), [4.8768849, 3.3570119, 2.6802801, 2.2898168, 2.031032]),
        # getDesignGroupSequential(informationRates=c(.2,.45,.9,1), alpha=0.05, sided=2, typeOfDesign="asP")
        (("pocock", (0.2, 0.45, 0.9, 1.0), 0.05, 2), [2.4379767, 2.3765098, 2.2479681, 2.3862492]),
        # getDesignGroupSequential(informationRates=c(.1,.5,.55,1), alpha=0.01, typeOfDesign="asKD", gammaA=2)
        ((2.0, (0.1, 0.5, 0.55, 1.0), 0.01, 1), [3.7190165, 2.8185287, 2.9072538, 2.4024953]),
        # getDesignGroupSequential(kMax=10, alpha=0.1, typeOfDesign="asP")$criticalValues[8:10]
        (("pocock", list_equal_fractions(10), 0.1, 1), [1.8299111, 1.807912, 1.7884034]),
    ],
)
def test_boundaries_match_rpact(arguments, expected):
    assert compute_boundaries(*arguments)[-len(expected) :] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_boundaries_spend_alpha_by_the_multivariate_normal_distribution(seed):
    rng = np.random.default_rng(seed)
    fractions = (*np.sort(rng.choice(np.arange(1, 50), 2, replace=False)) / 50, 1.0)
    spending = ["obrien_fleming", "pocock", 0.5][seed % 3]
    alpha, sides = rng.uniform(0.005, 0.4), 1 + seed % 2
    boundaries = np.array(compute_boundaries(spending, fractions, alpha, sides))
    correlations = np.sqrt(np.minimum.outer(fractions, fractions) / np.maximum.outer(fractions, fractions))
    for count in (2, 3):
        upper = np.minimum(boundaries[:count], 20)
        lower = -upper if sides == 2 else np.full(count, -20.0)
        normal = stats.multivariate_normal(cov=correlations[:count, :count], abseps=1e-6, seed=1)
        expected = sides * compute_spent_alpha(spending, alpha / sides, fractions)[count - 1]
        assert 1 - normal.cdf(upper, lower_limit=lower) == pytest.approx(expected, abs=2e-5)


def test_look_that_spends_no_alpha_has_no_boundary():
    assert compute_boundaries("obrien_fleming", (0.01, 1.0), 0.025, 1) == pytest.approx((math.inf, 1.959964))


@pytest.mark.parametrize(
    ("look_count", "z", "expected"),
    [
        # d <- getDesignGroupSequential(kMax=3, alpha=0.025, typeOfDesign="asOF")
        # getFinalConfidenceInterval(d, getDataset(n=rep(40, k), means=m, stDevs=rep(1, k)), normalApproximation=TRUE)
        # for m = c(.2, .75), c(.1, .3, .35) and c(0, -.2, .1): finalConfidenceIntervalGeneral, medianUnbiasedGeneral
        (2, 4.11891936, [0.22582722, 0.67587666, 0.45405557]),
        (3, 2.74554307, [0.04747436, 0.42163665, 0.23802856]),
        (3, -0.365353109, [-0.212271584, 0.145567371, -0.033352049]),
    ],
)
def test_stagewise_limits_and_estimate_match_rpact(look_count, z, expected):
    rule = StoppingRule(THIRDS, (-math.inf,) * 3, compute_boundaries("obrien_fleming", THIRDS, 0.025, 1))
    offsets = [compute_stagewise_offsets(rule, look_count - 1, np.array([z]), p)[0] for p in (0.025, 0.975, 0.5)]
    assert (z + np.array(offsets)) / math.sqrt(40 * look_count) == pytest.approx(expected, abs=5e-5)
