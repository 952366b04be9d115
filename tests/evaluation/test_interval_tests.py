"""A method that returns only limits rejects where they exclude the null value."""

import pytest
from scipy import stats
from support import assert_near, get_row, run

import mcstudy


@mcstudy.method(batch=True)
def pooled_limits(y1, y2, level):
    interval = stats.ttest_ind(y2, y1).confidence_interval(level)
    return {"difference": mcstudy.Estimate(lower=interval.low, upper=interval.high)}


@pytest.mark.parametrize(
    "settings",
    [
        {"levels": [0.8, 0.95]},
        {"alternative": "greater", "null_values": {"difference": 5}},
        {"alternative": "less", "alpha": 0.025, "levels": 0.95, "null_values": {"difference": 30}},
        {"levels": 0.95, "parameters": {"units": "percent", "sd": 20, "difference": 10}},
    ],
)
def test_rejections_are_those_of_the_matching_t_test(settings):
    settings = {"parameters": {"difference": 20}} | settings
    results = run("two_groups", ["student", pooled_limits], replicates=1000, **settings)
    rates = results.summary.groupby("method", observed=True).rejection.apply(list)
    assert rates["pooled_limits"] == rates["student"]
    assert 0.05 < rates["student"][0] < 0.95
    assert (results.comparisons.rejection == 0).all()
    assert set(results.p_values.method) == {"student"}


def test_size_is_scored_and_another_level_gives_advice():
    assert_near(get_row(run("two_groups", [pooled_limits], replicates=4000, levels=0.95)), "rejection", 0.05)
    results = run("two_groups", [pooled_limits], replicates=100)
    assert results.summary.rejection.isna().all()
    assert "add 0.95 to levels" in " ".join(repr(results).split())


def test_summarise_tests_by_limits():
    stored = run("two_groups", ["student"], {"difference": 20}, replicates=500, levels=0.95, keep="estimates")
    results = mcstudy.summarise(stored.estimates, lower="lower", upper="upper", truth=20, level=0.95)
    assert get_row(results).rejection == get_row(stored).rejection
