"""The draws of a `deferred` design, which are sufficient statistics where its terms are normal."""

import math
from collections.abc import Sequence
from typing import Any, override

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, Function, IntArray
from mcstudy.kernels.sampling.continuous import WordArray
from mcstudy.kernels.sampling.normal_basis import NormalBasis, draw_rows
from mcstudy.kernels.sampling.partial_basis import PartialBasis
from mcstudy.kernels.sampling.streamed import StreamedArray
from mcstudy.kernels.sampling.streams import ArrayShape, BatchGenerator, ScalarOrArray, is_scalar
from mcstudy.kernels.statistics.deferred import ReducedArray, StackedArray
from mcstudy.kernels.statistics.weighted import PrefixMask
from mcstudy.model.distributions import NORMAL, Distribution


class _DerivedGenerator(BatchGenerator):
    """A generator that continues the streams of `parent`."""

    def __init__(self, parent: BatchGenerator) -> None:
        self.replicates = parent.replicates
        self._parent = parent

    @override
    def seeds(self) -> WordArray:
        return self._parent.seeds()


class _StreamingGenerator(_DerivedGenerator):
    """A generator whose one-pass samplers return a `StreamedArray` of the values that `parent` would draw."""

    @override
    def run_sampler(self, sampler: Function, parameters: tuple[Any, ...], size: ArrayShape) -> FloatArray:
        n, _ = self._resolve_shape(size)
        values: Any = StreamedArray(sampler, self.seeds(), n, parameters)
        return values

    @override
    def random(self, size: ArrayShape = None) -> FloatArray:
        return self._parent.random(size)  # discrete samplers overwrite these values


class _StatisticsGenerator(_DerivedGenerator):
    """A generator whose `normal` returns a `ReducedArray`, for up to `term_count` columns of the same subjects."""

    def __init__(self, parent: BatchGenerator, sizes: IntArray, term_count: int, mask: PrefixMask | None) -> None:
        super().__init__(parent)
        self._sizes = sizes
        self._dimension = term_count
        self._drawn_count = 0
        self._mask = mask
        self._basis: NormalBasis | PartialBasis | None = None

    def _create_basis(self, seeds: WordArray) -> NormalBasis | PartialBasis:
        if self._mask is None:
            return NormalBasis(seeds, self._sizes, self._dimension)
        return PartialBasis(seeds, self._mask, self._dimension)

    def _draw_rows(self, seeds: WordArray, first_term: int, term_count: int, mean: float, sd: float) -> FloatArray:
        if isinstance(self._basis, PartialBasis):
            return self._basis.draw_rows(seeds, first_term, term_count, mean, sd)
        return draw_rows(seeds, self._sizes, self._dimension, first_term, term_count, mean, sd)

    @override
    def normal(self, loc: ScalarOrArray = 0.0, scale: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        shape = self._resolve_shape(size)
        seeds = self.seeds()
        basis = self._basis = self._basis or self._create_basis(seeds)
        first_term, term_count = self._drawn_count, math.prod(shape[1:-1])
        self._drawn_count += term_count
        if shape[0] != basis.observation_count or self._drawn_count > self._dimension:
            raise ValueError(
                f"draws must have {basis.observation_count} observations and at most {self._dimension} terms in all, "
                f"got size={size} after {first_term} terms"
            )
        row_shape = (len(self._sizes) * (self._dimension + 1), *shape[1:])
        if not (is_scalar(loc) and is_scalar(scale)):
            rows = self._draw_rows(seeds, first_term, term_count, 0.0, 1.0).reshape(row_shape)
            rows *= scale
            rows += loc
        elif scale == 0:
            rows = np.full(row_shape, float(loc))
        else:
            rows = self._draw_rows(seeds, first_term, term_count, float(loc), float(scale))
        values: Any = ReducedArray(rows.reshape(row_shape), basis)
        return values


def select_generator(
    rng: BatchGenerator,
    sizes: int | IntArray,
    term_count: int,
    *distributions: Distribution,
    size_margin: int = 10,
    mask: PrefixMask | None = None,
) -> BatchGenerator:
    """Return the generator for one group of subjects: one that draws sufficient statistics if that pays, or `rng`.

    The choice depends only on the cell, never on the methods. Changing the rule changes the samples.

    Args:
        rng: The design's generator.
        sizes: The number of subjects, or the sizes of consecutive clusters that each need their own statistics.
        term_count: The number of values that the design draws for each subject, and combines linearly.
        *distributions: The distributions of those values.
        size_margin: The subjects beyond twice `term_count` from which statistics are faster. The default allows for
            methods that read the observations.
        mask: The subjects who are observed, if `sizes` is one number. The design must return its arrays with this mask.
    """
    if not rng.allows_deferred or any(distribution != NORMAL for distribution in distributions):
        return rng
    strata = np.array(sizes, np.int64, ndmin=1)
    is_profitable = (
        strata.min() >= 2 * term_count + min(size_margin, 4) and strata.sum() >= 2 * term_count + size_margin
    )
    return _StatisticsGenerator(rng, strata, term_count, mask) if is_profitable else rng


def draw_group(
    rng: BatchGenerator, distribution: Distribution, mean: Any, sd: Any, n: int, size_margin: int = 14
) -> Array:
    """Draw one value for each of `n` subjects, for methods that mostly need only their mean and variance.

    `size_margin` is that of `select_generator`. Its default allows for a rank test, which is cheap in small groups.
    """
    if rng.needs_only_moments and distribution != NORMAL:
        return distribution.draw(_StreamingGenerator(rng), mean, sd, n)
    return distribution.draw(select_generator(rng, n, 1, distribution, size_margin=size_margin), mean, sd, n)


def stack_groups(rng: BatchGenerator, groups: Sequence[Array]) -> Array:
    """Concatenate the arrays of consecutive `groups` of subjects. If `rng` allows it, the copy is deferred."""
    stacked: Any = StackedArray(groups) if rng.allows_deferred else np.concatenate(groups)
    return stacked
