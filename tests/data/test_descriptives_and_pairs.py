import numpy as np
import pandas as pd
import pytest
from support import get_row

import mcstudy


@pytest.mark.parametrize(
    ("design", "factors"), [("two_groups", ["group"]), ("k_groups", ["group"]), ("factorial", ["a", "b"])]
)
def test_descriptives_match_pandas(design, factors):
    subjects = mcstudy.sample({"design": design})
    actual = pd.DataFrame(mcstudy.analyse({"design": design}, subjects).attrs["descriptives"])
    expected = subjects.groupby(factors).y.agg(["count", "mean", "std"])
    np.testing.assert_allclose(actual[["n", "mean", "sd"]], expected)


def test_command_prints_descriptives_and_definitions(command):
    pd.DataFrame({"group": list("aaabbb"), "y": [1, 2, 3, 5, 9, 13]}).to_csv("a.csv", index=False)
    output = " ".join(command("analyse", "two_groups", "a.csv")[1].split())
    for text in ("y in b: n 3, mean 9.00, SD 4.00.", "square root of the mean variance", "pooled_d: Cohen's d on"):
        assert text in output


@pytest.mark.parametrize("scale", ["raw", "log"])
def test_every_complete_pair_of_trials_is_used(scale):
    table = mcstudy.sample({"design": "reliability", "parameters": {"trials": 4, "n": 14}})
    table.iloc[[1, 2, 5], 3] = table.iloc[7, 1] = table.iloc[9, 0] = np.nan
    analysis = mcstudy.analyse({"design": "reliability", "scales": [scale]}, table).query("against == 'own'")
    y = table if scale == "raw" else 100 * np.log(table)
    changes = y.diff(axis=1).iloc[:, 1:]
    for number, (_, change) in enumerate(changes.items(), 1):
        actual = get_row(analysis, estimand=f"change_{number}")
        assert [actual.estimate, actual.df] == pytest.approx([change.mean(), change.count() - 1])
        assert get_row(analysis, estimand=f"typical_error_{number}").estimate == pytest.approx(change.std() / 2**0.5)
    pooled = np.sqrt(np.average(changes.var(), weights=changes.count() - 1) / 2)
    assert get_row(analysis, method="consecutive_pairs", estimand="typical_error").estimate == pytest.approx(pooled)
    assert get_row(analysis, estimand="retest_r").estimate == pytest.approx(y.y_3.corr(y.y_4))
    complete = mcstudy.analyse({"design": "reliability", "scales": [scale]}, table.dropna())
    assert get_row(analysis, estimand="icc").lower == pytest.approx(
        get_row(complete, estimand="icc", against="own").lower
    )


def test_subject_with_no_consecutive_pair_leaves_the_typical_error_interval_unchanged():
    table = mcstudy.sample({"design": "reliability", "parameters": {"trials": 4, "n": 8}})
    extended = pd.concat([table, pd.DataFrame({"y_1": [380.0], "y_3": [410.0]})])
    study = {"design": "reliability", "methods": ["consecutive_pairs"]}
    pd.testing.assert_frame_equal(mcstudy.analyse(study, extended), mcstudy.analyse(study, table))
