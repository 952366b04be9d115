"""Long runs leave few parts and few ranges, and no interruption or second process loses a flushed replicate."""

import itertools
import math
import os
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

import mcstudy
from mcstudy.execution import job_queue, scheduler
from mcstudy.scoring.tallies import TallyAccumulator, TallyKey
from mcstudy.storage import aggregation, estimates, part_files, parts
from mcstudy.storage.aggregation import TallyReader
from mcstudy.storage.parts import PartStore

KEY = TallyKey("extras", "raw", "mean", name="index")
TRACK = {"key": "track", "method": "method", "reference": None, "rows": []}
ALL_TABLES = ("summary", "p_values", "comparisons", "failures", "extras", "estimates")


def build_record(start, stop, cell="cell"):
    """Build the record of a method whose extra is its replicate's index."""
    accumulator = TallyAccumulator()
    count = stop - start
    accumulator.get_tally(KEY)["average"] = count, (start + stop - 1) / 2, count * (count**2 - 1) / 12
    return accumulator.to_record(cell, "track", start, stop)


def open_store(directory, *, read_only=False):
    store = PartStore(directory, pytest.fail)
    store.load_index({"track"}, read_only=read_only)
    return store


def read_average(store, stop):
    return TallyReader(store, ["cell"], [stop], [TRACK]).read_tallies()["extras"].tallies[0]


def assert_has_each_replicate_once(store, stop):
    np.testing.assert_allclose(read_average(store, stop), [stop, (stop - 1) / 2, stop * (stop**2 - 1) / 12], rtol=1e-12)


def list_parts(directory):
    return list((directory / "parts").glob("[!.]*"))


def add_replicates(store, indices):
    for index in indices:
        store.add_records([build_record(index, index + 1)])
        store.flush_records()


@given(lengths=st.lists(st.integers(1, 50), min_size=1, max_size=60), generator=st.randoms(use_true_random=True))
def test_merged_ranges_do_not_depend_on_arrival_order_or_flushes(lengths, generator):
    bounds = [0, *itertools.accumulate(lengths)]
    records = list(itertools.starmap(build_record, itertools.pairwise(bounds)))
    outcomes = []
    for arrival_order in (records, generator.sample(records, len(records))):
        store = PartStore(None, pytest.fail)
        with store.merge_consecutive_records([("cell", 0, bounds[-1])]):
            for record in arrival_order:
                store.add_records([record])
                if generator.random() < 0.3:
                    store.flush_records()
        assert_has_each_replicate_once(store, bounds[-1])
        ranges = [stored[:2] for stored in store.find_cover("cell", "track", 0, bounds[-1])]
        outcomes.append((ranges, read_average(store, bounds[-1]).tobytes()))
    assert outcomes[0] == outcomes[1]


def test_long_run_leaves_one_part_with_logarithmically_many_ranges(tmp_path):
    store = open_store(tmp_path)
    with store.merge_consecutive_records([("cell", 0, 10_000)]):
        for start in range(0, 10_000, 200):
            store.add_records([build_record(index, index + 1) for index in range(start, start + 200)])
            store.flush_records()
            assert len(list_parts(tmp_path)) <= 8
    store.close()
    assert len(list_parts(tmp_path)) == 1
    store = open_store(tmp_path)
    assert_has_each_replicate_once(store, 10_000)
    assert len(store.find_cover("cell", "track", 0, 10_000)) < 6 * math.log(10_000)
    for stop in range(1, 10_000, 97):  # a smaller study recomputes at most a fifth
        assert sum(end - start for start, end in store.find_missing_ranges("cell", "track", 0, stop)) <= stop / 5


@pytest.mark.parametrize("max_open_part_bytes", [1000, 1 << 20])
def test_kill_before_any_file_operation_loses_no_flushed_replicate(tmp_path, monkeypatch, max_open_part_bytes):
    monkeypatch.setattr(parts, "_MAX_OPEN_PART_BYTES", max_open_part_bytes)
    directory = tmp_path / "run"
    flushed_indices = []
    crash_states = []

    def copy_directory_before(operation):
        def run_operation(*arguments, **options):
            copy = shutil.copytree(directory, tmp_path / str(len(crash_states)))
            crash_states.append((copy, set(flushed_indices)))
            return operation(*arguments, **options)

        return run_operation

    store = open_store(directory)
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copy_directory_before(getattr(Path, name)))
        with store.merge_consecutive_records([("cell", 0, 30)]):
            for index in sorted(range(30), key=lambda index: index + 4 * random.Random(index).random()):
                add_replicates(store, [index])
                flushed_indices.append(index)
        store.close()
    assert len(crash_states) > 60
    for copy, expected_indices in crash_states:
        resumed = open_store(copy)
        missing_ranges = resumed.find_missing_ranges("cell", "track", 0, 30)
        assert not expected_indices & {*range(*bounds) for bounds in missing_ranges}
        resumed.add_records(list(itertools.starmap(build_record, missing_ranges)))
        resumed.close()
        assert_has_each_replicate_once(open_store(copy, read_only=True), 30)
        assert not any(map(part_files.is_checkpoint, list_parts(copy)))


