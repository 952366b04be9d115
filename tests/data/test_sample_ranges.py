"""A range of replicates is the concatenation of the single replicates, however it is split into chunks."""

import io

import pandas as pd
import pytest

import mcstudy
from mcstudy.data import export_sample


def draw_unequal_arrays(rng):
    return {"x": rng.normal(size=rng.integers(2, 5)), "y": rng.normal(size=3)}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(export_sample, "_MAX_CHUNK_REPLICATES", 3)


@pytest.mark.parametrize(
    "study",
    [
        {"design": "two_groups", "parameters": {"units": "percent", "n2": 5}},
        {"design": "two_proportions"},
        {"design": "survival"},
        {"design": "repeated_measures"},
        {"design": "controlled_trial", "parameters": {"dropout": 0.3}},
        {"design": draw_unequal_arrays, "methods": [lambda x: mcstudy.Estimate(x.mean())]},
    ],
    ids=lambda study: getattr(study["design"], "__name__", study["design"]),
)
def test_range_equals_single_replicates(study):
    actual = mcstudy.sample(study, "2..8")
    assert actual.replicate.unique().tolist() == list(range(2, 9))
    for replicate in (2, 6, 8):
        rows = actual[actual.replicate == replicate].drop(columns="replicate").reset_index(drop=True)
        pd.testing.assert_frame_equal(rows, mcstudy.sample(study, replicate), check_dtype=False, rtol=1e-12)


@pytest.mark.parametrize(
    ("suffix", "read"),
    [("csv", pd.read_csv), ("parquet", pd.read_parquet), ("xlsx", lambda path: pd.read_excel(path, engine="openpyxl"))],
)
def test_file_and_standard_output_equal_returned_frame(command, suffix, read):
    expected = mcstudy.sample({"design": "two_groups"}, range(1, 8))
    assert command("sample", "two_groups", "--replicate", "1..7", "--out", f"all.{suffix}")[0] == 0
    printed = command("sample", "two_groups", "--replicate", "1..7")[1]
    for actual in (read(f"all.{suffix}"), pd.read_csv(io.StringIO(printed))):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-13)


def test_summarised_export_with_priors_equals_run(tmp_path):
    study = {"design": "one_sample", "methods": ["t"], "priors": {"mean": "normal(400, 20)"}, "estimands": ["mean"]}
    subjects = mcstudy.sample(study, "1..40", tmp_path / "all.csv")
    fits = subjects.groupby("replicate").y.agg(estimate="mean", se="sem").assign(df=19).reset_index()
    fits = fits.merge(pd.read_csv(tmp_path / "all.truth.csv")[["replicate", "truth"]])
    actual = mcstudy.summarise(fits, "estimate", "se", "truth", df="df").summary
    expected = mcstudy.run(study, replicates=40, jobs=1).summary
    pd.testing.assert_frame_equal(*(table[["bias", "coverage", "width"]] for table in (actual, expected)))


@pytest.mark.parametrize("text", ["0..5", "5..2", "1..", "1..9 by 2", "1.5", "1..10000000000000"])
def test_invalid_range_exits_with_status_2(command, text):
    status, _, errors = command("sample", "one_sample", "--replicate", text)
    assert status == 2
    assert errors.startswith("replicate ")
