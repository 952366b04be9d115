"""Resampling with replacement. SIMD lanes are the resamples of one replicate, which has its own stream.

A 64-bit word w gives up to four indices: the base-n digits of floor(w × n^k / 2^64). The few words that would bias the
digits are rejected, so every index is exactly uniform. Resample b is the same however the work is divided.
"""

import numpy as np
from numpy.typing import NDArray

from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, as_readonly_float_array, inline, kernel
from mcstudy.kernels.sampling.continuous import WordArray, generate_word

U64 = np.uint64
_LOW_32_BITS = U64(0xFFFFFFFF)
_TILE = 256  # resamples whose words, indices and totals fit in the L1 cache
_MAX_PAIR_COUNT = 4096  # sums of two observations that fit in the L1 cache


@inline
def _get_indices_per_word(n: int) -> int:
    return 4 if n <= 2**13 else 2  # in either case, under 1 word in 4,000 is rejected


@inline
def _extract_digit(bits: np.uint64, n: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the high and low 64 bits of `bits` × `n`, from 32-bit products, which have SIMD instructions."""
    low = (bits & _LOW_32_BITS) * (n & _LOW_32_BITS)
    high = (bits >> U64(32)) * (n & _LOW_32_BITS) + (low >> U64(32))
    return high >> U64(32), (high << U64(32)) | (low & _LOW_32_BITS)


@kernel
def _draw_indices(
    seed: np.uint64, first_resample: int, lane_count: int, n: int, row_count: int, indices: NDArray[np.uint32]
) -> None:
    """Fill `indices[:row_count, :lane_count]` with uniform integers below `n`. `row_count` is 2 or 4."""
    base = U64(n)
    outcome_count = base * base * (base * base if row_count == 4 else U64(1))
    rejection_threshold = (U64(0) - outcome_count) % outcome_count
    a, b, c, d = indices[0], indices[1], indices[2], indices[3]
    rejected_count = 0
    for lane in range(lane_count):
        bits = generate_word(seed, first_resample + lane)
        a[lane], bits = _extract_digit(bits, base)
        b[lane], bits = _extract_digit(bits, base)
        if row_count == 4:
            c[lane], bits = _extract_digit(bits, base)
            d[lane], bits = _extract_digit(bits, base)
        rejected_count += bits < rejection_threshold  # `bits` is now the word × outcome_count, modulo 2^64
    for lane in range(lane_count if rejected_count else 0):
        bits = generate_word(seed, first_resample + lane)
        while bits * outcome_count < rejection_threshold:
            bits = generate_word(bits, 1)
        for row in range(row_count):
            indices[row, lane], bits = _extract_digit(bits, base)


@kernel
def _resample_cases(cases: FloatArray, seeds: WordArray, first_resample: int, resample_count: int) -> FloatArray:
    """Resample (replicate, variable, observation) `cases` into shape (observation, variable, replicate, resample)."""
    replicate_count, variable_count, n = cases.shape
    shape = (n, variable_count, replicate_count, resample_count)
    out = allocate_aligned(n * variable_count * replicate_count * resample_count).reshape(shape)
    indices = np.empty((4, resample_count), np.uint32)
    step = _get_indices_per_word(n)
    for r in range(replicate_count):
        for i in range(n):
            if i % step == 0:
                _draw_indices(generate_word(seeds[r], i), first_resample, resample_count, n, step, indices)
            for v in range(variable_count):
                values = cases[r, v]
                row_indices = indices[i % step]
                destination = out[i, v, r]
                for lane in range(resample_count):
                    destination[lane] = values[row_indices[lane]]
    return out


@kernel
def _average_resamples(cases: FloatArray, seeds: WordArray, first_resample: int, resample_count: int) -> FloatArray:
    """Compute the (variable, replicate, resample) means of resamples of (replicate, variable, observation) `cases`."""
    replicate_count, variable_count, n = cases.shape
    shape = (variable_count, replicate_count, resample_count)
    out = allocate_aligned(variable_count * replicate_count * resample_count).reshape(shape)
    indices = np.empty((4, _TILE), np.uint32)
    step = _get_indices_per_word(n)
    totals = allocate_aligned(variable_count * _TILE).reshape(variable_count, _TILE)
    shifted = np.empty((variable_count, n))
    a, b, c, d = indices[0], indices[1], indices[2], indices[3]
    # Two digits in base n are one in base n², so a table of pairwise sums halves the number of lookups.
    has_pair_table = variable_count * n * n <= _MAX_PAIR_COUNT and n < resample_count // 8
    pair_sums = np.empty((variable_count, n * n if has_pair_table else 0))
    for r in range(replicate_count):
        for v in range(variable_count):
            for i in range(n):  # sums about the first observation are accurate for any mean, and exact for constants
                shifted[v, i] = cases[r, v, i] - cases[r, v, 0]
            for i in range(n if has_pair_table else 0):
                for j in range(n):
                    pair_sums[v, U64(i * n + j)] = shifted[v, i] + shifted[v, j]
        for start in range(0, resample_count, _TILE):
            lane_count = min(_TILE, resample_count - start)
            for v in range(variable_count):
                for lane in range(lane_count):
                    totals[v, lane] = 0.0
            for i in range(0, n, step):
                row_count = min(step, n - i)
                uses_pairs = has_pair_table and row_count == 4
                base, digit_count = (n * n, 2) if uses_pairs else (n, step)
                seed = generate_word(seeds[r], i)
                _draw_indices(seed, first_resample + start, lane_count, base, digit_count, indices)
                for v in range(variable_count):
                    y = pair_sums[v] if uses_pairs else shifted[v]
                    total = totals[v]
                    if uses_pairs:
                        for lane in range(lane_count):
                            total[lane] += y[a[lane]] + y[b[lane]]
                    elif row_count == 4:
                        for lane in range(lane_count):
                            total[lane] += (y[a[lane]] + y[b[lane]]) + (y[c[lane]] + y[d[lane]])
                    else:
                        for row in range(row_count):
                            for lane in range(lane_count):
                                total[lane] += y[indices[row, lane]]
            for v in range(variable_count):
                origin = cases[r, v, 0]
                destination = out[v, r, start:]
                for lane in range(lane_count):
                    destination[lane] = origin + totals[v, lane] / n
    return out


def _transpose_to_cases(values: Array, replicate_count: int) -> FloatArray:
    """Convert (observation, ..., replicate) `values` to shape (replicate, variable, observation)."""
    if not (len(values) and values.ndim > 1 and values.shape[-1] == replicate_count):
        raise ValueError(
            f"values must have shape (observation, ..., {replicate_count}), with one replicate per seed and at least "
            f"one observation, got {values.shape}"
        )
    return as_readonly_float_array(values.reshape(len(values), -1, replicate_count).T)


def resample(values: Array, seeds: WordArray, count: int, first: int = 0) -> FloatArray:
    """Resample the observations of each replicate with replacement.

    Args:
        values: An array of shape (observation, ..., replicate).
        seeds: The result of `rng.seeds()`. Arrays with equal lengths and equal seeds are resampled by whole cases.
        count: The number of resamples.
        first: The index of the first resample.

    Returns:
        An array of shape (observation, ..., replicate, count).
    """
    cases = _transpose_to_cases(values, len(seeds))
    return _resample_cases(cases, np.array(seeds, U64), first, count).reshape(*values.shape, count)


def resampled_means(values: Array, seeds: WordArray, count: int, first: int = 0) -> FloatArray:
    """Compute `resample(values, seeds, count, first).mean(axis=0)` without storing the resamples."""
    cases = _transpose_to_cases(values, len(seeds))
    return _average_resamples(cases, np.array(seeds, U64), first, count).reshape(*values.shape[1:], count)


@kernel
def count_around_thresholds(values: FloatArray, thresholds: FloatArray, tolerances: FloatArray) -> FloatArray:
    """Count the (replicate, resample) `values` below, equal to and above each replicate's threshold.

    Values within the replicate's tolerance of its threshold are set to the threshold, in place, so that rounding error
    cannot break a tie. NaN is not counted. The result has shape (3, replicate).
    """
    counts = np.empty((3, len(values)))
    for r in range(len(values)):
        row = values[r]
        threshold = thresholds[r]
        low, high = thresholds[r] - tolerances[r], thresholds[r] + tolerances[r]
        below_count = tied_count = above_count = 0
        for b in range(len(row)):
            is_tied = (row[b] >= low) & (row[b] <= high)
            below_count += row[b] < low
            above_count += row[b] > high
            tied_count += is_tied
            row[b] = threshold if is_tied else row[b]
        counts[0, r], counts[1, r], counts[2, r] = below_count, tied_count, above_count
    return counts
