"""After any change to an input, a rerun equals a run in a new directory."""

import contextlib
import os
import shutil
import sqlite3
import sys
from pathlib import Path

import distributed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same

import mcstudy
from mcstudy import InputError, RunError
from mcstudy.simulation import verification, worker
from mcstudy.study.user_code import fingerprints

PREAMBLE = "import os, mcstudy\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"


def define_method(name, shift):
    return f"def {name}(y, n):\n    return {{'mean': mcstudy.Estimate(y.mean() + {shift}, se=1.0)}}\n"


def build_study(*method_names, **settings):
    methods = [f"code.py:{name}" for name in method_names]
    return {"design": "one_sample", "methods": methods, "replicates": 40} | settings


def run_study(study, out="out", **arguments):
    return mcstudy.run(study, out=out, jobs=1, progress=False, **arguments)


def get_shifts(before, after):
    return (after.summary.bias - before.summary.bias).round(6).tolist()


def backdate_files():
    """Make the files older than the coarse clock's margin, as a user's are."""
    for path in Path().rglob("*"):
        os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**9))


UNWATCHED_READERS = {
    "parquet": "pq.read_table(HERE / 'lib' / 'k.parquet')['k'][0].as_py()",
    "parquet_directory": "pd.read_parquet(HERE / 'dataset').k[0]",
    "arrow_csv": "pyarrow.csv.read_csv(HERE / 'k.csv')['k'][0].as_py()",
    "database": "sqlite3.connect(HERE / 'k.db').execute('pragma user_version').fetchone()[0]",
    "script": "float(subprocess.check_output([sys.executable, '-S', HERE / 'script.py']))",
    "variable": "float(os.environ['SHIFT'])",
    "unversioned_package": "unversioned.K",
    "indirect_package": "outer.K",
}


def test_changes_that_no_file_hash_shows_are_recomputed(write_files, monkeypatch, capsys):
    code = PREAMBLE + "import pandas as pd, pyarrow.csv, pyarrow.parquet as pq, sqlite3, subprocess, sys\n"
    code += "sys.path.append(str(HERE / 'site-packages'))\nimport outer, unversioned\n"
    for name, expression in UNWATCHED_READERS.items():
        code += f"K_{name} = {expression}\n" + define_method(name, f"K_{name}")
    write_files({"code.py": code + define_method("constant", 0), "site-packages/outer.py": "from inner import K"})
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_with_shift(shift):
        write_files({"k.csv": f"k\n{shift}", "script.py": f"print({shift})", "lib/.keep": "", "dataset/.keep": ""})
        write_files({f"site-packages/{name}.py": f"K = {shift}" for name in ("inner", "unversioned")})
        for path in ("lib/k.parquet", "dataset/0.parquet"):
            pq.write_table(pa.table({"k": [shift]}), path)
        with contextlib.closing(sqlite3.connect("k.db")) as connection:
            connection.execute(f"pragma user_version = {shift}")
        monkeypatch.setenv("SHIFT", str(shift))
        return run_study(build_study(*UNWATCHED_READERS, "constant"))

    assert get_shifts(run_with_shift(0), run_with_shift(100)) == [100] * len(UNWATCHED_READERS) + [0]
    notices = capsys.readouterr().err
    assert f"The stored work of {', '.join(UNWATCHED_READERS)} is set aside" in notices
    assert "Reused 11% of the work: 40 of 360 replicates" in notices


def test_small_edits_to_files_read_on_import_are_recomputed_and_named(write_files, monkeypatch, capsys, tmp_path):
    # The edits are too small for check values, and the calling process has already imported the package.
    code = PREAMBLE + "import importlib, runpy, numpy as np, reading_package\n"
    code += "K = importlib.import_module('dynamic').K + runpy.run_path(HERE / 'lib' / 'h.py')['K']\n"
    code += "M = np.memmap(HERE / 'k.bin', float)[0]\n" + define_method("shifted", "K + M + reading_package.K")
    write_files({"code.py": code, "path/reading_package.py": "K = float(open('k.txt').read())"})
    monkeypatch.syspath_prepend(tmp_path / "path")

    def run_with_shift(shift):
        write_files({"path/dynamic.py": f"K = {shift}", "lib/h.py": f"K = {shift}", "k.txt": str(shift)})
        np.array([shift], float).tofile("k.bin")
        return run_study(build_study("shifted"))

    assert get_shifts(run_with_shift(0), run_with_shift(1e-5)) == [4e-5]
    assert "a data file has changed: k.bin, k.txt, lib/h.py and 1 more" in capsys.readouterr().err


