"""Quadrature nodes over the SE of a subject's mean response: one node if the error SD is known, otherwise many."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray, IntArray
from mcstudy.kernels.posterior.quadrature import QuadratureNodes, Segments, generate_log_variance_nodes, split_by_cost
from mcstudy.kernels.special.elementary import exp
from mcstudy.kernels.statistics.moments import mean_variance

IDENTICAL_REPEATS = "no subject's repeats differ, so the posterior is improper"

# Maps an SE to an upper bound on the cost of a node at that SE or above.
type CostFunction = Callable[[FloatArray], int | IntArray]


class ErrorPosterior(NamedTuple):
    """The posterior of the SE, given only the variation within subjects.

    Attributes:
        generate_nodes: Yields nodes whose points are SEs, for chunks of replicates of bounded total cost.
        failed: For each reason, a mask of the replicates that have no posterior.
    """

    generate_nodes: Callable[[CostFunction], Iterator[QuadratureNodes]]
    failed: dict[str, BoolArray]


def build_known_error_posterior(y: FloatArray, error_sd: float) -> ErrorPosterior:
    """Build the point mass for a known `error_sd`, where `y` is shaped (subject, repeat, replicate)."""
    se = np.broadcast_to(error_sd / np.sqrt(y.shape[1]), y.shape[-1])

    def generate_nodes(compute_cost: CostFunction) -> Iterator[QuadratureNodes]:
        for replicates in split_by_cost(np.broadcast_to(compute_cost(se), se.shape)):
            count = len(se[replicates])
            yield QuadratureNodes(
                replicates=replicates,
                segments=Segments(np.ones(count, np.int64)),
                points=se[replicates],
                log_weights=np.zeros(count),
            )

    return ErrorPosterior(generate_nodes=generate_nodes, failed={})


def build_unknown_error_posterior(y: FloatArray, max_error: float, worst_residuals: FloatArray) -> ErrorPosterior:
    """Build the posterior under a uniform prior on the error SD.

    Args:
        y: The observed responses, shaped (subject, repeat, replicate).
        max_error: The upper bound of the prior.
        worst_residuals: The subjects' means minus their true responses, under the model that explains the least.
            They bound the range of integration.
    """
    n, repeats = y.shape[:2]
    if repeats < 2:
        raise InputError(f"repeats must be at least 2 to estimate the error SD, got {repeats}.")
    within_ss = mean_variance(y.swapaxes(0, 1))[1].sum(0) * (repeats - 1)
    max_ss = within_ss + repeats * (worst_residuals**2).sum(0)
    df = n * (repeats - 1) - 1

    def convert_to_se(log_variance: FloatArray) -> FloatArray:
        return exp(log_variance, 0.5, repeats**-0.5)

    def generate_nodes(compute_cost: CostFunction) -> Iterator[QuadratureNodes]:
        chunks = generate_log_variance_nodes(
            (df, df + n),
            (within_ss, max_ss),
            2 * np.log(max_error),
            lambda log_variance: compute_cost(convert_to_se(log_variance)),
        )
        for nodes in chunks:
            node_ss = nodes.segments.repeat_values(within_ss[nodes.replicates])
            deviance = df * nodes.points + node_ss * exp(nodes.points, -1.0)
            yield nodes._replace(points=convert_to_se(nodes.points), log_weights=nodes.log_weights - deviance / 2)

    return ErrorPosterior(generate_nodes=generate_nodes, failed={IDENTICAL_REPEATS: within_ss == 0})
