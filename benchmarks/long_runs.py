"""The cost of a very long run's stored work, and of feeding many workers from one parent.

Usage: python benchmarks/long_runs.py [night] [night_format_1] [parent]

night: one real task's records are stored at successive ranges, as 64 cores would store them in 12 hours.
night_format_1: the same with a part for every flush and no merging, as format 1 stored it.
parent: the scheduler feeds 1,000 simulated workers, which replay a real task's result at its measured speed.
"""

import concurrent.futures
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
from scaling import time_process

import mcstudy
from mcstudy.execution import scheduler as scheduler_module
from mcstudy.execution.backends import DaskBackend, InProcessBackend
from mcstudy.execution.job_queue import ReplicateRequest
from mcstudy.execution.options import ExecutionOptions
from mcstudy.simulation.verification import run_monitored_jobs
from mcstudy.simulation.worker import Job, Worker
from mcstudy.storage import part_files
from mcstudy.storage.directory import read_manifest
from mcstudy.storage.parts import PartStore
from mcstudy.study.study import Study

STUDY = {"design": "two_groups", "methods": ["welch", "student"]}
ARGUMENTS = ["two_groups", "methods=welch,student", "--quiet"]
CORE_COUNT = 64
FLUSH_COUNT = 12 * 3600 // 4
TASKS_PER_FLUSH = 4 * CORE_COUNT  # tasks of 1 s, and a flush every 4 s
TASK_REPLICATES = 1000
REPLICATES = FLUSH_COUNT * TASKS_PER_FLUSH * TASK_REPLICATES
WORKER_COUNT = 1000


def start_night(directory):
    """Run one task in `directory`, raise the study's replicates to a night's, and return the task's records."""
    with mock.patch.object(PartStore, "add_records", autospec=True, side_effect=PartStore.add_records) as add_records:
        mcstudy.run(STUDY, out=directory, replicates=TASK_REPLICATES, progress=False)
    with mock.patch.object(scheduler_module.Scheduler, "run_requests"):
        mcstudy.run(STUDY, out=directory, replicates=REPLICATES, progress=False)
    records = [*call.args[1] for call in add_records.call_args_list]
    assert len(records) == len(read_manifest(directory).tracks)
    return records


def store_night(directory):
    records = start_night(directory)
    store = PartStore(directory, print)
    max_file_count = 0
    # Only every 16th flush is made, to shorten the benchmark. The stored ranges do not depend on the flushes.
    with store.merge_consecutive_records([(records[0].cell, TASK_REPLICATES, REPLICATES)]):
        for index, start in enumerate(range(TASK_REPLICATES, REPLICATES, TASK_REPLICATES)):
            stop = start + TASK_REPLICATES
            store.add_records([type(record)(*record[:2], start, stop, *record[4:]) for record in records])
            if index % (16 * TASKS_PER_FLUSH) == 0:
                store.flush_records()
                max_file_count = max(max_file_count, len(os.listdir(directory / "parts")))
    store.close()
    return max_file_count


def store_night_unmerged(directory):
    table = part_files.build_part_table(start_night(directory) * TASKS_PER_FLUSH)
    for path in (directory / "parts").iterdir():
        path.unlink()
    task_indices = np.arange(len(table)) // (len(table) // TASKS_PER_FLUSH)
    for flush_index in range(FLUSH_COUNT):
        starts = (flush_index * TASKS_PER_FLUSH + task_indices) * TASK_REPLICATES
        table = table.set_column(2, "start", pa.array(starts)).set_column(3, "stop", pa.array(starts + TASK_REPLICATES))
        with mock.patch.object(os, "fsync"):
            part_files.write_part(directory / "parts", [table], as_checkpoint=False)
    return FLUSH_COUNT


def measure_night(store_tasks, command_names):
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "night")
        max_file_count = store_tasks(directory)
        sizes = [path.stat().st_size for path in (directory / "parts").iterdir()]
        yield "parts", f"{len(sizes):,} files of {sum(sizes) / 1e6:.2f} MB in all; at most {max_file_count:,} meanwhile"
        commands = {
            "resume": ["run", *ARGUMENTS, "--replicates", REPLICATES, "--out", directory],
            "status": ["status", directory],
            "merge": ["merge", directory, "--quiet"],
        }
        for name in command_names:
            seconds, megabytes = time_process(*commands[name])
            yield name, f"{seconds:.1f} s, {megabytes:.0f} MB"
        assert set(mcstudy.load(directory).summary.replicates) == {REPLICATES}


