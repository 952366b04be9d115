"""A planning problem: a study with one parameter to solve for, and the values that the parameter may take."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mcstudy.errors import InputError
from mcstudy.hashing import compute_digest
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.model.sample import draw_sample
from mcstudy.planning.search import SearchGrid
from mcstudy.planning.settings import PlanSettings, parse_plan_settings
from mcstudy.simulation.cell import enumerate_outcomes
from mcstudy.study.grid import Cell, Grid
from mcstudy.study.settings import StudySettings, validate_table
from mcstudy.study.study import Study

_DEFAULT_BOUNDS = (2.0, 10_000.0)
_DEFAULT_BATCH_REPLICATES = 1_000_000
_DEFAULT_ITERATIVE_REPLICATES = 100_000
_DEFAULT_PER_REPLICATE_REPLICATES = 10_000
_MAX_DEFAULT_OUTCOME_COUNT = 300_000  # in one cell; hundreds of cells are evaluated near a sawtooth solution
_MIN_INTEGER_RANGE = 10  # a narrower range of a parameter that only determines a size is searched continuously


class EnumerationTooLargeError(Exception):
    """A plan that enumerates by default reached a cell whose sample space is too large or cannot be enumerated."""


class PlanningProblem:
    """The plan in `study_keys`, whose file paths are relative to `base_directory`.

    Attributes:
        plan_settings: The [plan] table.
        study: The study, with the solved parameter at an intermediate value for the preflight. If that parameter is a
            sample size, `use_large_size` selects a large value.
        solved_parameter: The name of the parameter to solve for, as the design spells it.
        solves_for_size: Whether that parameter is an integer, or determines one.
        enumerates_by_default: Whether the plan enumerates the sample space although the study does not set `exact`.
        has_default_replicates: Whether the study leaves `replicates` unset, so that it is only a limit.
    """

    def __init__(self, study_keys: Mapping[str, Any], base_directory: Path, *, use_large_size: bool = False) -> None:
        self.plan_settings = parse_plan_settings(study_keys)
        for key in ("target_mcse", "keep", "reference"):
            if study_keys.get(key) not in (None, {}, "summaries"):
                raise InputError(f"{key} does not apply to a plan.")
        study_settings = validate_table(StudySettings, study_keys)
        if self.plan_settings.goal == "equivalence":
            _validate_equivalence_alpha(study_settings)
        study = _build_preflight_study(study_keys, base_directory, self.plan_settings, use_large_size)
        self.study = study
        needs_margins = not all(entry.method.decides_equivalence for entry in study.spec.configured_methods)
        if self.plan_settings.goal == "equivalence" and needs_margins and not study.settings.equivalence_margins:
            raise InputError('goal = "equivalence" needs equivalence_margins.')
        self.solved_parameter = _find_canonical_name(self.plan_settings.solve, study.spec.design.parameters)

        is_integer = _is_searched_in_integers(study, self.solved_parameter, self.plan_settings)
        self._search_grid = _build_search_grid(study, self.solved_parameter, self.plan_settings, is_integer)
        self.solves_for_size = is_integer or study.grid.is_size_dependency(self.solved_parameter)
        # The search uses common random numbers, which make its curve smooth.
        common_settings = study.settings.model_copy(update={"common_random_numbers": True})
        self._common_random_grid = Grid(
            common_settings, study.spec.design, study.grid_fingerprint, study.base_directory
        )

        # Pooled evaluations must be independent of each other, and of the confirmation.
        pooled_seed = int(compute_digest("pooled", study.settings.seed)[:12], 16)
        pooled_settings = study.settings.model_copy(update={"seed": pooled_seed})
        self._pooled_grid = Grid(pooled_settings, study.spec.design, study.grid_fingerprint, study.base_directory)

        self.enumerates_by_default = study.settings.exact and "exact" not in study_keys
        self.has_default_replicates = "replicates" not in study_keys
        self._outcome_counts: dict[str, int] = {}
        for cell in study.cells:
            self.resolve_replicate_count(cell, 1)  # rejects a sample space that is too large before any work starts

    def resolve_replicate_count(self, cell: Cell, requested_count: int) -> int:
        """Return `requested_count` or, if the plan enumerates, the number of outcomes of `cell`.

        Raises:
            EnumerationTooLargeError: If the plan enumerates by default and should sample instead.
        """
        if not self.study.settings.exact:
            return requested_count
        if cell.key not in self._outcome_counts:
            try:
                outcome_count = len(enumerate_outcomes(self.study.spec, cell)[1])
            except InputError:
                if self.enumerates_by_default:
                    raise EnumerationTooLargeError from None
                raise
            if self.enumerates_by_default and outcome_count > _MAX_DEFAULT_OUTCOME_COUNT:
                raise EnumerationTooLargeError
            self._outcome_counts[cell.key] = outcome_count
        return self._outcome_counts[cell.key]

    def build_cell(self, cell_index: int, value: float, *, is_independent: bool = False) -> Cell:
        """Build the study's cell `cell_index` with the solved parameter at `value`, for the search.

        All values have common random numbers, unless `is_independent` is set.
        """
        return self._build_cell_in(self._pooled_grid if is_independent else self._common_random_grid, cell_index, value)

    def build_confirmation_cell(self, cell_index: int, value: float) -> Cell:
        """Build the same cell as `build_cell`, but with the independent random numbers that `run` would use."""
        return self._build_cell_in(self.study.grid, cell_index, value)

    def find_valid_grid(self, cell_index: int) -> SearchGrid:
        """Return the part of the search range that is valid in cell `cell_index`.

        For example, a regression needs more subjects than coefficients.
        """
        grid = self._search_grid
        preflight_value = self.study.cells[cell_index].values[self.solved_parameter]
        valid_point = min(max(round((preflight_value - grid.start) / grid.step), 0), grid.last_index)
        return grid.slice_points(
            self._find_last_valid_point(cell_index, valid_point, 0),
            self._find_last_valid_point(cell_index, valid_point, grid.last_index),
        )

    def _build_cell_in(self, grid: Grid, cell_index: int, value: float) -> Cell:
        name = self.solved_parameter
        return grid.build_cell(grid.assignments[cell_index] | {name: grid.parse_value(name, value)})

    def _is_valid_point(self, cell_index: int, point: int) -> bool:
        try:
            self.build_cell(cell_index, self._search_grid.get_value(point))
        except InputError:
            return False
        return True

    def _find_last_valid_point(self, cell_index: int, valid_point: int, endpoint: int) -> int:
        """Bisect for the last valid point on the way from `valid_point` to `endpoint`."""
        if self._is_valid_point(cell_index, endpoint):
            return endpoint
        invalid_point = endpoint
        while abs(invalid_point - valid_point) > 1:
            midpoint = (valid_point + invalid_point) // 2
            if self._is_valid_point(cell_index, midpoint):
                valid_point = midpoint
            else:
                invalid_point = midpoint
        return valid_point


def _validate_equivalence_alpha(settings: StudySettings) -> None:
    """Raise `InputError` if the study states an `alpha` that none of its levels gives to the two one-sided tests."""
    level = 1 - 2 * settings.alpha
    if "alpha" in settings.model_fields_set and not any(math.isclose(level, other) for other in settings.levels):
        raise InputError(
            f"Equivalence at alpha = {settings.alpha:g} requires the confidence level {level:g}, but levels is "
            f"{settings.levels}. Set only one of alpha and levels, or make them agree."
        )


def _find_canonical_name(name: str, parameter_names: Iterable[str]) -> str:
    """Return the parameter that equals `name`, else one that differs only in case, else `name` itself."""
    matches = [candidate for candidate in parameter_names if candidate.lower() == name.lower()]
    return matches[0] if matches and name not in matches else name


def _list_preflight_values(settings: PlanSettings, use_large_size: bool) -> tuple[float, ...]:
    """Return values of the solved parameter for the preflight, in order of preference."""
    low, high = sorted(settings.between or _DEFAULT_BOUNDS)
    intermediate = (low + high) / 2
    if low >= 1 and low.is_integer() and high.is_integer() and high - low >= 2:  # the bounds of a sample size
        intermediate = round(min(math.sqrt(low * high), 8 * low + 50))
        if use_large_size:
            intermediate = min(high, 64 * intermediate)
    return intermediate, math.ceil(intermediate), high, low


def _compute_plan_defaults(study: Study) -> dict[str, Any]:
    """Return a plan's defaults for `replicates` and `exact`, which depend on the design and methods of `study`."""
    design = study.spec.design
    methods = [configured.method for configured in study.spec.configured_methods]
    is_batch = (design.batch or design.compiled) and all(method.batch or method.compiled for method in methods)
    needs_sampling = study.settings.priors or any("rng" in method.requested_arguments for method in methods)
    batch_replicates = _DEFAULT_ITERATIVE_REPLICATES if study.spec.has_iterative_method else _DEFAULT_BATCH_REPLICATES
    return {
        "replicates": batch_replicates if is_batch else _DEFAULT_PER_REPLICATE_REPLICATES,
        "exact": bool(design.outcomes) and not needs_sampling,
    }


