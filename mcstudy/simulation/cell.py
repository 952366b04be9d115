"""Draw the replicates of one cell."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from mcstudy.evaluation.batch_estimate import PerReplicate
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size, derive_stream_key
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.declaration import call_with_available
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.frames import is_frame, normalize_frame
from mcstudy.model.parameters import flatten_value
from mcstudy.model.per_replicate import draw_generator_states, iterate_generators
from mcstudy.model.priors import PriorSpec
from mcstudy.model.sample import Sample, build_batch_sample, draw_sample, widen_numbers
from mcstudy.model.scales import Scale
from mcstudy.model.varying_options import configure_for_cell
from mcstudy.scoring.accumulate import SampleFrequencies
from mcstudy.scoring.target import Target
from mcstudy.simulation.frame_methods import DATA_ARGUMENT, adapt_to_arrays, takes_frame
from mcstudy.simulation.targets import TargetResolver, get_estimand
from mcstudy.simulation.truth import TruthResolver
from mcstudy.simulation.truth_cache import SimulatedTruths, TruthCache, select_truth_cache
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec
lazy from mcstudy.model.table_layout import TableLayout

_LEADING_OUTCOME_COUNT = 128
_MAX_EXAMPLE_COUNT = 16  # enough to tell which arrays always have the same length, or the same values
_MAX_EXAMPLE_VALUES = 2**22


class Outcomes(NamedTuple):
    """Every sample that has a positive probability. The last axis of each array is the outcome."""

    arrays: dict[str, Array]
    probabilities: FloatArray


def _order_outcomes(probabilities: FloatArray) -> IntArray:
    """Return the indices of the possible outcomes, starting with the most probable and with evenly spaced ones.

    The preflight tries only the first outcomes, and those that a design lists first are usually degenerate.
    """
    indices = np.flatnonzero(probabilities > 0)
    count = _LEADING_OUTCOME_COUNT
    if len(indices) <= count:
        return indices
    most_probable = np.argpartition(probabilities[indices], -count)[-count:]
    is_leading = np.zeros(len(indices), bool)
    is_leading[np.linspace(0, len(indices) - 1, count).astype(int)] = True
    is_remaining = ~is_leading
    is_leading[most_probable] = is_remaining[most_probable] = False
    return np.concatenate([indices[np.sort(most_probable)], indices[is_leading], indices[is_remaining]])


def enumerate_outcomes(spec: SimulationSpec, cell: Cell) -> Outcomes:
    """Enumerate the sample space of `cell`."""
    assert spec.design.outcomes
    arrays, probabilities = call_with_available(spec.design.outcomes, spec.design.get_latent_arguments(cell.values))
    probabilities = np.asarray(probabilities)
    indices = _order_outcomes(probabilities)
    return Outcomes(
        arrays={name: widen_numbers(np.asarray(values)[..., indices]) for name, values in arrays.items()},
        probabilities=probabilities[indices],
    )


class Block:
    """Consecutive replicates of a cell, with the targets against which they are scored.

    Attributes:
        spec: The study's specification.
        cell: The cell from which the replicates were drawn.
        start: The index of the first replicate.
        sample: The latent sample, before any scale is applied.
        probabilities: The probability of each enumerated outcome; None for random replicates.
        frequencies: If the sample has only the block's distinct replicates, how often each occurs.
        targets: Resolves targets for the parameter values of these replicates.
    """

    def __init__(
        self,
        *,
        spec: SimulationSpec,
        cell: Cell,
        start: int,
        sample: Sample,
        probabilities: FloatArray | None,
        targets: TargetResolver,
    ) -> None:
        self.spec = spec
        self.cell = cell
        self.start = start
        self.sample = sample
        self.probabilities = probabilities
        self.frequencies: SampleFrequencies | None = None
        self.targets = targets
        # A conditional truth is evaluated on the whole sample, so the methods of a block share it.
        self._resolved_targets: dict[tuple[Scale, str, str], Target] = {}

    def list_scored_estimands(self, configured_method: ConfiguredMethod, scale: Scale) -> list[str]:
        """Return the estimands on which a method is scored in this cell."""
        return self.targets.list_scored_estimands(configured_method, scale, self.sample.names)

    def resolve_target(self, scale: Scale, name: str, against: str = "own") -> Target:
        """Return the target of `name` in the units of `scale` (`against` is "own") or of the study ("stated")."""
        if (scale, name, against) not in self._resolved_targets:
            self._resolved_targets[scale, name, against] = self.targets.resolve(scale, name, against, self.sample)
        return self._resolved_targets[scale, name, against]

    def convert_to_scale(self, scale: Scale, name: str, value: float) -> PerReplicate:
        """Convert `value`, of the estimand `name`, from the design's units to those of `scale` in the population."""
        converted: PerReplicate = self.targets.build_converter(scale, self.sample).convert_value(name, value)
        return converted


