"""Run one replicate of a study in this process, to see why a method failed in it."""

import contextlib
import copy
import dataclasses
import functools
import io
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
lazy import pdb

import numpy as np
import pandas as pd

from mcstudy.data.cell_context import convert_to_index
from mcstudy.data.observed import convert_to_scalar
from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.evaluation.method_call import format_user_traceback, recorded_exceptions
from mcstudy.formatting import format_display_value
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.priors import PriorSpec
from mcstudy.model.scales import Scale
from mcstudy.reporting.terminal.console import print_notice
from mcstudy.results import Results
from mcstudy.scoring.accumulate import ScoredEstimand
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import Block, CellSimulator
from mcstudy.simulation.frame_methods import FrameCall
from mcstudy.simulation.preflight import select_representative_cells
from mcstudy.simulation.preflight_probes import DiscoveryResult, discover_cell
from mcstudy.simulation.spec_resolution import resolve_spec
from mcstudy.simulation.worker import Worker
from mcstudy.study.grid import Cell
from mcstudy.study.settings import MAX_REPLICATES, StudySource
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.study import Study

_COLUMNS = (
    "method", "scale", "estimand", "against", "level", "truth", "estimate", "se", "df", "lower", "upper", "p_value",
    "rejected", "failure", "warning", "traceback",
)  # fmt: skip
_MAX_DISCOVERY_CELL_COUNT = 6
_MAX_DISPLAYED_VALUES = 30


class Replay(NamedTuple):
    """The outcome of one replicate.

    Attributes:
        frame: A row for each method, scale, estimand and level. `attrs["notes"]` describes the replicate.
        exceptions: The exceptions that failed it, in the order of the rows.
    """

    frame: pd.DataFrame
    exceptions: list[BaseException]


@contextlib.contextmanager
def _silence_user_code() -> Iterator[None]:
    """Disable `breakpoint` and `print` while replicates other than the requested one run."""
    breakpoint_hook = sys.breakpointhook
    sys.breakpointhook = lambda *_, **__: None
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()), suppress_warnings():
            yield
    finally:
        sys.breakpointhook = breakpoint_hook


def _replace_innermost(
    configured: ConfiguredMethod, build_changes: Callable[[Any], dict[str, Any]]
) -> ConfiguredMethod:
    """Return `configured` with attributes of its innermost method replaced by `build_changes(method)`."""
    method = configured.method
    changes = {"inner": _replace_innermost(method.inner, build_changes)} if method.inner else build_changes(method)
    return configured.with_changes(method=copy.replace(method, **changes))


def _disable_compilation(spec: SimulationSpec) -> SimulationSpec:
    """Return `spec` with `compile=True` removed, because a debugger cannot enter machine code."""
    methods = tuple(_replace_innermost(method, lambda _: {"compiled": None}) for method in spec.configured_methods)
    return dataclasses.replace(spec, design=copy.replace(spec.design, compiled=None), configured_methods=methods)


def _list_undiscovered_labels(discoveries: Sequence[DiscoveryResult]) -> list[str]:
    return [
        label for label in discoveries[0].returned if not any(discovery.returned[label] for discovery in discoveries)
    ]


def _resolve_spec(study: Study, cell: Cell) -> SimulationSpec:
    """Resolve the estimands of `study`. Unlike the preflight, this accepts a method that always fails."""
    spec = _disable_compilation(study.spec)
    worker = Worker(spec)
    discoveries = [discover_cell(worker, cell)]
    for other_cell in select_representative_cells(study.cells, _MAX_DISCOVERY_CELL_COUNT):
        if other_cell is not cell and _list_undiscovered_labels(discoveries):
            with contextlib.suppress(Exception):  # a fault in another cell must not prevent this replay
                discoveries.append(discover_cell(worker, other_cell))
    named = [*(spec.requested_estimands or ()), *spec.null_values, *spec.smallest_effect, *spec.equivalence_margins]
    presumed_names = [name for name in named if "*" not in name] or discoveries[0].truth_names[:1] or ["estimate"]
    for label in _list_undiscovered_labels(discoveries):
        discoveries[0].returned[label] = dict.fromkeys(presumed_names, False)
    return resolve_spec(spec, discoveries, study.settings.methods is None, study.reference)


