"""Score each distinct sample of a block once, weighted by its frequency. Samples of counts have few distinct values."""

import copy
import math
from collections.abc import Iterable, Sequence

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray, IntArray, as_readonly_float_array, kernel
from mcstudy.kernels.sampling.binary import BinaryArray
from mcstudy.model.method import Method
from mcstudy.model.priors import PriorSpec
from mcstudy.model.sample import build_batch_sample
from mcstudy.scoring.accumulate import SampleFrequencies
from mcstudy.scoring.optional_measures import OptionalMeasure
from mcstudy.simulation.cell import Block

_MIN_REPLICATE_COUNT = 1000
_MAX_KEY_COUNT = 2**20
_UNMERGED_COUNT = 8  # the leading replicates keep their positions, because check values are read from them


@kernel
def _count_distinct_keys(keys: FloatArray, key_count: int) -> tuple[IntArray, FloatArray]:
    """Return the index of each distinct key's first occurrence, in ascending order, and the key's frequency.

    Each of the first `_UNMERGED_COUNT` keys counts as distinct from all others.
    """
    frequencies = np.zeros(key_count, np.int32)
    first_indices = np.empty(len(keys), np.int64)
    for r in range(_UNMERGED_COUNT):
        first_indices[r] = r
    distinct_count = _UNMERGED_COUNT
    for r in range(_UNMERGED_COUNT, len(keys)):
        key = np.uint64(np.int64(keys[r]))
        first_indices[distinct_count] = r
        distinct_count += frequencies[key] == 0
        frequencies[key] += 1
    counts = np.ones(distinct_count)
    for i in range(_UNMERGED_COUNT, distinct_count):
        counts[i] = frequencies[np.int64(keys[first_indices[i]])]
    return first_indices[:distinct_count], counts


def _find_frequencies(count_rows: Sequence[FloatArray]) -> SampleFrequencies | None:
    """Find the distinct combinations of the (replicate,) `count_rows`, or return None if there are too many."""
    ranges = []
    key_count = 1
    for counts in count_rows:
        minimum = counts.min()
        span = int(counts.max() - minimum) + 1
        ranges.append((minimum, span))
        key_count *= span
        if key_count > _MAX_KEY_COUNT:
            return None
    keys = count_rows[0] - ranges[0][0]
    for counts, (minimum, span) in zip(count_rows[1:], ranges[1:], strict=True):
        keys *= span
        keys += counts
        keys -= minimum
    first_indices, frequencies = _count_distinct_keys(as_readonly_float_array(keys), key_count)
    return SampleFrequencies(frequencies, first_indices) if 2 * len(frequencies) < len(count_rows[0]) else None


def _list_count_rows(block: Block, methods: Sequence[Method]) -> list[FloatArray]:
    """Return the (replicate,) counts that determine the results of `methods`; none if they need anything else."""
    design = block.spec.design
    arrays = list(block.sample.deferred_groups[0].arrays.values())
    if design.counts:
        return [*array.reshape(math.prod(array.shape[:-1]), -1) for array in arrays]
    if all(method.deferred for method in methods) and all(isinstance(array, BinaryArray) for array in arrays):
        return [array.event_counts for array in arrays]  # type: ignore[attr-defined]
    return []


def merge_equal_samples(block: Block, methods: Sequence[Method], measures: Iterable[OptionalMeasure]) -> Block:
    """Return a block with one replicate for each distinct sample of `block`, or `block` if that would not pay."""
    design = block.spec.design
    is_eligible = (
        block.sample.replicate_count >= _MIN_REPLICATE_COUNT
        and design.is_pure
        and (design.counts or design.deferred)
        and block.probabilities is None
        and all(method.is_pure and "rng" not in method.requested_arguments for method in methods)
        and all(measure.accepts_frequencies for measure in measures)
        and not any(isinstance(value, PriorSpec) for value in block.cell.values.values())
    )
    count_rows = _list_count_rows(block, methods) if is_eligible else []
    frequencies = _find_frequencies(count_rows) if count_rows else None
    if frequencies is None:
        return block
    merged = copy.copy(block)
    arrays = block.sample.deferred_groups[0].arrays
    distinct_arrays = {name: values.take(frequencies.first_indices, axis=-1) for name, values in arrays.items()}
    merged.sample = build_batch_sample(distinct_arrays, len(frequencies.counts))
    merged.frequencies = frequencies
    return merged
