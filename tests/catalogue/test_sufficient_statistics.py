"""Designs that draw sufficient statistics first, and their observations only on demand."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import assert_near, draw_samples, get_row, run

import mcstudy
from mcstudy.catalogue import registry
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.kernels.statistics.deferred import DeferredArray
from mcstudy.model.reference import compute_baseline_sds
from mcstudy.model.sample import Sample
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.study import Study

CELLS = [
    ("one_sample", {"n": 101}),
    ("two_groups", {"n": 100, "n2": 73, "sd2": 80, "difference": 5}),
    ("paired", {"n": 100, "change": 3, "error2": 30}),
    ("two_groups_covariate", {"n": 100, "n2": 73, "r2": 0.3, "covariate_mean2": 0.5}),
    ("k_groups", {"n": [100, 80, 90], "means": [400, 410, 420], "covariate_r": 0.5, "covariate_means": [0, 1, 2]}),
    ("factorial", {"n": [[100, 80], [90, 70]], "means": [[400, 410], [420, 400]]}),
    ("multivariate", {"n": 100, "outcomes": 3}),
    ("repeated_measures", {"n": 100, "trials": 4, "structure": "autoregressive"}),
    ("regression", {"n": 100, "slopes": [0.5, 0.2, 0.1], "correlation": 0.3}),
    ("regression", {"n": 100, "error": 1e-5}),
    ("regression", {"n": 400, "slopes": [0.1] * 50}),
    ("correlation", {"n": 100, "controls": 2, "control_r": 0.3}),
    ("combined_studies", {"studies": 50, "heterogeneity": 0.2}),
    ("binary_outcome", {"n": 100, "odds_ratio": 1.5}),
    ("mediation", {"n": 100}),
    ("reliability", {"n": 100, "trials": 3, "change": 2}),
    ("validity", {"n": 100, "practical_error": 10}),
    ("clustered", {"clusters": 4, "size": [40, 50, 61]}),
    ("clustered", {"clusters": 4, "size": [40, 50, 61], "covariate_r": 0.5}),
    ("controlled_trial", {"n": 100, "pre_tests": 2, "post_tests": 2, "responses": 10, "moderator_r": 0.5}),
]
NEEDS_OBSERVATIONS = {"hc3", "firth_profile"}


@pytest.mark.parametrize(("design", "parameters"), CELLS)
def test_methods_match_their_results_on_the_observations_without_computing_them(design, parameters):
    methods = [method.name for method in registry.get_design_methods(registry.get_design(design)) if method.deferred]
    study = Study.read({"design": design, "parameters": parameters, "methods": methods})
    simulator = CellSimulator(study.spec, study.cells[0])
    scale = simulator.get_scale("raw")
    for configured_method in study.spec.configured_methods:
        block, observed_block = simulator.draw_block(3, 9), simulator.draw_block(3, 9)
        observed_block.sample = Sample(9, groups=observed_block.sample.groups)
        with suppress_warnings():
            actual, expected = (ScaledBlock(b, scale).evaluate(configured_method) for b in (block, observed_block))
        is_reduced = block.sample.count_stored_values() < block.sample.values_per_replicate / 4
        assert is_reduced == (configured_method.label not in NEEDS_OBSERVATIONS), configured_method.label
        for name, result in expected.items():
            assert result.valid_mask is None, (configured_method.label, name)
            for field in ("estimate", "se", "df", "p_value"):
                if (values := getattr(result.inference, field)) is not None:
                    actual_values = np.asarray(getattr(actual[name].inference, field))
                    np.testing.assert_allclose(actual_values, np.asarray(values), rtol=1e-6, atol=1e-10, err_msg=name)


def test_adding_methods_that_read_observations_changes_no_other_result():
    @mcstudy.method(batch=True)
    def first_half(y1, y2):
        assert type(y1) is np.ndarray
        return {"difference": mcstudy.Estimate(y2[:10].mean(axis=0) - y1[:10].mean(axis=0))}

    settings = {"replicates": 500, "keep": "estimates"}
    alone = run("two_groups", ["welch"], **settings).estimates
    together = run("two_groups", ["mann_whitney", first_half, "welch"], **settings)
    assert not together.summary.failed.any()
    welch_estimates = together.estimates.query("method == 'welch'").reset_index(drop=True)
    pd.testing.assert_frame_equal(alone, welch_estimates, check_exact=True, check_categorical=False)


def test_exported_sample_has_the_scored_statistics():
    study = {"design": "two_groups", "methods": ["welch"], "parameters": {"n": 300, "sd2": 80}}
    scored = get_row(mcstudy.run(study | {"replicates": 9, "keep": "estimates"}, progress=False).estimates, replicate=7)
    first, second = (values for _, values in mcstudy.sample(study, 7).groupby("group").y)
    expected = stats.ttest_ind(second, first, equal_var=False)
    assert (scored.estimate / scored.se, scored.p_value) == pytest.approx(tuple(expected), rel=1e-10)


def test_inference_is_exact_for_millions_of_subjects():
    results = run("one_sample", ["t", "chi_square"], {"n": 5_000_000}, replicates=100_000)
    for method in ("t", "chi_square"):
        assert_near(get_row(results, method=method), "coverage", 0.9)


def test_priors_reach_the_statistics_and_the_observations():
    study = Study.read({"design": "paired", "priors": {"change": "normal(0, 100)", "error": "uniform(1, 2)"}})
    sample = CellSimulator(study.spec, study.cells[0]).draw(0, 20_000)
    assert isinstance(sample.deferred_groups[0].arrays["post"], DeferredArray)
    arrays = sample.groups[0].arrays
    z = (arrays["post"] - arrays["pre"] - arrays["change"]) / (arrays["error"] * 2**0.5)
    assert stats.kstest(z.ravel(), "norm").pvalue > 1e-5


@pytest.mark.parametrize(
    ("design", "array", "expected"),
    [
        ("one_sample", "y", 364.9052076238535),
        ("paired", "post", 420.75908562604354),
        ("clustered", "y2", 310.7495832267574),
        ("regression", "y", 400.3330241308971),
        ("k_groups", "y", 364.4554905018955),
    ],
)
def test_observations_match_pinned_values(design, array, expected):
    """A change to these values needs a new STREAM_VERSION."""
    assert draw_samples(design, count=2)[1][array][-1] == pytest.approx(expected, rel=1e-13)


@pytest.mark.parametrize(
    ("design", "expected"), [("binary_outcome", 911055), ("repeated_binary", 35122), ("contingency", 528)]
)
def test_discrete_samples_match_pinned_values(design, expected):
    """A change to these values needs a new STREAM_VERSION."""
    values = np.concatenate([array.ravel() for array in draw_samples(design, count=2)[1].values()])
    assert values @ np.arange(len(values)) ** 2 == expected


@pytest.mark.parametrize("distribution", ["gamma(2)", "-contaminated", "-poisson(3)", "weibull(0.1)", "t(1e5)"])
@pytest.mark.parametrize("n", [7, 900])
def test_streamed_moments_equal_those_of_stored_observations(distribution, n):
    settings = {"parameters": {"n": n, "distribution": distribution}, "replicates": 101, "keep": "estimates"}
    streamed = run("one_sample", ["t"], **settings).estimates
    stored = run("one_sample", ["t", "sign"], **settings).estimates.query("method == 't'")
    np.testing.assert_array_equal(streamed[["estimate", "se"]], stored[["estimate", "se"]])


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_baseline_sd_from_statistics_is_that_of_the_observed_subjects(dropout):
    parameters = {"n": 60, "pre_tests": 2, "dropout": dropout}
    study = Study.read({"design": "controlled_trial", "parameters": parameters})
    sample = CellSimulator(study.spec, study.cells[0]).draw(0, 3)
    actual = compute_baseline_sds(study.spec.design, sample)[2]
    arms = [np.ma.compressed(sample.replicates[2][name][:, 0]) for name in ("pre1", "pre2")]
    expected = np.sqrt(sum(arm.var() * len(arm) for arm in arms) / (sum(map(len, arms)) - 2))
    assert actual == pytest.approx(expected, rel=1e-11)
