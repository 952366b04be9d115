"""Ranks within each replicate. Ties share their mean rank, and a NaN makes all of its replicate's ranks NaN."""

from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import (
    TILE,
    Array,
    FloatArray,
    IntArray,
    as_readonly_float_array,
    get_tile_range,
    inline,
    kernel,
)
from mcstudy.kernels.ranking.sort_keys import sort_tags_by_value
from mcstudy.kernels.ranking.sorting import TagArray, sort_with_tags

_MAX_SIMD_TAG_COUNT = 8  # up to this many tags, a SIMD pass per tag is faster than a scatter-add


class SortedRanks(NamedTuple):
    """The ranks of each replicate's observations, in ascending order.

    Attributes:
        ranks: Midranks (observation, replicate), or None if no replicate has ties. Kernels read it with `get_rank`.
        tags: The tag of each sorted observation, (observation, replicate).
        squares: The sum of squares of the ranks about their mean, (N³ - N - Σ(t³ - t)) / 12 for ties of sizes t.
        tied_pairs: The number of pairs of equal values in each replicate.
    """

    ranks: FloatArray | None
    tags: TagArray
    squares: FloatArray
    tied_pairs: FloatArray

    def materialize_ranks(self) -> FloatArray:
        """Return the (observation, replicate) ranks as an array, even if `ranks` is None."""
        return np.indices(self.tags.shape, float)[0] + 1 if self.ranks is None else self.ranks


@inline
def get_rank(ranks: FloatArray | None, i: int, r: int) -> float:
    """Return the rank of sorted observation `i` in replicate `r`, from `SortedRanks.ranks`."""
    return i + 1.0 if ranks is None else ranks[i, r]


@inline
def is_last_of_ties(ranks: FloatArray | None, i: int, r: int) -> bool:
    """Return whether sorted observation `i` is the last with its value in replicate `r`."""
    return True if ranks is None else (ranks[i, r] != ranks[min(i + 1, len(ranks) - 1), r]) | (i == len(ranks) - 1)


