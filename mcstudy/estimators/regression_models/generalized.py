"""Binomial, Poisson and negative binomial models, with or without random effects."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from mcstudy.estimators.regression_models import failures as reasons
from mcstudy.estimators.regression_models.data import (
    RegressionData,
    count_observed,
    select_replicates,
    sort_by_cluster,
    sum_observed,
)
from mcstudy.estimators.regression_models.glm import FAMILY_CODES, GlmProblem
from mcstudy.estimators.regression_models.inference import RegressionFit
from mcstudy.estimators.regression_models.matrices import invert_triangular
from mcstudy.estimators.regression_models.random_structure import SINGULAR_EIGENVALUE, RandomStructure, get_structure
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray
from mcstudy.kernels.mixed_models import laplace, random_intercept
from mcstudy.kernels.mixed_models.columns import compute_basis
from mcstudy.kernels.mixed_models.lanes import allocate_tiles, pack_tiles
from mcstudy.kernels.mixed_models.newton import Maximum
from mcstudy.kernels.mixed_models.projected_newton import (
    Minimum,
    Objective,
    list_block_indices,
    minimize_deviance,
)
from mcstudy.kernels.regression.least_squares import sweep

_MAX_LOGIT_VARIANCE = 400.0  # with an SD of 20 on the logit scale, the random effects determine the outcomes
_INITIAL_VARIANCE = 0.5  # that each random effect adds to the linear predictor


def _compute_deviance_constant(data: RegressionData, family: str) -> FloatArray:
    terms = special.gammaln(data.y + 1)
    if family == "binomial":
        trials = 1.0 if data.trials is None else data.trials
        terms += special.gammaln(trials - data.y + 1) - special.gammaln(trials + 1)
    return 2 * sum_observed(data, terms)


class _RandomPart(NamedTuple):
    """The kernel that integrates out a model's random effects, and the scale of its covariance parameters."""

    objective: Objective
    structure: RandomStructure | None
    factors: FloatArray  # of Z, as (column, column, replicate)
    units: FloatArray  # (parameter, replicate): the kernel's parameter for which an average level's Z'Z P is 1


def has_single_intercept(data: RegressionData) -> bool:
    """Return whether the random part of normalised `data` is one column of ones."""
    columns = [column for term in data.random_terms for column in term.columns]
    return len(columns) == 1 and bool((columns[0] == 1).all())


def _prepare_random_part(problem: GlmProblem, cluster_starts: IntArray | None, quadrature_points: int) -> _RandomPart:
    data = problem.data
    code = FAMILY_CODES[problem.family]
    tile_count = len(problem.response)
    structure = get_structure(data.random_terms, 1, False) if data.random_terms else None
    if cluster_starts is not None:
        nodes, weights = np.polynomial.hermite_e.hermegauss(quadrature_points)
        rule = np.array([nodes, weights / weights.sum()])
        modes = allocate_tiles(tile_count, len(cluster_starts) - 1, fill=0.0)
        arguments = (problem.design.values, problem.response, cluster_starts, rule, structure is not None, modes)
        units = (len(cluster_starts) - 1) / count_observed(data)[None][: len(data.random_terms)]
        objective = functools.partial(random_intercept.evaluate_deviance, code, *arguments)
        return _RandomPart(objective, structure, np.ones((1, 1, 1)), units)
    assert structure is not None
    basis = compute_basis(*structure.order_columns(data.random_terms), data.observed, data.y.shape)
    factors = problem.unpack(basis.factors)
    structure.check_factors(factors, problem.failures)
    layout = laplace.Layout(structure.pattern, structure.plan, structure.locations, structure.row_variables)
    predictors = allocate_tiles(tile_count, problem.row_count, fill=0.0)
    arrays = (problem.design.values, basis.values, problem.response)
    objective = functools.partial(laplace.evaluate_deviance, code, *arrays, layout, predictors)
    return _RandomPart(
        objective, structure, factors, np.outer(structure.level_counts, np.ones(problem.replicate_count))
    )


def _find_constant_levels(data: RegressionData, is_candidate: BoolArray) -> BoolArray:
    """Return where, among `is_candidate`, no level of some factor with repeated trials has both outcomes."""
    is_constant = np.zeros(len(is_candidate), bool)
    if not is_candidate.any():
        return is_constant
    candidates = np.flatnonzero(is_candidate)
    for term in data.random_terms:
        ordered, starts = sort_by_cluster(select_replicates(data, candidates), term.groups)
        trials = np.ones_like(ordered.y) * (1.0 if ordered.trials is None else ordered.trials)
        observed = True if ordered.observed is None else ordered.observed
        successes, totals = (np.add.reduceat(np.where(observed, rows, 0), starts[:-1]) for rows in (ordered.y, trials))
        is_constant[candidates] |= ((successes == 0) | (successes == totals)).all(axis=0) & (totals > 1).any(axis=0)
    return is_constant


