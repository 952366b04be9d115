"""Two groups of clusters, such as teams or classes, with correlated outcomes within each cluster."""

from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.shared.estimands import DIFFERENCE, ICC
from mcstudy.errors import InputError, require
from mcstudy.estimators.intraclass import estimate_intraclass_correlation
from mcstudy.estimators.means import estimate_pooled_difference
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.regression.least_squares import add_combination
from mcstudy.kernels.regression.random_intercept import (
    ClusterFit,
    fit_cluster_means,
    fit_observations,
    fit_random_intercept,
)
from mcstudy.kernels.sampling.streams import BatchGenerator, check_size
from mcstudy.kernels.statistics.clusters import ClusterSums, add_cluster_effects, compute_cluster_sums
from mcstudy.kernels.statistics.groups import get_group_codes
from mcstudy.kernels.statistics.sharing import share_within_block
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Effect, Location, OutcomeDistribution, ParameterSpec, Size, Spread, same_as
from mcstudy.model.population import Population
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator

_DIFFERENCE_OPTIONS: dict[str, Any] = {
    "batch": True,
    "deferred": True,
    "estimands": [DIFFERENCE],
    "designs": ["clustered"],
    "optional": ("x1", "x2"),
}

ClusterSizes = Annotated[int | tuple[int, ...], ParameterSpec(is_integer=True, at_least=1, allow_list=True)]


def _expand_cluster_sizes(cluster_count: int, size: ClusterSizes) -> IntArray:
    """Repeat `size`, one number or a list, cyclically over `cluster_count` clusters."""
    return np.resize(np.array(size, np.int64), cluster_count)


def _validate_parameters(clusters: int, clusters2: int, size: ClusterSizes, size2: ClusterSizes) -> None:
    for name, cluster_count, sizes in (("size", clusters, size), ("size2", clusters2, size2)):
        require(
            np.size(sizes) <= cluster_count,
            f"{name} must have at most {cluster_count} values, one for each cluster, got {np.size(sizes)}.",
        )
        check_size(max(cluster_count, *np.ravel(sizes)))
    subject_count = _expand_cluster_sizes(clusters, size).sum() + _expand_cluster_sizes(clusters2, size2).sum()
    check_size(2 * int(subject_count))


class _VarianceComponents(NamedTuple):
    """The weights of the outcome's three independent standardized terms."""

    cluster_sd: float
    covariate_slope: float
    residual_sd: float


def _decompose_variance(sd: float, icc: float, covariate_r: float | None) -> _VarianceComponents:
    within_sd = sd * np.sqrt(1 - icc)
    r = 0.0 if covariate_r is None else covariate_r
    return _VarianceComponents(
        cluster_sd=sd * np.sqrt(icc), covariate_slope=within_sd * r, residual_sd=within_sd * np.sqrt(1 - r * r)
    )


def _compute_truths(
    population: Population,
    mean: float,
    difference: float,
    sd: float,
    icc: float,
    covariate_r: float | None,
    distribution: Distribution,
) -> dict[str, Any]:
    cluster_sd, covariate_slope, residual_sd = _decompose_variance(sd, icc, covariate_r)
    cluster_mean = mean + cluster_sd * population.term(distribution)
    members = [
        cluster_mean + covariate_slope * population.term() + residual_sd * population.term(distribution)
        for _ in range(2)
    ]
    # Two members of one cluster, in each group.
    (y1, peer1), (y2, peer2) = (
        [population.outcome(member + shift) for member in members] for shift in (0.0, difference)
    )
    return {
        "difference": lambda: y2.mean - y1.mean,
        "icc": lambda: (y1.covariance(peer1) + y2.covariance(peer2)) / (y1.variance + y2.variance),
    }


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome=("y1", "y2"),
    check=_validate_parameters,
    schema=Schema(
        Variable("y", ("y1", "y2")),
        Variable("cluster", ("cluster1", "cluster2"), kind="category", role="cluster"),
        Variable("x", ("x1", "x2")),
    ),
    estimands=[DIFFERENCE, ICC],
)
def clustered(
    rng: BatchGenerator,
    clusters: Size = 10,
    clusters2: Size = same_as("clusters"),
    size: ClusterSizes = 10,
    size2: ClusterSizes = same_as("size"),
    icc: Annotated[float, ParameterSpec(at_least=0, below=1)] = 0.1,
    mean: Location = 400.0,
    difference: Effect = 0.0,
    sd: Spread = 50.0,
    covariate_r: Annotated[float | None, ParameterSpec(above=-1, below=1)] = None,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, Array]:
    """Two groups of clusters, as in a cluster-randomised trial (arrays y1, cluster1, y2, cluster2).

    An optional covariate is in the arrays x1 and x2.

    clusters: the number of clusters in the first group
    clusters2: the number of clusters in the second group
    size: the number of subjects in each cluster, or a list of sizes that is repeated over the first group's clusters
    size2: the same for the second group
    icc: the proportion of the variance that is between clusters
    mean: the first group's mean
    difference: the second group's mean minus the first's
    sd: the total SD in each group, between and within clusters
    covariate_r: the correlation, within clusters, of the outcome and a subject's covariate; methods then adjust for it
    """
    components = _decompose_variance(sd, icc, covariate_r)
    arrays: dict[str, Array] = {}
    for group, shift, sizes, first_label in (
        (1, 0.0, _expand_cluster_sizes(clusters, size), 1),
        (2, difference, _expand_cluster_sizes(clusters2, size2), clusters + 1),
    ):
        n = int(sizes.sum())
        subject_rng = select_generator(rng, sizes, 1 if covariate_r is None else 2, distribution)
        y = distribution.draw(subject_rng, 0.0, components.residual_sd, n)
        y = add_cluster_effects(y, distribution.draw(rng, mean + shift, components.cluster_sd, len(sizes)), sizes)
        x = None if covariate_r is None else subject_rng.normal(size=n)
        arrays[f"y{group}"] = y if x is None else add_combination(y, [x], components.covariate_slope)
        arrays[f"cluster{group}"] = np.repeat(np.arange(first_label, first_label + len(sizes)), sizes)[:, None]
        if x is not None:
            arrays[f"x{group}"] = x
    return arrays


