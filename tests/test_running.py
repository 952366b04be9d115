"""A replicate depends only on the seed, the design, the cell's parameter values and the replicate's index."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import assert_same, draw_samples, get_row, run

import mcstudy
from mcstudy.execution import backends, options, scheduler

STUDY = {"design": "two_groups", "methods": ["welch", "student"], "grid": {"n": [5, 12]}, "replicates": 30_001}


def test_results_are_independent_of_worker_count(monkeypatch):
    study = STUDY | {"replicates": 3_000_001, "grid": {"n": [5, 150]}, "methods": ["welch"]}
    study["parameters"] = {"distribution": "uniform"}  # normal data would be finished by the first task
    expected = mcstudy.run(study, jobs=1)
    slot_queries = []
    monkeypatch.setattr(scheduler, "_MIN_SECONDS_FOR_PROCESSES", 0)
    monkeypatch.setattr(options, "count_available_cores", lambda: 2)
    monkeypatch.setattr(backends.ProcessBackend, "count_slots", lambda self: slot_queries.append(1) or 2)
    assert_same(mcstudy.run(study, jobs=2), expected)
    assert slot_queries


def test_results_are_independent_of_other_cells_methods_and_explicit_defaults():
    measure_columns = slice("method", None)
    expected = get_row(run("two_groups", ["welch"], {"n": 12}, replicates=5000))[measure_columns]
    with_others = run("two_groups", ["cohen", "student", "welch"], grid={"sd": [9, 50], "n": [12, 7]}, replicates=5000)
    explicit_defaults = {"sd2": 50.0, "distribution": " Normal", "n2": "n", "mean": 400, "units": "raw", "n": 12.0}
    assert get_row(with_others, method="welch", n=12, sd=50)[measure_columns].equals(expected)
    assert get_row(run("two_groups", ["welch"], explicit_defaults, replicates=5000, seed=1))[measure_columns].equals(
        expected
    )
    assert get_row(run("two_groups", ["welch"], {"n": 12}, replicates=5000, seed=2)).bias != expected.bias


def test_cells_are_independent_unless_common_random_numbers_is_set():
    def draw_deviations(n, mean, **keys):
        return draw_samples("one_sample", {"n": n, "mean": mean}, **keys)[3]["y"][:5] - mean

    assert not np.allclose(draw_deviations(5, 0), draw_deviations(5, 1))
    assert np.allclose(
        draw_deviations(5, 0, common_random_numbers=True), draw_deviations(9, 1, common_random_numbers=True)
    )


def test_cells_with_equal_values_have_equal_rows():
    summary = run("two_groups", ["welch"], {"n2": "ceil(r)"}, grid={"r": [4.2, 4.8]}, replicates=500).summary
    assert summary.replicates.tolist() == [500, 500]
    assert summary.bias[0] == summary.bias[1]


def test_tables_are_standard_parquet_with_nulls(tmp_path):
    results = mcstudy.run(STUDY | {"seed": 2**70}, out=tmp_path)
    assert_same(mcstudy.load(tmp_path), results)
    assert_same(mcstudy.run(STUDY | {"seed": 2**70}), results)
    for name in ("summary", "p_values", "comparisons", "failures"):
        assert len(duckdb.sql(f"select method from '{tmp_path / name}.parquet'").fetchall()) == len(
            getattr(results, name)
        )
    assert pq.read_table(tmp_path / "summary.parquet")["relative_bias"].null_count == 4
    assert not isinstance(pd.read_parquet(tmp_path / "summary.parquet").method.dtype, pd.CategoricalDtype)
    assert results.manifest["study"]["seed"] == str(2**70)


def test_check_raises_for_verdicts_that_do_not_hold():
    run("one_sample", ["t"]).check()
    with pytest.raises(AssertionError, match=r"n = 5, z, mean.*90% limits cover 82.*liberal"):
        run("one_sample", ["t", "z"], grid={"n": [5, 6]}).check()
    with pytest.raises(AssertionError, match=r"undecided \(.*replicates would decide"):
        run("one_sample", ["t"], replicates=200).check()
    with pytest.raises(AssertionError, match="Nothing was checked"):
        run("one_sample", ["chi_square"], {"distribution": "t(2)"}, replicates=200).check()
    run("proportion", ["clopper_pearson"], exact=True).check(allow="conservative")


def test_target_mcse_stops_each_cell_at_the_first_power_of_two_that_meets_it(tmp_path):
    study = {"design": "two_groups", "methods": ["student"], "grid": {"difference": [0, 32, 500]}}
    study |= {"target_mcse": {"rejection": 0.003}, "replicates": 20_000}
    summary = mcstudy.run(study, out=tmp_path).summary
    assert summary.replicates.tolist() == [8192, 20_000, 1024]  # 0.05 × 0.95 / 0.003² is 5278, and 0.5² / 0.003² 27,778
    assert summary.complete.all()
    assert mcstudy.status(tmp_path).complete