def _has_only_deferred_methods(spec: SimulationSpec, cell: Cell) -> bool:
    """Return whether `cell` is analysed only on the raw scale, by methods that accept deferred arrays."""
    return all(item.method.deferred for item in spec.configured_methods) and tuple(spec.get_scales(cell)) == ("raw",)


class CellSimulator:
    """Draws any range of a cell's replicates. A draw depends only on its range, and leaves earlier draws valid.

    Args:
        spec: The study's specification.
        cell: The parameter values and the random stream.
        heartbeat: Called regularly while a true value is simulated, for a watchdog.
        truth_cache: Stores simulated true values; by default, `select_truth_cache(spec)`.

    Attributes:
        spec: The specification with its methods configured for this cell. Only these methods can be called.
    """

    def __init__(
        self,
        spec: SimulationSpec,
        cell: Cell,
        heartbeat: Callable[[], None] = lambda: None,
        truth_cache: TruthCache | None = None,
    ) -> None:
        self.spec = spec
        self.cell = cell
        self.design = spec.design
        self.heartbeat = heartbeat
        self._truth_cache = truth_cache or select_truth_cache(spec)
        self._stream_key = np.frombuffer(bytes.fromhex(cell.stream), "<u8")
        self._priors = {name: value for name, value in cell.values.items() if isinstance(value, PriorSpec)}
        self._outcomes = enumerate_outcomes(spec, cell) if spec.exact else None
        self.outcome_count = len(self._outcomes.probabilities) if self._outcomes else None
        self._has_only_deferred_methods = _has_only_deferred_methods(spec, cell)
        self._scales = [self.get_scale(name) for name in spec.get_scales(cell)]
        # With priors, each block has its own arguments and targets.
        self._fixed_arguments = {} if self._priors else self.design.get_latent_arguments(cell.values)
        self.spec = self._configure_methods(spec)
        self._fixed_targets = None if self._priors else self._build_target_resolver(self._fixed_arguments)

    def draw(self, start: int, count: int) -> Sample:
        """Draw the latent sample of the replicates [start, start + count)."""
        return self._draw_sample(self._draw_arguments(start, count), start, count)

    def draw_block(self, start: int, count: int) -> Block:
        """Draw the replicates [start, start + count) together with their targets."""
        arguments = self._draw_arguments(start, count)
        targets = self._fixed_targets or self._build_target_resolver(arguments)
        return Block(
            spec=self.spec,
            cell=self.cell,
            start=start,
            sample=self._draw_sample(arguments, start, count),
            probabilities=self._outcomes.probabilities[start : start + count] if self._outcomes else None,
            targets=targets,
        )

    def get_observable_arrays(self, latent_sample: Sample) -> list[dict[str, Any]]:
        """Return each replicate's arrays in raw units, without the parameters that were drawn from priors."""
        replicates = latent_sample.apply_scale(self.get_scale("raw"), self.design.outcome).replicates
        if not self._priors:
            return replicates
        return [{name: arrays[name] for name in arrays if name not in self._priors} for arrays in replicates]

    def build_layout(self, extra_arrays: Collection[str] = ()) -> TableLayout:
        """Build the layout of the cell's samples as tables, with any `extra_arrays` that the schema declares."""
        return TableLayout(self.design, self._examples, extra_arrays, self._frame_dtypes)

    def get_scale(self, name: str) -> Scale:
        """Return the scale `name` with this cell's units and rounding."""
        rounding = self.cell.values["rounding"] if self.design.has_units else 0.0
        return Scale(name, self.design.uses_percent_units(self.cell.values), rounding)

    def get_scales(self) -> list[Scale]:
        """Return the scales on which the study analyses this cell."""
        return self._scales

    def get_estimand(self, name: str) -> Estimand:
        """Return the declaration of `name`, or one without a kind or a null value if it is undeclared."""
        return get_estimand(self.spec, name)

    def get_simulated_truths(self) -> SimulatedTruths:
        """Return the simulated true values used so far, for the caches of other processes."""
        return self._fixed_targets.truths.get_simulated_truths() if self._fixed_targets else {}

    @property
    def truth_seconds(self) -> float:
        """The time spent so far on simulated true values."""
        return self._fixed_targets.truths.simulation_seconds if self._fixed_targets else 0.0

    @functools.cached_property
    def _examples(self) -> list[dict[str, Any]]:
        values_per_replicate = max(self.draw(0, 1).values_per_replicate, 1)
        count = min(_MAX_EXAMPLE_COUNT, self.outcome_count or _MAX_EXAMPLE_COUNT)
        if self.spec.max_truth_replicates:  # the design is slow
            count = 1
        return self.get_observable_arrays(self.draw(0, max(1, min(count, _MAX_EXAMPLE_VALUES // values_per_replicate))))

    @functools.cached_property
    def _frame_dtypes(self) -> Mapping[str, Any]:
        """The column types, if the design returns a DataFrame. A sample's arrays do not retain them."""
        if self.design.batch or self.design.compiled or self._outcomes:
            return {}
        arguments = self._draw_arguments(0, 1)
        draws = {name: arguments[name].item() for name in self._priors}
        rng = next(iterate_generators(draw_generator_states(BatchGenerator(self._stream_key, 0, 1))))
        returned = self.design.function(rng=rng, **{**arguments, **draws})
        return dict(normalize_frame(returned, "The design's DataFrame").dtypes) if is_frame(returned) else {}

    def _configure_methods(self, spec: SimulationSpec) -> SimulationSpec:
        """Return `spec` with the options that vary evaluated, and with methods that take `data` adapted to arrays."""
        methods = spec.configured_methods
        if any(takes_frame(method, self.design) for method in methods) and DATA_ARGUMENT not in self._examples[0]:
            layout = None if self.design.counts else self.build_layout()
            adapt_method = functools.partial(adapt_to_arrays, design=self.design, layout=layout)
            methods = tuple(
                configure_for_cell(method, self.design, self.cell.values, adapt_method) for method in methods
            )
        elif self.design.binding.option_operands:
            methods = tuple(configure_for_cell(method, self.design, self.cell.values) for method in methods)
        else:
            return spec
        return dataclasses.replace(spec, configured_methods=methods)

    def _build_target_resolver(self, arguments: Mapping[str, Any]) -> TargetResolver:
        truths = TruthResolver(self.spec, self.cell, arguments, self._truth_cache, self.heartbeat)
        return TargetResolver(self.spec, truths)

    def _draw_arguments(self, start: int, count: int) -> Mapping[str, Any]:
        """Return the design's arguments, with an array of `count` draws for each parameter that has a prior."""
        if not self._priors:
            return self._fixed_arguments
        draws = {}
        for name, prior_spec in self._priors.items():
            stream_key = derive_stream_key(self.cell.stream, "prior", prior_spec.owner)
            draws[name] = prior_spec.prior.draw(BatchGenerator(stream_key, start, count))
        return self.design.get_latent_arguments(self.cell.values | draws)

    def _draw_sample(self, arguments: Mapping[str, Any], start: int, count: int) -> Sample:
        if self._outcomes:
            arrays = {name: values[..., start : start + count] for name, values in self._outcomes.arrays.items()}
            return build_batch_sample(arrays, count)
        rng = BatchGenerator(self._stream_key, start, count)
        # In percent units or with rounding, the raw outcome is not linear in the draws, so it needs the observations.
        rng.allows_deferred = self.design.deferred and self.get_scale("raw").is_linear
        rng.needs_only_moments = rng.allows_deferred and self._has_only_deferred_methods
        sample = draw_sample(self.design, arguments, rng)
        check_size(sample.values_per_replicate)
        if self._priors:  # a method that takes such a parameter receives it like any other array
            return sample.with_values({name: arguments[name] for name in self._priors})
        return sample


def discount_unread_observations(spec: SimulationSpec, cell: Cell) -> Cell:
    """Return `cell` with the `values_per_replicate` that it draws, if its methods need only sufficient statistics."""
    if spec.exact or not (spec.design.deferred and _has_only_deferred_methods(spec, cell)):
        return cell
    if any(isinstance(value, Distribution) and value != NORMAL for value in flatten_value(tuple(cell.values.values()))):
        return cell
    value_count = CellSimulator(spec, cell).draw(0, 1).count_stored_values()
    return cell._replace(values_per_replicate=min(value_count, cell.values_per_replicate))