@share_within_block
def _summarise_clusters(y: FloatArray, cluster: Array, x: FloatArray | None = None) -> ClusterSums:
    """Compute one group's sufficient statistics by cluster. Without a covariate, `y` fills the entries for `x`."""
    return compute_cluster_sums(y if x is None else x, y, get_group_codes(cluster))


def _has_covariate(x1: FloatArray | None, x2: FloatArray | None) -> bool:
    if (x1 is None) != (x2 is None):
        raise InputError("A covariate requires both of the arrays x1 and x2, got only one.")
    return x1 is not None


def _build_difference_estimate(fit: ClusterFit, **extras: Any) -> dict[str, Estimate]:
    return {"difference": Estimate(fit.difference, fit.se, fit.df, failed=fit.failed, **extras)}


@method(for_data=False, **_DIFFERENCE_OPTIONS)
def naive(
    y1: FloatArray,
    cluster1: Array,
    y2: FloatArray,
    cluster2: Array,
    x1: FloatArray | None = None,
    x2: FloatArray | None = None,
) -> dict[str, Estimate]:
    """Student's t (with a covariate, ANCOVA) on all the subjects, as if they were independent."""
    if not _has_covariate(x1, x2):
        return {"difference": estimate_pooled_difference(y1, y2)}
    groups = [_summarise_clusters(y1, cluster1, x1), _summarise_clusters(y2, cluster2, x2)]
    return _build_difference_estimate(fit_observations(groups, True))


@method(**_DIFFERENCE_OPTIONS)
def cluster_means(
    y1: FloatArray,
    cluster1: Array,
    y2: FloatArray,
    cluster2: Array,
    x1: FloatArray | None = None,
    x2: FloatArray | None = None,
) -> dict[str, Estimate]:
    """Student's t (with a covariate, ANCOVA) on the cluster means. It is exact if cluster sizes are equal."""
    is_adjusted = _has_covariate(x1, x2)
    groups = [_summarise_clusters(y1, cluster1, x1), _summarise_clusters(y2, cluster2, x2)]
    return _build_difference_estimate(fit_cluster_means(groups, is_adjusted))


@method(**_DIFFERENCE_OPTIONS)
def mixed(
    y1: FloatArray,
    cluster1: Array,
    y2: FloatArray,
    cluster2: Array,
    x1: FloatArray | None = None,
    x2: FloatArray | None = None,
) -> dict[str, Estimate]:
    """A random-intercept model fitted by REML, with t on Satterthwaite's df (at least 1).

    As in lmerTest, a cluster variance estimated at 0 gives the result of `naive`; the extra `zero_variance` is the
    rate of such fits.
    """
    is_adjusted = _has_covariate(x1, x2)
    groups = [_summarise_clusters(y1, cluster1, x1), _summarise_clusters(y2, cluster2, x2)]
    fit = fit_random_intercept(groups, is_adjusted)
    return _build_difference_estimate(fit, zero_variance=fit.ratio == 0)


@method(batch=True, deferred=True, estimands=[ICC], designs=["clustered"], usual=False)
def anova_icc(
    y1: FloatArray, cluster1: Array, y2: FloatArray, cluster2: Array, null_value: float, alternative: str
) -> dict[str, Estimate]:
    """The ICC from the mean squares between and within clusters, with an F interval that is exact for equal sizes."""
    between_ss = np.zeros(y1.shape[-1])
    within_ss = np.zeros(y1.shape[-1])
    between_df = within_df = weighted_size = 0.0
    for y, cluster in ((y1, cluster1), (y2, cluster2)):
        summary = _summarise_clusters(y, cluster)
        sizes = summary.sizes
        _, y_means, _, _, y_sums_of_squares = summary.sums
        shifted_means = y_means - y_means[0]  # exactly 0 if the values are constant
        between_ss += sizes @ (shifted_means - sizes @ shifted_means / len(y)) ** 2
        within_ss += y_sums_of_squares.sum(axis=0)
        between_df += len(sizes) - 1
        within_df += len(y) - len(sizes)
        weighted_size += len(y) - sizes @ sizes / len(y)
    if not (between_df and within_df):
        return {"icc": Estimate(failed={"too few clusters, or too few in each, for an ICC": True})}
    estimate = estimate_intraclass_correlation(
        between_ss / between_df,
        within_ss / within_df,
        (between_df, within_df),
        weighted_size / between_df,
        null_value,
        alternative,
    )
    return {"icc": estimate}
