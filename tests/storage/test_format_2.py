"""Results stored in format 2 load completely. The directories in tests/format_2/ are never regenerated."""

import shutil

import pandas as pd
import pytest
from support import ROOT, assert_same

import mcstudy
from mcstudy.execution.evidence import read_checks
from mcstudy.storage.check_store import CheckStore
from mcstudy.storage.directory import read_manifest

FIXTURE_DIRECTORY = ROOT / "tests" / "format_2"
TABLES = ("summary", "p_values", "comparisons", "failures", "extras", "magnitudes", "estimates")


@pytest.fixture
def study_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "study", tmp_path / "study")


def test_every_table_loads_as_written_and_is_rebuilt_from_the_parts(study_directory, tmp_path):
    results = mcstudy.load(study_directory)
    assert (results.manifest["format_version"], results.complete) == (2, True)
    for name in TABLES:
        expected = pd.read_parquet(study_directory / ("estimates" if name == "estimates" else f"{name}.parquet"))
        assert len(expected)
        pd.testing.assert_frame_equal(getattr(results, name), expected)
    assert list((study_directory / "parts").glob("*.checkpoint.parquet"))
    assert mcstudy.status(study_directory).complete
    merged = mcstudy.merge(study_directory, out=tmp_path / "merged")
    merged.summary = merged.summary[results.summary.columns]  # a rebuilt table may have newer measures
    merged.failures = merged.failures[results.failures.columns]
    assert_same(merged, results, TABLES)


def test_check_values_are_the_estimates_of_the_first_replicates(study_directory):
    manifest = read_manifest(study_directory)
    track_key = next(track["key"] for track in manifest.tracks if track["method"] == "first_difference")
    check = read_checks(CheckStore(study_directory), track_key, manifest.cells["key"][0].as_py())[0]
    estimates = mcstudy.load(study_directory).estimates.query("cell == 1 and method == 'first_difference'")
    actual = check.select_fields(["estimate of difference on the raw scale"]).values[0]
    assert actual == pytest.approx(estimates.estimate[: len(actual)].to_numpy(), nan_ok=True)


def test_archived_study_and_plan_load_and_render_reports(study_directory, tmp_path):
    archived = mcstudy.load(next((study_directory / "earlier").iterdir()))
    plan = mcstudy.load(study_directory / "plan")
    assert set(archived.summary.replicates) == {30}
    assert plan.plan.value.tolist() == [26]
    for name, results in {"archived": archived, "plan": plan}.items():
        assert "two_groups" in mcstudy.report(results, tmp_path / f"{name}.html").read_text("utf-8")
    assert mcstudy.load(study_directory).plot().axes
