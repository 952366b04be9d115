"""The Mann-Whitney U statistic."""

from typing import NamedTuple

from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.ranking.ranks import rank_two_groups, sum_ranks_by_tag


class UStatistic(NamedTuple):
    """U and its tie corrections. Each field has shape (replicate,).

    Attributes:
        above: The number of pairs in which the second group's value exceeds the first's. A tie counts 1/2.
        squares: The sum of squares of the pooled ranks about their mean.
        tied_pairs: The number of pairs of equal values in the pooled sample.
    """

    above: FloatArray
    squares: FloatArray
    tied_pairs: FloatArray


def pairs_above(y1: Array, y2: Array) -> UStatistic:
    """Count the pairs in which a value of `y2` exceeds a value of `y1`.

    Both arrays have shape (observation, replicate). The result is NaN for a replicate that contains NaN.
    """
    sorted_ranks = rank_two_groups(y1, y2)
    rank_sum = sum_ranks_by_tag(sorted_ranks, range(1, 2))[0]
    return UStatistic(
        above=rank_sum - len(y2) * (len(y2) + 1) / 2,
        squares=sorted_ranks.squares,
        tied_pairs=sorted_ranks.tied_pairs,
    )
