"""Normal samples as coordinates in a random orthonormal basis: sufficient statistics first, observations on demand.

Apply Gram-Schmidt to a constant vector and p independent standard normal vectors of length n. In the resulting basis,
vector j (from 1) has j standard normal coordinates, then the root of a chi-square on n - j df (Bartlett 1933). The
basis is uniformly distributed and independent of the coordinates, so it can be drawn later, from fresh vectors.
"""

import functools
import math

import numpy as np

from mcstudy.kernels.compilation.intrinsics import fma
from mcstudy.kernels.compilation.jit import (
    FloatArray,
    IntArray,
    allocate_aligned,
    as_readonly_float_array,
    inline,
    kernel,
)
from mcstudy.kernels.sampling.continuous import (
    WordArray,
    convert_to_uniform,
    draw_normal,
    evaluate_gamma_proposal,
    generate_word,
    retry_gamma_proposal,
)
from mcstudy.kernels.statistics.moments import compute_mean_variance

U64 = np.uint64
_TILE = 256
_MAX_LANE_DIMENSION = 16  # larger bases are factorised by LAPACK, one replicate at a time
_BASIS_OFFSET = U64(1 << 63)  # added to a seed, this skips 2^63 words of its stream


@kernel
def _convert_to_chi(normals: FloatArray, seeds: WordArray, word_index: int, df: float, out: FloatArray) -> None:
    """Fill `out` with roots of chi-squares on `df` >= 2, from the proposals `normals` (Marsaglia and Tsang 2000)."""
    d = df / 2 - 1 / 3
    slope = 1 / math.sqrt(9 * d)
    for r in range(len(out)):
        z = normals[r]
        cube_root = fma(z, slope, 1.0)
        uniform = convert_to_uniform(generate_word(seeds[r], word_index))
        # The log acceptance probability is at least -z⁴ / (108 d min(1, cube_root)), so few proposals need a log.
        is_accepted = (1.0 - uniform) * min(cube_root, 1.0) * (108 * d) > (z * z) * (z * z)
        out[r] = math.sqrt(2 * d * cube_root) * cube_root if is_accepted else -1.0
    for r in range(len(out)):
        if out[r] < 0.0:
            word = generate_word(seeds[r], word_index)
            gamma = evaluate_gamma_proposal(normals[r], convert_to_uniform(word), d)
            out[r] = math.sqrt(2 * retry_gamma_proposal(gamma, word, df / 2))


@kernel
def draw_rows(
    seeds: WordArray, sizes: IntArray, dimension: int, first_term: int, term_count: int, mean: float, sd: float
) -> FloatArray:
    """Draw the (row, term, replicate) rows of a `ReducedArray` of independent normal terms with `mean` and `sd`.

    The terms are the vectors from `first_term`, counted from 0, of a basis of `dimension` vectors in strata of `sizes`.
    """
    replicate_count = len(seeds)
    row_count = len(sizes) * (dimension + 1)
    rows = allocate_aligned(row_count * term_count * replicate_count).reshape(row_count, term_count, replicate_count)
    normal_count = term_count * (2 * first_term + term_count + 3) // 2
    normals = draw_normal(seeds, len(sizes) * normal_count, 0.0, 1.0)
    chi = allocate_aligned(replicate_count)
    index = 0
    for stratum, n in enumerate(sizes):
        first_row = stratum * (dimension + 1)
        standard_error = sd / math.sqrt(n)
        for column in range(term_count):
            term = first_term + column
            for r in range(replicate_count):
                rows[first_row, column, r] = fma(normals[index, r], standard_error, mean)
            _convert_to_chi(normals[index + 1], seeds, -1 - index, n - 1.0 - term, chi)
            means = rows[first_row, column]
            for j in range(dimension):
                row = rows[first_row + 1 + j, column]
                coordinates = normals[index + 2 + j] if j < term else chi
                weight = sd if j <= term else 0.0
                for r in range(replicate_count):
                    row[r] = fma(coordinates[r], weight, means[r])
            index += term + 2
    return rows


@inline
def _factorise_in_place(factor: FloatArray, n: int, start: int, stop: int) -> None:
    """Convert sums and raw cross-products, for the replicates [start, stop), to the layout of `_factorise_vectors`."""
    p = factor.shape[1]
    lanes = range(U64(start), U64(stop))
    for j in range(p):
        for r in lanes:
            factor[p, j, r] /= n
        for k in range(j + 1):
            for r in lanes:
                factor[j, k, r] -= n * factor[p, j, r] * factor[p, k, r]
            for i in range(k):
                for r in lanes:
                    factor[j, k, r] -= factor[j, i, r] * factor[k, i, r]
            for r in lanes:
                factor[j, k, r] = 1.0 / math.sqrt(factor[j, j, r]) if k == j else factor[j, k, r] * factor[k, k, r]


@kernel
def _factorise_vectors(vectors: FloatArray, sizes: IntArray) -> FloatArray:
    """Factorise the centred cross-products of (observation, p, replicate) `vectors` in each stratum.

    The result is (stratum, p + 1, p, replicate): the Cholesky factor with its diagonal inverted, then the means.
    """
    _, p, replicate_count = vectors.shape
    factors = np.zeros((len(sizes), p + 1, p, replicate_count))
    first = 0
    for stratum, n in enumerate(sizes):
        factor = factors[stratum]
        for start in range(0, replicate_count, _TILE):
            stop = min(start + _TILE, replicate_count)
            for i in range(first, first + n):
                for j in range(p):
                    for r in range(U64(start), U64(stop)):
                        value = vectors[i, j, r]
                        factor[p, j, r] += value
                        factor[j, j, r] = fma(value, value, factor[j, j, r])
                    for k in range(j):
                        for r in range(U64(start), U64(stop)):
                            factor[j, k, r] = fma(vectors[i, j, r], vectors[i, k, r], factor[j, k, r])
            _factorise_in_place(factor, n, start, stop)
        first += n
    return factors


