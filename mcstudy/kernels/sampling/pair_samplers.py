"""One-pass samplers, which convert word i of a stream to its values 2i and 2i + 1.

Each half of a word supplies the leading 32 bits of one uniform value, and the other half its trailing bits, so values
have no ties. A conversion is a few short loops over a tile, because short dependency chains overlap better than a long
one. Stored results depend on every operation here: tests/kernels/sampling/test_streams.py pins them.
"""

import math
from typing import Any

import numpy as np

from mcstudy.kernels.compilation.intrinsics import cast_to_bits, cast_to_float, fma
from mcstudy.kernels.compilation.jit import FloatArray, Function, allocate_aligned, inline, kernel
from mcstudy.kernels.compilation.table_lookup import evaluate_four_cubics
from mcstudy.kernels.sampling.continuous import WordArray, convert_to_normal_pair, convert_to_uniform, generate_word
from mcstudy.kernels.special.elementary import evaluate_polynomial, reduce_log_argument

type _Target = tuple[FloatArray, int, int]  # the output, and the offsets of the first and the second values in it

U64 = np.uint64
PIECE_BITS = 6  # a quantile table has 2^6 pieces for each power of two of the tail probability
_MIN_LANE_COUNT = 8  # blocks with fewer replicates are vectorised over observations instead
_TILE = 256
# Offsets in the workspace: the words, the two values of each, and two rows of intermediate results.
_WORDS, _FIRST, _SECOND, _FIRST_TEMPORARY, _SECOND_TEMPORARY = (row * _TILE for row in range(5))
_WORKSPACE_SIZE = 5 * _TILE
# A Chebyshev fit of 2 atanh(s) / s in s², highest power first. Its relative error is under 1e-13.
_LOG_COEFFICIENTS = (
    0.19607677323475942, 0.22174264605335972, 0.2857216630578528,
    0.39999994881878065, 0.6666666667966958, 1.9999999999999465,
)  # fmt: skip
_LN2 = math.log(2)


@inline
def _swap_halves(bits: np.uint64) -> np.uint64:
    return (bits << U64(32)) | (bits >> U64(32))


@inline
def _convert_to_signed_uniform(bits: np.uint64) -> float:
    """Convert the top 52 of `bits` to a uniform value in (-1, 1), which is never 0."""
    return (cast_to_float((bits >> U64(12)) | U64(0x4000000000000000)) - 3.0) + 2.0**-52


@inline
def _evaluate_log(exponent: float, s: float) -> float:
    return fma(exponent, _LN2, s * evaluate_polynomial(_LOG_COEFFICIENTS, s * s))


@inline
def _store_pair(target: _Target, r: int, first: float, second: float) -> None:
    out, first_offset, second_offset = target
    out[U64(first_offset + r)] = first
    out[U64(second_offset + r)] = second


@inline
def _convert_uniform(work: FloatArray, count: int, parameters: tuple[float, float], target: _Target) -> None:
    low, width = parameters
    for r in range(count):
        bits = cast_to_bits(work[_WORDS + r])
        first, second = convert_to_uniform(bits), convert_to_uniform(_swap_halves(bits))
        _store_pair(target, r, fma(first, width, low), fma(second, width, low))


@inline
def _convert_exponential(work: FloatArray, count: int, parameters: tuple[float, float], target: _Target) -> None:
    location, scale = parameters
    for r in range(count):
        bits = cast_to_bits(work[_WORDS + r])
        work[_FIRST_TEMPORARY + r], work[_FIRST + r] = reduce_log_argument(convert_to_uniform(bits))
        work[_SECOND_TEMPORARY + r], work[_SECOND + r] = reduce_log_argument(convert_to_uniform(_swap_halves(bits)))
    for r in range(count):
        first = _evaluate_log(work[_FIRST_TEMPORARY + r], work[_FIRST + r])
        second = _evaluate_log(work[_SECOND_TEMPORARY + r], work[_SECOND + r])
        _store_pair(target, r, fma(first, -scale, location), fma(second, -scale, location))


