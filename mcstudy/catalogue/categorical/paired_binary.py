"""A binary response of the same subjects under two conditions, or under several."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.catalogue.categorical.tables import draw_table, enumerate_tables
from mcstudy.catalogue.shared.estimands import RISK_DIFFERENCE
from mcstudy.errors import require
from mcstudy.estimators.binomial import compute_sign_test_p_value
from mcstudy.kernels.compilation.jit import (
    TILE,
    Array,
    FloatArray,
    allocate_aligned,
    as_readonly_float_array,
    get_tile_range,
    kernel,
)
from mcstudy.kernels.sampling.multinomial import check_enumeration_size, enumerate_multinomial
from mcstudy.kernels.sampling.streams import BatchGenerator, InversionTable, check_size
from mcstudy.model import tails
from mcstudy.model.design import Crossed, design
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Count, ParameterSpec, Probability, same_as
from mcstudy.model.schema import Schema, Variable

EQUAL_RISKS = Estimand("equal_risks", "unitless", null=0.0)

_MAX_TABULATED_CONDITIONS = 8

Risks = Annotated[tuple[float, ...], ParameterSpec(at_least=0, at_most=1, allow_list=True)]
TetrachoricCorrelation = Annotated[float, ParameterSpec(at_least=0, at_most=0.99)]


def compute_pattern_probabilities(risks: Sequence[Any], correlation: Any) -> FloatArray:
    """Compute the probability of each response pattern, with an axis (no, yes) for each condition in `risks`.

    A response is yes when a latent normal value is below its threshold. A subject's latent values share one normal
    factor, which is integrated out. With priors the result also has a replicate axis.
    """
    step = np.sqrt((1 - np.max(correlation)) / len(risks)) / 2  # the trapezoid rule is then exact to rounding error
    factor = np.arange(-8.5, 8.5, step)
    weights = np.exp(-(factor**2) / 2) * step / np.sqrt(2 * np.pi)
    correlation, *condition_risks = (values[..., None] for values in np.broadcast_arrays(correlation, *risks))
    probabilities = np.broadcast_to(weights, (*correlation.shape[:-1], len(factor)))
    for axis, risk in enumerate(condition_risks):
        threshold = (special.ndtri(risk) - np.sqrt(correlation) * factor) / np.sqrt(1 - correlation)
        probabilities = np.stack(
            [probabilities * special.ndtr(-threshold), probabilities * special.ndtr(threshold)], axis
        )
    return probabilities.sum(axis=-1)


def _enumerate_paired_tables(n: int, p: float, p2: float, correlation: float) -> tuple[dict[str, Array], FloatArray]:
    return enumerate_tables("pairs", n, compute_pattern_probabilities((p, p2), correlation))


@design(
    batch=True,
    truth=lambda p, p2: {"risk_difference": p2 - p},
    outcomes=_enumerate_paired_tables,
    counts={"pairs": Crossed("first", "second", paired=True, yes_no=True)},
    estimands=[RISK_DIFFERENCE],
)
def paired_binary(
    rng: BatchGenerator,
    n: Count = 40,
    p: Probability = 0.5,
    p2: Probability = same_as("p"),
    correlation: TetrachoricCorrelation = 0.5,
) -> dict[str, Array]:
    """A binary response of each subject on two occasions (array pairs: counts by first and second, no before yes).

    n: the number of subjects
    p: the probability of a yes on the first occasion
    p2: the probability of a yes on the second occasion
    correlation: the tetrachoric correlation of a subject's two responses
    """
    return {"pairs": draw_table(rng, n, compute_pattern_probabilities((p, p2), correlation))}


def compute_net_change_p_value(net_change: Array, change_ss: Array, alternative: str) -> tails.PValue:
    """Run the z test of a sum of changes, given their sum of squares. The p value is 1 where no subject changed."""
    z_without_changes = {"two-sided": 0.0, "greater": -np.inf, "less": np.inf}[alternative]
    z = np.divide(net_change, np.sqrt(change_ss), out=np.full(len(net_change), z_without_changes), where=change_ss != 0)
    return tails.normal(z, alternative)


class _ChangeCounts(NamedTuple):
    """Counts of subjects, each shaped (replicate,)."""

    to_yes: Array
    to_no: Array
    net: Array  # to_yes - to_no
    n: Array


def _count_changes(pairs: Array) -> _ChangeCounts:
    to_yes = pairs[0, 1]
    to_no = pairs[1, 0]
    return _ChangeCounts(to_yes=to_yes, to_no=to_no, net=to_yes - to_no, n=pairs.sum(axis=(0, 1)))


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["paired_binary"])
def mcnemar(pairs: Array, alternative: str) -> dict[str, Estimate]:
    """McNemar's chi-square test of the discordant pairs."""
    changes = _count_changes(pairs)
    p = compute_net_change_p_value(changes.net, changes.to_yes + changes.to_no, alternative)
    return {"risk_difference": Estimate(changes.net / changes.n, p=p)}


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["paired_binary"])
def mcnemar_corrected(pairs: Array, alternative: str) -> dict[str, Estimate]:
    """McNemar's test with a continuity correction, which never changes the sign of the difference."""
    changes = _count_changes(pairs)
    p = compute_net_change_p_value(changes.net - np.sign(changes.net), changes.to_yes + changes.to_no, alternative)
    return {"risk_difference": Estimate(changes.net / changes.n, p=p)}


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["paired_binary"])
def mcnemar_exact(pairs: Array, alternative: str) -> dict[str, Estimate]:
    """The exact binomial test that changes in both directions are equally probable."""
    changes = _count_changes(pairs)
    p = compute_sign_test_p_value(changes.to_yes, changes.to_no, alternative)
    return {"risk_difference": Estimate(changes.net / changes.n, p=p)}


