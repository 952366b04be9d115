"""Sorting within each replicate, by a sorting network that processes a tile of replicates in SIMD lanes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, as_readonly_float_array, inline, kernel

type Network = NDArray[np.uint32]
type TagArray = NDArray[np.int32]

U64 = np.uint64
_ROW_BYTES = 256  # a tile's row fills four of the widest SIMD registers
_MAX_NETWORK_SIZE = 8192  # with more rows a tile exceeds the CPU caches, and NumPy's sort is as fast
# The smallest sorting network for eight values.
_COMPARATORS = (
    (0, 2), (1, 3), (4, 6), (5, 7), (0, 4), (1, 5), (2, 6), (3, 7), (0, 1), (2, 3),
    (4, 5), (6, 7), (2, 4), (3, 5), (1, 4), (3, 6), (1, 2), (3, 4), (5, 6),
)  # fmt: skip


def _generate_merge_steps(start: int, span: int, n: int, mirrored: bool) -> Iterator[list[int]]:
    """Yield the steps of Batcher's (1968) bitonic merge of `span` rows from `start`, three stages at a time.

    `mirrored` is true if the input is two ascending halves, and false if it is bitonic.
    """
    stop = start + span
    stride = span // 8
    for i in range(stride):
        upper_offset = stride - 1 - i if mirrored else i
        yield [*range(start + i, stop, stride)[:4], *range(start + upper_offset, stop, stride)[4:]]
    if stride > 1:
        child_span = max(stride, 8)
        for child_start in range(start, min(stop, n), child_span):
            yield from _generate_merge_steps(child_start, child_span, n, mirrored=False)


def _generate_sort_steps(start: int, span: int, n: int) -> Iterator[list[int]]:
    """Yield the steps that sort `span` rows from `start`. `span` is a power of two, and rows from `n` are padding."""
    if span > 8:
        yield from _generate_sort_steps(start, span // 2, n)
        if start + span // 2 >= n:
            return
        yield from _generate_sort_steps(start + span // 2, span // 2, n)
    yield from _generate_merge_steps(start, span, n, mirrored=True)


@functools.lru_cache(maxsize=32)
def build_network(n: int) -> Network:
    """Build a sorting network for `n` rows, as (step, 8) row indices. Row `n` is a sentinel that stays last.

    Each step sorts eight rows in registers, because stores cost more than comparisons.
    """
    span = max(1 << (n - 1).bit_length(), 8)
    steps = np.minimum(list(_generate_sort_steps(0, span, n)), n)
    return steps[steps[:, 1] < n].astype(np.uint32)


@intrinsic
def _sort_eight_rows(_typing_context: Any, tile_types: Any, network_type: Any, _step: Any, _lane_count: Any) -> Any:
    """Sort the eight rows `network[step]` of the first tile, and permute the same rows of the other tiles to match.

    The arguments are (tiles, network, step, lane_count). Rows are explicit LLVM vectors because the compiler would
    otherwise check them for aliasing at every comparison.
    """
    itemsize = tile_types[0].dtype.bitwidth // 8

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        tiles, network, step, lane_count = arguments
        index_type = step.type
        # Vectors wider than the machine's would spill registers.
        vector_length = (64 if "+avx512f" in context.codegen().magic_tuple()[2] else 32) // itemsize
        network_pointer = context.make_array(network_type)(context, builder, network).data
        step_pointer = builder.gep(network_pointer, [builder.mul(step, index_type(8))])
        rows = [builder.zext(builder.load(builder.gep(step_pointer, [index_type(j)])), index_type) for j in range(8)]
        offsets = [builder.mul(row, index_type(_ROW_BYTES // itemsize)) for row in rows]
        compare = builder.fcmp_ordered if isinstance(tile_types[0].dtype, types.Float) else builder.icmp_signed
        with cgutils.for_range_slice(builder, index_type(0), lane_count, index_type(vector_length)) as (lane, _):
            pointers_by_tile = []
            vectors_by_tile = []
            for tile_index, tile_type in enumerate(tile_types):
                vector_type = ir.VectorType(context.get_data_type(tile_type.dtype), vector_length)
                data = context.make_array(tile_type)(context, builder, builder.extract_value(tiles, tile_index)).data
                addresses = [builder.gep(builder.gep(data, [offset]), [lane]) for offset in offsets]
                pointers = [builder.bitcast(address, vector_type.as_pointer()) for address in addresses]
                pointers_by_tile.append(pointers)
                vectors_by_tile.append([builder.load(pointer, align=4, typ=vector_type) for pointer in pointers])
            keys = vectors_by_tile[0]
            for a, b in _COMPARATORS:
                should_swap = compare("<", keys[b], keys[a])
                for vectors in vectors_by_tile:
                    lower = builder.select(should_swap, vectors[b], vectors[a])
                    upper = builder.select(should_swap, vectors[a], vectors[b])
                    vectors[a], vectors[b] = lower, upper
            for vectors, pointers in zip(vectors_by_tile, pointers_by_tile, strict=True):
                for vector, pointer in zip(vectors, pointers, strict=True):
                    builder.store(vector, pointer, align=4)

    return types.void(tile_types, network_type, types.intp, types.intp), generate_code


@inline
def _copy_to_tile(tile: Array, y: Array, start: int, lane_count: int) -> None:
    for i in range(len(y)):
        for r in range(lane_count):
            tile[i, r] = y[i, U64(start + r)]


@inline
def _copy_from_tile(tile: Array, y: Array, start: int, lane_count: int) -> None:
    for i in range(len(y)):
        for r in range(lane_count):
            y[i, U64(start + r)] = tile[i, r]


@inline
def allocate_tile(y: Array, max_value: float) -> Array:
    """Allocate a tile with the rows and dtype of `y`, plus a sentinel row that holds the dtype's `max_value`."""
    n = len(y)
    tile = allocate_aligned((n + 1) * _ROW_BYTES // 8).view(y.dtype).reshape(n + 1, -1)
    for r in range(tile.shape[1]):
        tile[n, r] = max_value
    return tile


@inline
def sort_tile(tiles: tuple[Array, ...], network: Network, lane_count: int) -> None:
    """Sort the first `lane_count` columns of `tiles[0]` in place, and permute the other `tiles` to match."""
    for step in range(len(network)):
        _sort_eight_rows(tiles, network, step, lane_count)


@kernel
def _apply_network(y: FloatArray, tags: TagArray | None, network: Network) -> None:
    """Sort (observation, replicate) `y` in place, and permute any `tags` to match."""
    replicate_count = y.shape[1]
    tile = allocate_tile(y, np.inf)
    tag_tile = allocate_aligned(tile.size // 2).view(np.int32).reshape(tile.shape)
    for start in range(0, replicate_count, tile.shape[1]):
        lane_count = min(tile.shape[1], replicate_count - start)
        _copy_to_tile(tile, y, start, lane_count)
        if tags is None:
            sort_tile((tile,), network, lane_count)
        else:
            _copy_to_tile(tag_tile, tags, start, lane_count)
            sort_tile((tile, tag_tile), network, lane_count)
            _copy_from_tile(tag_tile, tags, start, lane_count)
        _copy_from_tile(tile, y, start, lane_count)


def should_use_network(n: int, replicate_count: int) -> bool:
    """Return whether a sorting network is faster than NumPy's sort for an array of shape (n, replicate_count)."""
    return n <= 128 or (n <= _MAX_NETWORK_SIZE and replicate_count >= 8)  # unused lanes cost as much as used ones


def _pool_samples(samples: Sequence[Array]) -> FloatArray:
    return np.concatenate(samples, out=np.empty((sum(map(len, samples)), samples[0].shape[1])))


def sort_in_place(y: FloatArray) -> None:
    """Sort each replicate of the C-contiguous (observation, replicate) array `y`."""
    if should_use_network(*y.shape):
        _apply_network(y, None, build_network(len(y)))
    else:
        y.sort(axis=0)


def sort_pooled(*samples: Array) -> FloatArray:
    """Pool (observation, replicate) `samples` and sort each replicate. One that contains NaN has no defined order."""
    y = _pool_samples(samples)
    sort_in_place(y)
    return y


def sort_with_tags(samples: Sequence[Array], tags: Array) -> tuple[FloatArray, TagArray]:
    """Sort `samples` as `sort_pooled` does, and also return the integer `tags` in the same order.

    `tags` has shape (observation, replicate), or (observation, 1) if all replicates share them.
    """
    y = _pool_samples(samples)
    tags = np.array(np.broadcast_to(tags, y.shape), np.int32, order="C")
    if should_use_network(*y.shape):
        _apply_network(y, tags, build_network(len(y)))
        return y, tags
    order = np.ascontiguousarray(np.argsort(as_readonly_float_array(y.T)).T)
    return np.take_along_axis(y, order, axis=0), np.take_along_axis(tags, order, axis=0)
