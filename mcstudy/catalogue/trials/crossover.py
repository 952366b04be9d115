"""The design for crossover trials of a test treatment T against a reference treatment R."""

import functools
import re
from typing import Annotated, Any

import numpy as np

from mcstudy.catalogue.shared.list_parameters import (
    Effects,
    Sizes,
    broadcast_to_tuple,
    require_length,
    stack_trial_values,
)
from mcstudy.catalogue.trials.crossover_anova import build_anova_model
from mcstudy.errors import InputError, require
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import (
    Effect,
    Location,
    OutcomeDistribution,
    ParameterSpec,
    Positive,
    Spread,
    SpreadOrZero,
)
from mcstudy.model.population import Population
from mcstudy.model.reference import compute_masked_mean
from mcstudy.model.schema import Schema, Variable


def _compute_reference_mean(y: Array, sequence: Array, observed: Array | None = None) -> FloatArray:
    """Compute the mean on R, with equal weight for each period that has R."""
    labels = np.strings.upper(np.strings.strip((sequence if sequence.strides[-1] else sequence[:, :1]).astype(str)))
    masks = [np.strings.slice(labels, period, period + 1) == "R" for period in range(y.shape[1])]
    if observed is not None:
        masks = [mask & observed[:, period] for period, mask in enumerate(masks)]
    means = [compute_masked_mean(y[:, period], mask) for period, mask in enumerate(masks) if mask.any()]
    return np.nanmean(means, axis=0)


EFFECT = Estimand("effect", "effect", reference=_compute_reference_mean)
_MAX_PERIODS = 20


def _parse_sequences(value: object) -> tuple[str, ...]:
    """Parse a list such as ["RT", "TR"], or the same as one text such as "RT|TR"."""
    texts = value if isinstance(value, list | tuple) else re.split(r"[|/,\s]+", str(value).strip())
    sequences = tuple(str(text).strip().upper() for text in texts)
    if len(set(sequences)) < max(len(sequences), 2) or not all(re.fullmatch("[RT]+", text) for text in sequences):
        raise InputError(
            f'expected two or more different sequences of R and T, as in ["RT", "TR"] or RT/TR, got {value!r}.'
        )
    if len({*map(len, sequences)}) > 1 or not 2 <= len(sequences[0]) <= _MAX_PERIODS:
        raise InputError(
            f"every sequence must have the same number of periods, from 2 to {_MAX_PERIODS}, got {value!r}."
        )
    return sequences


def _validate_parameters(n: Any, sequences: tuple[str, ...], period_effect: Any, cv: float | None, units: str) -> None:
    require_length("n", n, len(sequences), "sequence")
    require_length("period_effect", period_effect, len(sequences[0]), "period")
    require(cv is None or units == "percent", 'cv needs units = "percent". In raw units, set error.')
    build_anova_model(sequences, broadcast_to_tuple(n, len(sequences)))


def _compute_error_sd(error: Any, cv: Any) -> Any:
    return error if cv is None else 100 * np.sqrt(np.log1p((cv / 100) ** 2))


def _list_period_shifts(period_effect: Any, period_count: int) -> tuple[Any, ...]:
    if isinstance(period_effect, tuple):
        return period_effect
    return tuple(period * period_effect for period in range(period_count))


def _compute_truths(
    population: Population,
    sequences: tuple[str, ...],
    mean: float,
    effect: float,
    sd: float,
    error: float | None,
    cv: float | None,
    error_ratio: float,
    period_effect: Any,
    distribution: Distribution,
) -> dict[str, Any]:
    """Return the difference of the treatments' means, averaged over the periods. Carryover is bias, not truth."""
    true_value = mean + sd * population.term(distribution)
    residual = _compute_error_sd(error, cv) * population.term(distribution)
    shifts = _list_period_shifts(period_effect, len(sequences[0]))
    references = [population.outcome(true_value + shift + residual) for shift in shifts]
    tests = [population.outcome(true_value + shift + effect + error_ratio * residual) for shift in shifts]
    on_reference = [
        outcome for period, outcome in enumerate(references) if any(label[period] == "R" for label in sequences)
    ]
    population.references["effect"] = sum(on_reference[1:], on_reference[0]) / len(on_reference)
    differences = [test - reference for test, reference in zip(tests, references, strict=True)]
    return {"effect": lambda: sum(difference.mean for difference in differences) / len(shifts)}


@functools.lru_cache(maxsize=16)
def _build_sequence_labels(sequences: tuple[str, ...], sizes: tuple[int, ...]) -> Array:
    return np.repeat(sequences, sizes)[:, None]


@design(
    batch=True,
    truth=_compute_truths,
    outcome="y",
    check=_validate_parameters,
    schema=Schema(Variable("sequence", kind="text", role="sequence"), Variable("y")),
    estimands=[EFFECT],
    null_parameters={"effect": "effect"},
)
def crossover(
    rng: BatchGenerator,
    n: Sizes = 12,
    sequences: Annotated[tuple[str, ...], ParameterSpec(parse=_parse_sequences)] = ("RT", "TR"),
    mean: Location = 400.0,
    effect: Effect = 0.0,
    sd: SpreadOrZero = 50.0,
    error: Spread = 20.0,
    cv: Annotated[float | None, ParameterSpec(above=0, replaces="error")] = None,
    error_ratio: Positive = 1.0,
    period_effect: Effects = 0.0,
    carryover: Effect = 0.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, Array]:
    """A crossover trial (arrays sequence, such as "RT", and y, shaped subject × period).

    n: the number of subjects in each sequence, or a list with one for each
    sequences: the order of the reference treatment R and the test treatment T in each sequence
    mean: the mean on R in the first period
    effect: the mean on T minus the mean on R
    sd: the SD between subjects, free of error
    error: the SD within a subject on R
    cv: in percent units and in place of error, the coefficient of variation within a subject, in percent
    error_ratio: the SD within a subject on T divided by that on R (of the logs, in percent units)
    period_effect: the increase from each period to the next, or a list with each period's shift
    carryover: the shift in a period that follows T
    """
    sizes = broadcast_to_tuple(n, len(sequences))
    period_count = len(sequences[0])
    period_shifts = stack_trial_values(_list_period_shifts(period_effect, period_count))
    is_test = np.repeat([[letter == "T" for letter in sequence] for sequence in sequences], sizes, axis=0)[..., None]
    follows_test = np.zeros_like(is_test)
    follows_test[:, 1:] = is_test[:, :-1]
    shifts = period_shifts + is_test * effect + follows_test * carryover
    error_sds = _compute_error_sd(error, cv) * np.where(is_test, error_ratio, 1.0)
    true_values = distribution.draw(rng, mean, sd, sum(sizes))
    y = distribution.draw(rng, shifts, error_sds, (sum(sizes), period_count))
    y += true_values[:, None]
    return {"sequence": _build_sequence_labels(sequences, sizes), "y": y}
