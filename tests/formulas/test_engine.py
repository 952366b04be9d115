"""A study from a formula works with stored results, workers, plans, replay and the command line."""

import math
import pickle
from pathlib import Path

import cloudpickle
import pandas as pd
import pytest
from scipy import stats
from support import assert_same, get_row, run

import mcstudy
from mcstudy import replay
from mcstudy.estimators.regression_models import fitting
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.study import Study

MODEL = {
    "formula": "y ~ arm + C(period) + x + (1 | cluster)",
    "index": ["cluster", "period"],
    "variables": {"arm": {"levels": ["control", "treated"], "per": "cluster"}},
    "contrasts": {"trend": "b_period_2 - b_period_1"},
}
STUDY = {
    "design": "formula",
    "model": MODEL,
    "parameters": {"n_cluster": 10, "sd_cluster": 1, "b_period_1": 0.5},
    "grid": {"n_period": [3, 4]},
    "methods": ["fit", {"name": "fit", "formula": "y ~ arm", "label": "naive"}, "gee"],
    "replicates": 96,
}


def run_stored(study, directory, **options):
    return mcstudy.run(study, out=directory, jobs=1, progress=False, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"model": MODEL | {"variables": {"arm": "cluster > 3"}}},
        {"model": MODEL | {"contrasts": {"trend": "b_period_2 - 2 * b_period_1"}}},
        {"methods": ["fit", {"name": "fit", "formula": "y ~ arm + (1 | period)", "label": "naive"}, "gee"]},
    ],
)
def test_changed_structure_does_not_reuse_stored_work(changes, tmp_path):
    run_stored(STUDY, tmp_path)
    assert_same(run_stored(STUDY | changes, tmp_path), run_stored(STUDY | changes, None))


def test_shards_merge_to_the_whole_run(tmp_path):
    for shard in ("1/2", "2/2"):
        run_stored(STUDY, tmp_path, shard=shard)
    assert_same(mcstudy.merge(tmp_path), run_stored(STUDY, None))


def test_unpickled_specification_draws_the_same_samples():
    study = Study.read(STUDY)
    specs = (study.spec, pickle.loads(cloudpickle.dumps(study.spec)))
    first, second = (CellSimulator(spec, study.cells[1]).draw(3, 1).replicates[0]["y"] for spec in specs)
    assert (first == second).all()


def test_loaded_results_replay_and_report_without_the_pilot(tmp_path):
    mcstudy.sample(STUDY, out=tmp_path / "pilot.csv")
    model = {"formula": MODEL["formula"], "data": str(tmp_path / "pilot.csv")}
    run_stored(
        {"design": "formula", "model": model, "grid": {"n_cluster": [8, 12]}, "replicates": 96}, tmp_path / "out"
    )
    (tmp_path / "pilot.csv").unlink()
    results = mcstudy.load(tmp_path / "out")
    summary_row = get_row(results, n_cluster=12, estimand="b_period_2")
    assert replay.replay_intervals(results, summary_row, 96).estimate.mean() == pytest.approx(summary_row.mean_estimate)
    assert MODEL["formula"] in Path(mcstudy.report(tmp_path / "out")).read_text("utf-8")


@pytest.mark.parametrize("inference", ["satterthwaite", "likelihood_ratio"])
def test_results_are_the_same_when_a_block_is_fitted_in_pieces(inference, monkeypatch):
    study = STUDY | {"methods": [{"name": "fit", "inference": inference}], "grid": {"n_period": [3]}, "replicates": 20}
    expected = run_stored(study, None).summary
    monkeypatch.setattr(fitting, "_MAX_WORKING_VALUES", 1)
    pd.testing.assert_frame_equal(run_stored(study, None).summary, expected, rtol=1e-6, atol=1e-8)


def test_user_method_receives_the_variables_by_name():
    def compare_arms(y, arm):
        return {"b_arm": mcstudy.Estimate(y[arm == 1].mean() - y[arm == 0].mean())}

    results = run("formula", [compare_arms, {"name": "fit", "formula": "y ~ arm"}], {"b_arm": 1}, replicates=30)
    first, second = results.summary.query("estimand == 'b_arm'").itertuples()
    assert (first.truth, first.mean_estimate) == pytest.approx((second.truth, second.mean_estimate))


def test_plan_finds_the_size_of_a_t_test_on_cluster_means():
    model = {"formula": "y ~ arm + (1 | cluster)", "index": ["cluster", "person"], "variables": MODEL["variables"]}
    study = {"design": "formula", "model": model, "estimands": ["b_arm"], "replicates": 10_000}
    study["parameters"] = {"n_person": 4, "b_arm": 1.5, "sd_cluster": 1}
    study["plan"] = {"solve": "n_cluster", "between": [2, 60], "step": 2, "goal": "rejection", "at_least": 0.78}
    solution = get_row(mcstudy.plan(study, jobs=1, progress=False).plan)

    def compute_power(n):
        return stats.nct.sf(stats.t.isf(0.025, n - 2), n - 2, 1.5 / math.sqrt(4 * 1.25 / n))

    assert solution.value == next(n for n in range(4, 60, 2) if compute_power(n) >= 0.78)


def test_dry_run_lists_the_parameters_and_the_layout(command):
    Path("study.toml").write_text(command("new", "formula")[1], encoding="utf-8")
    status, output, _ = command("run", "study.toml", "n_visit=3", "--dry-run")
    lines = [line.split() for line in output.splitlines()]
    assert status == 0
    assert ["r_subject_time", "=", "0"] in [line[:3] for line in lines]
    assert ["1", "0", "treated", "0"] in lines
