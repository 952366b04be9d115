"""Measures that are read directly from the parts equal those in the result tables."""

import pytest
from support import get_row

import mcstudy
from mcstudy.storage.directory import open_store, read_manifest
from mcstudy.storage.measures import read_measures


def test_read_measures_matches_summary_and_magnitudes_tables(tmp_path):
    study = {"design": "two_groups", "methods": ["welch", "student"], "grid": {"n": [5, 12]}, "replicates": 500}
    results = mcstudy.run(study | {"smallest_effect": {"difference": 20}}, out=tmp_path)
    manifest = read_manifest(tmp_path)
    store = open_store(tmp_path, manifest, pytest.fail)
    cell_keys = manifest.cells["key"].to_pylist()[::-1]
    all_measures = read_measures(store, cell_keys, [500, 500], manifest.tracks[1], manifest.criteria)
    for n, measures in zip([12, 5], all_measures, strict=True):
        (actual,) = measures.summary.values()
        expected = get_row(results, method="student", n=n)
        for column in ("replicates", "bias", "bias_mcse", "coverage", "rejection"):
            assert actual[column] == expected[column]
        rates = results.magnitudes.query("method == 'student' and n == @n").set_index(["inference", "outcome"]).rate
        actual_rates = {(key.group, key.name): mean for key, (mean, _) in measures.averages.items()}
        assert actual_rates == pytest.approx(rates.to_dict())