def _build_preflight_study(
    study_keys: Mapping[str, Any], base_directory: Path, settings: PlanSettings, use_large_size: bool
) -> Study:
    """Build the study with the solved parameter at the first preflight value that is valid."""
    parameters = {}
    for name, value in dict(study_keys.get("parameters", {})).items():
        if name.lower() != settings.solve.lower():
            parameters[name] = value
        elif isinstance(value, str):
            raise InputError(f"plan.solve: {name} is computed from other parameters. Solve for one of those.")
    keys = {**study_keys, "common_random_numbers": False}
    if settings.width:
        keys["target_width"] = settings.width

    errors = []
    for value in _list_preflight_values(settings, use_large_size):
        keys["parameters"] = parameters | {settings.solve: value}
        try:
            study = Study(keys, base_directory)
        except InputError as error:
            errors.append(error)
            continue
        if settings.solve in study.grid.varied:
            raise InputError(f"plan.solve: {settings.solve} is also set under [[cells]]; keep one.")
        return Study(_compute_plan_defaults(study) | keys, base_directory)
    raise InputError(str(errors[0]).replace("[parameters] and", "plan.solve and"))


def _has_integer_bounds(settings: PlanSettings) -> bool:
    return all(bound.is_integer() for bound in settings.between or _DEFAULT_BOUNDS)


