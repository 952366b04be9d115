"""Find a cell that differs in one parameter and satisfies the null hypothesis, in which to measure a test's size."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.model.estimand import match_name
from mcstudy.model.parameters import SameAs, flatten_value
from mcstudy.scoring.tallies import TallyKey
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.grid import Cell, Grid
from mcstudy.study.specification import SimulationSpec

_TRUTH_REPLICATES = 4  # with priors, each replicate has its own true value
_MAX_SECANT_ITERATIONS = 40
_MAX_RELATIVE_ROOT = 1e3
_SIGN_CHANGE_STEPS = (1e-4, 0.01, 0.2)  # relative to the root; the larger ones are for simulated true values


def _compute_unit(spec: SimulationSpec, cell: Cell, key: TallyKey) -> float:
    """Return a magnitude that is typical of the estimand of `key`, so that tolerances do not depend on its units."""
    design = spec.design
    kind = spec.get_kind(key.estimand)
    if kind in (None, "unitless") or key.scale not in ("raw", "rank") or design.uses_percent_units(cell.values):
        return 1.0
    spreads = [cell.values[name] for name, parameter in design.parameters.items() if parameter.kind == "spread"]
    sd = max((value for value in flatten_value(tuple(spreads)) if isinstance(value, int | float)), default=1.0)
    return sd**2 if kind == "variance" else sd


def _compute_null_distance(spec: SimulationSpec, cell: Cell, key: TallyKey, null_value: float | None) -> float:
    """Return the true value minus `null_value`, or 0 if that is within the error of the true value.

    If `null_value` is None, the study's null value is used.
    """
    simulator = CellSimulator(spec, cell)
    block = simulator.draw_block(0, min(simulator.outcome_count or _TRUTH_REPLICATES, _TRUTH_REPLICATES))
    scale = simulator.get_scale(key.scale)
    if not scale.has_true_values:
        scale = simulator.get_scale(scale.latent.name)
    target = block.resolve_target(scale, key.estimand)
    scaled_null = target.null_value if null_value is None else block.convert_to_scale(scale, key.estimand, null_value)
    distance = float(max(np.atleast_1d(target.truth.value - scaled_null), key=abs))
    tolerance = 4 * target.truth.mcse + 1e-13 * max(float(np.mean(np.abs(scaled_null))), _compute_unit(spec, cell, key))
    return 0.0 if abs(distance) <= tolerance else distance


def _find_secant_root(function: Callable[[float], float], x: float, y: float) -> float | None:
    """Find an exact zero of `function` from `x`, where its value is `y`. Return None if none is found.

    Unlike `scipy.optimize.newton`, this halves a step that leaves the domain, which `function` reports as NaN.
    """
    step = 0.01 * (abs(x) or 1)
    for _ in range(_MAX_SECANT_ITERATIONS):
        next_y = function(x + step)
        if next_y == 0:
            return x + step
        if next_y == y:
            return None
        if math.isnan(next_y):
            step /= 2
        else:
            x += step
            step = -next_y * step / (next_y - y)
            y = next_y
    return None


class _ParameterRank(NamedTuple):
    """The evidence that a parameter sets an estimand's effect, in decreasing order of importance."""

    is_declared: bool
    contains_estimand_name: bool
    default_removes_effect: bool
    is_effect: bool
    has_dependent_default: bool
    is_in_estimand_name: bool


