"""`analyse` on a file from `sample` gives that replicate's estimates, for every design and method."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from support import ROOT

import mcstudy
from mcstudy.catalogue import registry

DESIGNS = registry.get_designs()
PARAMETERS = {name: {} for name in DESIGNS}
for path in sorted((ROOT / "tests" / "catalogue" / "cases").glob("*.toml")):
    for name, case in tomllib.loads(path.read_text("utf-8")).items():
        PARAMETERS[name] |= case.get("parameters", {})
KEY = ["method", "scale", "estimand", "against", "level"]


def assert_round_trip(study, path, replicate=3, cell=1):
    results = mcstudy.run(study | {"keep": "estimates"}, jobs=1, progress=False, replicates=replicate)
    # The familywise error is a statement about the truth, which real data do not come with.
    stored = results.estimates.query("replicate == @replicate and cell == @cell and estimand != 'familywise'")
    stored = stored.set_index(KEY).sort_index()
    mcstudy.sample(study, replicate, path, cell=cell)
    analysis = mcstudy.analyse(study, path, replicate=replicate, cell=cell).set_index(KEY)
    assert stored.index.isin(analysis.index).all()
    analysis, columns = analysis.loc[stored.index], ["estimate", "se", "lower", "upper"]
    assert not stored.failed.all()
    assert list(analysis.failure.notna()) == list(stored.failed)
    pd.testing.assert_frame_equal(analysis[columns], stored[columns], rtol=1e-7, atol=1e-9)
    # Where the study tests the truth, real data have nothing to test.
    has_p_value = analysis.p_value.notna()
    np.testing.assert_allclose(analysis.p_value[has_p_value], stored.p_value[has_p_value], rtol=1e-6, atol=1e-12)
    assert (has_p_value | analysis[columns].notna().any(axis=1) | stored.failed).all()


@pytest.mark.parametrize(
    ("name", "units"),
    [(name, units) for name in DESIGNS for units in ("raw", "percent")[: 1 + DESIGNS[name].has_units]],
)
def test_analysis_of_exported_replicate_equals_the_run(name, units, tmp_path):
    methods = [
        {"name": method.name} | ({"resamples": 99} if "resamples" in method.options else {})
        for method in registry.get_design_methods(DESIGNS[name])
        if units == "percent" or "raw" in method.scales
    ]
    parameters = PARAMETERS[name] | ({"units": units} if DESIGNS[name].has_units else {})
    study = {"design": name, "methods": methods, "parameters": parameters}
    study |= {"null_values": {"pseudomedian": 390}} if name == "one_sample" else {}  # it has only a test
    assert_round_trip(study, tmp_path / ("sample.csv" if units == "raw" else "sample.xlsx"))


@pytest.mark.parametrize("name", DESIGNS)
def test_the_default_methods_succeed_whatever_the_order_of_the_rows(name, tmp_path):
    subjects = mcstudy.sample({"design": name}, out=tmp_path / "sample.parquet")
    analysis = mcstudy.analyse({"design": name}, tmp_path / "sample.parquet")
    assert len(analysis)
    assert analysis.failure.isna().all()
    shuffled = mcstudy.analyse({"design": name}, subjects.sample(frac=1, random_state=1).rename(columns=str.upper))
    unordered = analysis.estimand != "first_response"  # that of whoever is in the first row
    pd.testing.assert_frame_equal(shuffled[unordered], analysis[unordered], rtol=1e-6)


def test_round_trip_holds_for_any_cell_scale_and_level(tmp_path):
    study = {"design": "two_groups", "methods": ["welch"], "scales": ["raw", "root", "rank"], "levels": [0.5, 0.99]}
    study |= {"parameters": {"rounding": 10}, "grid": {"n2": [5, 9]}, "null_values": {"difference": 0}}
    assert_round_trip(study, tmp_path / "sample.tsv", replicate=40, cell=2)


def test_round_trip_holds_for_user_arrays_of_every_shape(tmp_path):
    def draw_mixed_arrays(rng, n=6):
        stored = n + rng.integers(3)
        arrays = {"x1": rng.normal(size=n), "x2": rng.normal(size=(n, 2)), "other": rng.normal(size=stored)}
        return arrays | {"arm": rng.choice(["=a", "b"], n), "flag": rng.random(n) < 0.5, "sigma": rng.random()}

    def combine_arrays(x1, x2, other, arm, flag, sigma):
        return mcstudy.Estimate(x1[flag].sum() + x2[arm == "=a", 1].sum() + other.mean(), se=sigma)

    for replicate in range(1, 5):
        assert_round_trip(
            {"design": draw_mixed_arrays, "methods": [combine_arrays]}, tmp_path / "sample.csv", replicate
        )
