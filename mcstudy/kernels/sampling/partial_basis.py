"""Sufficient statistics of normal samples whose size differs between replicates. See `normal_basis`."""

import math

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import FloatArray, IntArray, allocate_aligned, kernel
from mcstudy.kernels.sampling.continuous import (
    WordArray,
    convert_to_uniform,
    draw_normal,
    evaluate_gamma_proposal,
    generate_word,
    retry_gamma_proposal,
)
from mcstudy.kernels.sampling.normal_basis import NormalBasis
from mcstudy.kernels.statistics.weighted import PrefixMask


@kernel
def _convert_to_chi(
    normals: FloatArray, seeds: WordArray, word_index: int, counts: FloatArray, lost_df: int, out: FloatArray
) -> None:
    """Fill `out` with roots of chi-squares on `counts` - `lost_df` df, or with 0 where that is not positive."""
    for r in range(len(out)):
        d = (counts[r] - lost_df) / 2 - 1 / 3
        z = normals[r]
        cube_root = 1.0 + z / math.sqrt(9 * d)
        uniform = convert_to_uniform(generate_word(seeds[r], word_index))
        is_accepted = (d > 0.5) & ((1.0 - uniform) * min(cube_root, 1.0) * (108 * d) > (z * z) * (z * z))
        out[r] = math.sqrt(2 * d * cube_root) * cube_root if is_accepted else -1.0
    for r in range(len(out)):
        if out[r] < 0.0:
            df = counts[r] - lost_df
            word = generate_word(seeds[r], word_index)
            gamma = -1.0 if df > 0 else 0.0
            if df == 1:  # the rejection sampler needs a shape of at least 1
                gamma = normals[r] ** 2 / 2
            elif df >= 2:
                gamma = evaluate_gamma_proposal(normals[r], convert_to_uniform(word), df / 2 - 1 / 3)
            out[r] = math.sqrt(2 * retry_gamma_proposal(gamma, word, df / 2))


@kernel
def _draw_rows(
    seeds: WordArray, counts: FloatArray, dimension: int, first_term: int, term_count: int, mean: float, sd: float
) -> FloatArray:
    replicate_count = len(seeds)
    shape = (dimension + 1, term_count, replicate_count)
    rows = allocate_aligned(shape[0] * term_count * replicate_count).reshape(shape)
    normals = draw_normal(seeds, term_count * (2 * first_term + term_count + 3) // 2, 0.0, 1.0)
    chi = allocate_aligned(replicate_count)
    index = 0
    for column in range(term_count):
        term = first_term + column
        means = rows[0, column]
        for r in range(replicate_count):
            means[r] = fma(normals[index, r], sd / math.sqrt(max(counts[r], 1.0)), mean)
        _convert_to_chi(normals[index + 1], seeds, -1 - index, counts, 1 + term, chi)
        for j in range(dimension):
            row = rows[1 + j, column]
            coordinates = normals[index + 2 + j] if j < term else chi
            weight = sd if j <= term else 0.0
            for r in range(replicate_count):  # k observations span only k - 1 basis vectors
                row[r] = fma(coordinates[r], weight if j + 1 < counts[r] else 0.0, means[r])
        index += term + 2
    return rows


class PartialBasis:
    """A `Basis` of `dimension` vectors that are 0 outside the rows of `mask`, so that those rows hold the mean."""

    def __init__(self, seeds: WordArray, mask: PrefixMask, dimension: int) -> None:
        self.sizes: IntArray = np.array([mask.row_count])
        self.observation_count = mask.row_count
        self.dimension = dimension
        self.is_expanded = False
        self.mask = mask
        self._seeds = seeds
        self._bases: dict[int, NormalBasis] = {}

    def draw_rows(self, seeds: WordArray, first_term: int, term_count: int, mean: float, sd: float) -> FloatArray:
        """Draw the (row, term, replicate) rows of `term_count` independent normal terms, from `first_term`."""
        return _draw_rows(seeds, self.mask.counts, self.dimension, first_term, term_count, mean, sd)

    def expand(self, rows: FloatArray) -> FloatArray:
        """Compute the (observation, ..., replicate) values that the `rows` of a `ReducedArray` represent."""
        self.is_expanded = True
        values = np.repeat(rows[:1], self.observation_count, axis=0)
        counts = self.mask.counts
        for count in np.unique(counts[counts > 1]).astype(int).tolist():
            indices = np.flatnonzero(counts == count)
            dimension = min(self.dimension, count - 1)
            if count not in self._bases:
                self._bases[count] = NormalBasis(self._seeds[indices], np.array([count]), dimension)
            values[:count, ..., indices] = self._bases[count].expand(rows[: dimension + 1].take(indices, axis=-1))
        return values
