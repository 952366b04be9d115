"""Replacements for the NumPy and Python functions that Numba lacks, restricts or defines differently."""

# mypy: allow-untyped-defs

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from mcstudy.model.compiled.pipeline import compile_checked, specialize_name
from mcstudy.model.compiled.reductions import as_array, as_vector, get_slices

_MAX_EXACT_INTEGER = 2.0**62


def _as_operand(values): ...


@overload(_as_operand)
def _implement_as_operand(values):
    """Convert to the contiguous float64 array that Numba's BLAS and LAPACK calls require."""
    if isinstance(values, types.Array) and values.dtype == types.float64 and values.layout != "A":
        return lambda values: values
    return lambda values: as_array(values).astype(np.float64)


@compile_checked
def multiply_matrices(a, b):
    """Return `a @ b`, also for integer, boolean and non-contiguous operands."""
    return _as_operand(a) @ _as_operand(b)


def raise_to_power(base, exponent):
    """Return `base ** exponent`. For two integers Numba would truncate a fraction, or overflow, without an error."""


@overload(raise_to_power)
def _implement_raise_to_power(base, exponent):
    if isinstance(base, types.Integer) and isinstance(exponent, types.Integer):
        return lambda base, exponent: _raise_integer(base, exponent)
    return lambda base, exponent: base**exponent


@compile_checked
def _raise_integer(base, exponent):
    if exponent < 0 or abs(float(base) ** exponent) > _MAX_EXACT_INTEGER:
        raise OverflowError
    return base**exponent


def _define_integer_conversion(convert):
    """Wrap `convert`, for which Python raises and Numba returns an arbitrary integer if the value is not finite."""

    @compile_checked
    @specialize_name(convert.__name__)
    def convert_finite(value):
        if not abs(float(value)) < _MAX_EXACT_INTEGER:
            raise OverflowError
        return convert(value)

    return convert_finite


def _define_domain_check(function):
    """Wrap a `math` function, for which Python raises and Numba returns NaN or infinity outside its domain."""

    @compile_checked
    @specialize_name(function.__name__)
    def call_in_domain(value):
        result = function(value)
        if not math.isfinite(result):
            raise ValueError
        return result

    return call_in_domain


@compile_checked
def _count_combinations(n, k):
    if n < 0 or k < 0:
        raise ValueError
    count = 1 if k <= n else 0
    for factor in range(1, min(k, n - k) + 1):
        if float(count) * n > _MAX_EXACT_INTEGER:
            raise OverflowError
        count = count * (n - factor + 1) // factor
    return count


@compile_checked
def _solve_least_squares(a, b, rcond=None):
    matrix = _as_operand(a)
    if rcond is None:
        return np.linalg.lstsq(matrix, _as_operand(b), 2.0**-52 * max(matrix.shape))
    return np.linalg.lstsq(matrix, _as_operand(b), float(rcond))


@compile_checked
def _fit_polynomial(x, y, deg):
    powers = np.vander(_as_operand(x), deg + 1)
    norms = np.sqrt((powers * powers).sum(axis=0))
    coefficients, _, rank, _ = _solve_least_squares(powers / norms, y, len(powers) * 2.0**-52)
    if rank <= deg:
        raise ValueError  # NumPy warns
    return coefficients / norms


@compile_checked
def _evaluate_polynomial(p, x):
    total = x * 0.0
    for coefficient in as_vector(p):
        total = total * x + coefficient
    return total


@compile_checked
def _tile_vector(a, reps):
    values = as_array(a)
    if values.ndim > 1:
        raise ValueError
    return values.ravel()[np.arange(values.size * reps) % values.size]


@compile_checked
def _clip_values(a, a_min, a_max):
    if a_min is None:
        return np.minimum(a, a_max)
    if a_max is None:
        return np.maximum(a, a_min)
    return np.minimum(np.maximum(a, a_min), a_max)


def _sort_array(a, axis=-1): ...


@overload(_sort_array)
def _implement_sort_array(a, axis=-1):
    def sort_matrix(a, axis=-1):
        ordered = np.sort(get_slices(a, axis))
        return ordered.T.copy() if axis % 2 == 0 else ordered

    return sort_matrix if getattr(a, "ndim", 1) == 2 else lambda a, axis=-1: _sort_vector(as_array(a), axis)


@compile_checked
def _sort_vector(values, axis):
    if axis != -1 and axis != values.ndim - 1:
        raise ValueError
    return np.sort(values)


@compile_checked
def _sort_indices(a, kind=None):
    return np.argsort(as_array(a), kind="mergesort")


@compile_checked
def count_unique(ar):
    """Return `np.unique(ar, return_counts=True)`."""
    values = np.unique(ar)
    return values, np.bincount(np.searchsorted(values, as_vector(ar)))


def _select_values(condition, x=None, y=None): ...


@overload(_select_values)
def _implement_select_values(condition, x=None, y=None):
    if x is None or isinstance(x, types.Omitted):
        return lambda condition, x=None, y=None: np.where(condition)
    if all(isinstance(value, types.Number | types.Boolean) for value in (condition, x, y)):
        return lambda condition, x=None, y=None: x if condition else y
    return lambda condition, x=None, y=None: np.where(condition, x, y)


@compile_checked
def defer_to_interpreter():
    """Leave the current replicate to the interpreter."""
    if np.int64(1):  # a function that can only raise has no return type
        raise ValueError


def check_index(container, index, axis):
    """Return `index`, or raise IndexError if it is an array that does not fit `axis` of `container`.

    Numba's bounds checks do not cover the length of a boolean mask.
    """


@overload(check_index)
def _implement_check_index(container, index, axis):
    def check_mask(container, index, axis):
        for dimension in range(index.ndim):
            if axis + dimension >= container.ndim or index.shape[dimension] != container.shape[axis + dimension]:
                raise IndexError
        return index

    def check_positions(container, index, axis):
        for position in index.flat:
            if not -container.shape[axis] <= position < container.shape[axis]:
                raise IndexError
        return index

    if isinstance(container, types.Array) and isinstance(index, types.List):
        return lambda container, index, axis: check_index(container, np.array(index), axis)
    if isinstance(container, types.Array) and isinstance(index, types.Array):
        return check_mask if index.dtype == types.boolean else check_positions
    return lambda container, index, axis: index


@compile_checked
def get_checked_item(container, index):
    """Return `container[index]`, evaluating `container` only once."""
    return container[check_index(container, index, 0)]


def _define_on_operands(function):
    return compile_checked(specialize_name(function.__name__)(lambda a: function(_as_operand(a))))


_DOMAIN_FUNCTIONS = (math.acos, math.asin, math.atanh, math.exp, math.log, math.log10, math.log1p, math.log2, math.sqrt)
ARRAY_FUNCTIONS: dict[Any, Any] = {
    **{function: _define_domain_check(function) for function in _DOMAIN_FUNCTIONS},
    **{function: _define_integer_conversion(function) for function in (int, math.ceil, math.floor)},
    **{function: _define_on_operands(function) for function in (np.linalg.cholesky, np.linalg.det, np.linalg.inv)},
    math.comb: _count_combinations,
    np.argsort: _sort_indices,
    np.clip: _clip_values,
    np.dot: multiply_matrices,
    np.linalg.lstsq: _solve_least_squares,
    np.linalg.solve: compile_checked(lambda a, b: np.linalg.solve(_as_operand(a), _as_operand(b))),
    np.matmul: multiply_matrices,
    np.polyfit: _fit_polynomial,
    np.polyval: _evaluate_polynomial,
    np.sort: _sort_array,
    np.tile: _tile_vector,
    np.where: _select_values,
}
