"""Conventions of Slurm, Windows and Jupyter, and inputs at the limits of the parsers."""

import sys
import types
from pathlib import Path

import joblib
import pytest
import rich.console
from support import ROOT

import mcstudy
from mcstudy.errors import InputError
from mcstudy.execution.cancellation import parse_duration
from mcstudy.execution.options import count_available_cores
from mcstudy.study.study import Study


@pytest.mark.parametrize(("text", "hours"), [("1-00:00:00", 24), ("2-12", 60), ("0-1:30", 1.5), ("1-02:00:36", 26.01)])
def test_slurm_time_limits_are_parsed(text, hours):
    assert parse_duration(text, "--time-limit") == pytest.approx(3600 * hours)


def test_slurm_allocation_limits_cores_without_cpus_per_task(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    assert count_available_cores() == 8
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert count_available_cores() == 4


def test_batch_script_in_the_manual_starts_with_its_interpreter():
    (script,) = [block for block in (ROOT / "docs/long-runs.md").read_text("utf-8").split("```") if "#SBATCH" in block]
    assert script.startswith("sh\n#!/bin/bash\n")


def test_windows_path_in_toml_gets_advice_on_backslashes(command):
    Path("study.toml").write_text('design = "one_sample"\n[parameters]\ndistribution = "C:\\Users\\me\\pilot.csv"')
    status, _, stderr = command("run", "study.toml")
    assert (status, "backslash" in stderr, "straight quotes" in stderr) == (2, True, False)


def test_notebook_without_ipywidgets_shows_progress(monkeypatch, recwarn):
    displayed = []

    def display(bundle, **_):
        displayed.append(bundle["text/plain"])
        return types.SimpleNamespace(update=display)

    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    results = mcstudy.run({"design": "one_sample", "methods": ["t"], "replicates": 100})
    assert displayed[-1].endswith("100%")
    assert (len(results.failures), len(recwarn)) == (0, 0)


def test_huge_range_is_refused_with_its_size():
    with pytest.raises(InputError, match=r"has 1.0e\+99 values"):
        Study.read({"design": "one_sample", "grid": {"mean": "0..1e99"}})


def test_long_chain_of_names_is_evaluated():
    parameters = {"n": "a0", **{f"a{index}": f"a{index + 1}" for index in range(3000)}, "a3000": 5, "sd": "b", "b": 2}
    study = Study.read({"design": "one_sample", "parameters": parameters})
    assert study.cells[0].values["n"] == 5
    assert (study.grid.is_size_dependency("a3000"), study.grid.is_size_dependency("b")) == (True, False)
