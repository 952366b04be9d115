"""Scoring each distinct sample once gives the tallies of scoring every replicate."""

import numpy as np
import pytest
from scipy import stats
from support import assert_same, run

from mcstudy.kernels.sampling.binary import draw_binary
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.scoring.tallies import TallyAccumulator, Track
from mcstudy.simulation import block
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.check_values import CheckRecorder, compute_checks, find_differing_fields
from mcstudy.study.study import Study

MAGNITUDES = {"smallest_effect": {"risk_difference": 0.1}, "equivalence_margins": {"risk_difference": [-0.4, 0.4]}}


@pytest.mark.parametrize(
    ("design", "parameters", "settings"),
    [
        ("proportion", {"n": 30, "p": 0.1}, {"target_width": 0.2, "null_values": {"p": 0.2}, "alternative": "less"}),
        ("two_proportions", {"n": 9, "n2": 12, "p": 0.15}, MAGNITUDES | {"levels": [0.9, 0.95]}),
        ("contingency", {"n": 6}, {}),
        ("binary_outcome", {"n": 12, "risk": 0.2}, {}),
    ],
)
def test_merged_blocks_give_the_results_of_unmerged_ones(design, parameters, settings, monkeypatch):
    merged_sizes = []

    def record_size(*arguments, merge=block.merge_equal_samples):
        merged = merge(*arguments)
        if merged.frequencies:
            merged_sizes.append(merged.sample.replicate_count)
        return merged

    monkeypatch.setattr(block, "merge_equal_samples", record_size)
    actual = run(design, None, parameters, replicates=40_000, **settings)
    assert 0 < sum(merged_sizes) < 4000
    monkeypatch.setattr(block, "merge_equal_samples", lambda original, *_: original)
    expected = run(design, None, parameters, replicates=40_000, **settings)
    assert_same(actual, expected, ("summary", "p_values", "comparisons", "failures", "extras", "magnitudes"))
    assert design == "proportion" or len(actual.failures)


def test_events_arranged_from_their_count_are_independent():
    y = draw_binary(BatchGenerator(derive_stream_key("events"), 0, 1_000_000), 0.3, 6)
    counts = np.bincount((2 ** np.arange(6) @ y).astype(int))
    event_counts = np.bitwise_count(np.arange(64))
    assert stats.chisquare(counts, 1e6 * 0.3**event_counts * 0.7 ** (6 - event_counts)).pvalue > 1e-5


def test_check_values_of_a_merged_block_are_those_of_its_first_replicates():
    study = Study.read({"design": "proportion", "parameters": {"n": 1}, "methods": ["wald"]})
    simulator = CellSimulator(study.spec, study.cells[0])
    recorder = CheckRecorder(0)
    usage = block.accumulate_block(simulator, 0, 5000, {Track("wald", 0): TallyAccumulator()}, recorder.record_scores)
    assert usage.scored_fraction < 0.01
    assert not find_differing_fields(recorder.get_checks(5000)[0], compute_checks(simulator, [0], 0, 4)[0])
