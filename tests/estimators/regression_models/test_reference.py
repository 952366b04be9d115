"""Regression fits against R on the same samples. regression_models/cases.py has the samples and the R calls."""

import json

import numpy as np
import pytest
from estimators.regression_models.cases import (
    CASES,
    REFERENCE_PATH,
    REPLICATE_COUNT,
    build_data,
    draw_variables,
    fit_case,
)

from mcstudy.estimators.regression_models import compute_likelihood_ratio

REFERENCE = json.loads(REFERENCE_PATH.read_text())
DEVIANCE_TOLERANCE = 1e-5


def summarize_tests(fit):
    identity = np.eye(len(fit.coefficients))
    contrasts = [fit.estimate_contrast(weights) for weights in identity]
    joint = fit.test_joint(identity[-2:])
    return {
        "se": [contrast.se for contrast in contrasts],
        "df": [contrast.df for contrast in contrasts],
        "joint": [joint.statistic, joint.denominator_df],
    }


def summarize_fit(case):
    variables = draw_variables(case)
    fit = fit_case(case, variables)
    assert not np.any(list(fit.failed.values()))
    summary = summarize_tests(fit) | {
        "estimate": fit.coefficients,
        "deviance": fit.deviance,
        "theta": fit.theta,
        "thresholds": fit.thresholds,
        "correlation": fit.working_correlation,
        "singular": fit.singular,
        "covariances": [row for matrix in fit.random_covariances for row in matrix.reshape(-1, REPLICATE_COUNT)],
    }
    if case.family == "gaussian" and case.terms:
        adjusted = summarize_tests(fit_case(case, variables, inference="kenward_roger"))
        summary |= {f"kenward_roger_{name}": values for name, values in adjusted.items()}
    if fit.working_correlation is None:
        full = fit_case(case, variables, inference="likelihood_ratio")
        test = compute_likelihood_ratio(build_data(case, variables), full, np.eye(len(fit.coefficients))[-2:])
        summary |= {"ml_deviance": full.deviance, "null_deviance": full.deviance + test.chi_square}
    return summary


@pytest.mark.parametrize("name", CASES)
def test_fit_equals_r_on_the_same_samples(name):
    assert REFERENCE[name]["r_call"] == CASES[name].r_call
    summary = summarize_fit(CASES[name])
    equal_count = 0
    for replicate, expected in enumerate(REFERENCE[name]["replicates"]):
        actual = {key: np.array(summary[key], float)[..., replicate] for key in expected}
        gaps = np.array([actual[key] - expected[key] for key in expected if key.endswith("deviance")])
        assert (gaps < DEVIANCE_TOLERANCE).all()
        if (gaps < -DEVIANCE_TOLERANCE).any():  # lme4 can stop where the first variance of a term is 0
            continue
        equal_count += 1
        if "thresholds" in actual:
            actual["thresholds"] = actual["thresholds"][~np.isnan(actual["thresholds"])]
        for key, values in expected.items():
            np.testing.assert_allclose(actual[key], values, rtol=1e-4, atol=1e-5, err_msg=f"{key} in {replicate}")
    assert equal_count >= 3


def test_reference_includes_singular_fits_and_empty_categories():
    replicates = [replicate for case in REFERENCE.values() for replicate in case["replicates"]]
    assert sum(replicate.get("singular", False) for replicate in replicates) >= 10
    assert np.isnan(fit_case(CASES["sparse_ordinal"], draw_variables(CASES["sparse_ordinal"])).thresholds).any()