def test_stale_numba_cache_is_not_run(write_files, in_process):
    code = PREAMBLE + "import numba\nfrom callee import get_shift\n"
    code += "@numba.njit(cache=True)\ndef call():\n    return get_shift()\n" + define_method("shifted", "call()")
    write_files({"code.py": code})

    def run_with_shift(shift):
        write_files({"callee.py": f"import numba\n@numba.njit\ndef get_shift():\n    return {shift}"})
        return run_study(build_study("shifted"))

    assert get_shifts(run_with_shift(0), run_with_shift(100)) == [100]


def test_swapped_files_are_recomputed_and_swapping_back_reuses_the_work(write_files, in_process, capsys):
    code = "import mcstudy\n@mcstudy.design(truth=lambda site: {'mean': 10.0 * site})\ndef sites(rng, site=1):\n"
    write_files({"code.py": code + "    return {'y': rng.normal(float(open(f'site{site}.txt').read()), size=9)}"})
    study = {"design": "code.py:sites", "methods": ["t"], "grid": {"site": [1, 2]}, "replicates": 40}

    def run_with_means(first, second):
        write_files({"site1.txt": first, "site2.txt": second})
        backdate_files()
        return run_study(study)

    mislabelled = run_with_means("20", "10")
    assert_same(run_with_means("10", "20"), run_study(study, out=None))
    assert "a data file has changed: site1.txt, site2.txt" in capsys.readouterr().err
    assert_same(run_with_means("20", "10"), mislabelled)
    assert "Reused 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("shift", "change"),
    [("float(open(f'{n}.txt').read())", "1e-5"), ("float(os.environ.get(f'SHIFT_{n}', 0))", "100")],
)
def test_change_in_one_cell_outside_the_preflight_is_recomputed(shift, change, write_files, in_process, monkeypatch):
    write_files({"code.py": PREAMBLE + define_method("shifted", shift), **{f"{n}.txt": "0" for n in range(2, 22)}})
    backdate_files()
    study = build_study("shifted", grid={"n": "2..21"})
    before = run_study(study)
    write_files({"5.txt": change})
    monkeypatch.setenv("SHIFT_5", change)
    assert get_shifts(before, run_study(study)) == [float(change) * (n == 5) for n in range(2, 22)]


@pytest.fixture
def shifted_study(write_files, in_process, monkeypatch):
    write_files({"code.py": PREAMBLE + define_method("shifted", "float(os.environ['SHIFT'])")})
    monkeypatch.setenv("SHIFT", "0")
    return build_study("shifted", grid={"n": [5, 6]})


def change_during_run(monkeypatch, change):
    """Make each job a task of its own, and call `change` before the second."""
    run_jobs = worker.Worker.run_jobs
    calls = []

    def run_after_change(self, jobs):
        calls.append(jobs)
        if len(calls) == 2:
            change()
        return run_jobs(self, [job._replace(max_task_seconds=0) for job in jobs])

    monkeypatch.setattr(worker.Worker, "run_jobs", run_after_change)


def test_data_file_edited_during_a_run_stops_it(write_files, in_process, monkeypatch):
    write_files({"code.py": PREAMBLE + define_method("shifted", "float(open('k.txt').read())"), "k.txt": "0"})
    backdate_files()
    study = build_study("shifted")
    expected = run_study(study, out=None)
    write_files({"edited.txt": "1e-5"})
    with monkeypatch.context() as patch:
        change_during_run(patch, lambda: Path("edited.txt").replace("k.txt"))
        with pytest.raises(RunError, match=r"the data file k\.txt is not as it was"):
            run_study(study)
    write_files({"k.txt": "0"})
    backdate_files()
    assert_same(run_study(study), expected)


