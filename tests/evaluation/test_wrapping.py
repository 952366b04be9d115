"""Stored work, replay and name resolution of methods that wrap a method."""

import numpy as np
import pytest
from support import get_row, run

import mcstudy
from mcstudy.replay import replay_intervals

INNER_SOURCE = """
import mcstudy

def shifted(y1, y2, scale=1):
    return mcstudy.Estimate(y2.mean() - y1.mean() + scale * {shift}, se=1e6)
"""


def run_stored(directory, inner, shift, jobs=1):
    (directory / "inner.py").write_text(INNER_SOURCE.format(shift=shift), encoding="utf-8")
    (directory / "study.toml").write_text(
        'design = "two_groups"\nreplicates = 40\nestimands = ["difference"]\n'
        f'methods = [{{ name = "sequential", method = {inner} }}]',
        encoding="utf-8",
    )
    return get_row(
        mcstudy.run(directory / "study.toml", out=directory / "out", jobs=jobs, progress=False)
    ).mean_estimate


def test_stored_work_is_recomputed_after_a_change_to_the_inner_code_or_options(tmp_path):
    baseline = run_stored(tmp_path, '"inner.py:shifted"', 0, jobs=2)
    assert run_stored(tmp_path, '"inner.py:shifted"', 100) == pytest.approx(baseline + 100)
    assert run_stored(tmp_path, '{ name = "inner.py:shifted", scale = 2 }', 100) == pytest.approx(baseline + 200)


@pytest.mark.parametrize(
    "method",
    [
        {"name": "sequential", "method": {"name": "cohen", "sd_error": False}, "looks": [0.5, 1], "limits": "repeated"},
        {"name": "bootstrap", "resamples": 99},
        {"name": "bootstrap", "method": "welch", "resamples": 99},
    ],
)
def test_wrapper_of_a_built_in_method_replays_from_the_manifest(tmp_path, method):
    mcstudy.run({"design": "two_groups", "methods": [method], "replicates": 50}, out=tmp_path, jobs=1, progress=False)
    results = mcstudy.load(tmp_path)
    intervals = replay_intervals(results, get_row(results), 50)
    assert (intervals.upper - intervals.lower).mean() == pytest.approx(get_row(results).width)


@pytest.mark.parametrize(
    ("method", "expected"), [("bootstrap", "change"), ({"name": "sequential", "method": "sign"}, "chance_of_rise")]
)
def test_arrays_of_a_user_design_select_among_built_in_methods_of_one_name(method, expected):
    def changes(rng):
        return {"pre": rng.normal(size=30), "post": rng.normal(size=30)}

    assert get_row(run(changes, [method], replicates=20)).estimand == expected


def test_a_look_is_ranked_without_later_subjects():
    def check_ranks(y1, y2):
        ranks = np.concatenate([y1, y2])
        np.testing.assert_array_equal(np.sort(ranks), np.arange(1, len(ranks) + 1))
        return {"difference": mcstudy.Estimate(0.0, se=1.0)}

    results = run("two_groups", [{"name": "sequential", "method": check_ranks}], scales=["rank"], replicates=5)
    assert get_row(results).failure_rate == 0
    assert get_row(results.extras, extra="stopped_at_3").value == 1


def test_replayed_looks_stop_by_the_null_value_of_the_study(tmp_path):
    study = {"design": "two_groups", "methods": [{"name": "sequential", "method": "welch"}], "replicates": 50}
    mcstudy.run(study | {"null_values": {"difference": 60}}, out=tmp_path, jobs=1, progress=False)
    results = mcstudy.load(tmp_path)
    intervals = replay_intervals(results, get_row(results), 50)
    assert (intervals.upper - intervals.lower).mean() == pytest.approx(get_row(results).width)
