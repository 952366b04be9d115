"""After any interruption, change or damage, a results directory ends with the results of an uninterrupted run."""

import errno
import json
import os
import random
import shutil

import pytest
from support import assert_same, get_row

import mcstudy
from mcstudy.errors import InputError
from mcstudy.simulation.worker import Worker

STUDY = {"design": "two_groups", "methods": ["welch", "student"], "grid": {"n": [5, 12]}, "replicates": 10_007}
TOML = 'design = "two_groups"\nmethods = ["welch", "student"]\nreplicates = 10_007\n[grid]\nn = [5, 12]'


@pytest.fixture(scope="module")
def expected():
    return mcstudy.run(STUDY)


@pytest.fixture
def computed_jobs(monkeypatch):
    """Record the (replicate count, track count) of each job since the list was last cleared."""
    jobs = []
    run_job = Worker._run_job

    def record_job(self, job, *arguments):
        jobs.append((job.stop - job.start, len(job.tracks)))
        return run_job(self, job, *arguments)

    monkeypatch.setattr(Worker, "_run_job", record_job)
    return jobs


def test_rerun_computes_only_missing_replicates(tmp_path, expected, computed_jobs):
    def run_and_list_jobs(**changes):
        computed_jobs.clear()
        results = mcstudy.run(STUDY | changes, out=tmp_path)
        return list(computed_jobs), results

    assert run_and_list_jobs(replicates=4000, methods=["welch"], grid={"n": [12]})[0] == [(4000, 1)]
    assert run_and_list_jobs(replicates=4000, methods=["welch"])[0] == [(4000, 1)]
    assert run_and_list_jobs(replicates=4000)[0] == [(4000, 2)] * 2  # the new method, and its comparison
    jobs, results = run_and_list_jobs()
    assert jobs == [(6007, 3)] * 2
    assert_same(results, expected)
    assert run_and_list_jobs(scales=["raw"], parameters={"sd": 50.0}, tolerance=0.2)[0] == []
    assert run_and_list_jobs(replicates=4000)[0] == []
    jobs, reduced = run_and_list_jobs(replicates=5000)
    assert jobs == [(1000, 3)] * 2
    assert_same(reduced, mcstudy.run(STUDY | {"replicates": 5000}))
    assert_same(results, expected)  # later runs do not modify returned results


@pytest.mark.parametrize("change", [{"seed": 2}, {"alpha": 0.1}, {"levels": [0.8]}, {"parameters": {"sd": 7}}])
def test_changed_study_is_reported_and_previous_tables_are_archived(change, tmp_path, expected, computed_jobs, capsys):
    mcstudy.run(STUDY, out=tmp_path)
    assert_same(mcstudy.run(STUDY | change, out=tmp_path), mcstudy.run(STUDY | change))
    assert f": {next(iter(change.get('parameters', change)))}" in capsys.readouterr().err
    (archive,) = (tmp_path / "earlier").iterdir()
    assert_same(mcstudy.load(archive), expected)
    computed_jobs.clear()
    assert_same(mcstudy.run(STUDY, out=tmp_path), expected)
    assert not computed_jobs


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete tables"])
def test_damage_is_detected_and_repaired(damage, tmp_path, expected, capsys):
    mcstudy.run(STUDY, out=tmp_path)
    (part,) = (tmp_path / "parts").iterdir()
    content = bytearray(part.read_bytes())
    content[random.Random(0).randrange(len(content))] ^= 4
    if damage == "delete tables":
        (tmp_path / "summary.parquet").unlink()
        assert_same(mcstudy.load(tmp_path), expected)
    else:
        part.write_bytes(content if damage == "flip" else part.read_bytes()[:-200])
        assert not mcstudy.status(tmp_path).complete
    assert_same(mcstudy.run(STUDY, out=tmp_path), expected)
    assert ("damaged" in capsys.readouterr().err) == (damage != "delete tables")


@pytest.mark.parametrize("writes_before_full", range(7))
def test_run_resumes_after_a_full_disk(writes_before_full, command, tmp_path, expected, monkeypatch):
    (tmp_path / "study.toml").write_text(TOML)
    allowed_writes = iter(range(writes_before_full))

    def fail_when_full(_):
        if next(allowed_writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_when_full)
        status, _, stderr = command("run", "study.toml")
    assert status == 3
    assert "No space left" in stderr
    assert not list(tmp_path.rglob(".*"))
    assert command("run", "study.toml")[0] == 0
    assert_same(mcstudy.load("results/study"), expected)


def test_stored_estimates_contain_each_replicate_once_after_extension(tmp_path):
    study = STUDY | {"keep": "estimates", "replicates": 300}
    mcstudy.run(study | {"replicates": 100}, out=tmp_path)
    results = mcstudy.run(study, out=tmp_path)
    estimates = results.estimates.query("method == 'welch' and n == 5")
    assert sorted(estimates.replicate) == list(range(1, 301))
    assert estimates.estimate.mean() == pytest.approx(get_row(results, method="welch", n=5).mean_estimate)


def test_directory_with_foreign_files_is_rejected_unchanged(tmp_path):
    (tmp_path / "summary.parquet").write_text("user data")
    with pytest.raises(InputError, match="not from mcstudy"):
        mcstudy.run(STUDY, out=tmp_path)
    with pytest.raises(InputError, match="is a file"):
        mcstudy.run(STUDY, out=tmp_path / "summary.parquet" / "below")
    assert (tmp_path / "summary.parquet").read_text() == "user data"


def test_copied_directory_loads_and_later_format_is_rejected(tmp_path, expected):
    mcstudy.run(STUDY, out=tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert_same(mcstudy.load(tmp_path / "b"), expected)
    manifest = tmp_path / "b" / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format 99"):
        mcstudy.load(tmp_path / "b")


def test_dry_run_estimates_resources_and_writes_nothing(command, tmp_path):
    status, stdout, _ = command("run", "two_groups", "n=10,20", "--replicates", "1e11", "--dry-run")
    assert status == 0
    assert all(word in stdout for word in ("200,000,000,000 replicates", "Time: about", "Memory", "Disk"))
    assert not list(tmp_path.iterdir())


def test_run_returns_its_results_when_another_study_uses_the_directory_concurrently(tmp_path, expected, monkeypatch):
    run_job = Worker._run_job

    def run_other_study_first(*arguments):
        monkeypatch.setattr(Worker, "_run_job", run_job)
        mcstudy.run(STUDY | {"seed": 2}, out=tmp_path)
        return run_job(*arguments)

    monkeypatch.setattr(Worker, "_run_job", run_other_study_first)
    assert_same(mcstudy.run(STUDY, out=tmp_path), expected)
    assert_same(
        mcstudy.load(next((tmp_path / "earlier").glob("*/summary.parquet")).parent), mcstudy.run(STUDY | {"seed": 2})
    )
