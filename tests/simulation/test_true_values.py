"""True values of users' estimands and designs, and their cache."""

import math

import numpy as np
import pytest
from scipy import stats
from support import get_row, run
from user_code_examples import exponential_groups, normal_batch

import mcstudy
from mcstudy import Estimate, InputError
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.truth_cache import TruthCache
from mcstudy.study.study import Study


def test_user_estimand_gets_its_truth_from_a_pooled_sample():
    @mcstudy.estimand(null=0, kind="effect")
    def median_difference(y1, y2):
        return np.median(y2) - np.median(y1)

    @mcstudy.method(batch=True)
    def compare_medians(y1, y2):
        return {"median_difference": Estimate(np.median(y2, axis=0) - np.median(y1, axis=0), se=20)}

    summary = run(
        "two_groups", [compare_medians], {"distribution": "exponential"}, grid={"sd2": [50, 100]}, replicates=200
    ).summary
    assert (summary.truth_mcse > 0).all()
    assert (np.abs(summary.truth - [0, 50 * (math.log(2) - 1)]) < 4.5 * summary.truth_mcse).all()
    assert summary.null_true.tolist() == [True, False]
    assert (summary.bias_mcse > summary.empirical_se / math.sqrt(200)).all()


def test_built_in_estimand_has_a_truth_in_a_design_that_states_none():
    def draw_without_truth(rng, n=500):
        return {"y1": rng.normal(size=n), "y2": rng.normal(1, 1, size=n)}

    summary_row = get_row(run(draw_without_truth, ["cohen"], replicates=100))
    assert abs(summary_row.truth - 1) < 4.5 * summary_row.truth_mcse


def test_unknown_truth_argument_is_rejected_with_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'effect'"):
        run(mcstudy.design(exponential_groups.function, truth=lambda efect: {"difference": efect}), ["welch"])


def test_cached_truth_is_reused_by_its_cell_and_by_no_other():
    calls = []

    @mcstudy.estimand
    def upper_quartile(y):
        calls.append(len(y))
        return np.quantile(y, 0.75)

    method = mcstudy.method(lambda y: Estimate(y.max()), estimands=[upper_quartile])
    study = Study.read({"design": normal_batch, "methods": [method], "grid": {"mean": [0, 10]}})

    def resolve_truth(cell, cache):
        simulator = CellSimulator(study.spec, cell, truth_cache=cache)
        truth = simulator.draw_block(0, 1).resolve_target(simulator.get_scale("raw"), "upper_quartile").truth
        assert abs(truth.value - cell.values["mean"] - stats.norm.ppf(0.75)) < 4.5 * truth.mcse
        return truth, simulator.get_simulated_truths()

    expected, exported = resolve_truth(study.cells[0], TruthCache())
    call_count = len(calls)
    other_process_cache = TruthCache()
    other_process_cache.update(exported)
    assert resolve_truth(study.cells[0], other_process_cache)[0] == expected
    assert len(calls) == call_count + 1  # the first batch shows that the definition behaves as it did
    resolve_truth(study.cells[1], other_process_cache)
    assert len(calls) == 2 * call_count + 1
