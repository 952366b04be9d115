"""A report contains no defaults or exception text from the user's code, unless they are requested."""

import json
import warnings

import pytest

import mcstudy
from mcstudy.reporting.html import page

PRIVATE_TEXTS = ("option-secret", "design-secret", "patient 4711", "patient 4712")


def draw_patients(rng, n=6, site="north", password="design-secret"):
    return {"y": rng.normal(0, 1, n)}


def estimate_remotely(y, token="option-secret", trim=0.1):
    if y[0] > 1:
        raise ValueError("no consent from\npatient 4711")
    if y[0] < -1:
        warnings.warn("patient 4712", stacklevel=1)
    return {"mean": mcstudy.Estimate(y.mean(), se=1.0)}


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "recommend_plots", lambda results: [])
    study = {
        "design": mcstudy.design(truth={"mean": 0.0})(draw_patients),
        "methods": [{"name": estimate_remotely, "trim": 0.25}],
        "parameters": {"site": "south"},
        "replicates": 100,
    }
    return mcstudy.run(study, out=tmp_path / "results")


def test_report_has_only_what_the_study_specifies(results):
    text = mcstudy.report(results).read_text("utf-8")
    assert [private for private in PRIVATE_TEXTS if private in text] == []
    assert all(public in text for public in ("trim = 0.25", "site = south", "n = 6", "ValueError", "UserWarning"))


def test_details_option_includes_everything(results, command):
    assert command("report", results.folder, "--details")[0] == 0
    text = (results.folder / "report.html").read_text("utf-8")
    assert all(private in text for private in PRIVATE_TEXTS)


def test_manifest_that_does_not_distinguish_defaults_is_fully_redacted(results):
    del results.manifest["specified"]
    (results.folder / "manifest.json").write_text(json.dumps(results.manifest))
    text = mcstudy.report(results.folder).read_text("utf-8")
    assert [private for private in PRIVATE_TEXTS if private in text] == []