def _is_searched_in_integers(study: Study, name: str, settings: PlanSettings) -> bool:
    """Return whether the default step of the parameter `name` is 1, as opposed to continuous."""
    parameter = study.grid.get_parameter_spec(name)
    if parameter.is_integer:
        return True
    if not _has_integer_bounds(settings):
        return False
    start, end = settings.between or _DEFAULT_BOUNDS
    if abs(end - start) >= _MIN_INTEGER_RANGE and study.grid.is_size_dependency(name):
        return True
    # Only a user's design can have a parameter whose type is not declared.
    return parameter.is_untyped and name in study.spec.design.function_parameters and _is_fraction_rejected(study, name)


def _is_fraction_rejected(study: Study, name: str) -> bool:
    """Return whether the design raises an exception when its parameter `name` is not an integer."""
    design = study.spec.design
    cell = study.cells[0]
    arguments = design.get_latent_arguments(cell.values | {name: math.floor(cell.values[name]) + 0.5})
    try:
        draw_sample(design, arguments, BatchGenerator(derive_stream_key(cell.stream), 0, 1))
    except Exception:
        return True
    return False


def _build_search_grid(study: Study, name: str, settings: PlanSettings, is_integer: bool) -> SearchGrid:
    if not (is_integer or settings.between):
        raise InputError(f"plan.between is required to solve for {name}, as in between = [0, 100].")
    start, end = settings.between or _DEFAULT_BOUNDS
    step = settings.step or (1.0 if is_integer else None)
    has_integer_points = _has_integer_bounds(settings) and (step is None or step.is_integer())
    if study.grid.get_parameter_spec(name).is_integer and not has_integer_points:
        raise InputError(
            f"plan.between and plan.step must be integers, because {name} is an integer; "
            f"got between = [{start:g}, {end:g}] and step = {step:g}."
        )
    return SearchGrid.from_bounds(start, end, step)
