"""Compute the true values of a cell's estimands: in closed form where possible, and otherwise by simulation."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.hashing import compute_digest, to_canonical
from mcstudy.kernels.compilation.jit import get_compute_time
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key
from mcstudy.kernels.statistics.sharing import active_cache
from mcstudy.model.binding import takes_arrays
from mcstudy.model.declaration import call_with_available, get_arguments, get_required_arguments
from mcstudy.model.distributions import NoClosedFormError
from mcstudy.model.estimand import Estimand
from mcstudy.model.population import REFERENCE_MEAN, ConditionalTruth, Population, SimulatedPopulation
from mcstudy.model.priors import PriorSpec
from mcstudy.model.reference import compute_baseline_sds, compute_reference_means, has_declared_reference
from mcstudy.model.sample import Sample, build_batch_sample, draw_sample
from mcstudy.model.scales import Scale
from mcstudy.scoring.target import Truth
from mcstudy.simulation.kind_inference import infer_kind
from mcstudy.simulation.truth_cache import SimulatedTruths, TruthCache, TruthFunction, TruthKey
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec

_BATCH_COUNT = 32  # the variation between batches gives a simulated truth's MCSE
_POPULATION_BATCH_SIZE = 2**17
_PER_REPLICATE_DRAW_SIZE = 256  # replicates between heartbeats, for a design that is not batch code
_BASELINE_SD = " baseline sd"  # resolved like an estimand, as REFERENCE_MEAN is
_KIND_REPLICATE_COUNT = 2

type _ResolvedTruth = Truth | TruthFunction


class TruthResolver:
    """The true values for one set of design arguments. A result does not depend on which calls preceded it.

    Attributes:
        latent_scale: The scale of the design's latent model.
        names: The estimands for which the design's truth function gives a value.
        has_truth_functions: Whether a value resolved so far is conditional on the sample.
        simulation_seconds: The time spent so far on simulated values.
    """

    def __init__(
        self,
        spec: SimulationSpec,
        cell: Cell,
        arguments: Mapping[str, Any],
        cache: TruthCache,
        heartbeat: Callable[[], None],
    ) -> None:
        """Call the design's truth function to list its estimands. With priors, `arguments` has one block's draws."""
        self._spec = spec
        self._design = spec.design
        self._cell = cell
        self._arguments = arguments
        self._cache = cache
        self._heartbeat = heartbeat
        self._has_priors = np.ndarray in map(type, arguments.values())
        self._takes_population = "population" in get_arguments(spec.design.truth)
        self._closed_forms: dict[Scale, Mapping[str, Any]] = {}
        self._resolved: dict[Scale, dict[str, _ResolvedTruth]] = {}
        self._simulated: dict[TruthKey, _ResolvedTruth] = {}
        self.has_truth_functions = False
        self.simulation_seconds = 0.0

        self.latent_scale = Scale("raw", spec.design.uses_percent_units(cell.values)).latent
        try:
            values = self._get_closed_forms(self.latent_scale)
        except NoClosedFormError:
            values = self._call_on_simulated_population(self.latent_scale, 0)
        self.names = [name for name in values if not name.startswith(REFERENCE_MEAN)]
        self._stated_names = frozenset(values)

    def resolve(self, scale: Scale, name: str, sample: Sample) -> Truth:
        """Return the true value of `name` on `scale`. A conditional one is evaluated on the latent `sample`."""
        if scale not in self._resolved or name not in self._resolved[scale]:
            self.prefetch(scale, [name], sample.names)
        truth = self._resolved[scale][name]
        if isinstance(truth, Truth):
            return truth
        values = np.empty(sample.replicate_count)
        with active_cache.set(sample.statistics_cache if self._spec.design.deferred else None):
            for indices, arrays in sample.deferred_groups:
                values[slice(None) if indices is None else indices] = call_with_available(truth.function, arrays)
        return Truth(values, truth.mcse)

    def list_names(self, truth: Callable[..., Mapping[str, Any]]) -> list[str]:
        """Return the estimands for which a method's `truth` function gives a value, which must be lazy if simulated."""
        return list(call_with_available(truth, {**self._arguments, "population": Population(self.latent_scale)}))

    def resolve_reference_mean(self, scale: Scale, estimand: Estimand, name: str, sample: Sample) -> Truth:
        """Return the population mean on `scale` that percents of `name`, declared by `estimand`, refer to."""
        key = f"{REFERENCE_MEAN} {name}"
        if key in self._stated_names:
            return self.resolve(scale, key, sample)
        if REFERENCE_MEAN in self._stated_names and not has_declared_reference(estimand, sample.names):
            return self.resolve(scale, REFERENCE_MEAN, sample)
        statistic = functools.partial(compute_reference_means, self._design, estimand, name)
        return self._resolve_statistic(scale, key, statistic, sample)

    def resolve_baseline_sd(self, scale: Scale, sample: Sample) -> Truth:
        """Return the population SD on `scale` that standardizes a smallest effect."""
        statistic = functools.partial(compute_baseline_sds, self._design)
        return self._resolve_statistic(scale, _BASELINE_SD, statistic, sample)

    def _resolve_statistic(self, scale: Scale, key: str, statistic: Callable[[Sample], Any], sample: Sample) -> Truth:
        """Return the value of `statistic` in a pooled sample, stored under `key`."""

        def simulate_batch(batch_index: int, _: list[str]) -> dict[str, Any]:
            count = self._count_pooled_replicates()
            pooled = self._draw_pooled_sample(scale, batch_index * count, count)
            arrays = {name: pooled[name][..., None] for name in sample.names}
            return {key: float(statistic(build_batch_sample(arrays, 1))[0])}

        if key not in self._resolved.setdefault(scale, {}):
            self._resolve_by_simulation(
                self._pooled_population, scale, [key], simulate_batch, is_pure=self._design.is_pure
            )
        return self.resolve(scale, key, sample)

    def prefetch(self, scale: Scale, names: Iterable[str], array_names: Collection[str]) -> None:
        """Resolve `names` together, so that those which must be simulated share their samples."""
        resolved = self._resolved.setdefault(scale, {})
        to_simulate = []
        definitions = {}
        for name in dict.fromkeys(names):
            if name in resolved:
                continue
            if name in self._stated_names and (self._takes_population or scale.is_linear):
                try:
                    self._store(scale, name, _build_truth(_evaluate(self._get_closed_forms(scale).get(name), scale)))
                except NoClosedFormError:
                    to_simulate.append(name)
            elif definition := self.find_definition(name, array_names):
                definitions[name] = definition
            else:
                resolved[name] = Truth()
        if to_simulate:
            self._resolve_by_simulated_population(scale, to_simulate)
        if definitions:
            self._resolve_by_definition(scale, definitions)

    def find_definition(self, name: str, array_names: Collection[str]) -> Callable[..., float] | None:
        """Return the function that defines `name` on a pooled sample, if the design supplies its arguments."""
        estimand = self._spec.find_estimand(name)
        if estimand is None or not estimand.has_definition:
            return None
        if missing := {*get_required_arguments(estimand.function)} - {*array_names, *self._arguments}:
            if estimand.built_in:
                return None
            raise InputError(
                f"Estimand '{name}' takes '{min(missing)}', which is neither an array nor a parameter of "
                f"design '{self._design.name}'."
            )
        return estimand.function

    def infer_kind(self, name: str) -> str | None:
        """Infer the kind of the estimand `name` from its definition, if it has one and declares no kind."""
        estimand = self._spec.find_estimand(name)
        if not estimand or estimand.kind or not estimand.has_definition or self._has_priors or not self._design.outcome:
            return None
        pooled = self._draw_pooled_sample(self.latent_scale, 0, _KIND_REPLICATE_COUNT)
        return infer_kind(estimand, pooled, self._design.outcome)

    def get_simulated_truths(self) -> SimulatedTruths:
        """Return the simulated values resolved so far, for the caches of other processes."""
        return dict(self._simulated)

    def _store(self, scale: Scale, name: str, truth: _ResolvedTruth) -> None:
        self._resolved[scale][name] = truth
        self.has_truth_functions |= type(truth) is TruthFunction

    def _get_closed_forms(self, scale: Scale) -> Mapping[str, Any]:
        if scale not in self._closed_forms:
            self._closed_forms[scale] = self._call_truth_function(Population(scale))
        return self._closed_forms[scale]

    def _call_on_simulated_population(self, scale: Scale, batch_index: int) -> Mapping[str, Any]:
        start = batch_index * _POPULATION_BATCH_SIZE
        create_rng = functools.partial(self._create_rng, self._cell.population_stream, start, _POPULATION_BATCH_SIZE)
        return self._call_truth_function(SimulatedPopulation(scale, create_rng))

    def _call_truth_function(self, population: Population) -> Mapping[str, Any]:
        values = call_with_available(self._design.truth, {**self._arguments, "population": population})
        if not isinstance(values, dict | Mapping):
            raise InputError(
                f"The truth function of design '{self._design.name}' must return {{estimand: value}}, "
                f"got {values!r:.40}."
            )
        references = {f"{REFERENCE_MEAN} {name}": variable for name, variable in population.references.items()}
        if population.outcomes:
            references[REFERENCE_MEAN] = population.outcomes[0]
        return {**values, **{key: lambda variable=variable: variable.mean for key, variable in references.items()}}

    def _create_rng(self, stream: str, start: int, count: int, term: int | None = None) -> BatchGenerator:
        if self._has_priors:
            names = [name for name, value in self._cell.values.items() if isinstance(value, PriorSpec)]
            raise InputError(
                f"With priors (on {', '.join(names)}) every true value needs a closed form, "
                f"and design '{self._design.name}' has an estimand without one on this study's scales."
            )
        return BatchGenerator(derive_stream_key(stream, "truth", term), start, count)

    def _resolve_by_simulated_population(self, scale: Scale, names: list[str]) -> None:
        def simulate_batch(batch_index: int, missing: list[str]) -> dict[str, Any]:
            values = self._call_on_simulated_population(scale, batch_index)
            return {name: _evaluate(values.get(name), scale) for name in missing}

        if self._design.is_pure and not self._has_priors:
            # Cells that differ only in parameters that the truth function does not take, such as n, share this work.
            arguments = [to_canonical(self._arguments.get(name)) for name in get_arguments(self._design.truth)]
            population = compute_digest(self._cell.population_stream, arguments)
        else:
            population = self._cell.key
        self._resolve_by_simulation(population, scale, names, simulate_batch, is_pure=self._design.is_pure)

    def _resolve_by_definition(self, scale: Scale, definitions: dict[str, Callable[..., float]]) -> None:
        count_replicates = functools.cache(self._count_pooled_replicates)

        def simulate_batch(batch_index: int, missing: list[str]) -> dict[str, Any]:
            pooled = self._draw_pooled_sample(scale, batch_index * count_replicates(), count_replicates())
            return {name: float(call_with_available(definitions[name], pooled)) for name in missing}

        is_pure = self._spec.has_pure_truths
        self._resolve_by_simulation(self._pooled_population, scale, list(definitions), simulate_batch, is_pure=is_pure)

    def _resolve_by_simulation(
        self,
        population: str,
        scale: Scale,
        names: list[str],
        simulate_batch: Callable[[int, list[str]], dict[str, Any]],
        *,
        is_pure: bool,
    ) -> None:
        """Read `names` from the cache or the stored values, and average the batches of `simulate_batch` for the rest.

        Unless the computation `is_pure`, its first batch is always repeated and is part of the key, so that a value
        is not reused after the behaviour of user code has changed.
        """
        start_time = get_compute_time()
        get_first_batch = functools.cache(lambda: simulate_batch(0, names))
        keys = {
            name: TruthKey(population if is_pure else _extend_key(population, get_first_batch()[name]), scale, name)
            for name in names
        }
        truths = {key: truth for key in keys.values() if (truth := self._find_truth(key, get_first_batch)) is not None}
        if missing := [name for name in names if keys[name] not in truths]:
            batches = [get_first_batch()]
            for batch_index in range(1, _BATCH_COUNT):
                self._heartbeat()
                batches.append(simulate_batch(batch_index, missing))
            truths |= {keys[name]: _average_batches([batch[name] for batch in batches]) for name in missing}
        self._cache.update(truths)
        self.simulation_seconds += get_compute_time() - start_time
        self._simulated |= truths
        for name, key in keys.items():
            self._store(scale, name, truths[key])

    @property
    def _pooled_population(self) -> str:
        return compute_digest(self._cell.key, self._spec.max_truth_replicates)

    def _find_truth(self, key: TruthKey, get_first_batch: Callable[[], Mapping[str, Any]]) -> _ResolvedTruth | None:
        if (cached := self._cache.get(key)) is not None or key.stored_name not in self._spec.stored_truths:
            return cached
        mcse, value, *slope = np.frombuffer(self._spec.stored_truths[key.stored_name], "<f8").tolist()
        if slope:
            return _build_conditional_truth(Truth(value, mcse), slope[0], get_first_batch()[key.estimand])
        return Truth(value, mcse)

    def _count_pooled_replicates(self) -> int:
        """Return the replicates in a batch.

        All the batches together have millions of values and, memory permitting, enough replicates for an error
        under 2% of one replicate's.
        """
        sample = draw_sample(self._design, self._arguments, self._create_rng(self._cell.stream, 0, 1))
        size = max(sample.values_per_replicate, 1)
        preferred_count = 2**18 // size if self._design.batch else min(2**16 // size, 2**11)
        count = max(preferred_count, min(128, 2**22 // size), 1)
        limit = self._spec.max_truth_replicates
        return min(count, limit // _BATCH_COUNT) if limit else count

    def _draw_pooled_sample(self, scale: Scale, start: int, count: int) -> dict[str, Any]:
        """Return the design's arguments, and its arrays with the observations of `count` replicates concatenated."""
        step = count if self._design.batch else _PER_REPLICATE_DRAW_SIZE
        if self._spec.max_truth_replicates:
            step = 1
        pools = []
        for offset in range(0, count, step):
            self._heartbeat()
            rng = self._create_rng(self._cell.stream, start + offset, min(step, count - offset))
            sample = draw_sample(self._design, self._arguments, rng)
            pools.append(sample.apply_scale(scale, self._design.outcome).pool_replicates())
        return {**self._arguments, **{name: np.concatenate([pool[name] for pool in pools]) for name in pools[0]}}


def _evaluate(value: Any, scale: Scale) -> Any:
    """Normalize one entry of a truth function's result, replacing what is undefined by NaN.

    An entry is a number, an array with a value for each prior draw, a `ConditionalTruth`, a function without
    parameters that returns one of these lazily, or a function of the latent sample's arrays.
    """
    if takes_arrays(value):
        return value if scale.is_linear else math.nan
    if callable(value):
        value = value()
    if isinstance(value, ConditionalTruth):
        return value
    if isinstance(value, np.ndarray) and value.ndim:
        return np.where(np.isfinite(value), value, np.nan)
    return float(value) if value is not None and math.isfinite(value) else math.nan


def _build_truth(value: Any, mcse: float = 0.0) -> _ResolvedTruth:
    if isinstance(value, ConditionalTruth):
        value = value.resolve_value()
    return TruthFunction(value, mcse) if callable(value) else Truth(value, mcse)


def _average_batches(values: list[Any]) -> _ResolvedTruth:
    if not isinstance(values[0], ConditionalTruth):
        return _average_numbers(values)
    intercept = _average_numbers([batch.value for batch in values])
    return _build_conditional_truth(intercept, _average_numbers([batch.slope for batch in values]).value, values[0])


def _build_conditional_truth(intercept: Truth, slope: Any, batch: ConditionalTruth) -> _ResolvedTruth:
    truth = _build_truth(ConditionalTruth(intercept.value, slope, batch.offset), intercept.mcse)
    return truth._replace(coefficients=(float(intercept.value), slope)) if isinstance(truth, TruthFunction) else truth


def _extend_key(population: str, batch_value: Any) -> str:
    """Combine `population` with one batch's value, rounded so that machines agree."""
    numbers = batch_value[:2] if isinstance(batch_value, ConditionalTruth) else [batch_value]
    return compute_digest(population, [f"{float(number):.8g}" for number in numbers])


def limit_truth_replicates(study_replicates: int) -> int:
    """Return a slow design's `max_truth_replicates`. It grows in large steps, since each step changes the results."""
    limit = 4 * _BATCH_COUNT
    while limit < 2 * study_replicates:
        limit *= 8
    return limit


def _average_numbers(values: list[float]) -> Truth:
    if all(value == values[0] for value in values):
        return Truth(float(values[0]))
    mean = float(np.mean(values))
    if not math.isfinite(mean):
        return Truth()
    return Truth(mean, float(np.std(values, ddof=1)) / math.sqrt(len(values)))