@kernel
def _replace_by_ranks(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Replace sorted (observation, replicate) `values` by midranks, in place. Returns `squares` and `tied_pairs`."""
    n, replicate_count = values.shape
    previous = np.full(replicate_count, np.nan)
    tie_boundary = np.empty(replicate_count)
    squares = np.zeros(replicate_count)
    tied_pairs = np.zeros(replicate_count)
    for start in range(0, replicate_count, TILE):
        for i in range(n):  # the forward pass stores the first index of each value's ties
            for r in get_tile_range(start, replicate_count):
                value = values[i, r]
                first = tie_boundary[r]
                first = first if value == previous[r] else float(i)
                tied_pairs[r] += i - first if value == value else np.nan
                previous[r] = value
                tie_boundary[r] = first
                values[i, r] = first
        for r in get_tile_range(start, replicate_count):
            tie_boundary[r] = n - 1.0
        for i in range(n - 1, -1, -1):  # the backward pass finds the last index
            for r in get_tile_range(start, replicate_count):
                first, last = values[i, r], tie_boundary[r]
                rank = (first + last) / 2 + 1 + 0.0 * tied_pairs[r]  # the last term propagates NaN
                squares[r] += (rank - (n + 1) / 2) * (rank - (n + 1) / 2)
                tie_boundary[r] = i - 1.0 if first == i else last
                values[i, r] = rank
    return squares, tied_pairs


def _rank_by_values(samples: list[FloatArray], tags: TagArray) -> SortedRanks:
    values, sorted_tags = sort_with_tags(samples, tags)
    squares, tied_pairs = _replace_by_ranks(values)
    return SortedRanks(ranks=values, tags=sorted_tags, squares=squares, tied_pairs=tied_pairs)


def _replace_replicates(result: SortedRanks, indices: IntArray, replacement: SortedRanks) -> SortedRanks:
    """Overwrite the replicates of `result` at `indices`, materialising its ranks if `replacement` has ties or NaN."""
    if replacement.tied_pairs.any():
        result = result._replace(ranks=result.materialize_ranks())
    if result.ranks is not None:
        result.ranks[:, indices] = replacement.materialize_ranks()
    result.tags[:, indices] = replacement.tags
    result.squares[indices] = replacement.squares
    result.tied_pairs[indices] = replacement.tied_pairs
    return result


def rank_with_tags(y: Array, tags: Array, y2: Array | None = None) -> SortedRanks:
    """Rank (observation, replicate) `y`, pooled with `y2` if given, and keep each observation's tag.

    `tags` are non-negative integers, such as group indices. Their shape is (observation, replicate), or
    (observation, 1) if all replicates share them.
    """
    y = as_readonly_float_array(y)
    y2 = as_readonly_float_array(y[:0] if y2 is None else y2)
    tags = np.require(tags, np.int32, ["C", "W"])
    n = len(y) + len(y2)
    replicate_count = y.shape[-1]
    if {y.shape[1:], y2.shape[1:]} != {(replicate_count,)} or tags.shape not in ((n, replicate_count), (n, 1)):
        raise ValueError(
            "the samples to rank must have shape (observation, replicate) with equal replicate counts, and one row of "
            f"tags per observation, got samples of shapes {y.shape} and {y2.shape} and tags of shape {tags.shape}"
        )
    key_sort_result = sort_tags_by_value(y, y2, tags)
    if key_sort_result is None:
        return _rank_by_values([y, y2], tags)
    sorted_tags, unresolved = key_sort_result
    result = SortedRanks(
        ranks=None,
        tags=sorted_tags,
        squares=np.full(replicate_count, (n**3 - n) / 12),
        tied_pairs=np.zeros(replicate_count),
    )
    if not len(unresolved):
        return result
    unresolved_tags = np.broadcast_to(tags, (n, replicate_count))[:, unresolved]
    resolved = _rank_by_values([y[:, unresolved], y2[:, unresolved]], unresolved_tags)
    return _replace_replicates(result, unresolved, resolved)


def rank_two_groups(y1: Array, y2: Array) -> SortedRanks:
    """Rank the pooled (observation, replicate) samples `y1` and `y2`, with tags 0 and 1."""
    return rank_with_tags(y1, (np.arange(len(y1) + len(y2)) >= len(y1))[:, None], y2)


@kernel
def _sum_tagged_ranks(ranks: FloatArray | None, tags: TagArray, first_tag: int, tag_count: int) -> FloatArray:
    n, replicate_count = tags.shape
    sums = np.zeros((tag_count, replicate_count))
    for start in range(0, replicate_count, TILE):
        for i in range(n):
            if tag_count <= _MAX_SIMD_TAG_COUNT:
                for k in range(tag_count):
                    for r in get_tile_range(start, replicate_count):
                        sums[k, r] += get_rank(ranks, i, r) if tags[i, r] == np.int32(first_tag + k) else 0.0
            else:
                for r in get_tile_range(start, replicate_count):
                    row = np.uint64(tags[i, r] - first_tag)
                    if row < np.uint64(tag_count):
                        sums[row, r] += get_rank(ranks, i, r)
    return sums


def sum_ranks_by_tag(sorted_ranks: SortedRanks, tags: range) -> FloatArray:
    """Sum the ranks that have each of the consecutive `tags`. The result has shape (tag, replicate)."""
    return _sum_tagged_ranks(sorted_ranks.ranks, sorted_ranks.tags, tags.start, len(tags))


def midranks(y: Array) -> FloatArray:
    """Rank (observation, ..., replicate) `y` along its first axis, starting from 1. Ties share their mean rank."""
    columns = y.reshape(len(y), np.prod(y.shape[1:], dtype=int))
    sorted_ranks = rank_with_tags(columns, np.arange(len(y))[:, None])
    return sum_ranks_by_tag(sorted_ranks, range(len(y))).reshape(y.shape)
