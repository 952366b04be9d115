"""Arrays whose observations are computed only if something reads them.

Only designs and methods that are declared `deferred` see these classes, and an operation that a class does not
implement is applied to its observations. All are immutable: an in-place operator returns a new array.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, override

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray


class DeferredArray(NDArrayOperatorsMixin):
    """An (observation, ..., replicate) array that is computed on first use."""

    shape: tuple[int, ...]

    def _compute_observations(self) -> FloatArray:
        raise NotImplementedError

    def count_stored_values(self) -> int:
        """Return the number of values in memory for each replicate."""
        raise NotImplementedError

    def compute_moments(self) -> tuple[FloatArray, FloatArray] | None:
        """Return the result of `mean_variance` if this class computes it without storing observations, else None."""
        return None

    @functools.cached_property
    def observations(self) -> FloatArray:
        """The values, as a read-only NumPy array."""
        values = self._compute_observations()
        values.setflags(write=False)
        return values

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.observations, dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        return self.observations[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "observations":
            raise AttributeError(name)
        return getattr(self.observations, name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(isinstance(output, DeferredArray) for output in keywords.get("out", ())):
            del keywords["out"]
        if method == "__call__" and not keywords and _is_affine(ufunc, inputs):
            return map_rows(ufunc, *inputs)
        return getattr(ufunc, method)(*map(materialize, inputs), **keywords)


def materialize(values: Any) -> Any:
    """Return the observations of a `DeferredArray`, and any other `values` unchanged."""
    return values.observations if isinstance(values, DeferredArray) else values


def count_stored_values(values: Any) -> int:
    """Return the number of values in memory for each replicate of the (..., replicate) array `values`."""
    return values.count_stored_values() if isinstance(values, DeferredArray) else math.prod(values.shape[:-1])


class Basis(Protocol):
    """For each replicate and stratum, p orthonormal vectors of observations that are orthogonal to a constant.

    Attributes:
        sizes: The number of consecutive observations in each stratum.
        observation_count: Their sum.
        is_expanded: Whether `expand` has been called.
    """

    sizes: IntArray
    observation_count: int
    is_expanded: bool

    def expand(self, rows: FloatArray) -> FloatArray:
        """Compute the observations that the `rows` of a `ReducedArray` represent."""


class ReducedArray(DeferredArray):
    """Variables in the span of a constant and a `basis`, stored as p + 1 `rows` for each stratum.

    A stratum's first row is its mean, and row j is the mean plus the coordinate on basis vector j. An affine function
    of each observation therefore applies to each row unchanged, and the centred cross-products of the observations
    are the cross-products of the rows about the first.
    """

    def __init__(self, rows: FloatArray, basis: Basis) -> None:
        self.rows = rows
        self.basis = basis
        self.shape = (basis.observation_count, *rows.shape[1:])

    @override
    def _compute_observations(self) -> FloatArray:
        return self.basis.expand(self.rows)

    @override
    def count_stored_values(self) -> int:
        return math.prod((self.shape if self.basis.is_expanded else self.rows.shape)[:-1])

    @override
    def __getitem__(self, key: Any) -> Any:
        if type(key) is tuple and len(key) == 2 and isinstance(key[0], slice) and key[0] == slice(None):
            selects_columns = self.ndim > 2 and isinstance(key[1], int | slice | list)
            if key[1] is None or selects_columns:
                return ReducedArray(self.rows[key], self.basis)
        return self.observations[key]

    def sum(self, axis: int | None = None, **keywords: Any) -> Any:
        """Sum as NumPy does."""
        return self._reduce(np.sum, axis, keywords)

    def mean(self, axis: int | None = None, **keywords: Any) -> Any:
        """Average as NumPy does."""
        return self._reduce(np.mean, axis, keywords)

    def _reduce(self, reduction: Callable[..., Any], axis: int | None, keywords: dict[str, Any]) -> Any:
        if axis == 1 and self.ndim > 2:
            return ReducedArray(reduction(self.rows, axis, **keywords), self.basis)
        return reduction(self.observations, axis, **keywords)


def find_shared_basis(*arrays: Any) -> Basis | None:
    """Return the basis of `arrays` if each is a `ReducedArray` with the same one, and otherwise None."""
    first = arrays[0]
    if all(type(array) is ReducedArray and array.basis is first.basis for array in arrays):
        basis: Basis = first.basis
        return basis
    return None


def _is_affine(ufunc: np.ufunc, inputs: Sequence[Any]) -> bool:
    """Return whether `ufunc(*inputs)` is the same affine function of each observation."""
    variables = [value for value in inputs if isinstance(value, DeferredArray)]
    if not (variables and find_shared_basis(*variables)):
        return False
    ndim = variables[0].ndim
    constants = [value for value in inputs if not isinstance(value, DeferredArray)]
    if any(value.ndim != ndim for value in variables) or any(np.ndim(value) >= ndim for value in constants):
        return False
    if ufunc is np.multiply or ufunc is np.divide:
        return len(variables) == 1 and (ufunc is np.multiply or variables[0] is inputs[0])
    return ufunc in (np.add, np.subtract, np.negative)


def map_rows(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, which must apply one affine map to each observation, without computing them.

    The deferred `arguments` are its variables. The others must not vary between observations.
    """
    variables = [value for value in arguments if isinstance(value, DeferredArray)]
    basis = find_shared_basis(*variables) if variables else None
    if basis is None:
        return function(*map(materialize, arguments))
    rows = function(*(value.rows if type(value) is ReducedArray else value for value in arguments))
    return ReducedArray(rows, basis)


class StackedArray(DeferredArray):
    """The concatenation of `groups` along the first axis. A slice that spans one group is that group's array."""

    def __init__(self, groups: Sequence[Any]) -> None:
        stops = list(itertools.accumulate(map(len, groups)))
        self._groups = {(stop - len(group), stop): group for stop, group in zip(stops, groups, strict=True)}
        self.shape = (stops[-1], *groups[0].shape[1:])

    @override
    def _compute_observations(self) -> FloatArray:
        return np.concatenate([materialize(group) for group in self._groups.values()])

    @override
    def count_stored_values(self) -> int:
        return sum(map(count_stored_values, self._groups.values()))

    @override
    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice and key.step is None and (key.start, key.stop) in self._groups:
            return self._groups[key.start, key.stop]
        return self.observations[key]