class _NullCellSearch:
    """A search for the value of one parameter of `cell` that makes the true value equal the null value."""

    def __init__(self, spec: SimulationSpec, grid: Grid, cell: Cell, key: TallyKey, margin: float | None) -> None:
        self._spec = spec
        self._design = spec.design
        self._grid = grid
        self._key = key
        self._margin = margin
        self._null_value = spec.null_values.get(key.estimand) if margin is None else margin
        names = (*spec.design.parameters, *spec.design.binding.option_operands)
        self._values = {name: cell.values[name] for name in names}

    def find_cell(self, initial_distance: float) -> Cell | None:
        """Try each candidate parameter in turn. `initial_distance` is the null distance of the unmodified cell."""
        for name in self._list_candidate_parameters():
            for value in self._iterate_guesses(name):
                if self._compute_distance(name, value, self._margin) == 0:
                    return self._build_cell(name, value)
            if (root := self._find_root(name, initial_distance)) is not None:
                return self._build_cell(name, root)
        return None

    def _build_cell(self, name: str, value: Any) -> Cell:
        validated = self._grid.get_parameter_spec(name).validate_value(name, value)
        return self._grid.build_cell(self._values | {name: validated})

    def _compute_distance(self, name: str, value: Any, null_value: float | None) -> float:
        """Return the null distance with the parameter `name` at `value`, or NaN if that value is invalid."""
        try:
            return _compute_null_distance(self._spec, self._build_cell(name, value), self._key, null_value)
        except InputError, ValueError, ArithmeticError:
            return math.nan

    def _get_default(self, name: str) -> Any:
        default = self._design.defaults[name]
        return self._values[default.name] if isinstance(default, SameAs) else default

    def _list_candidate_parameters(self) -> list[str]:
        """Return the continuous parameters, with those most likely to set the effect rather than a baseline first."""
        parameters = self._design.parameters
        names = [
            name
            for name in self._design.function_parameters
            if not (parameters[name].is_integer or parameters[name].parse or self._values[name] is None)
        ]
        return sorted(names, key=self._rank_parameter, reverse=True)

    def _rank_parameter(self, name: str) -> _ParameterRank:
        estimand_name = self._key.estimand
        estimand = self._spec.find_estimand(estimand_name)
        default_null = estimand.null if estimand else None
        # Only user code, which need not declare anything, is matched by name.
        infers_from_names = not (self._design.built_in and (estimand is None or estimand.built_in))
        return _ParameterRank(
            is_declared=any(
                name in names and match_name(estimand_name, pattern)
                for pattern, names in self._design.null_parameters.items()
            ),
            contains_estimand_name=infers_from_names
            and (name == estimand_name or estimand_name.rstrip("_0123456789") in name),
            default_removes_effect=default_null is not None
            and self._compute_distance(name, self._get_default(name), default_null) == 0,
            is_effect=self._design.parameters[name].kind == "effect",
            has_dependent_default=isinstance(self._design.defaults[name], SameAs),
            is_in_estimand_name=infers_from_names and name in estimand_name,
        )

    def _iterate_guesses(self, name: str) -> Iterator[Any]:
        """Yield values that often satisfy a null hypothesis. A list changes in one element before it changes in all."""
        value = self._values[name]
        if isinstance(value, tuple):
            for index in range(len(value)):
                yield (*value[:index], self._null_value or 0.0, *value[index + 1 :])
            for element in (value[0], 0.0):
                yield (element,) * len(value)
        else:
            guesses = (self._null_value, 0.0, self._get_default(name), 1.0)
            yield from (guess for guess in guesses if isinstance(guess, int | float))

    def _find_root(self, name: str, initial_distance: float) -> float | None:
        """Solve for the value of the scalar parameter `name` at which the null distance changes sign."""
        value = self._values[name]
        if not isinstance(value, int | float):
            return None
        if self._design.parameters[name].kind == "spread" and not self._null_value:
            return None  # a standardized effect approaches 0 only as an SD grows without bound

        def compute_distance(x: float) -> float:
            return self._compute_distance(name, x, self._margin)

        root = _find_secant_root(compute_distance, value, initial_distance)
        if root is None or not abs(root) < _MAX_RELATIVE_ROOT * (abs(value) + abs(self._null_value or 0) + 1):
            return None
        # A true value that only tends to the null value at the boundary, as at a risk of 1, is not a null hypothesis.
        steps = (relative_step * (abs(root) + 1e-3) for relative_step in _SIGN_CHANGE_STEPS)
        changes_sign = any(compute_distance(root - step) * compute_distance(root + step) < 0 for step in steps)
        return root if changes_sign else None


@np.errstate(all="ignore")
def find_null_cell(
    spec: SimulationSpec, grid: Grid, cell: Cell, key: TallyKey, margin: float | None = None
) -> Cell | None:
    """Change one parameter of `cell` so that the true value of the summary row `key` equals its null value.

    Args:
        spec: The study.
        grid: The grid that builds the modified cell.
        cell: The cell to modify.
        key: The summary row, which gives the estimand and the scale.
        margin: An equivalence margin to use in place of the null value.

    Returns:
        The modified cell, `cell` itself if it satisfies the null hypothesis, or None if no single change suffices.
    """
    distance = _compute_null_distance(spec, cell, key, margin)
    if distance == 0:
        return cell
    if math.isnan(distance):
        return None
    return _NullCellSearch(spec, grid, cell, key, margin).find_cell(distance)
