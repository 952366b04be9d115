"""The stopping table and the boundaries plot of sequential methods."""

import numpy as np
import pytest
from support import get_row, run

from mcstudy.errors import InputError
from mcstudy.reporting.html.page import render_report_page


@pytest.fixture(scope="module")
def results():
    method = {"name": "sequential", "method": "welch", "futility": [0, 0.5], "label": "<looks>"}
    settings = {"alternative": "less", "alpha": 0.025, "replicates": 500, "grid": {"difference": [0, -30]}}
    return run("two_groups", ["student", method], {"n": 30}, **settings)


def test_printed_table_has_the_mean_sample_size_and_stopping_probabilities(results):
    values = results.extras.query("difference == -30").set_index("extra").value
    line = next(line for line in str(results).partition("Stopping")[2].splitlines() if "-30" in line)
    rates = [f"{100 * values[f'stopped_{name}']:.1f}" for name in ("at_1", "at_2", "at_3", "for_futility")]
    assert line.split()[:3] == ["-30", "<looks>", f"{values['sample_size']:.1f}"]
    assert line.split()[-4:] == rates


def test_report_has_the_table_and_the_plot(results):
    page = render_report_page(results)
    section = page.partition('<section id="stopping">')[2].partition("</section>")[0]
    assert f"{get_row(results.extras, difference=0, extra='sample_size').value:.1f}" in section
    assert "&lt;looks&gt;" in section
    assert "Boundaries and stopping probabilities" in page


def test_plot_has_the_signed_boundaries_and_the_probabilities(results):
    (ax,) = results.plot("boundaries", difference=0).axes
    efficacy, futility = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose(efficacy, [-3.710303, -2.511427, -1.993047], atol=1e-5)
    np.testing.assert_allclose(futility, [0, -0.5])
    expected = [get_row(results.extras, difference=0, extra=f"stopped_at_{number}").value for number in (1, 2, 3)]
    assert [bar.get_height() for bar in ax.patches] == expected


def test_number_of_looks_may_be_a_grid_axis():
    method = {"name": "sequential", "method": "welch", "looks": "K"}
    results = run("two_groups", [method], grid={"K": [2, 10]}, replicates=50)
    assert [len(ax.patches) for ax in results.plot("boundaries").axes] == [2, 10]
    assert "looks %" in str(results)


def test_plot_requires_a_sequential_method():
    with pytest.raises(InputError, match="sequential"):
        run("two_groups", ["welch"], replicates=10).plot("boundaries")
