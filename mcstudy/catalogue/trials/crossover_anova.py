"""Least squares for a crossover trial, with a fixed effect for each subject and each period."""

import functools
import re
from typing import NamedTuple

import numpy as np
lazy from scipy import linalg

from mcstudy.errors import InputError
from mcstudy.estimators.differences import remove_exact_fit_error, remove_subject_levels
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray
from mcstudy.kernels.statistics.groups import get_group_codes
from mcstudy.kernels.statistics.moments import mean_variance
from mcstudy.model.estimate import Estimate

MISSING_PERIOD = "-"


class SequenceGroups(NamedTuple):
    """A trial's subjects, by sequence."""

    sequences: tuple[str, ...]
    sizes: tuple[int, ...]
    outcomes: list[FloatArray]  # each shaped (subject, period, replicate)


class WithinSubjectModel(NamedTuple):
    """A linear model of orthonormal within-subject contrasts, from which the subjects' effects cancel.

    Attributes:
        contrasts: For each sequence, the contrasts' weights, shaped (contrast, period).
        residual_weights: Maps the sequences' stacked mean contrasts to the residuals of the model for those means.
        effect_weights: Maps the same means to the coefficient of the model's last column.
        effect_variance: The variance of that coefficient for an error variance of 1.
        df: The residual degrees of freedom.
    """

    contrasts: list[FloatArray]
    residual_weights: FloatArray
    effect_weights: FloatArray
    effect_variance: float
    df: int


class WithinSubjectFit(NamedTuple):
    """The model's last coefficient and its error variance, each shaped (replicate,)."""

    effect: FloatArray
    error_variance: FloatArray


def _mask_periods(label: str, is_observed: BoolArray) -> str:
    """Mark the unobserved periods of `label`. An observed period that has no treatment gets the invalid letter "?"."""
    if len(label) != len(is_observed):
        return label
    masked = (
        letter if is_present else MISSING_PERIOD
        for letter, is_present in zip(label.replace(MISSING_PERIOD, "?"), is_observed, strict=True)
    )
    return "".join(masked)


def split_sequences(y: FloatArray, sequence: Array, observed: BoolArray | None = None) -> SequenceGroups:
    """Group `y` (subject, period, replicate) by its `sequence` labels, which all replicates share.

    `observed` is shaped like `y`, and is given only for real data, which are one replicate. In the labels of the
    result, `MISSING_PERIOD` replaces the letter of each period that is not observed.
    """
    labels = np.strings.upper(get_group_codes(sequence).astype(str))
    if observed is not None:
        labels = np.array(list(map(_mask_periods, labels, observed[..., 0], strict=True)))
    sequences = tuple(map(str, np.unique(labels)))
    valid_letters = "RT" if observed is None else f"RT{MISSING_PERIOD}"
    for label in sequences:
        if not re.fullmatch(f"[{valid_letters}]{{{y.shape[1]}}}", label):
            raise InputError(
                f"sequence must have one letter, R (reference) or T (test), for each of the {y.shape[1]} periods, "
                f"got '{label}'."
            )
    outcomes = []
    for label in sequences:
        rows = np.flatnonzero(labels == label)
        is_contiguous = rows[-1] - rows[0] + 1 == len(rows)
        outcomes.append(y[rows[0] : rows[-1] + 1] if is_contiguous else y[rows])
    return SequenceGroups(sequences, tuple(map(len, outcomes)), outcomes)


def _build_contrasts(sequence: str, treatments: str) -> FloatArray:
    """Return orthonormal contrasts among the periods in which `sequence` has one of `treatments`."""
    periods = [period for period, letter in enumerate(sequence) if letter in treatments]
    contrasts = np.zeros((max(len(periods) - 1, 0), len(sequence)))
    if len(contrasts):
        contrasts[:, periods] = linalg.helmert(len(periods))
    return contrasts


@functools.lru_cache(maxsize=64)
def build_model(sequences: tuple[str, ...], sizes: tuple[int, ...], treatments: str) -> WithinSubjectModel:
    """Build the model of the periods on `treatments`, "RT" or "R". Its columns are the periods, then T."""
    contrasts = [_build_contrasts(sequence, treatments) for sequence in sequences]
    columns = np.concatenate(
        [
            weights @ np.column_stack([np.eye(len(sequence)), [letter == "T" for letter in sequence]])
            for sequence, weights in zip(sequences, contrasts, strict=True)
        ]
    )
    counts = np.repeat(sizes, [len(weights) for weights in contrasts])
    root_counts = np.sqrt(counts)
    weighted_columns = columns * root_counts[:, None]
    inverse = np.linalg.pinv(weighted_columns, rtol=1e-10)
    is_estimable = np.allclose(inverse[-1] @ weighted_columns, np.eye(columns.shape[1])[-1])
    projection = weighted_columns @ inverse
    return WithinSubjectModel(
        contrasts=contrasts,
        residual_weights=(np.eye(len(counts)) - projection) * root_counts,
        effect_weights=inverse[-1] * root_counts,
        effect_variance=float(inverse[-1] @ inverse[-1]) if is_estimable else np.nan,
        df=int(counts.sum() - round(np.trace(projection))),
    )


def build_anova_model(sequences: tuple[str, ...], sizes: tuple[int, ...]) -> WithinSubjectModel:
    """Build the model of all periods. Raise `InputError` if it cannot separate the treatment from the periods."""
    model = build_model(sequences, sizes, "RT")
    if np.isnan(model.effect_variance):
        raise InputError(
            f"With the sequences {', '.join(sequences)}, the treatment effect cannot be estimated within subjects."
        )
    return model


def fit_model(model: WithinSubjectModel, groups: SequenceGroups) -> WithinSubjectFit:
    """Fit `model` from each sequence's means and variances of its contrasts."""
    squares = np.zeros(groups.outcomes[0].shape[-1])
    means = []
    for weights, y in zip(model.contrasts, groups.outcomes, strict=True):
        if len(weights):
            contrast_means, variances = mean_variance(weights @ remove_subject_levels(y))
            means.append(contrast_means)
            if len(y) > 1:
                squares += (len(y) - 1) * variances.sum(axis=0)
    stacked_means = np.concatenate(means)

    def combine_means(weights: FloatArray) -> FloatArray:
        return remove_exact_fit_error(weights @ stacked_means, squares, lambda: np.abs(stacked_means).sum(axis=0))

    squares += np.square(combine_means(model.residual_weights)).sum(axis=0)
    return WithinSubjectFit(effect=combine_means(model.effect_weights), error_variance=squares / model.df)


def estimate_treatment_effect(groups: SequenceGroups) -> Estimate:
    """Estimate T minus R from all periods."""
    model = build_anova_model(groups.sequences, groups.sizes)
    fit = fit_model(model, groups)
    return Estimate(fit.effect, se=np.sqrt(model.effect_variance * fit.error_variance), df=model.df)
