"""Run a plan from start to finish: select its rows, solve them, and write the tables."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mcstudy.errors import CancelledError
from mcstudy.execution.job_queue import ReplicateRequest
from mcstudy.execution.manifest_builder import build_study_manifest
from mcstudy.execution.options import ExecutionOptions
from mcstudy.execution.resolved_study import build_unresolved_study
from mcstudy.execution.resource_estimate import estimate_resources
from mcstudy.execution.reuse import retry_without_stale_work
from mcstudy.execution.scheduler import open_scheduler
from mcstudy.formatting import format_count, format_duration
from mcstudy.hashing import compute_digest
from mcstudy.output_guard import track_inputs
from mcstudy.planning.measurement import CellMeasurer
from mcstudy.planning.problem import EnumerationTooLargeError, PlanningProblem
from mcstudy.planning.rows import select_rows
from mcstudy.planning.solver import solve_rows
from mcstudy.planning.tables import build_plan_tables
from mcstudy.reporting.terminal import console
from mcstudy.results import Results, StrPath, load
from mcstudy.running import RunOutcome, build_execution_options, open_study_store
from mcstudy.simulation.preflight import MethodAlwaysFailedError
from mcstudy.storage.directory import check_writable, get_plan_directory, initialize_directory, write_tables
from mcstudy.storage.manifest import Manifest
from mcstudy.storage.parts import PartStore
from mcstudy.study.settings import StudySource, read_source


def _build_plan_manifest(study_manifest: Manifest, problem: PlanningProblem) -> Manifest:
    """Derive the manifest of a plan from `study_manifest`, the manifest of `problem.study`."""
    parameters = dict(study_manifest.study["parameters"])
    parameters.pop(problem.solved_parameter, None)
    plan_settings = problem.plan_settings.model_dump(mode="json") | {"solve": problem.solved_parameter}
    metadata = study_manifest.metadata | {
        "kind": "plan",
        "study": study_manifest.study | {"parameters": parameters, "plan": plan_settings},
        "tracks": [],
        "fingerprint": compute_digest("plan", study_manifest.fingerprint),
    }
    return dataclasses.replace(study_manifest, metadata=metadata)


def _build_unsolved_results(problem: PlanningProblem, options: ExecutionOptions) -> Results:
    study_manifest = build_study_manifest(build_unresolved_study(problem.study, options))
    return Results(_build_plan_manifest(study_manifest, problem).metadata, {})


def _solve_problem(
    problem: PlanningProblem, output_directory: Path | None, options: ExecutionOptions, progress: bool | None
) -> RunOutcome:
    table_directory = output_directory and get_plan_directory(output_directory)
    for directory in filter(None, {output_directory, table_directory}):
        check_writable(directory)
    try:
        with console.show_progress(progress) as report_progress, options.cancellation.handle_signals():
            search = functools.partial(_search_solutions, problem, output_directory, report_progress)
            return retry_without_stale_work(search, options)
    except CancelledError:
        return RunOutcome(_build_unsolved_results(problem, options), options.cancellation.reason, has_started=False)


def _search_solutions(
    problem: PlanningProblem,
    output_directory: Path | None,
    report_progress: console.ProgressCallback,
    options: ExecutionOptions,
) -> RunOutcome:
    table_directory = output_directory and get_plan_directory(output_directory)
    with open_scheduler(problem.study, options, report_progress, output_directory) as scheduler:
        resolved_study = scheduler.resolved_study
        study_manifest = build_study_manifest(resolved_study)
        manifest = _build_plan_manifest(study_manifest, problem)
        # Rows are selected with an in-memory store, so that an invalid goal creates no directory.
        store = PartStore(None, options.notify)
        measurer = CellMeasurer(problem=problem, scheduler=scheduler, manifest=study_manifest, store=store)
        try:
            rows = select_rows(measurer)
            if table_directory:
                if not problem.enumerates_by_default:  # otherwise a switch to sampling may still change the manifest
                    initialize_directory(table_directory, manifest, options.notify)
                store = open_study_store(resolved_study, output_directory, options)
            else:  # the tallies that selected the rows have no check values, so they would be taken for stale work
                store = PartStore(None, options.notify)
            scheduler.attach_store(store)
            solutions = solve_rows(
                dataclasses.replace(measurer, store=store), rows, lambda status: report_progress(0, 0, status)
            )
            scheduler.finish_run()
        except CancelledError:
            solutions = None
        store.close()
    if table_directory:
        initialize_directory(table_directory, manifest, options.notify)
    if solutions is None:
        return RunOutcome(Results(manifest.metadata, {}, table_directory), options.cancellation.reason)
    tables = build_plan_tables(problem, resolved_study.spec, solutions)
    files = write_tables(table_directory, manifest.fingerprint, tables)
    return RunOutcome(load(table_directory) if table_directory else Results(manifest.metadata, files))


def _estimate_problem(problem: PlanningProblem, options: ExecutionOptions) -> RunOutcome:
    """Validate `problem`, and print the cost of one evaluation. The number of evaluations depends on the results."""
    study = problem.study
    with options.cancellation.handle_signals(), open_scheduler(study, options) as scheduler:
        manifest = build_study_manifest(scheduler.resolved_study)
        store = PartStore(None, options.notify)
        rows = select_rows(CellMeasurer(problem=problem, scheduler=scheduler, manifest=manifest, store=store))
        counts = [problem.resolve_replicate_count(cell, study.settings.replicates) for cell in study.cells]
        requests = [ReplicateRequest(cell, stop=count) for cell, count in zip(study.cells, counts, strict=True)]
        estimate = estimate_resources(scheduler, requests, PartStore(None, options.notify))
    name = problem.solved_parameter
    print(f"{format_count(len(rows), 'row')} to solve for {name}, in {format_count(len(study.cells), 'cell')}.")
    print(
        f"Time: about {format_duration(estimate.seconds)} on {format_count(estimate.core_count, 'core')} to evaluate "
        f"{estimate.remaining_replicates:,} replicates at {name} = {study.cells[0].values[name]}. "
        "A search takes several such evaluations, near the solution."
    )
    return RunOutcome(_build_unsolved_results(problem, options), has_started=False)


def _restart_until_valid(
    study_keys: Mapping[str, Any], base_directory: Path, action: Callable[[PlanningProblem], RunOutcome]
) -> RunOutcome:
    """Return `action(problem)` for the plan in `study_keys`.

    The plan restarts with sampling if the sample space is too large to enumerate by default, and restarts once with a
    larger sample size if a method always fails in the preflight.
    """
    use_large_size = False
    while True:
        try:
            return action(PlanningProblem(study_keys, base_directory, use_large_size=use_large_size))
        except EnumerationTooLargeError:
            study_keys = {**study_keys, "exact": False}
        except MethodAlwaysFailedError:
            if use_large_size:
                raise
            use_large_size = True


def execute_plan(
    study_keys: Mapping[str, Any],
    base_directory: Path,
    output_directory: Path | None,
    options: ExecutionOptions,
    progress: bool | None,
    *,
    dry_run: bool = False,
) -> RunOutcome:
    """Solve the plan in `study_keys`, whose file paths are relative to `base_directory`, or only estimate its cost."""

    def process_problem(problem: PlanningProblem) -> RunOutcome:
        if dry_run:
            return _estimate_problem(problem, options)
        return _solve_problem(problem, output_directory, options, progress)

    return _restart_until_valid(study_keys, base_directory, process_problem)


@track_inputs()
def plan(
    study: StudySource,
    out: StrPath | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
    *,
    replicates: int | None = None,
    time_limit: str | float | None = None,
    scheduler: str | None = None,
    patience: str | float | None = None,
    recompute: bool = False,
    dry_run: bool = False,
) -> Results:
    """Solve the [plan] table of `study`. The solutions are in `.plan`, and the evaluated values in `.curve`.

    The arguments have the same meanings as in `run`. With `dry_run`, the plan is validated, its cost is printed, and
    the tables are empty.
    """
    options = build_execution_options(
        max_workers=jobs, dask_address=scheduler, time_limit=time_limit, block_timeout=patience, recompute=recompute
    )
    study_keys, base_directory = read_source(study)
    if replicates is not None:
        study_keys = study_keys | {"replicates": replicates}
    outcome = execute_plan(
        study_keys, base_directory, None if out is None else Path(out), options, progress, dry_run=dry_run
    )
    outcome.report_incomplete_work(options)
    assert outcome.results  # only a shard has none
    return outcome.results
