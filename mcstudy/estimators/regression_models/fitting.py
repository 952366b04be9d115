"""Validate a regression model, and choose its fit."""

from collections.abc import Iterator, Sequence

import numpy as np

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.estimators.regression_models.data import RandomTerm, RegressionData, normalize_data, select_replicates
from mcstudy.estimators.regression_models.gee import fit_marginal_model
from mcstudy.estimators.regression_models.generalized import fit_generalized_model, has_single_intercept
from mcstudy.estimators.regression_models.inference import RegressionFit
from mcstudy.estimators.regression_models.linear import fit_linear_model
from mcstudy.estimators.regression_models.linear_mixed import fit_linear_mixed_model
from mcstudy.estimators.regression_models.ordinal import MAX_CATEGORIES, fit_ordinal_model
from mcstudy.estimators.regression_models.random_structure import RandomStructure, get_structure, has_shared_columns
from mcstudy.kernels.compilation.jit import IntArray
from mcstudy.kernels.mixed_models.lanes import LANE_COUNT

FAMILIES = ("gaussian", "binomial", "poisson", "negative_binomial", "ordinal")
GEE_FAMILIES = ("gaussian", "binomial", "poisson")
MAX_COEFFICIENTS = 200
MAX_COVARIANCE_PARAMETERS = 60
MAX_QUADRATURE_POINTS = 25
_MAX_WORKING_VALUES = 2**24  # floats in the arrays of one call of a fit


def list_inferences(family: str, has_random_terms: bool) -> tuple[str, ...]:
    """Return the valid values of `inference`, the default first."""
    if family != "gaussian":
        return "wald", "likelihood_ratio"
    return (*(("satterthwaite", "kenward_roger") if has_random_terms else ("t", "hc3")), "wald", "likelihood_ratio")


