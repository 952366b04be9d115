"""Results stored in format 1 load completely. The directories in tests/format_1/ are never regenerated."""

import shutil

import pandas as pd
import pytest
from support import ROOT, assert_same, get_row

import mcstudy

FIXTURE_DIRECTORY = ROOT / "tests" / "format_1"
TABLES = ("summary", "p_values", "comparisons", "failures", "extras", "magnitudes", "estimates")


@pytest.fixture
def study_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "study", tmp_path / "study")


def test_every_table_loads_as_written(study_directory):
    results = mcstudy.load(study_directory)
    assert results.manifest["format_version"] == 1
    assert results.complete
    for name in TABLES:
        expected = pd.read_parquet(
            next(path for path in study_directory.rglob(f"{name}.parquet") if "earlier" not in path.parts)
        )
        assert len(expected)
        pd.testing.assert_frame_equal(getattr(results, name), expected)
    summary_row = get_row(results, n=5, method="welch", scale="raw", level=0.9)
    assert (summary_row.replicates, summary_row.truth) == (60, 25)


def test_tables_rebuilt_from_parts_equal_stored_tables(study_directory, tmp_path):
    assert mcstudy.status(study_directory).complete
    merged, stored = mcstudy.merge(study_directory, out=tmp_path / "merged"), mcstudy.load(study_directory)
    for results in (merged, stored):  # the order of these rows was unspecified in format 1
        for name, last_key in (("estimates", "replicate"), ("failures", "reason")):
            table = getattr(results, name)
            keys = [key for key in ("cell", "method", "scale", "estimand", "against", "level") if key in table]
            setattr(results, name, table.sort_values([*keys, last_key], ignore_index=True))
    merged.summary = merged.summary.drop(columns=["mse", "mse_mcse"])
    assert merged.failures.pop("traceback").isna().all()
    assert_same(merged, stored, TABLES)


def test_archived_study_and_plan_load_and_render_reports(study_directory, tmp_path):
    archived = mcstudy.load(next((study_directory / "earlier").iterdir()))
    plan = mcstudy.load(FIXTURE_DIRECTORY / "plan")
    assert set(archived.summary.replicates) == {30}
    assert plan.plan.value.tolist() == [26]
    assert len(plan.curve)
    for results in (archived, plan):
        assert "two_groups" in mcstudy.report(results, tmp_path).read_text("utf-8")
