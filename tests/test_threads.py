"""Studies that run in concurrent threads give the results that they give alone, and leave no global state changed."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_same, run

import mcstudy
from mcstudy.study.study import Study
from mcstudy.warning_capture import capture_warnings

CODE = """
import mcstudy
from neighbour import SHIFT

@mcstudy.estimand
def centre(y):
    return y.mean()

def shifted(y):
    return {"centre": mcstudy.Estimate(y.mean() + SHIFT)}
"""


@pytest.fixture(autouse=True)
def switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def map_in_threads(function, values):
    with ThreadPoolExecutor(len(values)) as executor:
        return list(executor.map(function, values))


def test_expressions_use_the_values_of_their_own_thread():
    def build_cells(offset):
        grid = {"sd": range(offset, offset + 1200)}
        return Study.read({"design": "two_groups", "parameters": {"sd2": "sd + 0 * sd"}, "grid": grid}).cells

    for cells in map_in_threads(build_cells, [1, 10_000, 20_000, 30_000]):
        assert [cell.values["sd2"] for cell in cells] == [cell.values["sd"] for cell in cells]


def estimate_with_warnings(y, threshold=0.0):
    if y[0] > threshold:
        warnings.warn(f"above {threshold}", stacklevel=1)
    return {"mean": mcstudy.Estimate(y.mean(), se=1.0)}


def test_concurrent_runs_count_their_own_warnings_and_restore_the_filters():
    def run_study(threshold):
        methods = ["t", {"name": estimate_with_warnings, "threshold": threshold}]
        return run("one_sample", methods, grid={"n": [5, 6, 7]}, replicates=300)

    thresholds = [350, 400, 450, 1e9]
    expected = list(map(run_study, thresholds))
    original_state = list(warnings.filters), warnings.showwarning
    actual = map_in_threads(run_study, thresholds)
    assert (warnings.filters, warnings.showwarning) == original_state
    for results, expected_results in zip(actual, expected, strict=True):
        assert_same(results, expected_results)


def test_capture_leaves_the_warnings_of_other_threads_to_their_filters():
    def warn_twice():
        warnings.warn("shown", UserWarning, stacklevel=1)
        warnings.warn("ignored", FutureWarning, stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as displayed:
        warnings.simplefilter("ignore", FutureWarning)
        with capture_warnings() as captured:
            thread = threading.Thread(target=warn_twice)
            thread.start()
            thread.join()
            warn_twice()
    assert [str(warning.message) for warning in displayed] == ["shown"]
    assert [str(warning.message) for warning in captured] == ["shown", "ignored"]


def test_concurrent_studies_import_their_own_module_of_one_name(tmp_path):
    paths = []
    for shift in (0, 100):
        directory = tmp_path / str(shift)
        directory.mkdir()
        (directory / "code.py").write_text(CODE)
        (directory / "neighbour.py").write_text(f"import time\ntime.sleep(0.05)\nSHIFT = {shift}")
        paths.append(directory / "study.toml")
        paths[-1].write_text('design = "one_sample"\nmethods = ["code.py:shifted"]\nreplicates = 20')
    biases = map_in_threads(lambda path: mcstudy.run(path, jobs=1).summary.bias[0], [*paths, paths[0]])
    assert [bias - biases[0] for bias in biases] == pytest.approx([0, 100, 0])