@inline
def _solve_weights(factor: FloatArray, rows: FloatArray, start: int, count: int, weights: FloatArray) -> None:
    """Fill `weights` (p + 1, lane) with the weight of each raw vector in the variable `rows`, then its intercept."""
    p = factor.shape[1]
    for r in range(count):
        weights[p, r] = rows[0, U64(start + r)]
    for j in range(p - 1, -1, -1):
        for r in range(count):
            weights[j, r] = rows[j + 1, U64(start + r)] - rows[0, U64(start + r)]
        for k in range(j + 1, p):
            for r in range(count):
                weights[j, r] -= factor[k, j, U64(start + r)] * weights[k, r]
        for r in range(count):
            weights[j, r] *= factor[j, j, U64(start + r)]
            weights[p, r] -= weights[j, r] * factor[p, j, U64(start + r)]


@kernel
def _expand_rows(rows: FloatArray, vectors: FloatArray, factors: FloatArray, sizes: IntArray) -> FloatArray:
    """Compute (observation, column, replicate) values from (column, row, replicate) `rows`."""
    observation_count, p, replicate_count = vectors.shape
    shape = (observation_count, len(rows), replicate_count)
    out = allocate_aligned(observation_count * len(rows) * replicate_count).reshape(shape)
    weights = allocate_aligned((p + 1) * _TILE).reshape(p + 1, _TILE)
    first = 0
    for stratum, n in enumerate(sizes):
        for start in range(0, replicate_count, _TILE):
            count = min(_TILE, replicate_count - start)
            for column in range(len(rows)):
                _solve_weights(factors[stratum], rows[column, stratum * (p + 1) :], start, count, weights)
                for i in range(first, first + n):
                    for r in range(count):
                        out[i, column, U64(start + r)] = fma(
                            vectors[i, 0, U64(start + r)], weights[0, r], weights[p, r]
                        )
                    for j in range(1, p):
                        for r in range(count):
                            lane = U64(start + r)
                            out[i, column, lane] = fma(vectors[i, j, lane], weights[j, r], out[i, column, lane])
        first += n
    return out


@kernel
def _expand_one_variable(seeds: WordArray, n: int, rows: FloatArray) -> FloatArray:
    """Compute (n, replicate) values from the two `rows` of one variable, in the memory of the basis vector."""
    values = draw_normal(seeds, n, 0.0, 1.0)
    intercepts, weights = compute_mean_variance(values)
    for r in range(len(seeds)):
        weights[r] = (rows[1, r] - rows[0, r]) / math.sqrt(weights[r] * (n - 1))
        intercepts[r] = rows[0, r] - weights[r] * intercepts[r]
    for i in range(n):
        for r in range(len(seeds)):
            values[i, r] = fma(values[i, r], weights[r], intercepts[r])
    return values


class NormalBasis:
    """A uniformly distributed `Basis` of `dimension` vectors in strata of `sizes`, drawn from `seeds` on first use."""

    def __init__(self, seeds: WordArray, sizes: IntArray, dimension: int) -> None:
        self.sizes = sizes
        self.observation_count = int(sizes.sum())
        self.dimension = dimension
        self.is_expanded = False
        self._seeds = seeds

    def _draw_vectors(self) -> FloatArray:
        values = draw_normal(self._seeds ^ _BASIS_OFFSET, self.observation_count * self.dimension, 0.0, 1.0)
        return values.reshape(self.observation_count, self.dimension, -1)

    @functools.cached_property
    def _vectors_and_factors(self) -> tuple[FloatArray, FloatArray]:
        vectors = self._draw_vectors()
        return vectors, _factorise_vectors(vectors, self.sizes)

    @functools.cached_property
    def _orthonormal_vectors(self) -> list[FloatArray]:
        """Each stratum's basis, (replicate, observation, vector)."""
        bases = []
        for vectors in np.split(self._draw_vectors(), np.cumsum(self.sizes)[:-1]):
            centred = np.ascontiguousarray((vectors - vectors.mean(axis=0)).transpose(2, 0, 1))
            bases.append(centred @ np.linalg.inv(np.linalg.cholesky(centred.mT @ centred, upper=True)))
        return bases

    def expand(self, rows: FloatArray) -> FloatArray:
        """Compute the (observation, ..., replicate) values that the `rows` of a `ReducedArray` represent."""
        self.is_expanded = True
        columns = rows.reshape(len(rows), -1, rows.shape[-1])
        if columns.shape[:2] == (2, 1):
            seeds = self._seeds ^ _BASIS_OFFSET
            values = _expand_one_variable(seeds, self.observation_count, as_readonly_float_array(columns[:, 0]))
        elif self.dimension <= _MAX_LANE_DIMENSION:
            values = _expand_rows(
                as_readonly_float_array(columns.swapaxes(0, 1)), *self._vectors_and_factors, self.sizes
            )
        else:
            strata = zip(self._orthonormal_vectors, np.split(columns, len(self.sizes)), strict=True)
            values = np.concatenate([_multiply_by_basis(basis, stratum_rows) for basis, stratum_rows in strata])
        return np.ascontiguousarray(values).reshape(-1, *rows.shape[1:])


def _multiply_by_basis(basis: FloatArray, rows: FloatArray) -> FloatArray:
    coordinates = np.ascontiguousarray((rows[1:] - rows[0]).transpose(2, 0, 1))
    return (basis @ coordinates).transpose(1, 2, 0) + rows[0]
