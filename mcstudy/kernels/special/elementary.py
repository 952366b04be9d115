"""exp and log as branch-free polynomials, which vectorise where the C library's do not. Both are accurate to 2 ulp."""

import numpy as np
from numpy.typing import ArrayLike

from mcstudy.kernels.compilation.intrinsics import cast_to_bits, cast_to_float, fma
from mcstudy.kernels.compilation.jit import FloatArray, allocate_aligned, as_readonly_float_array, inline, kernel

U64 = np.uint64
# Chebyshev fits, highest power first: exp(r) in r at two accuracies, and 2 atanh(s) / s in s².
_EXP_COEFFICIENTS = (
    2.510144306746546e-08, 2.76201040447004e-07, 2.7557265921903893e-06, 2.4801521263149593e-05,
    0.00019841269865051488, 0.0013888888917234835, 0.00833333333332949, 0.04166666666662409,
    0.16666666666666669, 0.5000000000000001, 1.0, 1.0,
)  # fmt: skip
_APPROXIMATE_EXP_COEFFICIENTS = (
    0.00019907567086439802, 0.0013948578255139582, 0.008333283543121286, 0.041666218320566495,
    0.16666666786284912, 0.5000000107728596, 0.9999999999955115, 0.9999999999595622,
)  # fmt: skip
_LOG_COEFFICIENTS = (
    0.14616576421689886, 0.15331711346668644, 0.18182889433757676, 0.22222211130560723,
    0.28571428626001427, 0.3999999999989945, 0.666666666666667, 2.0,
)  # fmt: skip
_LN2 = 0.6931471805599453
_LN2_RESIDUAL = 2.3190468138462996e-17  # ln 2 - _LN2
_ROUNDING_OFFSET = 1.5 * 2.0**52  # adding this leaves the nearest integer in the low bits
_SQRT_HALF_BITS = U64(0x3FE6A09E667F3BCD)
_ONE_BITS = U64(0x3FF0000000000000)


@inline
def evaluate_polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Evaluate a polynomial at `x`, from an even number of `coefficients` with the highest power first.

    Pairing the coefficients halves the dependency chain.
    """
    square = x * x
    total = fma(coefficients[0], x, coefficients[1])
    for i in range(1, len(coefficients) // 2):
        total = fma(total, square, fma(coefficients[2 * i], x, coefficients[2 * i + 1]))
    return total


@inline
def compute_exp(x: float) -> float:
    """Compute exp of the scalar `x` inside a kernel. Results below 1e-307 are 0, and overflow gives inf."""
    rounded = fma(x, 1 / _LN2, _ROUNDING_OFFSET)
    exponent = rounded - _ROUNDING_OFFSET
    remainder = fma(exponent, -_LN2_RESIDUAL, fma(exponent, -_LN2, x))
    exp_remainder = evaluate_polynomial(_EXP_COEFFICIENTS, remainder)
    # Scaling by 2^(exponent - 1) and then by 2 reaches the top binade without an intermediate overflow.
    result = exp_remainder * cast_to_float((cast_to_bits(rounded) + U64(1022)) << U64(52)) * 2.0
    result = 0.0 if x < -707.0 else result
    return np.inf if x > 709.78 else result


@inline
def approximate_exp(x: float) -> float:
    """Approximate exp of the scalar `x` to ten digits, at half the cost of `compute_exp`. Requires |x| <= 700."""
    rounded = fma(x, 1 / _LN2, _ROUNDING_OFFSET)
    exp_remainder = evaluate_polynomial(_APPROXIMATE_EXP_COEFFICIENTS, fma(rounded - _ROUNDING_OFFSET, -_LN2, x))
    return cast_to_float(cast_to_bits(exp_remainder) + (cast_to_bits(rounded) << U64(52)))


@inline
def reduce_log_argument(x: float) -> tuple[float, float]:
    """Return (exponent, s) such that x = 2^exponent × (1 + s) / (1 - s)."""
    shifted = cast_to_bits(x) + (_ONE_BITS - _SQRT_HALF_BITS)
    exponent = cast_to_float((shifted >> U64(52)) | U64(0x4330000000000000)) - (2.0**52 + 1023)
    mantissa = cast_to_float((shifted & U64(0x000FFFFFFFFFFFFF)) + _SQRT_HALF_BITS)
    return exponent, (mantissa - 1.0) / (mantissa + 1.0)


@inline
def evaluate_reduced_log(exponent: float, s: float) -> float:
    """Compute ln x from the `exponent` and `s` that `reduce_log_argument(x)` returns."""
    return fma(exponent, _LN2, s * evaluate_polynomial(_LOG_COEFFICIENTS, s * s))


@inline
def compute_log_unchecked(x: float) -> float:
    """Compute ln of the scalar `x`, which must be positive, finite and not subnormal."""
    return evaluate_reduced_log(*reduce_log_argument(x))


@inline
def compute_log(x: float) -> float:
    """Compute ln of any scalar `x` inside a kernel."""
    needs_scaling = x < 1e-300
    result = compute_log_unchecked(x * 2.0**64 if needs_scaling else x) - (64 * _LN2 if needs_scaling else 0.0)
    result = result if x > 0.0 else (-np.inf if x == 0.0 else np.nan)
    return x if x == np.inf else result


@kernel
def _map_exp(x: FloatArray, rate: float, factor: float, shift: float) -> FloatArray:
    out = allocate_aligned(len(x))
    for i in range(len(x)):
        out[i] = fma(compute_exp(rate * x[i]), factor, shift)
    return out


@kernel
def _map_log(x: FloatArray, factor: float) -> FloatArray:
    out = allocate_aligned(len(x))
    for i in range(len(x)):
        out[i] = factor * compute_log(x[i])
    return out


@kernel
def _map_sqrt(x: FloatArray, factor: float) -> FloatArray:
    out = allocate_aligned(len(x))
    for i in range(len(x)):
        out[i] = np.sqrt(factor * x[i])
    return out


def exp(x: ArrayLike, rate: float = 1.0, factor: float = 1.0, shift: float = 0.0) -> FloatArray:
    """Compute factor × e^(rate × x) + shift elementwise, for `x` of any shape."""
    return _map_exp(as_readonly_float_array(x).ravel(), float(rate), float(factor), float(shift)).reshape(np.shape(x))


def sqrt(x: ArrayLike, factor: float = 1.0) -> FloatArray:
    """Compute √(factor × x) elementwise, for `x` of any shape. NumPy's uses only the narrowest SIMD registers."""
    return _map_sqrt(as_readonly_float_array(x).ravel(), float(factor)).reshape(np.shape(x))


def log(x: ArrayLike, factor: float = 1.0) -> FloatArray:
    """Compute factor × ln(x) elementwise, for `x` of any shape."""
    return _map_log(as_readonly_float_array(x).ravel(), float(factor)).reshape(np.shape(x))