@inline
def _convert_laplace(work: FloatArray, count: int, parameters: tuple[float, float], target: _Target) -> None:
    """Convert to exponential values whose sign is the top bit of each half."""
    location, scale = parameters
    for r in range(count):
        bits = cast_to_bits(work[_WORDS + r])
        first, second = convert_to_uniform(bits << U64(1)), convert_to_uniform(_swap_halves(bits) << U64(1))
        work[_FIRST_TEMPORARY + r], work[_FIRST + r] = reduce_log_argument(first)
        work[_SECOND_TEMPORARY + r], work[_SECOND + r] = reduce_log_argument(second)
    for r in range(count):
        first_sign = work[_WORDS + r]
        second_sign = cast_to_float(cast_to_bits(first_sign) << U64(32))
        first = math.copysign(_evaluate_log(work[_FIRST_TEMPORARY + r], work[_FIRST + r]), first_sign)
        second = math.copysign(_evaluate_log(work[_SECOND_TEMPORARY + r], work[_SECOND + r]), second_sign)
        _store_pair(target, r, fma(first, scale, location), fma(second, scale, location))


@inline
def _convert_standard_normal(work: FloatArray, count: int) -> None:
    """Convert each word to two standard normal values in the workspace, by the Box-Muller transform."""
    for r in range(count):
        uniform = convert_to_uniform(cast_to_bits(work[_WORDS + r]))
        work[_FIRST_TEMPORARY + r], work[_FIRST + r] = reduce_log_argument(uniform)
    for r in range(count):
        work[_FIRST + r] = _evaluate_log(work[_FIRST_TEMPORARY + r], work[_FIRST + r])
    for r in range(count):
        bits = cast_to_bits(work[_WORDS + r])
        work[_FIRST + r], work[_SECOND + r] = convert_to_normal_pair(bits, work[_FIRST + r], 0.0, 1.0)


@inline
def _convert_normal_mixture(work: FloatArray, count: int, parameters: tuple[float, ...], target: _Target) -> None:
    """Convert to a mixture of two normals. A second word, from the stream that the first seeds, selects components."""
    mean, sd, other_mean, other_sd, other_weight = parameters
    _convert_standard_normal(work, count)
    for r in range(count):
        bits = generate_word(cast_to_bits(work[_WORDS + r]), 1)
        first, second = work[_FIRST + r], work[_SECOND + r]
        is_other = convert_to_uniform(bits) < other_weight
        first = fma(first, other_sd, other_mean) if is_other else fma(first, sd, mean)
        is_other = convert_to_uniform(_swap_halves(bits)) < other_weight
        _store_pair(target, r, first, fma(second, other_sd, other_mean) if is_other else fma(second, sd, mean))


@inline
def _convert_normal_cubic(work: FloatArray, count: int, coefficients: tuple[float, ...], target: _Target) -> None:
    """Convert to a cubic in a standard normal value. `coefficients` have the highest power first."""
    _convert_standard_normal(work, count)
    for r in range(count):
        first = evaluate_polynomial(coefficients, work[_FIRST + r])
        _store_pair(target, r, first, evaluate_polynomial(coefficients, work[_SECOND + r]))


@inline
def _convert_skew_normal(work: FloatArray, count: int, parameters: tuple[float, ...], target: _Target) -> None:
    """Convert to a + b |Z1| + c Z2, for independent standard normal Z1 and Z2."""
    a, b, c = parameters
    _convert_standard_normal(work, count)
    for r in range(count):
        work[_SECOND_TEMPORARY + r] = fma(b, abs(work[_FIRST + r]), fma(c, work[_SECOND + r], a))
        work[_WORDS + r] = cast_to_float(generate_word(cast_to_bits(work[_WORDS + r]), 1))
    _convert_standard_normal(work, count)
    for r in range(count):
        second = fma(b, abs(work[_FIRST + r]), fma(c, work[_SECOND + r], a))
        _store_pair(target, r, work[_SECOND_TEMPORARY + r], second)


@inline
def _locate_piece(w: float) -> np.uint64:
    """Return the offset in a quantile table of the piece for `w`: its sign, 6 exponent bits, then `PIECE_BITS`."""
    bits = cast_to_bits(w)
    magnitude_bits = (bits >> U64(50 - PIECE_BITS)) & U64((256 << PIECE_BITS) - 4)
    return magnitude_bits | ((bits >> U64(63)) << U64(8 + PIECE_BITS))