@pytest.mark.parametrize("mode", ["read-only", "used before deletion", "used after deletion"])
def test_second_store_is_consistent_when_the_writer_deletes_its_checkpoints(tmp_path, mode):
    writer = open_store(tmp_path)
    with writer.merge_consecutive_records([("cell", 0, 40)]):
        add_replicates(writer, range(20))
        second = open_store(tmp_path, read_only=mode == "read-only")
        if mode == "used before deletion":
            assert second.find_missing_ranges("cell", "track", 0, 20) == []
        add_replicates(writer, range(20, 40))
    writer.close()
    missing_ranges = second.find_missing_ranges("cell", "track", 0, 20)
    assert missing_ranges == ([(0, 20)] if mode == "used after deletion" else [])
    second.add_records(list(itertools.starmap(build_record, missing_ranges)))
    second.close()
    assert_has_each_replicate_once(second, 20)
    assert_has_each_replicate_once(open_store(tmp_path), 40)


def test_listing_is_repeated_when_a_checkpoint_is_replaced_during_it(tmp_path, monkeypatch):
    writer = open_store(tmp_path)
    add_replicates(writer, range(5))
    read_content = part_files.read_part_content
    monkeypatch.setattr(part_files, "read_part_content", lambda path: writer.close() or read_content(path))
    assert_has_each_replicate_once(open_store(tmp_path, read_only=True), 5)


def test_interleaved_shards_leave_one_part_each(tmp_path):
    first = open_store(tmp_path)
    with first.merge_consecutive_records([("cell", 0, 30)]):
        add_replicates(first, range(10))
        second = open_store(tmp_path)
        assert second.find_missing_ranges("cell", "track", 30, 60) == [(30, 60)]
        assert second.find_cover("cell", "track", 0, 60)
        with second.merge_consecutive_records([("cell", 30, 60)]):
            add_replicates(second, range(30, 45))
            add_replicates(first, range(10, 30))
            add_replicates(second, range(45, 60))
    first.close()
    second.close()
    assert len(list_parts(tmp_path)) == 2
    assert_has_each_replicate_once(open_store(tmp_path), 60)


def test_unmerged_parts_are_read_without_holding_their_tallies(tmp_path, monkeypatch):
    monkeypatch.setattr(aggregation, "_MAX_UNMERGED_ROWS", 500)
    monkeypatch.setattr(aggregation, "_SELECTION_CHUNK_SIZE", 700)
    for start in range(0, 20_000, 500):  # as format 1 wrote them
        table = part_files.build_part_table([build_record(index, index + 1) for index in range(start, start + 500)])
        part_files.write_part(tmp_path / "parts", [table], as_checkpoint=False)
    store = open_store(tmp_path, read_only=True)
    assert_has_each_replicate_once(store, 20_000)
    reader = TallyReader(store, ["cell"], [20_000], [TRACK])
    tracemalloc.start()
    reader.read_tallies()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20_000 * (24 + 40) / 2  # half of the tallies and their identifiers


def estimate_unreliably(y):
    if y[0] > y[1] > y[2] > y[3]:
        raise ValueError(f"decreasing from {y[0]}")
    if y[0] < y[1] < y[2] < y[3]:
        raise KeyError(y[0])
    return {"mean": mcstudy.Estimate(y.mean(), se=y.std(), df=4, first=y[0])}


def test_tables_and_their_row_order_do_not_depend_on_task_sizes(tmp_path, monkeypatch):
    study = {
        "design": "one_sample",
        "methods": ["t", estimate_unreliably],
        "parameters": {"sd": 200},
        "grid": {"n": [5, 8]},
        "scales": ["raw", "log"],
        "levels": [0.95, 0.8],
        "estimands": ["mean"],
        "keep": "estimates",
        "replicates": 150,
    }
    expected = mcstudy.run(study, jobs=1)
    monkeypatch.setattr(job_queue, "_MAX_TASK_COST", 100)
    monkeypatch.setattr(scheduler, "_FLUSH_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(parts, "_MAX_OPEN_PART_BYTES", 100_000)
    monkeypatch.setattr(estimates, "_MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(estimates, "_CHUNK_BYTES", 20_000)
    actual = mcstudy.run(study, out=tmp_path, jobs=1)
    assert len(list_parts(tmp_path)) > 2
    assert actual.failures.reason.nunique() > 3
    assert_same(actual, expected, ALL_TABLES)
    keys = ["cell", "method", "scale", "estimand", "against", "level"]
    pd.testing.assert_frame_equal(actual.estimates[keys][::150].reset_index(drop=True), actual.summary[keys])
    assert actual.estimates.replicate.tolist() == list(range(1, 151)) * len(actual.summary)


def test_unreadable_part_or_manifest_is_reported_with_its_cause(command, monkeypatch):
    assert command("run", "one_sample", "methods=t", "--replicates=10", "--out=out")[0] == 0
    read_bytes = Path.read_bytes
    for directory_name, expected_status in (("parts", 3), ("out", 2)):

        def deny_access(path, directory_name=directory_name):
            if path.parent.name == directory_name:
                raise PermissionError(13, os.strerror(13))
            return read_bytes(path)

        monkeypatch.setattr(Path, "read_bytes", deny_access)
        status, _, stderr = command("status", "out")
        assert (status, "Could not read" in stderr, os.strerror(13) in stderr) == (expected_status, True, True)