def _minimize_scaled(problem: GlmProblem, part: _RandomPart, initial: Maximum) -> tuple[Minimum, FloatArray]:
    """Minimise the deviance from the GLM `initial`, and return the minimum with the units of its parameters."""
    row_counts = count_observed(problem.data)
    size = len(problem.factor)
    coefficients = problem.unpack(initial.point)
    widths = [] if part.structure is None else list(part.structure.term_widths)
    curvatures = [] if part.structure is None else [count + 0 * row_counts for count in part.structure.level_counts]
    rows, columns, _ = list_block_indices(widths).T
    # The mean weight of a row, which the fitted GLM's information gives if it has a coefficient.
    weight = np.einsum("iir->r", problem.compute_system(initial.point)[:size, :size]) / size if size else 0.25
    dispersion_start, dispersion_units = [], []
    if problem.family == "negative_binomial":
        mean = np.maximum(problem.outcome_totals, 1) / row_counts
        dispersion = _estimate_dispersion(problem, initial.point) / (2 if widths else 1)
        weight = weight / (1 + dispersion * mean)
        widths.append(1)
        dispersion_units.append(1 / mean)
        dispersion_start.append(dispersion * mean)
        curvatures.append(row_counts)
    # A scoring step from above the variances gives their moment estimates, whereas from below they grow slowly.
    covariance_start = (rows == columns)[:, None] * np.maximum(_INITIAL_VARIANCE * weight / part.units, 1.0)
    coefficient_units = np.zeros_like(coefficients) + 1 / np.sqrt(weight)
    units = np.vstack([part.units / weight, *dispersion_units, coefficient_units])
    unit_tiles = pack_tiles(units)[:, None]

    def evaluate_scaled(tiles: IntArray, point_count: int, points: FloatArray, results: FloatArray) -> None:
        part.objective(tiles, point_count, points * unit_tiles, results)
        results[:, :point_count, :-1] *= unit_tiles

    minimum = minimize_deviance(
        evaluate_scaled,
        pack_tiles(np.vstack([covariance_start, *dispersion_start, coefficients / coefficient_units])),
        pack_tiles(np.vstack([*curvatures, np.full_like(coefficients, 2.0)])),
        widths,
        pack_tiles(problem.failures.mask) > 0,
        problem.row_count,
    )
    return minimum, units


def _estimate_dispersion(problem: GlmProblem, point: FloatArray) -> FloatArray:
    """Return the moment estimate (replicate,) of 1 / theta, from the residuals of the Poisson fit `point`."""
    y, base, offset = problem.response.swapaxes(0, 1)
    means = base * np.exp(offset + np.einsum("tcrl,tcl->trl", problem.design.values, point))
    return np.maximum(problem.unpack((np.square(y - means) - means).sum(axis=1) / np.square(means).sum(axis=1)), 0.0)


def fit_generalized_model(data: RegressionData, family: str, quadrature_points: int) -> RegressionFit:
    """Fit normalised `data` by maximum likelihood.

    With random effects, the covariance is from the observed information of all parameters, as in glmer. Without them
    it is from the expected information of the coefficients, as in glm and glm.nb.
    """
    cluster_starts = None if data.random_terms else np.array([0, len(data.y)])
    if has_single_intercept(data):
        data, cluster_starts = sort_by_cluster(data, data.random_terms[0].groups)
    problem = GlmProblem(data, family)
    failures, unpack = problem.failures, problem.unpack
    initial = problem.fit_fixed_effects()
    build_fit = functools.partial(
        RegressionFit,
        family=family,
        failed=failures.reasons,
        transform=invert_triangular(problem.factor),
        compute_deviance_constant=functools.partial(_compute_deviance_constant, data, family),
        quadrature_points=quadrature_points,
    )
    if not data.random_terms and family != "negative_binomial":
        return build_fit(
            singular=np.zeros(problem.replicate_count, bool),
            basis_coefficients=unpack(initial.point),
            basis_covariance=unpack(initial.covariance),
            partial_deviance=unpack(initial.deviance),
        )
    part = _prepare_random_part(problem, cluster_starts, quadrature_points)
    minimum, units = _minimize_scaled(problem, part, initial)
    parameters = unpack(minimum.point) * units
    first = len(parameters) - len(problem.factor)
    if family == "binomial":
        assert part.structure is not None
        ratios = parameters[:first] / part.units
        variance = (ratios * part.structure.level_counts[:, None]).max(axis=0) / count_observed(data)
        # Laplace's approximation can have a finite maximum where the likelihood has none, so convergence is no proof.
        is_diverging = (variance > _MAX_LOGIT_VARIANCE) | _find_constant_levels(data, variance > 4)
        failures.add(reasons.SEPARATED_BY_GROUP, is_diverging)
    failures.check_minimum(unpack(minimum.status))
    if part.structure is None:
        system = problem.compute_system(pack_tiles(parameters[first:]), pack_tiles(parameters[0]))
        covariance = sweep(system[:-1, :-1]).matrix
    else:
        covariance = 2 * unpack(minimum.inverse_hessian)[first:, first:] * units[first:] * units[first:, None]
    return build_fit(
        singular=unpack(minimum.smallest_eigenvalue) < SINGULAR_EIGENVALUE,
        basis_coefficients=parameters[first:],
        basis_covariance=covariance,
        partial_deviance=unpack(minimum.value),
        random_covariances=[] if part.structure is None else part.structure.build_covariances(parameters, part.factors),
        theta=1 / np.abs(parameters[first - 1]) if family == "negative_binomial" else None,
    )