@pytest.mark.parametrize("check_share", [np.inf, 1e-9])
def test_unwatched_input_changed_during_a_run_stops_it(check_share, shifted_study, monkeypatch):
    expected = run_study(shifted_study, out=None)
    with monkeypatch.context() as patch:
        patch.setattr(verification, "MAX_CHECK_SHARE", check_share)  # a check after every task, or only at the end
        change_during_run(patch, lambda: patch.setenv("SHIFT", "100"))
        with pytest.raises(RunError, match=r"the estimate of mean .* is not as it was"):
            run_study(shifted_study)
    assert mcstudy.status("out").replicates_done == (1 if check_share > 1 else 0)
    assert_same(run_study(shifted_study), expected)


def test_outputs_and_timings_of_user_code_do_not_prevent_reuse(write_files, in_process, capsys):
    code = """
import time, mcstudy, numpy as np
def logged(y):
    with open("scratch.txt", "w") as file:
        file.write(str(y.mean()))
    estimate = float(open("scratch.txt").read())
    return {"mean": mcstudy.Estimate(estimate, se=1.0, seconds=time.time(), noise=np.random.random())}
"""
    write_files({"code.py": code})
    run_study(build_study("logged"))
    run_study(build_study("logged", replicates=50))
    assert "Reused 80% of the work: 40 of 50" in capsys.readouterr().err


@pytest.mark.parametrize(
    "code",
    [
        "def method(y):\n    return {'mean': mcstudy.Estimate(y.mean(), size=get_shift() + 1)}",
        "@mcstudy.estimand\ndef peak(y):\n    return y.mean() + get_shift()\n"
        "def method(y):\n    return {'peak': mcstudy.Estimate(y.mean())}",
    ],
    ids=["extra", "simulated truth"],
)
def test_change_that_leaves_the_estimates_equal_is_recomputed(code, write_files, in_process, monkeypatch):
    write_files({"code.py": PREAMBLE + "get_shift = lambda: float(os.environ['SHIFT'])\n" + code})
    for shift in ("0", "100"):
        monkeypatch.setenv("SHIFT", shift)
        results = run_study(build_study("method"))
    assert_same(results, run_study(build_study("method"), out=None))


def test_work_without_check_values_is_not_reused(shifted_study, monkeypatch, capsys):
    before = run_study(shifted_study)
    shutil.rmtree("out/checks")
    monkeypatch.setenv("SHIFT", "100")
    assert get_shifts(before, run_study(shifted_study)) == [100, 100]
    assert "its check values are missing" in capsys.readouterr().err


def test_plan_is_recomputed_after_a_change_that_its_preflight_does_not_see(write_files, in_process, monkeypatch):
    code = PREAMBLE + "@mcstudy.method(batch=True)\ndef scaled(y, n):\n"
    code += "    se = (float(os.environ['SCALE']) if n < 12 else 1) * 10 / n\n"
    write_files({"code.py": code + "    return {'mean': mcstudy.Estimate(y.mean(axis=0), se=se + 0 * y[0])}"})
    study = build_study("scaled", plan={"goal": "model_se", "at_most": 1.01, "between": [2, 60]})
    solutions = []
    for scale in ("1", "0.5"):
        monkeypatch.setenv("SCALE", scale)
        solutions += mcstudy.plan(study, out="out", jobs=1).plan.n.tolist()
    assert solutions == [10, 5]


@pytest.mark.parametrize("directories", [("a", "b"), ("a", "a")])
def test_shards_that_disagree_are_never_combined(directories, shifted_study, monkeypatch):
    for number, directory in enumerate(directories, 1):
        monkeypatch.setenv("SHIFT", str(100 * number))
        run_study(shifted_study, out=directory, shard=(number, 2))
    if directories == ("a", "b"):
        with pytest.raises(InputError, match="shifted they computed different results"):
            mcstudy.merge(*directories, out="merged")
    else:
        assert mcstudy.merge("a").summary.replicates.tolist() == [20, 20]


