"""Drawing blocks of replicates."""

import numpy as np
import pytest

from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.study import Study


@pytest.mark.parametrize("units", ["raw", "percent"])
def test_later_draw_leaves_the_prior_truths_of_an_earlier_block_unchanged(units):
    study = Study.read(
        {"design": "one_sample", "parameters": {"units": units}, "priors": {"mean": "uniform(300, 500)"}}
    )
    simulator = CellSimulator(study.spec, study.cells[0])
    scale = simulator.get_scale("raw").latent
    blocks = [simulator.draw_block(0, 6), simulator.draw_block(6, 4)]
    actual = np.concatenate([block.resolve_target(scale, "mean").truth.value for block in blocks])
    expected = [arrays["mean"] for arrays in simulator.draw(0, 10).replicates]
    assert len(set(expected)) == 10
    np.testing.assert_allclose(actual, expected, rtol=1e-12)
