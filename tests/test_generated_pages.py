"""The generated pages and the reference results are those of today's code."""

import re

import pandas as pd
import pytest
from support import ROOT

from docs import build

FINDINGS = build.read_findings()


def read_reference_tables(name):
    return {path.stem: pd.read_parquet(path) for path in (build.REFERENCE / name).glob("*.parquet")}


def test_generated_pages_are_current():
    for path, expected in build.render_pages().items():
        assert (ROOT / "docs" / path).read_text("utf-8") == expected, f"run python docs/build.py to update {path}"


def test_every_study_has_a_finding():
    assert FINDINGS.keys() == {config.stem for config in (ROOT / "configs").glob("*.toml")}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_finding_quotes_its_stored_results(name):
    columns = ["coverage", "rejection", "relative_bias", "rate", "achieved", "clear_but_wrong", "size", "value"]
    rates = {
        f"{abs(rate):.1%}"
        for table in read_reference_tables(name).values()
        for rate in table.filter(columns).stack()
        if not isinstance(rate, str)
    }
    assert rates
    assert set(re.findall(r"\d+\.\d%", FINDINGS[name]["finding"])) <= rates


@pytest.mark.parametrize(
    "name", ["coverage", "proportion_limits", "magnitude_errors", "ignored_clusters", "own_estimator", "plan_athletes"]
)
def test_study_reproduces_its_reference_results(name):
    results, tables = build.run_config(ROOT / "configs" / f"{name}.toml", jobs=1), read_reference_tables(name)
    assert tables
    for table, expected in tables.items():
        pd.testing.assert_frame_equal(getattr(results, table), expected, rtol=1e-6, atol=1e-9, obj=table)
