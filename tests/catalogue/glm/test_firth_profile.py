import numpy as np
import pytest
from scipy import optimize, special, stats
from support import get_row, run, run_with_samples

import mcstudy


def compute_profile_statistic(design_matrix, y, index, value):
    """Return twice the fall of the penalised log likelihood when coefficient `index` is fixed at `value`."""

    def compute_loss(beta):
        eta = design_matrix @ beta
        information = design_matrix.T * special.expit(eta) * special.expit(-eta) @ design_matrix
        return np.logaddexp(0, eta).sum() - y @ eta - np.linalg.slogdet(information)[1] / 2

    full = optimize.minimize(compute_loss, np.zeros(design_matrix.shape[1]), tol=1e-9)
    fixed = optimize.minimize(lambda rest: compute_loss(np.insert(rest, index, value)), np.delete(full.x, index))
    return 2 * (fixed.fun - full.fun), full.x[index]


def test_analyse_uses_profile_limits_under_separation():
    table = {"group": [1] * 20 + [2] * 20, "y": [0] * 34 + [1] * 6}
    analysis = mcstudy.analyse({"design": "binary_outcome", "levels": 0.95}, table)
    actual = get_row(analysis, method="firth_profile", estimand="log_odds_ratio")
    assert "firth" not in set(analysis.method)
    # logistf(y ~ group): exp(coef), exp(confint) and prob
    assert np.exp([actual.estimate, actual.lower, actual.upper]) == pytest.approx([18.379, 1.9173, 2468.2], rel=1e-3)
    assert actual.p_value == pytest.approx(0.0076, abs=5e-5)


@pytest.mark.parametrize(
    ("estimand", "index", "covariate_odds_ratio"),
    [("log_odds_ratio", 1, 1), ("log_odds_ratio", 1, 4), ("covariate_slope", 2, 4)],
)
def test_limits_and_shifted_one_sided_test_match_direct_optimisation(estimand, index, covariate_odds_ratio):
    parameters = {"n": 14, "n2": 9, "odds_ratio": 4, "covariate_odds_ratio": covariate_odds_ratio}
    settings = {"null_values": {estimand: 0.4}, "alternative": "greater"}
    for sample, actual in run_with_samples("binary_outcome", "firth_profile", estimand, parameters, 6, **settings):
        y = np.r_[sample["y1"], sample["y2"]]
        covariates = [np.r_[sample["x1"], sample["x2"]]] if "x1" in sample else []
        design_matrix = np.column_stack([np.ones(23), np.arange(23) >= 14, *covariates])
        for limit in (actual.lower, actual.upper):
            statistic, _ = compute_profile_statistic(design_matrix, y, index, limit)
            assert statistic == pytest.approx(stats.chi2.ppf(0.9, 1), abs=1e-5)
        statistic, estimate = compute_profile_statistic(design_matrix, y, index, 0.4)
        assert actual.lower < actual.estimate == pytest.approx(estimate, abs=1e-4)
        assert actual.p_value == pytest.approx(stats.norm.sf(np.sign(estimate - 0.4) * statistic**0.5), abs=1e-5)


@pytest.mark.parametrize("covariate_odds_ratio", [1, 20])
def test_no_replicate_fails_in_small_samples(covariate_odds_ratio):
    parameters = {"n": 8, "odds_ratio": 9, "covariate_odds_ratio": covariate_odds_ratio}
    results = run("binary_outcome", ["firth_profile"], parameters, replicates=3000, estimands=["log_odds_ratio"])
    assert get_row(results).failed == 0