def _build_simulator(source: Study | Results, cell_number: int) -> CellSimulator:
    if isinstance(source, Study):
        cell = source.cells[convert_to_index("cell", cell_number, len(source.cells))]
        return CellSimulator(_resolve_spec(source, cell), cell)
    if source.origin is None:
        raise InputError("Stored results contain no code, so pass the study itself: its TOML file or its dict.")
    spec, cells = source.origin
    return CellSimulator(_disable_compilation(spec), cells[convert_to_index("cell", cell_number, len(cells))])


def _select_methods(spec: SimulationSpec, reference: Any) -> Sequence[ConfiguredMethod]:
    if reference is None:
        return spec.configured_methods
    label = reference if isinstance(reference, str) else getattr(reference, "name", None) or reference.__name__
    by_label = {method.label: method for method in spec.configured_methods}
    aliases = {name.lower(): method for name, method in by_label.items()}
    if method := by_label.get(label) or aliases.get(label.rpartition(".py:")[2].strip().lower()):
        return [method]
    raise build_unknown_name_error("method of this study:", label, by_label)


def _select_scales(simulator: CellSimulator, name: str | None) -> list[Scale]:
    scales = simulator.get_scales()
    if selected := [scale for scale in scales if name is None or scale.name == name.strip().lower()]:
        return selected
    raise build_unknown_name_error("scale of this cell:", name, [scale.name for scale in scales])


def _iterate_rows(scored: ScoredEstimand, alpha: float) -> Iterator[dict[str, Any]]:
    result = scored.result
    failure = result.failures[0] if result.failures else None
    for key, row in scored.rows.items():
        inference = row.inference
        test = None if failure else inference.p_value
        for level in scored.levels:
            lower, upper = inference.intervals.get(level, (None, None))
            extras = result.returned.extras.items()
            yield {
                **{f"extra_{extra.name}": values[0] for extra, values in extras if extra.level in (None, level)},
                "method": scored.configured_method.label,
                "scale": key.scale,
                "estimand": key.estimand,
                "against": key.against,
                "level": level,
                "truth": convert_to_scalar(row.target.truth.value),
                "estimate": convert_to_scalar(inference.estimate),
                "se": convert_to_scalar(inference.se),
                "df": math.nan if failure or inference.se is None else convert_to_scalar(inference.df),
                "lower": convert_to_scalar(lower),
                "upper": convert_to_scalar(upper),
                "p_value": math.nan if test is None else convert_to_scalar(np.asarray(test)),
                "rejected": None if test is None else bool(test.is_significant(alpha)[0]),
                "failure": failure and failure.message,
                "warning": "; ".join(warning.message for warning in result.warnings.values()) or None,
                "traceback": (failure and failure.traceback) or None,
            }


def _describe_replicate(block: Block, cell_number: int, varied_names: list[str]) -> Iterator[str]:
    parameters = f" ({block.cell.describe(varied_names)})" if varied_names else ""
    yield f"{'Outcome' if block.spec.exact else 'Replicate'} {block.start + 1:,} of cell {cell_number}{parameters}."
    arrays = block.sample.replicates[0]

    def format_arrays(names: Sequence[str]) -> str:
        return ", ".join(f"{name} = {format_display_value(np.asarray(arrays[name]).tolist())}" for name in names)

    if prior_names := [name for name, value in block.cell.values.items() if isinstance(value, PriorSpec)]:
        units = ", as the design receives them" if block.spec.design.uses_percent_units(block.cell.values) else ""
        yield f"Drawn from priors{units}: {format_arrays(prior_names)}."
    if block.probabilities is not None:
        is_small = block.sample.values_per_replicate <= _MAX_DISPLAYED_VALUES
        contents = f", and it has {format_arrays(list(arrays))}" if is_small else ""
        yield f"Its probability is {block.probabilities[0]:.6g}{contents}."


def _step_through_method(block: ScaledBlock, configured_method: ConfiguredMethod) -> None:
    """Evaluate the method again, with the debugger stopped at the start of its first call."""
    debuggers = [pdb.Pdb()]

    def call_function(function: Callable[..., Any], /, **arguments: Any) -> Any:
        return debuggers.pop().runcall(function, **arguments) if debuggers else function(**arguments)

    def wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(function, FrameCall):
            return dataclasses.replace(function, function=wrap_function(function.function))
        return functools.partial(call_function, function)

    block.evaluate(_replace_innermost(configured_method, lambda method: {"function": wrap_function(method.function)}))


