"""Multinomial counts: random draws, and enumeration of the sample space."""

import math

import numpy as np
from scipy import special

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import FloatArray, as_readonly_float_array, kernel
from mcstudy.kernels.sampling.continuous import WordArray, convert_to_uniform, generate_word
from mcstudy.kernels.sampling.streams import BatchGenerator

U64 = np.uint64
_MAX_ENUMERATED_VALUES = 20_000_000
_MAX_SUBJECTS_PER_CATEGORY = 30  # up to this n per category, classifying each subject in SIMD lanes is fastest
_MAX_TABULATED_TRIALS = 2000  # up to this n, a table of binomial CDFs is faster than general binomial draws
_TILE = 128


def check_enumeration_size(outcome_count: int, values_per_outcome: int) -> None:
    """Raise `InputError` if `outcome_count` samples of `values_per_outcome` values are too many to enumerate."""
    max_outcome_count = _MAX_ENUMERATED_VALUES // values_per_outcome
    if outcome_count > max_outcome_count:
        count_text = f"{outcome_count:,}" if outcome_count < 10**15 else "too many"
        raise InputError(
            f"exact: there are {count_text} possible samples, and at most {max_outcome_count:,} of this shape "
            "can be enumerated. Omit exact to use Monte Carlo sampling."
        )


@kernel
def _classify_subjects(seeds: WordArray, n: int, cdf: FloatArray) -> FloatArray:
    """Draw a category for each of `n` subjects, and return the (category, replicate) counts."""
    category_count = len(cdf)
    replicate_count = len(seeds)
    counts = np.empty((category_count, replicate_count))
    # Each half of a word classifies one subject, so a probability has a resolution of 2^-32. Signed comparisons of
    # 32-bit integers fill twice the SIMD lanes of those of floats.
    thresholds = (np.minimum(np.rint(cdf * 2.0**32), 2.0**32 - 1) - 2.0**31).astype(np.int32)
    words = np.empty(_TILE, U64)
    halves = words.view(np.int32)
    below_counts = np.empty((category_count, 2 * _TILE), np.int32)
    for start in range(0, replicate_count, _TILE):
        tile_seeds = seeds[start : start + _TILE]
        below_counts.fill(0)
        for pair in range((n + 1) // 2):
            # With an odd n, the last word's high half is the largest integer, which is below no threshold.
            keep, fill = (U64(0xFFFFFFFF), U64(0x7FFFFFFF << 32)) if 2 * pair + 1 == n else (~U64(0), U64(0))
            for r in range(len(tile_seeds)):
                words[r] = (generate_word(tile_seeds[r], pair) & keep) | fill
            for k in range(category_count - 1):
                threshold = thresholds[k]
                for lane in range(2 * _TILE):
                    below_counts[k, lane] += halves[lane] < threshold
        for r in range(len(tile_seeds)):
            previous = 0
            for k in range(category_count):
                cumulative = n if cdf[k] == 1.0 else below_counts[k, 2 * r] + below_counts[k, 2 * r + 1]
                counts[k, start + r] = cumulative - previous
                previous = cumulative
    return counts


@kernel
def _draw_tabulated_binomial(seeds: WordArray, trial_counts: FloatArray, p: float) -> FloatArray:
    """Draw a binomial count per replicate by inversion. The CDF for m trials follows from that for m - 1."""
    min_trials, max_trials = int(trial_counts.min()), int(trial_counts.max())
    row_length = 1
    while row_length <= max_trials:
        row_length *= 2
    # The first two rows are alternating buffers for the CDFs below `min_trials`.
    table = np.ones((max_trials - min_trials + 3, row_length))
    previous_row = table[1]
    for m in range(1, max_trials + 1):
        row = table[m - min_trials + 2 if m >= min_trials else (m + 1) % 2]
        row[0] = (1.0 - p) * previous_row[0]
        for j in range(m - 1):
            cdf = (1.0 - p) * previous_row[U64(j + 1)] + p * previous_row[j]
            row[U64(j + 1)] = cdf if cdf > 1e-200 else 0.0  # subnormal numbers are slow
        previous_row = row
    flat_table = table.ravel()
    out = np.empty(len(trial_counts))
    uniforms = np.empty(_TILE)
    indices = np.empty(_TILE, U64)
    for start in range(0, len(trial_counts), _TILE):
        tile_seeds = seeds[start : start + _TILE]
        tile_trials = trial_counts[start:]
        tile_out = out[start:]
        for r in range(len(tile_seeds)):
            u = convert_to_uniform(generate_word(tile_seeds[r], 0))
            row_start = (int(tile_trials[r]) - min_trials + 2) * row_length
            uniforms[r] = u
            indices[r] = row_start
        step = U64(row_length // 2)
        while step:  # a binary search in each lane
            for r in range(len(tile_seeds)):
                indices[r] += step if flat_table[indices[r] + step - U64(1)] < uniforms[r] else U64(0)
            step >>= U64(1)
        for r in range(len(tile_seeds)):
            tile_out[r] = indices[r] & U64(row_length - 1)
    return out


def draw_multinomial(rng: BatchGenerator, n: int, probabilities: FloatArray) -> FloatArray:
    """Draw (category, replicate) counts of `n` subjects.

    `probabilities` has shape (category,) or (category, replicate), and sums to 1 over the categories.
    """
    is_shared = probabilities.ndim == 1
    if is_shared and n <= min(_MAX_SUBJECTS_PER_CATEGORY * len(probabilities), 400):
        cdf = np.cumsum(probabilities)
        return _classify_subjects(rng.seeds(), n, as_readonly_float_array(cdf / cdf[-1]))
    tail_sums = np.cumsum(probabilities[::-1], axis=0)[::-1]
    conditional_probabilities = probabilities / np.maximum(tail_sums, 1e-300)
    counts = np.empty((len(probabilities), rng.replicates))
    counts[0] = rng.binomial(n, conditional_probabilities[0])
    counts[-1] = n - counts[0]  # the last row holds the subjects not yet assigned
    for k in range(1, len(probabilities) - 1):
        if is_shared and n <= _MAX_TABULATED_TRIALS:
            trial_counts = as_readonly_float_array(counts[-1])
            counts[k] = _draw_tabulated_binomial(rng.seeds(), trial_counts, float(conditional_probabilities[k]))
        else:
            counts[k] = rng.binomial(counts[-1], conditional_probabilities[k])
        counts[-1] -= counts[k]
    return counts


def enumerate_multinomial(
    n: int, probabilities: FloatArray, values_per_outcome: int | None = None
) -> tuple[FloatArray, FloatArray]:
    """Return all possible (category, outcome) counts of `n` subjects, and the probability of each outcome.

    `values_per_outcome` is the size of a sample for `check_enumeration_size`, by default the number of categories.
    """
    support = np.flatnonzero(probabilities > 0)
    outcome_count = math.comb(n + len(support) - 1, len(support) - 1)
    check_enumeration_size(outcome_count, values_per_outcome or len(probabilities))
    counts = np.zeros((len(probabilities), 1))
    counts[support[-1]] = n
    for k in support[:-1]:  # category k takes each possible number of the subjects not yet assigned
        repeats = counts[support[-1]].astype(np.intp) + 1
        counts = np.repeat(counts, repeats, axis=1)
        counts[k] = np.arange(counts.shape[1]) - np.repeat(np.cumsum(repeats) - repeats, repeats)
        counts[support[-1]] -= counts[k]
    log_terms = sum(counts[k] * math.log(probabilities[k]) - special.gammaln(counts[k] + 1) for k in support)
    return counts, np.exp(log_terms + math.lgamma(n + 1))
