import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT, assert_reference, get_row, run

import mcstudy

RSIMSUM = ROOT.parent / "shared" / "reference" / "rsimsum"
# rsimsum's name: our column, its factor, and whether its MCSE is free of normal theory and so the same as ours.
MEASURES = {
    "bias": ("bias", 1, True),
    "rbias": ("relative_bias", 1, True),
    "empse": ("empirical_se", 1, False),
    "modelse": ("model_se", 1, True),
    "relerror": ("model_se_error", 100, False),
    "cover": ("coverage", 1, True),
    "becover": ("bias_eliminated_coverage", 1, True),
    "power": ("rejection", 1, True),
    "relprec": ("relative_precision", 100, False),
}


@pytest.mark.skipif(not RSIMSUM.exists(), reason="rsimsum's data are not part of this project")
@pytest.mark.parametrize(
    ("name", "estimate", "truth", "method", "by", "reference"),
    [("MIsim", "b", 0.5, "method", [], "CC"), ("relhaz", "theta", -0.5, "model", ["n", "baseline"], "Cox")],
)
def test_measures_match_rsimsum(name, estimate, truth, method, by, reference):
    keys = {"method": method, "by": by, "reference": reference, "replicate": "dataset", "level": 0.95}
    results = mcstudy.summarise(RSIMSUM / f"{name}.csv", estimate, "se", truth, **keys)
    for expected in pd.read_csv(RSIMSUM / f"{name}_summary.csv").to_dict("records"):
        if expected["stat"] == "relprec" and expected[method] == reference:
            continue
        table = results.comparisons if expected["stat"] == "relprec" else results.summary
        actual = get_row(table, method=expected[method], **{key: expected[key] for key in by})
        if expected["stat"] == "nsim":
            assert actual.replicates == expected["est"]
        elif expected["stat"] == "mse":
            assert [actual.rmse**2, 2 * actual.rmse * actual.rmse_mcse] == pytest.approx(
                [expected["est"], expected["mcse"]]
            )
        else:
            column, factor, same_mcse = MEASURES[expected["stat"]]
            assert factor * actual[column] == pytest.approx(expected["est"], rel=1e-9), expected
            assert not same_mcse or actual[f"{column}_mcse"] == pytest.approx(abs(expected["mcse"]), rel=1e-9), expected


def test_mcses_that_do_not_assume_normal_estimates():
    summary_row = get_row(mcstudy.summarise({"b": [0.42, 0.55, 0.61, 0.38, 0.50, 0.95, 0.47, 0.53]}, "b", truth=0.5))
    assert_reference("perf_empse_mcse", summary_row.empirical_se_mcse)
    assert_reference("perf_rmse_mcse", summary_row.rmse_mcse)


def test_stored_estimates_reproduce_the_tables_of_their_study():
    grid = {"n2": [4, 12], "difference": [0, 30]}
    ran = run("two_groups", ["welch", "student"], {"sd2": 90}, grid=grid, replicates=300, keep="estimates")
    kept = ran.estimates.sample(frac=1, random_state=1)
    keys = {"lower": "lower", "upper": "upper", "p": "p_value", "method": "method", "replicate": "replicate"}
    again = mcstudy.summarise(kept, "estimate", "se", "difference", by=list(grid), reference="welch", level=90, **keys)
    for name, first in (("summary", "failure_rate"), ("comparisons", "bias"), ("p_values", "threshold")):
        actual, expected = (
            getattr(value, name).sort_values([*grid, "method"], kind="stable") for value in (again, ran)
        )
        expected = expected.loc[:, first:].reset_index(drop=True)
        pd.testing.assert_frame_equal(actual[expected.columns].reset_index(drop=True), expected, rtol=1e-8)


def test_df_gives_t_limits_and_a_truth_may_change_by_replicate():
    rng = np.random.default_rng(1)
    truth = rng.normal(size=400)
    errors = rng.standard_t(4, 400) + 0.5
    table = {"b": truth + errors, "se": np.ones(400), "df": np.full(400, 4), "true": truth}
    results = mcstudy.summarise(table, "b", "se", "true", df="df", level=[0.8, 0.95])
    for level in (0.8, 0.95):
        summary_row, reach = get_row(results, level=level), stats.t.ppf((1 + level) / 2, 4)
        assert summary_row.bias == pytest.approx(errors.mean())
        assert summary_row.coverage == pytest.approx(np.mean(abs(errors) <= reach))
        assert summary_row.bias_eliminated_coverage == pytest.approx(np.mean(abs(errors - errors.mean()) <= reach))


GAPS = """n,Method,rep,b,se
10,full,1,1.0,0.5
10,full,2,NA,0.5
10,full,3,3.0,0.5
10,full,4,2.0,
10,[red]=1+1,3,2.5,
10,[red]=1+1,2,2.0,
20,full,1,,
"""


def test_missing_values_fail_and_missing_combinations_have_no_row(command, tmp_path):
    (tmp_path / "gaps.csv").write_text(GAPS)
    options = "--estimate b --se se --truth 2 --method method --by n --replicate rep --out results"
    status, output, _ = command("summarise", "gaps.csv", *options.split())
    assert status == 0
    assert "[red]=1+1" in output
    results = mcstudy.load("results")
    assert results.summary[["n", "replicates", "failed"]].to_numpy().tolist() == [[10, 4, 2], [10, 2, 0], [20, 1, 1]]
    assert results.summary.bias[:2].tolist() == [0, 0.25]
    assert results.failures.first_replicate.tolist() == [2, 4, 1]
    assert get_row(results.comparisons)[["replicates", "bias"]].tolist() == [1, -0.5]
    assert results.estimates.replicate.tolist() == [1, 2, 3, 4, 2, 3, 1]
    assert mcstudy.status("results").complete


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--estimate beta", "Unknown column 'beta'"),
        ("--estimate b --truth true", "Unknown column 'true'"),
        ("--estimate b --truth se --method method", "row 5: the truth is missing"),
        ("--estimate b --lower se --upper b", "the one confidence level"),
        ("--se se", "Name the column of estimates"),
        ("--estimate b --method method --replicate rep", "row 8, column rep: '1' repeats row 2"),
        ("--estimate b --method method --reference ful", "Did you mean 'full'"),
        ("--estimate b --method method --reference full", "needs --replicate"),
    ],
)
def test_invalid_input_is_rejected_before_the_directory_is_created(command, tmp_path, options, message):
    (tmp_path / "gaps.csv").write_text(GAPS)
    status, _, error_output = command("summarise", "gaps.csv", "--out", "results", *options.split())
    assert (status, message in error_output) == (2, True), error_output
    assert not (tmp_path / "results").exists()
