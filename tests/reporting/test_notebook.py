"""Run a notebook in a real kernel, and check what its user would see."""

import re
import sys

import nbformat
import pytest
from nbclient import NotebookClient

CELLS = {
    "run": """
import mcstudy
results = mcstudy.run({"design": "two_groups", "methods": ["welch"], "replicates": 2000, "grid": {"n": [5, 10]}})
results
""",
    "own_code": """
def midpoint(y1, y2):
    return mcstudy.Estimate(y2.mean() - y1.mean(), se=15.0)

mcstudy.run({"design": "two_groups", "methods": [midpoint], "estimands": "difference", "replicates": 200})
""",
    "plot": "results.plot()",
    "table": "results.make_table('coverage')",
    "plan": """
study = {"design": "two_groups", "methods": ["student"], "parameters": {"difference": 80}, "replicates": 4000}
mcstudy.plan(study | {"plan": {"at_least": 0.8}})
""",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("notebook")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(directory))
        client = NotebookClient(
            notebook, timeout=300, kernel_name="python3", resources={"metadata": {"path": directory}}
        )
        client.km = client.create_kernel_manager()
        client.km.kernel_spec.argv[0] = sys.executable
        client.execute(cleanup_kc=True)
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def test_nothing_is_printed_or_warned(outputs):
    assert [output.text for cell in outputs.values() for output in cell if output.output_type == "stream"] == []


@pytest.mark.parametrize("name", ["run", "own_code"])
def test_run_shows_one_completed_bar_and_then_a_table(outputs, name):
    bar, result = outputs[name]
    assert re.fullmatch(r"Simulating █+ 100%", bar.data["text/plain"])
    assert "<table" in result.data["text/html"]
    assert "coverage %" in result.data["text/html"]


def test_plot_table_and_plan_are_displayed_once(outputs):
    (plot,) = outputs["plot"]
    (table,) = outputs["table"]
    status, plan = outputs["plan"]
    assert "image/png" in plot.data
    assert re.search(r"<td>\d\d\.\d \(0\.\d\)</td>", table.data["text/html"])
    assert re.search(r"\bn\b", status.data["text/plain"])
    assert "n for power of at least 80" in plan.data["text/html"]