def test_merged_and_moved_work_is_reused(shifted_study, monkeypatch, capsys, tmp_path_factory):
    for number in (1, 2):
        run_study(shifted_study, out=f"shard{number}", shard=(number, 2))
    mcstudy.merge("shard1", "shard2", out="out")
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("moved") / "project"))
    run_study(shifted_study)
    assert "Reused 100%" in capsys.readouterr().err


def test_recompute_reuses_nothing_and_its_work_is_reused_afterwards(shifted_study, monkeypatch, capsys):
    before = run_study(shifted_study)
    monkeypatch.setenv("SHIFT", "1e-5")  # below the tolerance of check values
    recomputed = run_study(shifted_study, recompute=True)
    assert get_shifts(before, recomputed) == [1e-5, 1e-5]
    assert "Reused" not in capsys.readouterr().err
    assert_same(run_study(shifted_study), recomputed)
    with pytest.raises(InputError, match="cannot be combined with --shard"):
        run_study(shifted_study, recompute=True, shard="1/2")


@pytest.mark.parametrize("changes_results", [False, True])
def test_library_upgrade_discards_only_work_that_it_changes(changes_results, command, monkeypatch):
    arguments = ["run", "one_sample", "methods=t", "n=5..40", "--replicates=100", "--quiet"]
    assert command(*arguments)[0] == 0
    monkeypatch.setitem(fingerprints.get_versions(), "scipy", "99.0")
    if changes_results:
        monkeypatch.setattr("mcstudy.evaluation.intervals.t_critical", lambda *_: 2.0)
    _, stdout, stderr = command(*arguments, "--dry-run")
    assert f"with {'3,600' if changes_results else 0} replicates" in stdout
    assert ("scipy from" in stderr) == changes_results
    assert ("Reused 100%" in command(*arguments)[2]) != changes_results
    assert mcstudy.load("results/one_sample").manifest["versions"]["scipy"] == "99.0"


def test_manifest_records_the_libraries_of_user_code(write_files, in_process):
    write_files({"code.py": PREAMBLE + "import pyarrow.csv, dateutil\n" + define_method("shifted", 0)})
    libraries = run_study(build_study("shifted")).manifest["libraries"]
    assert libraries.keys() == {"pyarrow", "python-dateutil"}
    assert libraries["pyarrow"] == pa.__version__


def test_dask_workers_with_other_inputs_do_not_contribute(write_files, in_process, monkeypatch, tmp_path, capsys):
    code = PREAMBLE + "import helper\n"
    code += define_method("shifted", "helper.K + float(open('k.txt').read()) + float(os.environ['SHIFT'])")
    write_files({"code.py": code, "k.txt": "0", "node/k.txt": "0", "path/helper.py": "K = 0"})
    backdate_files()
    monkeypatch.setenv("SHIFT", "0")
    monkeypatch.syspath_prepend(tmp_path / "path")
    study = build_study("shifted", grid={"n": "5..12"}, replicates=2000)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        cluster.get_client() as client,
    ):
        first_worker, _ = client.nthreads()

        def run_on_cluster():
            sys.modules.pop("helper", None)  # as a new command would
            return run_study(study, scheduler=cluster.scheduler_address)

        before = run_on_cluster()
        write_files({"path/helper.py": "K = 100"})  # the workers have imported the old module
        assert get_shifts(before, run_on_cluster()) == [100] * 8

        study["seed"] = 2
        client.run(lambda: os.environ.update(SHIFT="100"), workers=[first_worker])
        assert_same(run_on_cluster(), run_study(study, out=None))
        assert "is not used, because for the method shifted" in capsys.readouterr().err

        study["seed"] = 3
        write_files({"node/k.txt": "1e-9"})
        backdate_files()
        client.run(os.chdir, tmp_path / "node")
        with pytest.raises(RunError, match=r"the data file k\.txt is not as it was"):
            run_on_cluster()
        assert mcstudy.status("out").replicates_done == 0
