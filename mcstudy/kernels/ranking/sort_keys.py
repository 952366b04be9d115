"""Sorting of tagged values by 32-bit keys, which is several times as fast as sorting floats with their tags.

A key's high bits are the value quantised to a grid over its replicate's range, and its low bits are the tag.
"""

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import Array, BoolArray, FloatArray, IntArray, allocate_aligned, inline, kernel
from mcstudy.kernels.ranking.sorting import (
    Network,
    TagArray,
    allocate_tile,
    build_network,
    should_use_network,
    sort_tile,
)

U64 = np.uint64


@inline
def _extend_range(low: FloatArray, high: FloatArray, y: FloatArray, start: int) -> None:
    """Extend each lane's range [`low`, `high`] to include `y[:, start + lane]`. NaN propagates to `high`."""
    for i in range(len(y)):
        for r in range(len(low)):
            value = y[i, U64(start + r)]
            maximum = high[r]
            low[r] = value if value < low[r] else low[r]
            high[r] = value if (value > maximum) | (value != value) else maximum


@inline
def _fill_keys(
    keys: Array, tags: TagArray, y: FloatArray, start: int, low: FloatArray, scale: FloatArray, tag_bits: int
) -> None:
    midpoint = 2.0 ** (31 - tag_bits) - 1
    factor = 2.0**tag_bits
    for i in range(len(y)):
        shared_tag = float(tags[i, 0]) if tags.shape[1] == 1 else 0.0
        for r in range(len(low)):
            quantized = np.floor(fma(y[i, U64(start + r)] - low[r], scale[r], -midpoint))
            clamped = quantized if quantized > -midpoint else -midpoint  # NaN cannot be converted to int32
            keys[i, r] = np.int32(fma(clamped, factor, shared_tag))
        for r in range(len(low) if tags.shape[1] > 1 else 0):
            keys[i, r] += tags[i, U64(start + r)]


@kernel
def _sort_by_keys(
    y1: FloatArray, y2: FloatArray, tags: TagArray, tag_bits: int, network: Network
) -> tuple[TagArray, BoolArray]:
    """Return the sorted tags, and a mask of the replicates in which two values are quantised to one grid point."""
    n = len(tags)
    replicate_count = y1.shape[1]
    tag_mask = np.int32((1 << tag_bits) - 1)
    sorted_tags = np.empty((n, replicate_count), np.int32)
    has_collision = np.empty(replicate_count, np.bool_)
    keys = allocate_tile(sorted_tags, 2.0**31 - 1)
    tile_size = keys.shape[1]
    workspace = allocate_aligned(2 * tile_size)
    min_xor = allocate_aligned(tile_size).view(np.uint32)  # over adjacent sorted keys
    for start in range(0, replicate_count, tile_size):
        lane_count = min(tile_size, replicate_count - start)
        low = workspace[:lane_count]
        scale = workspace[tile_size:]  # holds each lane's maximum until the scale replaces it
        for r in range(lane_count):
            low[r], scale[r] = np.inf, -np.inf
        _extend_range(low, scale, y1, start)
        _extend_range(low, scale, y2, start)
        for r in range(lane_count):
            points_per_unit = (2.0 ** (32 - tag_bits) - 4) / (scale[r] - low[r])
            scale[r] = points_per_unit if 0.0 < points_per_unit < np.inf else 0.0
            min_xor[r] = np.uint32(2**32 - 1 if scale[r] else 0)
        _fill_keys(keys, tags, y1, start, low, scale, tag_bits)
        _fill_keys(keys[len(y1) :], tags[len(y1) :], y2, start, low, scale, tag_bits)
        sort_tile((keys,), network, lane_count)
        for i in range(n):  # the last row is compared with the sentinel row
            for r in range(lane_count):
                key = keys[i, r]
                min_xor[r] = min(min_xor[r], np.uint32(key ^ keys[i + 1, r]))
                sorted_tags[i, U64(start + r)] = key & tag_mask
        for r in range(lane_count):
            has_collision[U64(start + r)] = min_xor[r] <= tag_mask
    return sorted_tags, has_collision


def sort_tags_by_value(y1: FloatArray, y2: FloatArray, tags: TagArray) -> tuple[TagArray, IntArray] | None:
    """Sort `tags` by the pooled values of (observation, replicate) `y1` and `y2`.

    Returns:
        The sorted tags, and the indices of the replicates whose order the keys do not resolve. None if most replicates
        would be unresolved: with ties, or with too many values or tags for 32 bits.
    """
    n = len(tags)
    replicate_count = y1.shape[1]
    tag_bits = int(tags.max(initial=0)).bit_length()
    if not (0 < n * n << tag_bits <= 2**30 and replicate_count and should_use_network(n, replicate_count)):
        return None
    leading_values = [*y1[:64, 0].tolist(), *y2[:64, 0].tolist()]
    if len(set(leading_values)) < len(leading_values):
        return None
    sorted_tags, has_collision = _sort_by_keys(y1, y2, tags, tag_bits, build_network(n))
    return sorted_tags, np.flatnonzero(has_collision)