class SimulatedCluster(InProcessBackend):
    """Workers that replay `template`, the result of one job, and take `job_seconds + replicate_seconds` × count.

    Arguments are pickled and results unpickled, as a parent must. The rest of a task's time is not the parent's.
    """

    is_asynchronous = True

    def __init__(self, template, job_seconds, replicate_seconds):
        self.template = template
        self.job_seconds = job_seconds
        self.replicate_seconds = replicate_seconds
        self.task_count = 0
        self.worker_seconds = 0.0
        self.simulation_seconds = 0.0

    def count_workers(self):
        return WORKER_COUNT

    def count_slots(self):
        return 2 * WORKER_COUNT

    def submit_task(self, step, task, timeout_seconds):
        pickle.dumps(task)
        jobs = task.jobs
        start_time = time.process_time()
        records = [
            record._replace(cell=job.cell.key, start=job.start, stop=job.stop, values=bytes(bytearray(record.values)))
            for job in jobs
            for record in self.template.result.records
        ]
        seconds = sum(self.job_seconds + self.replicate_seconds * (job.stop - job.start) for job in jobs)
        message = pickle.dumps(
            self.template._replace(result=self.template.result._replace(records=records, seconds=seconds))
        )
        self.task_count += 1
        self.worker_seconds += seconds
        self.simulation_seconds += time.process_time() - start_time
        future = concurrent.futures.Future()
        future.set_result(pickle.loads(message))
        return future


def time_job(scheduler, worker, job):
    task = scheduler._monitor.build_task([job], is_remote=False, seconds_per_worker=0.0)
    run_monitored_jobs(worker, task)
    start_time = time.process_time()
    result = run_monitored_jobs(worker, task)
    return result, time.process_time() - start_time


def measure_dask_task_seconds():
    """Return the CPU seconds of the parent for each empty task, on a local Dask cluster in other processes."""
    program = (
        "import distributed\n"
        "cluster = distributed.LocalCluster(n_workers=1, processes=False, protocol='tcp', host='127.0.0.1',"
        " dashboard_address='127.0.0.1:0')\n"
        "print(cluster.scheduler_address, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        backend = DaskBackend(process.stdout.readline().strip())
        study = Study.read(STUDY)
        backend.load_study(study.spec, study.resolver.snapshot)
        backend.submit_task(isinstance, Worker, None).result()
        start_time = time.process_time()
        concurrent.futures.wait([backend.submit_task(isinstance, Worker, None) for _ in range(300)])
        seconds = (time.process_time() - start_time) / 300
        backend.close()
        process.communicate("\n")
    return seconds


def measure_parent():
    dask_seconds = measure_dask_task_seconds()
    yield "Dask's client, for each task", f"{1e3 * dask_seconds:.1f} ms"
    for cell_count, replicates in ((1, 10**12), (8000, 10**8), (100_000, 10**7), (100_000, 10**6), (100_000, 10**3)):
        study = Study.read(STUDY | {"grid": {"difference": range(cell_count)}, "replicates": replicates})
        with (
            tempfile.TemporaryDirectory() as directory,
            scheduler_module.open_scheduler(
                study, ExecutionOptions(max_workers=1), output_directory=Path(directory)
            ) as scheduler,
        ):
            worker = Worker(scheduler.resolved_study.spec)
            job = Job(study.cells[0], 0, 10, scheduler.resolved_study.tracks, 0.0)
            template, job_seconds = time_job(scheduler, worker, job)
            replicate_seconds = time_job(scheduler, worker, job._replace(stop=10**6))[1] / 10**6
            cluster = scheduler._backend = SimulatedCluster(template, job_seconds, replicate_seconds)
            store = PartStore(Path(directory), print)
            scheduler.attach_store(store)
            start_time = time.process_time()
            scheduler.run_requests([ReplicateRequest(cell, stop=replicates) for cell in study.cells], store)
            store.close()
            parent_seconds = time.process_time() - start_time - cluster.simulation_seconds
        parent_seconds += dask_seconds * cluster.task_count
        yield (
            f"{cell_count:,} cells × {replicates:,} replicates, {cluster.worker_seconds / cell_count:.3g} s a cell",
            f"{parent_seconds:.1f} s of parent CPU for {cluster.task_count:,} tasks and "
            f"{cluster.worker_seconds:,.0f} s of work: {WORKER_COUNT * parent_seconds / cluster.worker_seconds:.0%} "
            f"of a core to feed {WORKER_COUNT:,}",
        )


CHECKS = {
    "night": lambda: measure_night(store_night, ["resume", "status", "merge"]),
    "night_format_1": lambda: measure_night(store_night_unmerged, ["status", "merge"]),
    "parent": measure_parent,
}

if __name__ == "__main__":
    print("| check | measure | result |\n| --- | --- | --- |")
    for check in sys.argv[1:] or ["night", "parent"]:
        for measure, result in CHECKS[check]():
            print(f"| {check} | {measure} | {result} |", flush=True)
