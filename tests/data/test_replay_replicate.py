"""A replayed replicate equals the one in the run, and a failure leads to its traceback and a debugger."""

import io
import shlex
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import run

import mcstudy

CODE = """
import mcstudy


@mcstudy.method(name="it's mine")
def fragile(y, rng):
    local_draw = rng.random()
    if local_draw < 0.1:
        raise ValueError(f"private {local_draw:.12f}")
    return {"mean": mcstudy.Estimate(y.mean() + local_draw, se=1.0)}
"""
ARGUMENTS = ["one_sample", "methods=t,my code.py:fragile", "n=5,8", "distribution=gamma(2)", "replicates=200"]


def perturb_mean(y, rng):
    return {"mean": mcstudy.Estimate(y.mean() + rng.normal(), se=y.std(), df=4)}


@mcstudy.method(batch=True)
def reject_large_values(y):
    if (y[0] > 480).any():
        raise ArithmeticError("too large")
    return {"mean": mcstudy.Estimate(y.mean(axis=0))}


@mcstudy.method(compile=True, estimands=["mean"])
def compiled_failure(y):
    raise ValueError("always")


def undeclared_failure(y):
    raise KeyError("always")


@pytest.fixture
def failed_run(command):
    Path("my code.py").write_text(CODE)
    status, output, _ = command("run", *ARGUMENTS, "--out", "out", "--jobs", "1")
    assert status == 0
    (line,) = [line for line in output.splitlines() if line.startswith("To replay: mcstudy ")]
    return shlex.split(line)[3:], mcstudy.load("out")


@pytest.mark.parametrize(
    "study",
    [
        {
            "design": "one_sample",
            "methods": [perturb_mean, "t"],
            "parameters": {"units": "percent"},
            "levels": [80, 95],
        },
        {
            "design": "one_sample",
            "methods": [perturb_mean],
            "priors": {"mean": "normal(400, 5)"},
            "alternative": "less",
        },
        {"design": "proportion", "methods": ["wilson"], "exact": True},
    ],
    ids=["scales", "priors", "exact"],
)
def test_replayed_replicate_equals_stored_estimates(study):
    study = study | {"grid": {"n": [20, 30]}, "replicates": 20, "keep": "estimates"}
    results = mcstudy.run(study, jobs=1, progress=False)
    keys, values = (
        ["method", "scale", "estimand", "against", "level"],
        ["truth", "estimate", "lower", "upper", "p_value"],
    )
    expected = results.estimates.query("cell == 2 and replicate == 13").set_index(keys)[values].sort_index()
    for source in (study, results):
        actual = mcstudy.replay_replicate(source, cell=2, replicate=13).set_index(keys)[values].sort_index()
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-9)


def test_printed_command_reproduces_stored_traceback(command, failed_run):
    arguments, results = failed_run
    failure = results.failures.iloc[0]
    assert 'my code.py", line 9, in fragile' in failure.traceback
    assert failure.traceback.endswith(failure.reason)
    status, output, errors = command(*arguments)
    assert status == 1
    assert f"Replicate {failure.first_replicate} of cell 1 (n = 5)" in output
    assert failure.traceback in errors
    assert command(*arguments[:-1], "t")[0] == 0


def test_report_has_tracebacks_only_with_details(failed_run):
    for details in (False, True):
        page = mcstudy.report(failed_run[1], f"{details}.html", details=details).read_text("utf-8")
        assert ("raise ValueError" in page) == ("private 0." in page) == details


def test_debugger_opens_in_raising_frame(command, failed_run, monkeypatch):
    arguments, results = failed_run
    monkeypatch.setattr(sys, "stdin", io.StringIO("p f'draw {local_draw:.12f}'\ncontinue\n"))
    assert f"draw {results.failures.reason[0].split()[-1]}" in command(*arguments, "--debug")[1]


def test_debugger_stops_at_start_of_method_that_does_not_raise(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("p ('length', len(y))\ncontinue\n"))
    mcstudy.replay_replicate({"design": "one_sample", "methods": [perturb_mean], "parameters": {"n": 7}}, debug=True)
    assert "('length', 7)" in capsys.readouterr().out


def test_batch_exception_is_raised_only_in_failed_replicates():
    results = run("one_sample", [reject_large_values], replicates=100, keep="estimates")
    first = int(results.failures.first_replicate[0])
    assert f"cell=1, replicate={first}, method='reject_large_values')" in repr(results)
    with pytest.raises(ArithmeticError, match="too large"):
        mcstudy.replay_replicate(results, replicate=first, method=reject_large_values)
    valid = results.estimates.query("not failed").iloc[-1]
    assert mcstudy.replay_replicate(results, replicate=valid.replicate).estimate[0] == pytest.approx(valid.estimate)


@pytest.mark.parametrize("method", [compiled_failure, undeclared_failure])
def test_method_that_always_fails_can_be_replayed(method):
    with pytest.raises((ValueError, KeyError), match="always") as raised:
        mcstudy.replay_replicate({"design": "one_sample", "methods": [method]})
    assert raised.traceback[-1].locals["y"].shape == (20,)


def test_exception_in_design_propagates_and_other_replicates_print_nothing(capsys):
    def draw_values(rng):
        values = rng.normal(size=3)
        print(values[0])
        return {"y": values}

    study = {"design": mcstudy.design(draw_values, truth={"mean": 0}), "methods": [perturb_mean]}
    mcstudy.replay_replicate(study, replicate=50)
    printed = capsys.readouterr().out
    assert float(printed) == mcstudy.sample(study, 50).y[0]
    with pytest.raises(ZeroDivisionError):
        mcstudy.replay_replicate(study | {"design": lambda rng: {"y": np.ones(1 // 0)}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--cell", "2"], "cell must be an integer from 1 to 1"),
        (["--replicate", "12"], "replicate must be an integer from 1 to 11"),
        (["--method", "wilsn"], "Did you mean 'wilson'"),
        (["--scale", "log"], "Unknown scale"),
    ],
)
def test_invalid_selection_exits_with_status_2(command, options, message):
    status, _, errors = command("replay", "proportion", "n=10", "exact=true", *options)
    assert status == 2
    assert message in errors
