"""The tasks of a job queue partition its replicates."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcstudy.execution.job_queue import JobQueue, estimate_cost
from mcstudy.simulation.worker import Job
from mcstudy.study.grid import Cell


@given(
    replicate_counts=st.lists(st.integers(1, 200), min_size=2, max_size=6),
    max_task_replicates=st.integers(1, 300),
    slot_count=st.integers(1, 4),
    seconds_per_cost_unit=st.sampled_from([0.0, 1e-6, 1e-2]),
)
def test_tasks_contain_each_replicate_once_except_in_failed_cells(
    replicate_counts, max_task_replicates, slot_count, seconds_per_cost_unit
):
    cells = [Cell({}, str(index), "", 10) for index in range(len(replicate_counts))]
    jobs = [Job(cell, 0, count, (), 0.0) for cell, count in zip(cells, replicate_counts, strict=True)]
    queue = JobQueue(jobs, seconds_per_cost_unit, max_task_replicates)
    actual = {cell.key: [] for cell in cells}
    while queue:
        task = queue.pop_task(failed_cell_keys={"0"}, slot_count=slot_count)
        assert sum(job.stop - job.start for job in task.jobs) <= max_task_replicates
        for job in task.jobs:
            actual[job.cell.key] += range(job.start, job.stop)
        queue.record_completion(task.jobs, unfinished_jobs=[], seconds=None, job_count=len(task.jobs))
    assert actual == {job.cell.key: list(range(job.stop)) for job in jobs} | {"0": []}
    assert queue.remaining_cost == 0


@pytest.mark.parametrize("replicates_per_cell", [10**9, 10**5])
@pytest.mark.parametrize("slot_count", [400, 2000])
def test_tasks_lengthen_so_that_their_rate_is_bounded(slot_count, replicates_per_cell):
    seconds_per_cost_unit = 1e-7
    jobs = [Job(Cell({}, str(index), "", 10), 0, replicates_per_cell, (), 0.0) for index in range(100_000)]
    task = JobQueue(jobs, seconds_per_cost_unit).pop_task(set(), slot_count)
    seconds = sum(map(estimate_cost, task.jobs)) * seconds_per_cost_unit
    assert slot_count / seconds < 260
    assert task.jobs[0].max_task_seconds > 1.5 * seconds


def test_short_run_is_still_spread_over_many_slots():
    queue = JobQueue([Job(Cell({}, "cell", "", 84), 0, 2000 * 100_000, (), 0.0)], seconds_per_cost_unit=1e-7)
    (job,) = queue.pop_task(set(), slot_count=2000).jobs
    assert job.stop == pytest.approx(100_000, rel=0.01)
