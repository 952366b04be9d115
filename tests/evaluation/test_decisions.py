"""`Estimate(rejected=...)` is scored like a test, but has no p values."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import get_row, run

import mcstudy
from mcstudy import Estimate
from mcstudy.errors import InputError
from mcstudy.reporting.gallery import recommend_plots

CRITICAL_VALUE = stats.t.ppf(0.975, 38)


def decide(y1, y2):
    difference = y2.mean() - y1.mean()
    se = math.sqrt((y1.var(ddof=1) + y2.var(ddof=1)) / 20)
    return {"difference": Estimate(difference, rejected=abs(difference) > CRITICAL_VALUE * se)}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_decision_has_the_rejection_rate_of_the_equivalent_test_and_no_p_values(is_compiled):
    methods = ["student", mcstudy.method(decide, compile=is_compiled)]
    results = run("two_groups", methods, replicates=600, keep="estimates")
    assert get_row(results, method="decide").rejection == get_row(results, method="student").rejection > 0
    assert get_row(results.comparisons, method="decide").rejection == 0
    assert set(results.p_values.method) == {"student"}
    assert results.estimates.query("method == 'decide'").p_value.isna().all()


def test_p_value_plot_omits_decisions():
    results = run("two_groups", [decide], replicates=50)
    assert "p_values" not in [recommendation[0] for recommendation in recommend_plots(results)]
    with pytest.raises(InputError, match="only decisions"):
        results.plot("p_values")


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"alternative": "less"}, "no `alternative`"), ({"null_values": {"difference": 5}}, "no `null_value`")],
)
def test_decision_is_refused_for_a_hypothesis_that_the_method_does_not_receive(settings, message):
    with pytest.raises(InputError, match=message):
        run("two_groups", [decide], replicates=10, **settings)


def test_decision_with_a_p_value_is_refused():
    with pytest.raises(InputError, match="both p= and rejected="):
        run("two_groups", [lambda y1: {"difference": Estimate(p=0.5, rejected=False)}], replicates=10)


def test_non_boolean_decision_fails_its_replicate():
    def decide_sometimes(y1):
        return {"difference": Estimate(rejected=0.5 if y1[0] > 400 else True)}

    results = run("two_groups", [decide_sometimes], replicates=100)
    assert get_row(results).rejection == 1
    assert get_row(results.failures).reason == "rejected is neither true nor false"


def test_analyse_reports_the_decision():
    table = pd.DataFrame({"group": np.repeat([1, 2], 20), "y": np.arange(40.0)})
    (actual,) = mcstudy.analyse({"design": "two_groups", "methods": [decide]}, table).itertuples()
    assert actual.significant
    assert math.isnan(actual.p_value)
    assert actual.null_value == 0


def test_summarise_reads_decisions_as_r_writes_them(tmp_path):
    path = tmp_path / "replicates.csv"
    path.write_text("b,reject\n1,TRUE\n2,FALSE\n3,FALSE\n4,NA\n5,FALSE\n", encoding="utf-8")
    results = mcstudy.summarise(path, "b", truth=0, rejected="reject")
    assert (get_row(results).rejection, get_row(results).failed) == (0.25, 1)
    assert not len(results.p_values)