def debug_exception(error: BaseException) -> None:
    """Print the traceback of `error`, and open the debugger in the frame that raised it."""
    print_notice(format_user_traceback(error))
    pdb.post_mortem(error.__traceback__)


def run_replay(
    source: Study | Results, cell: int, replicate: int, method: Any, scale: str | None, *, debug: bool
) -> Replay:
    """Evaluate one replicate, with the arguments of `replay_replicate`. An exception in the design propagates."""
    try:
        return _evaluate_replicate(source, cell, replicate, method, scale, debug=debug)
    except InputError:
        raise
    except (Exception, KeyboardInterrupt) as error:  # an interrupt shows where a method hangs
        if debug:
            debug_exception(error)
        raise


def _evaluate_replicate(
    source: Study | Results, cell: int, replicate: int, method: Any, scale: str | None, *, debug: bool
) -> Replay:
    with _silence_user_code():
        simulator = _build_simulator(source, cell)
        index = convert_to_index("replicate", replicate, simulator.outcome_count or MAX_REPLICATES)
        methods = _select_methods(simulator.spec, method)
        scales = _select_scales(simulator, scale)
        for analysis_scale in scales:  # any simulation of true values calls the design many times
            simulator.draw_block(index, 1).list_scored_estimands(methods[0], analysis_scale)
    exceptions: dict[str, BaseException] = {}
    with suppress_warnings(), recorded_exceptions.set(exceptions):
        block = simulator.draw_block(index, 1)
        scaled_blocks = [ScaledBlock(block, analysis_scale) for analysis_scale in scales]
        scores = [
            (scaled, scored)
            for configured in methods
            for scaled in scaled_blocks
            for scored in scaled.score(configured)
        ]
        rows = [*_iterate_rows(scored, simulator.spec.alpha) for _, scored in scores]
    if not rows:
        raise InputError(f"Method '{methods[0].label}' has no estimand in cell {cell} on the selected scales.")
    frame = pd.DataFrame(rows, columns=list(dict.fromkeys([*_COLUMNS, *[*row for row in rows]])))
    varied_names = source.grid.varied if isinstance(source, Study) else source.manifest["varied"]
    frame.attrs["notes"] = list(_describe_replicate(block, cell, varied_names))
    tracebacks = dict.fromkeys(row["traceback"] for row in rows)
    replay = Replay(frame, [exceptions[text] for text in tracebacks if text in exceptions])
    if debug and replay.exceptions:
        debug_exception(replay.exceptions[0])
    elif debug:
        scaled, scored = min(scores, key=lambda pair: (not pair[1].result.failures, not pair[1].result.warnings))
        _step_through_method(scaled, scored.configured_method)
    return replay


def replay_replicate(
    study: StudySource | Results,
    cell: int = 1,
    replicate: int = 1,
    method: Any = None,
    *,
    scale: str | None = None,
    debug: bool = False,
) -> pd.DataFrame:
    """Run one replicate in this process, with the sample and the methods' random numbers that it has in a run.

    An exception in the design or a method is raised again, so that `%debug` and `pytest --pdb` can inspect it.

    Args:
        study: A TOML file, a dict, or the results that `run` returned in this process.
        cell: The cell, from 1.
        replicate: The replicate, from 1, as in the column `first_replicate` of `failures`. In an exact study it
            numbers the outcomes.
        method: The label or the function of a method. None runs all of them.
        scale: The name of a scale. None runs all of the cell's.
        debug: Whether to open pdb where the exception was raised or, if there is none, at the start of the method.

    Returns:
        A row for each method, scale, estimand and level, with its true value, its results and any `failure` or
        `warning`. Each extra has a column with the prefix `extra_`.
    """
    source = study if isinstance(study, Results) else Study.read(study)
    replay = run_replay(source, cell, replicate, method, scale, debug=debug)
    if replay.exceptions:
        raise replay.exceptions[0]
    return replay.frame
