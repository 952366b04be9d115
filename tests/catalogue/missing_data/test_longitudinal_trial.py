"""The longitudinal trial and its methods, against R's mmrm, statsmodels and theory."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from model_reference import assert_model_reference
from scipy import special, stats
from support import assert_near, draw_samples, get_row, run

import mcstudy
from mcstudy.estimators.unstructured_reml import fit_unstructured_model

STUDY = {"design": "longitudinal_trial"}
VISITS = ["y_1", "y_2", "y_3"]
REFERENCE_TRIAL = {"n": 50, "baseline": False, "mean": 0, "sd": 1, "effect": 0.5}


def build_table(has_gaps):
    """Return 40 subjects with a baseline and three visits, from arithmetic that does not depend on a generator."""
    subject, visit = np.ogrid[:40, :4]
    values = np.cumsum((subject * 37 + visit * 11) ** 3 % 101 / 25, axis=1) + visit * (subject % 2) / 2
    is_missing = (subject * 7 % 11 + 1 < visit) | (has_gaps & (visit > 0) & ((subject + 2 * visit) % 7 == 0))
    table = pd.DataFrame(np.where(is_missing, np.nan, values), columns=["baseline", *VISITS])
    return table.assign(group=subject % 2 + 1)


# m <- mmrm(y ~ 0 + visit + visit:baseline + visit:arm + us(visit | id), d, optimizer = "nlminb")  # mmrm 0.3.18
# df_1d(m, c(rep(0, length(coef(m)) - 1), 1))  # and without visit:baseline
@pytest.mark.parametrize(
    ("has_gaps", "has_baseline", "expected"),
    [
        (False, True, [1.13249166, 0.689311491, 35.8975619]),
        (False, False, [0.731815713, 0.845285624, 34.9827814]),
        (True, True, [1.29224373, 0.717187608, 34.5362823]),
        (True, False, [0.992011164, 0.89333813, 34.8559468]),
    ],
)
def test_mmrm_agrees_with_r(has_gaps, has_baseline, expected):
    table = build_table(has_gaps).drop(columns=[] if has_baseline else "baseline")
    (actual,) = mcstudy.analyse(STUDY, table).itertuples()
    assert [actual.estimate, actual.se, actual.df] == pytest.approx(expected, rel=1e-6)


def test_long_form_with_absent_rows_gives_the_same_analysis():
    table = build_table(has_gaps=True)
    long_table = table.reset_index(names="id").melt(["id", "group"], var_name="visit").dropna()
    data = {"subject": "id", "occasion": "visit", "occasions": ["baseline", *VISITS]}
    actual = mcstudy.analyse(STUDY | {"data": data}, long_table)
    assert actual.estimate[0] == pytest.approx(mcstudy.analyse(STUDY, table).estimate[0])


@pytest.mark.parametrize("visits", [1, 2, 6])
def test_closed_form_equals_iterative_reml_in_every_replicate(visits):
    parameters = {"n": 19, "n2": 23, "visits": visits, "dropout": 0.08, "dropout_slope": 1, "mean": 1e6}
    estimates = run("longitudinal_trial", ["mmrm"], parameters, replicates=5, keep="estimates").estimates
    for sample, actual in zip(draw_samples("longitudinal_trial", parameters, 5), estimates.itertuples(), strict=True):
        y = np.ma.concatenate([sample["y1"], sample["y2"]])
        covariates = np.c_[np.arange(42) >= 19, np.r_[sample["baseline1"], sample["baseline2"]]]
        estimate, se, df = fit_unstructured_model(y.data, ~np.ma.getmaskarray(y), covariates)
        expected = [estimate, se, stats.t.ppf(0.95, df) * se]
        assert [actual.estimate, actual.se, actual.upper - actual.estimate] == pytest.approx(expected, rel=1e-6)


def test_comparators_agree_with_statsmodels():
    table = build_table(has_gaps=True)
    frame = mcstudy.analyse(STUDY | {"methods": ["complete_cases", "locf"]}, table)
    for method, data in {"complete_cases": table, "locf": table.ffill(axis=1)}.items():
        fit = smf.ols("y_3 ~ group + baseline", data).fit()
        actual = get_row(frame, method=method)
        assert [actual.estimate, actual.se, actual.df] == pytest.approx([fit.params.group, fit.bse.group, fit.df_resid])


def test_mmrm_matches_the_reference_values():
    complete = get_row(run("longitudinal_trial", ["mmrm"], REFERENCE_TRIAL, replicates=20_000))
    assert_model_reference("missing", "no dropout", "power", complete.rejection, complete.rejection_mcse)
    incomplete = get_row(run("longitudinal_trial", ["mmrm"], REFERENCE_TRIAL | {"dropout": 0.1}, replicates=20_000))
    assert_model_reference("missing", "10% of those", "SD", incomplete.empirical_se, incomplete.empirical_se_mcse)


@pytest.mark.parametrize("units", ["raw", "percent"])
def test_only_mmrm_and_imputation_are_unbiased_and_cover_under_dropout_at_random(units):
    parameters = {
        "n": 100,
        "sd": 20,
        "effect": 10,
        "dropout": 0.03,
        "dropout2": 0.2,
        "dropout_slope": 1,
        "units": units,
    }
    methods = ["mmrm", "multiple_imputation", "complete_cases", "locf"]
    scales = ["log" if units == "percent" else "raw"]
    summary = run(
        "longitudinal_trial", methods, parameters | {"correlation": 0.8}, replicates=1500, scales=scales
    ).summary
    for method in methods[:2]:
        assert_near(get_row(summary, method=method, against="own"), "bias", 0)
        assert_near(get_row(summary, method=method, against="own"), "coverage", 0.9)
    for method in methods[2:]:
        comparator = get_row(summary, method=method, against="own")
        assert abs(comparator.bias) > 8 * comparator.bias_mcse
        assert comparator.coverage < 0.9 - 4 * comparator.coverage_mcse


@pytest.mark.parametrize("slope_name", ["dropout_slope", "dropout_slope_current"])
def test_dropout_follows_its_logistic_model(slope_name):
    parameters = {"n": 40_000, "visits": 2, "dropout": 0.2, slope_name: 1.5, "correlation": 0}
    (sample,) = draw_samples("longitudinal_trial", parameters, 1)
    is_missing = sample["y1"].mask
    assert (is_missing[:, 1] >= is_missing[:, 0]).all()
    expected = stats.norm.expect(lambda z: special.expit(special.logit(0.2) + 1.5 * z))
    assert stats.binomtest(is_missing[:, 0].sum(), 40_000, expected).pvalue > 1e-4
    z_scores = [
        (values.mean() - 400) / 50 * 200 for values in (sample["baseline1"][~is_missing[:, 0]], sample["y1"][:, 0])
    ]
    assert [z < -10 for z in z_scores] == [slope_name == "dropout_slope", slope_name != "dropout_slope"]


def test_visit_with_too_few_subjects_is_a_failure_with_its_reason():
    parameters = {"n": 6, "visits": 2, "baseline": False, "dropout": 0.6}
    results = run("longitudinal_trial", ["mmrm"], parameters, replicates=4000)
    assert set(results.failures.reason) == {"too few subjects are left at visit 2"}
    counts = np.arange(7)
    is_enough = (np.minimum.outer(counts, counts) >= 1) & (np.add.outer(counts, counts) >= 4)
    probabilities = stats.binom.pmf(counts, 6, 0.4)
    expected = 1 - probabilities @ is_enough @ probabilities
    assert stats.binomtest(int(get_row(results).failed), 4000, expected).pvalue > 1e-4


def test_visits_that_no_subject_shares_are_a_failure_with_its_reason():
    table = build_table(has_gaps=True)
    table.loc[:19, "y_1"] = table.loc[20:, "y_2"] = np.nan
    assert "no subject has both of two visits" in mcstudy.analyse(STUDY, table).failure[0]


def test_mmrm_is_calibrated_with_priors_and_a_shifted_one_sided_null():
    priors = {"dropout": "uniform(0, 0.15)", "dropout_slope": "normal(0, 0.5)", "sd": "uniform(20, 60)"}
    settings = {"priors": priors, "null_values": {"effect": 10}, "alternative": "greater", "replicates": 5000}
    assert_near(get_row(run("longitudinal_trial", ["mmrm"], {"n": 80, "effect": 10}, **settings)), "rejection", 0.05)
