"""A results directory never replaces a user's file, and is left without temporary files."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import assert_same

import mcstudy
from mcstudy.errors import InputError, StorageError
from mcstudy.storage.atomic import open_atomically

STUDY = {"design": "two_groups", "methods": ["welch"], "parameters": {"difference": 50}, "replicates": 200}
PLAN = STUDY | {"plan": {"solve": "n", "goal": "power", "at_least": 0.8}}
FRAME = pd.DataFrame({"estimate": [1.0, 2.0, 4.0], "se": 1.0})
WRITERS = {
    "run": lambda directory, source: mcstudy.run(STUDY, out=directory),
    "plan": lambda directory, source: mcstudy.plan(PLAN, out=directory),
    "merge": lambda directory, source: mcstudy.merge(source, out=directory),
    "summarise": lambda directory, source: mcstudy.summarise(FRAME, "estimate", "se", 2, out=directory),
}


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    return mcstudy.run(STUDY, out=tmp_path_factory.mktemp("source")).folder


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "names",
    [
        ["cells.parquet"],
        ["parts/2024.parquet"],
        ["parts/2024.parquet", "summary.parquet"],
        ["estimates/estimates.parquet"],
        ["earlier/notes.parquet"],
        ["report.html"],
        ["manifest.json"],
    ],
)
def test_directory_with_a_foreign_file_is_refused_unchanged(tmp_path, source_directory, names, writer):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        FRAME.to_parquet(tmp_path / name)
    original = read_files(tmp_path)
    with pytest.raises(InputError, match="not from mcstudy") as error:
        WRITERS[writer](tmp_path, source_directory)
    assert "delete" not in str(error.value).lower()
    assert read_files(tmp_path) == original


def test_files_that_the_user_adds_to_results_are_kept(tmp_path):
    mcstudy.run(STUDY, out=tmp_path)
    for name in ("parts/mine.parquet", "report.html", ".notes.txt.0123abcd"):
        (tmp_path / name).write_text("mine")
    original = {path: content for path, content in read_files(tmp_path).items() if content == b"mine"}
    mcstudy.run(STUDY | {"seed": 2}, out=tmp_path)
    with pytest.raises(InputError, match="not an mcstudy report"):
        mcstudy.report(tmp_path)
    FRAME.to_parquet(tmp_path / "extras.parquet")
    with pytest.raises(InputError, match=r"extras\.parquet, which is not from mcstudy"):
        mcstudy.run(STUDY, out=tmp_path)
    assert read_files(tmp_path).items() >= original.items()


def test_results_whose_manifest_was_damaged_and_deleted_are_reused(tmp_path):
    expected = mcstudy.run(STUDY, out=tmp_path)
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(InputError, match="is damaged. Delete"):  # noqa: RUF043
        mcstudy.run(STUDY, out=tmp_path)
    (tmp_path / "manifest.json").unlink()
    assert_same(mcstudy.run(STUDY, out=tmp_path), expected)


def test_plan_does_not_displace_the_tables_of_a_run(command):
    arguments = ["two_groups", "methods=welch", "difference=50"]
    assert command("run", *arguments, "--replicates=200")[0] == 0
    expected = mcstudy.load("results/two_groups")
    status, _, stderr = command("plan", *arguments, "plan.solve=n", "plan.goal=power", "plan.at_least=0.8")
    assert (status, f"Stored in {Path('results/two_groups/plan')}" in stderr) == (0, True)
    assert_same(mcstudy.load("results/two_groups"), expected)
    assert len(mcstudy.load("results/two_groups/plan").plan) == 1
    assert not Path("results/two_groups/earlier").exists()


def test_next_run_removes_temporary_files_of_a_killed_process_only(tmp_path):
    mcstudy.run(STUDY, out=tmp_path)
    program = (
        "import os, pathlib, sys; from mcstudy.storage.atomic import open_atomically\n"
        "with open_atomically(pathlib.Path(sys.argv[1])), open_atomically(pathlib.Path(sys.argv[2])): os._exit(9)"
    )
    targets = [tmp_path / "summary.parquet", tmp_path / "parts" / f"{'a' * 32}.parquet"]
    subprocess.run([sys.executable, "-c", program, *targets], check=False)
    (tmp_path / ".p_values.parquet.82eaae42").touch()  # as format 1 named them
    assert len(list(tmp_path.rglob(".*"))) == 3
    with open_atomically(tmp_path / "report.html"):
        mcstudy.run(STUDY, out=tmp_path)
        assert [path.name.startswith(".report.html") for path in tmp_path.rglob(".*")] == [True]


@pytest.mark.parametrize(("error_number", "advice"), [(errno.ENOSPC, "No space"), (errno.EACCES, "Close any program")])
def test_write_error_names_one_file_once(tmp_path, monkeypatch, error_number, advice):
    mcstudy.run(STUDY, out=tmp_path)

    def fail_to_replace(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(Path, "replace", fail_to_replace)
    with pytest.raises(StorageError, match=advice) as error:
        mcstudy.merge(tmp_path)
    assert str(error.value).count("Could not write") == 1


def estimate_trimmed(y, limit=float("inf"), missing=float("nan")):
    return {"mean": mcstudy.Estimate(y.clip(max=limit).mean())}


def test_manifest_is_strict_json_with_infinite_options(tmp_path):
    methods = [{"name": estimate_trimmed, "limit": float("inf")}]
    mcstudy.run({"design": "one_sample", "methods": methods, "replicates": 10}, out=tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert manifest["study"]["methods"][0]["limit"] == "inf"


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no colon in a file name")
def test_relative_paths_with_a_colon_are_not_uris(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = mcstudy.run(STUDY | {"keep": "estimates"}, out="run:1")
    assert len(results.arrow("estimates", [("replicate", "=", 1)])) == len(results.summary)
    assert mcstudy.status("run:1").complete
    mcstudy.sample(STUDY, out="run:1.parquet")
    assert len(mcstudy.analyse(STUDY, "run:1.parquet"))
