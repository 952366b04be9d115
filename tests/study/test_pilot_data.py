"""Pilot data as a distribution."""

import pickle

import numpy as np
import pytest
from support import assert_near, draw_samples, get_row, run

import mcstudy
from mcstudy.model.distributions import NORMAL
from mcstudy.model.parameters import Shape
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.study import Study

REVENUE = np.array([0, 0, 0, 4.99, 4.99, 12.5, 30, 110.1])
PILOT = {"distribution": "pilot.csv:Revenue"}


def write_pilot_file(directory, values):
    (directory / "pilot.csv").write_text("id,revenue\n" + "".join(f"{i},{y}\n" for i, y in enumerate(values)))


@pytest.fixture(autouse=True)
def pilot_file(tmp_path, monkeypatch):
    write_pilot_file(tmp_path, REVENUE)
    monkeypatch.chdir(tmp_path)


def test_pilot_values_are_resampled_exactly_and_set_the_mean_and_sd():
    assert set(draw_samples("one_sample", PILOT | {"n": 500}, 1)[0]["y"]) == set(REVENUE)
    summary_row = get_row(run("one_sample", ["t"], PILOT, replicates=4000))
    assert [summary_row["mean"], summary_row.truth, summary_row.sd] == pytest.approx(
        [REVENUE.mean(), REVENUE.mean(), REVENUE.std()]
    )
    assert_near(summary_row, "empirical_se", REVENUE.std() / 20**0.5)


def test_explicit_mean_overrides_the_pilot_and_expressions_use_its_sd():
    summary_row = get_row(run("two_groups", ["welch"], PILOT | {"mean": 7, "difference": "sd / 2"}, replicates=10))
    assert [summary_row["mean"], summary_row.truth] == pytest.approx([7, REVENUE.std() / 2])


def test_percent_effect_multiplies_pilot_values_and_preserves_zeros():
    parameters = PILOT | {"units": "percent", "difference": 10}
    (sample,) = draw_samples("two_groups", parameters | {"n": 500}, 1)
    np.testing.assert_allclose(np.unique(sample["y1"]), np.unique(REVENUE), rtol=1e-13)
    np.testing.assert_allclose(np.unique(sample["y2"]), 1.1 * np.unique(REVENUE), rtol=1e-13)

    results = run("two_groups", ["welch", "f_ratio"], parameters | {"n": 3}, replicates=20_000)
    raw_row = get_row(results, method="welch", scale="raw", against="own")
    assert raw_row.truth == pytest.approx(0.1 * REVENUE.mean())
    assert_near(raw_row, "bias", 0)
    assert get_row(results, method="f_ratio", scale="raw", against="own").truth == pytest.approx(1.1)
    log_row = get_row(results, method="welch", scale="log", against="stated")
    assert log_row.truth == pytest.approx(10)
    assert log_row.failure_rate == pytest.approx(1 - (5 / 8) ** 6, abs=4 * (0.06 / 20_000) ** 0.5)


def test_pilot_zeros_are_ties_in_the_probability_of_superiority():
    study = Study.read({"design": "two_groups", "parameters": PILOT | {"units": "percent", "difference": 10}})
    simulator = CellSimulator(study.spec, study.cells[0])
    for scale, values in (("raw", REVENUE), ("log", REVENUE[REVENUE > 0])):
        truth = simulator.draw_block(0, 1).resolve_target(simulator.get_scale(scale), "superiority").truth
        assert truth.value == pytest.approx((1 + np.sign(1.1 * values[:, None] - values).mean()) / 2)


def test_pilot_file_is_relative_to_the_study_enters_the_key_and_is_pickled_with_the_cell(tmp_path, monkeypatch, capsys):
    (tmp_path / "study.toml").write_text('design = "one_sample"\nparameters.distribution = "pilot.csv:revenue"')
    monkeypatch.chdir(tmp_path.parent)
    before = Study.read(tmp_path / "study.toml")
    write_pilot_file(tmp_path, [*(2 * REVENUE.mean() - REVENUE), "NA"])  # the same mean and SD
    after = Study.read(tmp_path / "study.toml")
    assert before.cells[0].values["distribution"] != after.cells[0].values["distribution"]
    assert before.cells[0].key != after.cells[0].key
    mcstudy.run(tmp_path / "study.toml", jobs=1, replicates=10)
    assert "left out row 10" in capsys.readouterr().err
    payload = pickle.dumps(before.cells[0])
    (tmp_path / "pilot.csv").unlink()
    assert set(CellSimulator(before.spec, pickle.loads(payload)).draw(0, 1).replicates[0]["y"]) <= set(REVENUE)


@pytest.mark.parametrize(
    ("values", "parameters", "message"),
    [
        ([1, "12 kg"], {}, "distribution: .*row 3, column revenue: '12 kg'"),
        ([3, 3], {}, "at least two different values"),
        ([-1, 2, 3], {"units": "percent"}, "negative values"),
        ([1, 2], {"distribution": "pilot.csv"}, "specify which column"),
        ([1, 2], {"distribution": "other.csv:y"}, "no such file"),
    ],
)
def test_invalid_pilot_data_are_rejected(tmp_path, values, parameters, message):
    write_pilot_file(tmp_path, values)
    with pytest.raises(mcstudy.InputError, match=message):
        run("one_sample", None, PILOT | parameters)


def test_second_distribution_sets_only_the_second_sd():
    study = Study.read({"design": "two_groups", "parameters": {"distribution2": "pilot.csv:revenue"}})
    values = study.cells[0].values
    assert [values["mean"], values["sd"], values["sd2"]] == pytest.approx([400, 50, REVENUE.std()])


def test_pilot_in_a_user_design_sets_the_parameters_with_matching_names():
    def draw_noisy_sample(rng, mean=1.0, sd=2.0, error_sd=3.0, error_distribution: Shape = NORMAL):
        return {"y": rng.normal(mean, sd, 5)}

    parameters = {"error_distribution": "pilot.csv:revenue"}
    values = (
        Study.read({"design": draw_noisy_sample, "methods": ["one_sample.t"], "parameters": parameters}).cells[0].values
    )
    assert [values["mean"], values["sd"], values["error_sd"]] == pytest.approx([1, 2, REVENUE.std()])
