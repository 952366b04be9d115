"""Shared test helpers: the reference values, and shortcuts to run a study and to draw its samples."""

import csv
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import mcstudy
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.study import Study

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "mcstudy"]
with (ROOT / "tests" / "reference_values.csv").open(encoding="utf-8") as _file:
    REFERENCE = {record["id"]: record for record in csv.DictReader(_file)}


def assert_reference(name, value, mcse=0.0):
    """Assert that `value` is within 4 combined MCSEs of the reference value `name`, plus 1e-5 of that value.

    A published reference value also allows for the rounding of its last digit.
    """
    record = REFERENCE[name]
    expected = float(record["value"])
    tolerance = 4 * math.hypot(mcse, float(record["mcse"] or 0)) + 1e-5 * abs(expected)
    if record["how"] == "published":
        tolerance += 0.5 * 10.0 ** -len(record["value"].partition(".")[2])
    assert abs(value - expected) <= tolerance, f"{name}: {value} is not {expected} ± {tolerance:.2g}"


def assert_near(result_row, measure, expected):
    """Assert that `measure` in `result_row` is within 4 MCSEs of `expected`."""
    tolerance = 4 * result_row[f"{measure}_mcse"] + 1e-9 * abs(expected)
    assert abs(result_row[measure] - expected) <= tolerance, dict(result_row)


def run(design, methods=None, parameters=None, **settings):
    """Run a study on one core without storing its results."""
    study = {"design": design, "parameters": parameters or {}, **settings} | ({"methods": methods} if methods else {})
    return mcstudy.run(study, jobs=1, progress=False)


def get_row(table, **column_values):
    """Return the only row of `table` that has `column_values`. For a `Results`, the table is its summary."""
    table = table.summary if isinstance(table, mcstudy.Results) else table
    for column, value in column_values.items():
        table = table[table[column] == value]
    assert len(table) == 1, f"{len(table)} rows have {column_values}"
    return table.iloc[0]


def draw_samples(design, parameters=None, count=20, scale="raw", **settings):
    """Draw a study's first `count` replicates on `scale`, each as a dict of arrays without a replicate axis."""
    study = Study.read({"design": design, "parameters": parameters or {}, **settings})
    simulator = CellSimulator(study.spec, study.cells[0])
    return simulator.draw(0, count).apply_scale(simulator.get_scale(scale), study.spec.design.outcome).replicates


def run_with_samples(design, method, estimand, parameters=None, count=20, **settings):
    """Return (sample, row of the estimates table) for each of the first `count` replicates, on the raw scale."""
    results = run(design, [method], parameters, replicates=count, keep="estimates", estimands=[estimand], **settings)
    estimates = results.estimates.query("against == 'own' and scale == 'raw'").sort_values("replicate")
    return list(zip(draw_samples(design, parameters, count, **settings), estimates.itertuples(), strict=True))


def as_batch(values):
    """Convert one sample to a block of one replicate, for calling a batch method directly."""
    return np.asarray(values, float)[..., None]


def run_cli(*arguments, cwd, **options):
    """Run the command line in a subprocess."""
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, check=False, **options)


def assert_same(actual, expected, tables=("summary", "p_values", "comparisons", "failures", "extras")):
    """Assert that two `Results` have the same `tables`, to within rounding."""
    for name in tables:
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), rtol=1e-8, atol=1e-11, obj=name)


def assert_agrees(estimate_row, contrast):
    """Assert that a row of the estimates table matches `contrast`, from statsmodels' `t_test`, at the 90% level."""
    expected = [contrast.effect, contrast.sd, *contrast.conf_int(0.1)[0], contrast.pvalue]
    actual = [estimate_row.estimate, estimate_row.se, estimate_row.lower, estimate_row.upper, estimate_row.p_value]
    np.testing.assert_allclose(actual, [np.squeeze(value) for value in expected], rtol=1e-9, atol=1e-11)
