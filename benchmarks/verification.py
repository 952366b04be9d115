"""Measure the CPU time that check values add to a run of user code, and the cost of verifying its stored work."""

import tempfile
import time
from pathlib import Path
from unittest import mock

import mcstudy
from mcstudy.execution import backends, monitor, reuse, scheduler
from mcstudy.simulation.verification import MonitoredJobs

CODE = """
import mcstudy

def plain(y):
    return {"mean": mcstudy.Estimate(y.mean(), se=y.std(ddof=1) / len(y) ** 0.5, df=len(y) - 1)}

@mcstudy.method(batch=True)
def batch(y):
    return {"mean": mcstudy.Estimate(y.mean(axis=0), se=y.std(axis=0, ddof=1) / len(y) ** 0.5, df=len(y) - 1)}
"""
CASES = [("plain", 4, 15_000), ("plain", 100, 500), ("batch", 4, 2_000_000), ("batch", 500, 10_000)]
REPEAT_COUNT = 3


def time_run(study: dict[str, object], directory: Path) -> float:
    """Return the CPU seconds of one run."""
    start_time = time.process_time()
    mcstudy.run(study, out=directory, jobs=1, progress=False)
    return time.process_time() - start_time


def time_case(study: dict[str, object]) -> tuple[float, float, float]:
    """Return the CPU seconds of a run without check values, of one with them, and of its rerun."""
    with tempfile.TemporaryDirectory() as directory:
        with (
            mock.patch.object(reuse.StoredWork, "needs_checks", lambda *_: False),
            mock.patch.object(monitor.RunMonitor, "build_task", lambda _, jobs, **__: MonitoredJobs(jobs)),
        ):
            unchecked = time_run(study, Path(directory, "unchecked"))
        return unchecked, time_run(study, Path(directory, "checked")), time_run(study, Path(directory, "checked"))


def main() -> None:
    """Print a Markdown table."""
    print("| method | cells | replicates | unchecked, s | checked, s | overhead | complete rerun, s |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    # User code runs in this process, so that its CPU time is counted.
    in_process = mock.patch.object(scheduler, "_create_local_backend", lambda *_: backends.InProcessBackend())
    with tempfile.TemporaryDirectory() as directory, in_process, mock.patch("sys.stderr"):
        Path(directory, "code.py").write_text(CODE)
        for method, cell_count, replicates in CASES:
            study = {"design": "one_sample", "methods": [f"{directory}/code.py:{method}"], "replicates": replicates}
            study["grid"] = {"mean": list(range(cell_count))}
            unchecked, checked, rerun = map(min, zip(*(time_case(study) for _ in range(REPEAT_COUNT)), strict=True))
            print(
                f"| {method} | {cell_count} | {replicates:,} | {unchecked:.2f} | {checked:.2f} "
                f"| {checked / unchecked - 1:.1%} | {rerun:.2f} |"
            )


if __name__ == "__main__":
    main()