def validate_model(
    family: str, inference: str | None, quadrature_points: int, random_term_widths: Sequence[int]
) -> None:
    """Raise InputError unless the options go together, for random terms with `random_term_widths` columns."""
    if family not in FAMILIES:
        raise build_unknown_name_error("family", family, FAMILIES)
    if family == "ordinal" and random_term_widths:
        raise InputError("family 'ordinal' supports fixed effects only, but the model has a random term.")
    inferences = list_inferences(family, bool(random_term_widths))
    if inference is not None and inference not in inferences:
        raise InputError(
            f"inference '{inference}' is not available for family '{family}' "
            f"{'with' if random_term_widths else 'without'} random terms. Choose from: {', '.join(inferences)}."
        )
    if quadrature_points not in range(1, MAX_QUADRATURE_POINTS + 1):
        raise InputError(
            f"quadrature_points must be an integer from 1 to {MAX_QUADRATURE_POINTS}, got {quadrature_points!r}."
        )
    if quadrature_points > 1 and (family == "gaussian" or list(random_term_widths) != [1]):
        raise _build_quadrature_error(quadrature_points)
    parameter_count = sum(width * (width + 1) // 2 for width in random_term_widths)
    if parameter_count > MAX_COVARIANCE_PARAMETERS:
        raise InputError(
            f"The random terms have {parameter_count} variances and covariances; "
            f"the limit is {MAX_COVARIANCE_PARAMETERS}."
        )


def _build_quadrature_error(quadrature_points: int) -> InputError:
    return InputError(
        f"quadrature_points = {quadrature_points} requires a binomial, poisson or negative_binomial model whose only "
        "random effect is one intercept. Use quadrature_points = 1."
    )


def validate_size(
    coefficient_count: int, random_terms: Sequence[RandomTerm], family: str = "gaussian", has_mask: bool = False
) -> None:
    """Raise InputError if a model exceeds a size limit. `has_mask` says whether rows may be unobserved."""
    if coefficient_count > MAX_COEFFICIENTS:
        raise InputError(f"The model has {coefficient_count} fixed effects; the limit is {MAX_COEFFICIENTS}.")
    if random_terms:
        validate_model(family, None, 1, [len(term.columns) for term in random_terms])
        _get_family_structure(coefficient_count, random_terms, family, has_mask)


def _get_family_structure(
    coefficient_count: int, random_terms: Sequence[RandomTerm], family: str, has_mask: bool
) -> RandomStructure:
    if family != "gaussian":
        return get_structure(random_terms, 1, False)
    return get_structure(random_terms, coefficient_count + 1, not has_mask and has_shared_columns(random_terms))


def split_replicates(data: RegressionData, family: str = "gaussian") -> Iterator[RegressionData]:
    """Yield consecutive ranges of the replicates of `data`, each of which can be fitted in about 128 MB.

    A fit holds several matrices for each replicate, which for a large model far outweigh the sample.
    """
    data = normalize_data(data)
    row_count, replicate_count = data.y.shape
    widths = [len(term.columns) for term in data.random_terms]
    parameter_count = sum(width * (width + 1) // 2 for width in widths)
    size = len(data.columns) + parameter_count + 1
    if family == "ordinal":
        size += int(np.fmin(np.fmax.reduce(data.y, axis=None, initial=0), MAX_CATEGORIES))
    value_count = row_count * (len(data.columns) + sum(widths) + 4) + size**2 * (8 + 4 * parameter_count)
    if data.random_terms:
        structure = _get_family_structure(len(data.columns), data.random_terms, family, data.observed is not None)
        value_count += structure.pattern.trailing_start
    step = max(_MAX_WORKING_VALUES // value_count // LANE_COUNT, 1) * LANE_COUNT
    for start in range(0, replicate_count, step):
        yield select_replicates(data, slice(start, start + step))


@np.errstate(all="ignore")
def fit_regression(
    data: RegressionData, family: str = "gaussian", inference: str | None = None, quadrature_points: int = 1
) -> RegressionFit:
    """Fit a regression or mixed model to each replicate of `data`.

    Args:
        family: One of FAMILIES. The links are the identity, logit, log, log and cumulative logit.
        inference: See `list_inferences`. With "likelihood_ratio" the fit is by maximum likelihood, for
            `compute_likelihood_ratio`, and its own tests are Wald's.
        quadrature_points: The nodes of adaptive Gauss-Hermite quadrature; 1 is Laplace's approximation.
    """
    validate_model(family, inference, quadrature_points, [len(term.columns) for term in data.random_terms])
    validate_size(len(data.columns), ())
    if data.trials is not None and family != "binomial":
        raise InputError(f"trials applies only to family 'binomial', got family '{family}'.")
    data = normalize_data(data)
    if quadrature_points > 1 and not has_single_intercept(data):
        raise _build_quadrature_error(quadrature_points)
    if family == "ordinal":
        return fit_ordinal_model(data)
    if family != "gaussian":
        return fit_generalized_model(data, family, int(quadrature_points))
    inference = inference or list_inferences(family, bool(data.random_terms))[0]
    return fit_linear_mixed_model(data, inference) if data.random_terms else fit_linear_model(data, inference)


@np.errstate(all="ignore")
def fit_gee(
    data: RegressionData,
    clusters: IntArray,
    family: str = "gaussian",
    correlation: str = "exchangeable",
    correction: str = "none",
) -> RegressionFit:
    """Fit a marginal model to each replicate of `data`, with a sandwich covariance over `clusters` (row,)."""
    options = {
        "GEE family": (family, GEE_FAMILIES),
        "correlation": (correlation, ("independence", "exchangeable")),
        "correction": (correction, ("none", "mancl_derouen")),
    }
    for description, (value, valid_values) in options.items():
        if value not in valid_values:
            raise build_unknown_name_error(description, value, valid_values)
    if data.random_terms or data.trials is not None:
        raise InputError("A GEE model takes neither random terms nor binomial trials.")
    validate_size(len(data.columns), ())
    data = normalize_data(data)
    if np.shape(clusters) != (len(data.y),):
        raise ValueError(f"clusters shaped {np.shape(clusters)} do not match y shaped {data.y.shape}")
    return fit_marginal_model(data, np.asarray(clusters), family, correlation == "exchangeable", correction != "none")
