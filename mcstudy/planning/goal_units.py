"""Express a plan's objective in the design's units, in which its target is stated."""

import numpy as np

from mcstudy.errors import InputError
from mcstudy.model.priors import PriorSpec
from mcstudy.planning.settings import PlanSettings
from mcstudy.scoring.tallies import TallyKey
from mcstudy.simulation.cell import CellSimulator
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec

MEASURES_WITH_UNITS = ("mean_estimate", "bias", "empirical_se", "rmse", "model_se", "width")
_PRIOR_REPLICATES = 256  # with priors the reference mean varies, and the factor uses its average


def is_converted(settings: PlanSettings, spec: SimulationSpec, cell: Cell, row: TallyKey) -> bool:
    """Return whether the objective of `row` is converted from its scale. `against = "own"` keeps the scale's units."""
    has_design_units = row.against == "stated" or (
        row.scale == "raw" and not spec.design.uses_percent_units(cell.values)
    )
    has_units = settings.goal in MEASURES_WITH_UNITS and spec.get_kind(row.estimand) != "unitless"
    return has_units and row.scale != "rank" and not has_design_units and settings.against != "own"


def compute_unit_factor(settings: PlanSettings, spec: SimulationSpec, cell: Cell, row: TallyKey) -> float:
    """Return the factor that converts the objective of `row` to the design's units. It is exact at the target."""
    if not settings.target or not is_converted(settings, spec, cell, row):
        return 1.0
    if settings.goal == "mean_estimate" and spec.get_kind(row.estimand) == "location":
        raise InputError(
            f"plan.goal: the mean estimate of {row.estimand} on the {row.scale} scale has no equivalent in the "
            "design's units. Set plan.against = \"own\" to state the target in the scale's units."
        )
    simulator = CellSimulator(spec, cell)
    has_priors = any(isinstance(value, PriorSpec) for value in cell.values.values())
    block = simulator.draw_block(0, _PRIOR_REPLICATES if has_priors else 1)
    converter = block.targets.build_converter(simulator.get_scale(row.scale), block.sample)
    target = settings.target if settings.goal == "mean_estimate" else abs(settings.target)
    return target / float(np.mean(converter.convert_distance(row.estimand, target)))
