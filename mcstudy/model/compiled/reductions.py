"""NumPy's reductions in compiled code, with the `axis` and `ddof` arguments that Numba lacks."""

# mypy: allow-untyped-defs

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from mcstudy.model.compiled.pipeline import compile_unchecked, specialize_name

_PAIRWISE_BLOCK = 128


def as_array(values):
    """Convert a list, a tuple or a number to an array."""


@overload(as_array)
def _implement_as_array(values):
    return (lambda values: values) if isinstance(values, types.Array) else lambda values: np.array(values)


def as_vector(values):
    """Return the elements of `values` as a contiguous one-dimensional array."""


@overload(as_vector)
def _implement_as_vector(values):
    if isinstance(values, types.Array) and values.ndim == 1 and values.layout == "C":
        return lambda values: values
    return lambda values: as_array(values).ravel()


def _define_pairwise_sum(compute_term):
    """Return a sum of `compute_term(value, centre)` in NumPy's order, so that ties and zero variances agree with it."""
    term = compile_unchecked(compute_term)

    @compile_unchecked
    @specialize_name(compute_term.__name__)
    def sum_block(values, centre, start, stop):
        total = s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = 0.0
        tail = stop - (stop - start) % 8
        for index in range(start, tail, 8):
            i = np.uint64(index)
            s0 += term(values[i], centre)
            s1 += term(values[i + np.uint64(1)], centre)
            s2 += term(values[i + np.uint64(2)], centre)
            s3 += term(values[i + np.uint64(3)], centre)
            s4 += term(values[i + np.uint64(4)], centre)
            s5 += term(values[i + np.uint64(5)], centre)
            s6 += term(values[i + np.uint64(6)], centre)
            s7 += term(values[i + np.uint64(7)], centre)
        total = ((s0 + s1) + (s2 + s3)) + ((s4 + s5) + (s6 + s7))
        for index in range(tail, stop):
            total += term(values[np.uint64(index)], centre)
        return total

    @compile_unchecked
    @specialize_name(compute_term.__name__)
    def sum_halves(values, centre):
        # Recursion on halves, with an explicit stack because Numba cannot cache a recursive function.
        stops = np.empty(48, np.int64)  # of each right half that is pending; negated once it has started
        left_sums = np.empty(48)
        depth, start, stop = 0, 0, len(values)
        while True:
            while stop - start > _PAIRWISE_BLOCK:
                stops[depth] = stop
                depth += 1
                stop = start + (stop - start) // 16 * 8
            total = sum_block(values, centre, start, stop)
            while depth and stops[depth - 1] < 0:
                depth -= 1
                total += left_sums[depth]
            if not depth:
                return total
            left_sums[depth - 1] = total
            start, stop = stop, stops[depth - 1]
            stops[depth - 1] = -stop

    @compile_unchecked
    @specialize_name(compute_term.__name__)
    def sum_terms(values, centre):
        if len(values) > _PAIRWISE_BLOCK:
            return sum_halves(values, centre)
        return sum_block(values, centre, np.int64(0), len(values))

    return sum_terms


def _get_value(value, centre):
    return np.float64(value)


def _square_deviation(value, centre):
    return (value - centre) * (value - centre)


_sum_values = _define_pairwise_sum(_get_value)
_sum_squared_deviations = _define_pairwise_sum(_square_deviation)


def _sum_vector(values, _): ...


@overload(_sum_vector)
def _implement_sum_vector(values, _):
    if isinstance(values.dtype, types.Float):
        return lambda values, _: _sum_values(values, 0.0)
    return lambda values, _: values.sum()


@compile_unchecked
def _compute_mean(values, _):
    if not len(values):
        raise ValueError
    return _sum_values(values, 0.0) / len(values)


@compile_unchecked
def _compute_variance(values, ddof):
    if len(values) <= ddof:
        raise ValueError
    return _sum_squared_deviations(values, _compute_mean(values, None)) / (len(values) - ddof)


@compile_unchecked
def _sort_finite(values):
    ordered = np.sort(values)
    if not len(ordered) or np.isnan(ordered[-1]):
        raise ValueError
    return ordered


