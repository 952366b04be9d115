"""Memoization of expensive functions of discrete data, so that each distinct outcome is evaluated once."""

import itertools
import math
from collections.abc import Callable

import numpy as np

from mcstudy.kernels.compilation.jit import Array

_MAX_CACHE_SIZE = 2**15
_CHUNK_SIZE = 2**10


def once_per_count(function: Callable[..., Array], *counts: Array) -> Array:
    """Evaluate `function(*counts)` once per combination of values, for integer-valued vectors `counts`.

    The last axis of the function's result must match its arguments. It is also called on combinations that do not
    occur, with each value in the range of its own vector.
    """
    minima = [float(vector.min()) for vector in counts]
    spans = [float(vector.max()) - minimum + 1 for vector, minimum in zip(counts, minima, strict=True)]
    # A user's design may return counts that are not integers.
    if not math.prod(spans) < len(counts[0]) or any((np.rint(vector) != vector).any() for vector in counts):
        return function(*counts)
    flat_indices = counts[0] - minima[0]
    for vector, minimum, span in zip(counts[1:], minima[1:], spans[1:], strict=True):
        flat_indices = flat_indices * span + (vector - minimum)
    grid_offsets = np.indices([int(span) for span in spans]).reshape(len(counts), -1)
    grid = (minimum + offsets for minimum, offsets in zip(minima, grid_offsets, strict=True))
    return function(*grid).take(flat_indices.astype(np.intp), -1)


def memoize_by_count(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Wrap `function`, which takes a vector of counts, so that its result for each count is cached across blocks."""
    cache: dict[float, Array] = {}

    def evaluate_with_cache(counts: Array) -> Array:
        if len(cache) > _MAX_CACHE_SIZE:
            cache.clear()
        distinct_counts, inverse_indices = np.unique(counts, return_inverse=True)
        results = {count: cache.get(count) for count in distinct_counts.tolist()}
        uncached_counts = [count for count, result in results.items() if result is None]
        for chunk in itertools.batched(uncached_counts, _CHUNK_SIZE, strict=False):
            results.update(zip(chunk, function(np.array(chunk, float)).T, strict=True))
        cache.update(results)  # type: ignore[arg-type]
        return np.array(list(results.values())).T.take(inverse_indices, -1)

    return lambda counts: once_per_count(evaluate_with_cache, counts)