@inline
def _evaluate_piece(table: FloatArray, offset: np.uint64, w: float) -> float:
    cubic = fma(table[offset + U64(3)], w, table[offset + U64(2)])
    return fma(fma(cubic, w, table[offset + U64(1)]), w, table[offset])


@inline
def _convert_by_inversion(
    work: FloatArray, count: int, parameters: tuple[FloatArray, float, float], target: _Target
) -> None:
    """Convert by a table from `fit_quantile_table`."""
    table, location, scale = parameters
    for r in range(count):
        bits = cast_to_bits(work[_WORDS + r])
        first, second = _convert_to_signed_uniform(bits), _convert_to_signed_uniform(_swap_halves(bits))
        work[_FIRST + r], work[_FIRST_TEMPORARY + r] = first, cast_to_float(_locate_piece(first))
        work[_SECOND + r], work[_SECOND_TEMPORARY + r] = second, cast_to_float(_locate_piece(second))
    out, first_offset, second_offset = target
    for row, offset in ((_FIRST, first_offset), (_SECOND, second_offset)):
        offsets_row = row + _FIRST_TEMPORARY - _FIRST
        for r in range(0, count - 3, 4):
            evaluate_four_cubics(table, work, offsets_row + r, row + r, scale, location, out, offset + r)
        for r in range(count & -4, count):
            value = _evaluate_piece(table, cast_to_bits(work[offsets_row + r]), work[row + r])
            out[offset + r] = fma(value, scale, location)


@kernel
def evaluate_quantile_table(table: FloatArray, signed_uniforms: FloatArray) -> FloatArray:
    """Evaluate `table` at the flat array `signed_uniforms`, as a sampler does."""
    out = np.empty(len(signed_uniforms))
    for i, w in enumerate(signed_uniforms):
        out[i] = _evaluate_piece(table, _locate_piece(w), w)
    return out


def _build_sampler(convert: Function) -> Function:
    """Build the kernel `(seeds, n, parameters)` that draws (n, replicate) values with the conversion `convert`."""

    def draw(seeds: WordArray, n: int, parameters: tuple[Any, ...]) -> FloatArray:
        replicate_count = len(seeds)
        pair_count = (n + 1) // 2
        out = allocate_aligned(2 * pair_count * replicate_count)
        work = allocate_aligned(_WORKSPACE_SIZE)
        is_narrow = replicate_count < _MIN_LANE_COUNT
        destination = allocate_aligned(2 * _TILE) if is_narrow else out
        lane_count = pair_count if is_narrow else replicate_count
        for outer in range(replicate_count if is_narrow else pair_count):
            for start in range(0, lane_count, _TILE):
                count = min(_TILE, lane_count - start)
                if is_narrow:
                    first_offset, second_offset = 0, _TILE
                    seed = seeds[outer]
                    for r in range(count):
                        work[_WORDS + r] = cast_to_float(generate_word(seed, start + r))
                else:
                    first_offset = 2 * outer * replicate_count + start
                    second_offset = first_offset + replicate_count
                    for r in range(count):
                        work[_WORDS + r] = cast_to_float(generate_word(seeds[U64(start + r)], outer))
                convert(work, count, parameters, (destination, first_offset, second_offset))
                for r in range(count if is_narrow else 0):
                    index = 2 * (start + r) * replicate_count + outer
                    out[U64(index)], out[U64(index + replicate_count)] = destination[r], destination[_TILE + r]
        return out[: n * replicate_count].reshape(n, replicate_count)

    draw.__name__ = draw.__qualname__ = f"draw{convert.__name__}"  # the kernel cache identifies a kernel by this name
    return kernel(draw)


draw_uniform = _build_sampler(_convert_uniform)
draw_exponential = _build_sampler(_convert_exponential)
draw_laplace = _build_sampler(_convert_laplace)
draw_normal_mixture = _build_sampler(_convert_normal_mixture)
draw_normal_cubic = _build_sampler(_convert_normal_cubic)
draw_skew_normal = _build_sampler(_convert_skew_normal)
draw_by_inversion = _build_sampler(_convert_by_inversion)