@method(batch=True, estimands=[RISK_DIFFERENCE], designs=["paired_binary"])
def wald(pairs: Array) -> dict[str, Estimate]:
    """The difference in risks ± z SEs, allowing for the pairing."""
    changes = _count_changes(pairs)
    se = np.sqrt(changes.to_yes + changes.to_no - changes.net * changes.net / changes.n) / changes.n
    return {"risk_difference": Estimate(changes.net / changes.n, se=se)}


def _validate_risks(n: int, risks: Risks) -> None:
    is_flat_list = isinstance(risks, tuple) and all(isinstance(risk, float) for risk in risks)
    require(
        is_flat_list and len(risks) > 1, "risks must be a list of two or more probabilities, one for each condition."
    )
    check_size(n * len(risks))


def _enumerate_responses(n: int, risks: Risks, correlation: float) -> tuple[dict[str, Array], FloatArray]:
    """Enumerate the samples by their count of each response pattern, since subjects are exchangeable."""
    condition_count = len(risks)
    pattern_count = 2**condition_count
    check_enumeration_size(pattern_count, pattern_count)
    pattern_probabilities = compute_pattern_probabilities(risks, correlation).ravel()
    counts, probabilities = enumerate_multinomial(n, pattern_probabilities, max(n * condition_count, pattern_count))
    pattern_indices = np.tile(np.arange(pattern_count), len(probabilities))
    subject_patterns = np.repeat(pattern_indices, counts.T.ravel().astype(np.intp)).reshape(-1, n)
    responses = np.indices((2,) * condition_count, float).reshape(condition_count, -1)
    return {"y": responses[:, subject_patterns.T].transpose(1, 0, 2)}, probabilities


@functools.lru_cache(maxsize=16)
def _build_pattern_table(risks: Risks, correlation: float) -> InversionTable:
    probabilities = compute_pattern_probabilities(risks, correlation).ravel()
    return InversionTable(np.flatnonzero(probabilities), probabilities[probabilities > 0])


@kernel
def _expand_patterns(patterns: FloatArray, condition_count: int) -> FloatArray:
    """Convert (subject, replicate) pattern numbers to their binary digits, shaped (subject, condition, replicate)."""
    n, replicate_count = patterns.shape
    y = allocate_aligned(n * condition_count * replicate_count).reshape(n, condition_count, replicate_count)
    for i in range(n):
        for j in range(condition_count):
            bit = np.int32(1 << (condition_count - 1 - j))
            for r in range(replicate_count):
                y[i, j, r] = 1.0 if np.int32(patterns[i, r]) & bit else 0.0
    return y


@design(
    batch=True,
    truth=lambda risks: {"equal_risks": max(risks) - min(risks)},
    check=_validate_risks,
    outcomes=_enumerate_responses,
    schema=Schema(Variable("y", kind="binary"), size_parameters=("n",)),
    estimands=[EQUAL_RISKS],
)
def repeated_binary(
    rng: BatchGenerator, n: Count = 20, risks: Risks = (0.5, 0.5, 0.5), correlation: TetrachoricCorrelation = 0.5
) -> dict[str, Array]:
    """A binary response of each subject under several conditions (array y, by subject and condition).

    n: the number of subjects
    risks: the probability of a yes under each condition
    correlation: the tetrachoric correlation of any two of a subject's responses
    """
    if len(risks) <= _MAX_TABULATED_CONDITIONS and not np.ndim(correlation):
        return {"y": _expand_patterns(rng.from_table(_build_pattern_table(risks, correlation), n), len(risks))}
    latent = rng.normal(0.0, np.sqrt(1 - correlation), (n, len(risks)))
    latent += rng.normal(0.0, np.sqrt(correlation), (n, 1))
    return {"y": np.less(latent, special.ndtri(risks)[:, None], out=latent)}


@kernel
def _sum_responses(y: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (condition, replicate) totals of `y`, and the sum of its squared subject totals."""
    n, condition_count, replicate_count = y.shape
    condition_totals = np.zeros((condition_count, replicate_count))
    squares, subject_total = np.zeros(replicate_count), np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            for j in range(condition_count):
                for r in get_tile_range(start, replicate_count):
                    condition_totals[j, r] += y[i, j, r]
                    subject_total[r] += y[i, j, r]
            for r in get_tile_range(start, replicate_count):
                squares[r] += subject_total[r] * subject_total[r]
                subject_total[r] = 0.0
    return condition_totals, squares


@method(batch=True, estimands=[EQUAL_RISKS], designs=["repeated_binary"])
def cochran_q(y: Array) -> dict[str, Estimate]:
    """Cochran's Q test that all conditions have the same risk. The truth is the range of the risks."""
    k = y.shape[1]
    if y.ndim != 3:
        raise ValueError(f"y must have shape (subject, condition, replicate), got {y.shape}")
    condition_totals, subject_squares = _sum_responses(as_readonly_float_array(y))
    total = condition_totals.sum(axis=0)
    denominator = k * total - subject_squares
    q = (k - 1) * (k * (condition_totals**2).sum(axis=0) - total**2) / denominator
    failed = {"no subject's responses differ": denominator == 0}
    return {"equal_risks": Estimate(p=tails.chi_square(q, k - 1), failed=failed, chi_square=q)}
