import numpy as np
import pytest
from scipy import stats
from support import draw_samples, get_row, run, run_with_samples

import mcstudy


@pytest.mark.parametrize("alternative", ["two-sided", "less"])
@pytest.mark.parametrize("rounding", [0, 40])
def test_rho_and_p_value_match_scipy(rounding, alternative):
    pairs = run_with_samples("correlation", "spearman", "rho", {"rounding": rounding}, 8, alternative=alternative)
    for sample, actual in pairs:
        rho, p_value = stats.spearmanr(sample["x"], sample["y"], alternative=alternative)
        half_width = stats.norm.ppf(0.95) * np.sqrt((1 + rho**2 / 2) / 27)
        limits = np.tanh(np.arctanh(rho) + np.array([-half_width, half_width]))
        assert [actual.estimate, actual.p_value, actual.lower, actual.upper] == pytest.approx([rho, p_value, *limits])


def test_shifted_null_is_rejected_exactly_outside_the_interval():
    pairs = run_with_samples("correlation", "spearman", "rho", {}, 60, null_values={"rho": 0.5})
    assert [actual.p_value < 0.1 for _, actual in pairs] == [
        not actual.lower < 0.5 < actual.upper for _, actual in pairs
    ]


@pytest.mark.parametrize("parameters", [{}, {"distribution": "exponential"}, {"rounding": 60}, {"controls": 2}])
def test_true_rho_matches_a_large_sample(parameters):
    parameters = parameters | {"r": 0.6}
    (sample,) = draw_samples("correlation", parameters | {"n": 100_000}, 1)
    truth = get_row(run("correlation", ["spearman"], parameters, replicates=10)).truth
    assert truth == pytest.approx(stats.spearmanr(sample["x"], sample["y"]).statistic, abs=4 * 0.8 / 100_000**0.5)


def test_rank_scale_ranks_each_variable_alone():
    study = {"design": "correlation", "methods": ["fisher_z"], "scales": ["rank"]}
    table = mcstudy.sample(study)
    expected = stats.spearmanr(table.x, table.y).pvalue
    assert get_row(mcstudy.analyse(study, table.assign(y=table.y / 100 + 396))).p_value == pytest.approx(expected)
    estimates = run("correlation", ["fisher_z"], scales=["rank"], replicates=1, keep="estimates").estimates
    assert get_row(estimates).p_value == pytest.approx(expected)