@compile_unchecked
def _compute_median(values, _):
    ordered = _sort_finite(values)
    return (np.float64(ordered[(len(ordered) - 1) // 2]) + ordered[len(ordered) // 2]) / 2


@compile_unchecked
def _interpolate_quantile(ordered, q):
    if not 0 <= q <= 1:
        raise ValueError
    position = (len(ordered) - 1) * q
    index = int(position)
    fraction = position - index
    low, high = np.float64(ordered[index]), np.float64(ordered[min(index + 1, len(ordered) - 1)])
    return high - (high - low) * (1 - fraction) if fraction >= 0.5 else low + (high - low) * fraction


@compile_unchecked
def _compute_quantiles(values, q):
    ordered = _sort_finite(values)
    if isinstance(q, (int, float)):
        return _interpolate_quantile(ordered, q)
    return np.array([_interpolate_quantile(ordered, probability) for probability in as_vector(q)])


@compile_unchecked
def get_slices(matrix, axis):
    """Return a contiguous matrix whose rows are the slices of `matrix` along `axis`."""
    if not -2 <= axis < 2:
        raise ValueError
    return matrix.T.copy() if axis % 2 == 0 else matrix.copy()


def _define_reduction(name, reduce_vector):
    """Return a function of (values, axis, parameter) that applies `reduce_vector(vector, parameter)` along `axis`."""

    def reduce_array(values, axis, parameter): ...

    @specialize_name(name)
    def reduce_all(values, axis, parameter):
        if axis is not None and axis != 0 and axis != -1:
            raise ValueError
        return reduce_vector(as_vector(values), parameter)

    @specialize_name(name)
    def reduce_flattened(values, axis, parameter):
        return reduce_vector(as_vector(values), parameter)

    @specialize_name(name)
    def reduce_slices(values, axis, parameter):
        slices = get_slices(values, axis)
        return np.array([reduce_vector(slices[index], parameter) for index in range(len(slices))])

    @overload(reduce_array)
    def implement_reduction(values, axis, parameter):
        if axis is None or isinstance(axis, types.NoneType | types.Omitted):
            return reduce_flattened
        if not isinstance(values, types.Array):
            return specialize_name(name)(
                lambda values, axis, parameter: reduce_array(as_array(values), axis, parameter)
            )
        return {1: reduce_all, 2: reduce_slices}.get(values.ndim)

    return reduce_array


def _define_function(name, reduce_vector):
    """Return a function of (a, axis=None)."""
    reduce_array = _define_reduction(name, reduce_vector)
    return compile_unchecked(specialize_name(name)(lambda a, axis=None: reduce_array(a, axis, None)))


def _wrap_numba_reduction(function):
    name = function.__name__
    return _define_function(name, compile_unchecked(specialize_name(name)(lambda values, _: function(values))))


_reduce_variance = _define_reduction("var", _compute_variance)
_reduce_quantiles = _define_reduction("quantile", _compute_quantiles)
_reduce_nan_variance = _define_reduction(
    "nanvar", compile_unchecked(lambda values, ddof: _compute_variance(values[~np.isnan(values)], ddof))
)
compute_sum = _define_function("sum", _sum_vector)
compute_mean = _define_function("mean", _compute_mean)


@compile_unchecked
def _compute_var(a, axis=None, dtype=None, out=None, ddof=0):
    if dtype is not None or out is not None:
        raise ValueError
    return _reduce_variance(a, axis, ddof)


@compile_unchecked
def compute_std(a, axis=None, dtype=None, out=None, ddof=0):
    """Return `np.std`."""
    return np.sqrt(_compute_var(a, axis, dtype, out, ddof))


@compile_unchecked
def _compute_percentile(a, q, axis=None):
    if isinstance(q, (int, float)):
        return _reduce_quantiles(a, axis, q / 100)
    return _reduce_quantiles(a, axis, as_vector(q) / 100)


@compile_unchecked
def _compute_average(a, axis=None, weights=None):
    if weights is None:
        return compute_mean(a, axis)
    values, factors = as_array(a), as_array(weights)
    if values.shape != factors.shape or np.any(np.asarray(compute_sum(factors, axis)) == 0):
        raise ValueError
    return compute_sum(values * factors, axis) / compute_sum(factors, axis)


_NUMBA_REDUCTIONS = (
    np.all, np.any, np.max, np.min, np.amax, np.amin, np.prod, np.ptp,
    np.nanmax, np.nanmean, np.nanmedian, np.nanmin, np.nansum,
)  # fmt: skip
REDUCTIONS: dict[Any, Any] = {
    **{function: _wrap_numba_reduction(function) for function in _NUMBA_REDUCTIONS},
    np.average: _compute_average,
    np.mean: compute_mean,
    np.median: _define_function("median", _compute_median),
    np.nanstd: compile_unchecked(
        specialize_name("nanstd")(lambda a, axis=None, ddof=0: np.sqrt(_reduce_nan_variance(a, axis, ddof)))
    ),
    np.nanvar: compile_unchecked(
        specialize_name("nanvar")(lambda a, axis=None, ddof=0: _reduce_nan_variance(a, axis, ddof))
    ),
    np.percentile: _compute_percentile,
    np.quantile: compile_unchecked(specialize_name("quantile")(lambda a, q, axis=None: _reduce_quantiles(a, axis, q))),
    np.std: compute_std,
    np.sum: compute_sum,
    np.var: _compute_var,
}
