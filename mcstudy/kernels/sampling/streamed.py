"""Samples whose mean and variance are computed a few replicates at a time, so that the values stay in the cache."""

import functools
from typing import Any, override

from mcstudy.kernels.compilation.jit import FloatArray, Function, allocate_aligned, kernel
from mcstudy.kernels.sampling import pair_samplers  # noqa: F401 (the kernel cache must depend on its source)
from mcstudy.kernels.sampling.continuous import WordArray
from mcstudy.kernels.statistics.deferred import DeferredArray
from mcstudy.kernels.statistics.moments import compute_mean_variance

_CHUNK_VALUES = 2**14
_MIN_CHUNK_SIZE = 48  # replicates; shorter SIMD loops cost more than the cache saves
_MAX_CHUNK_VALUES = 2**20


@functools.cache
def _build_moments_kernel(sampler: Any) -> Function:
    def compute_moments(
        seeds: WordArray, n: int, parameters: tuple[Any, ...], chunk_size: int
    ) -> tuple[FloatArray, FloatArray]:
        means, variances = allocate_aligned(len(seeds)), allocate_aligned(len(seeds))
        for start in range(0, len(seeds), chunk_size):
            values = sampler(seeds[start : start + chunk_size], n, parameters)
            chunk_means, chunk_variances = compute_mean_variance(values)
            chunk_of_means, chunk_of_variances = means[start:], variances[start:]
            for r in range(len(chunk_means)):
                chunk_of_means[r], chunk_of_variances[r] = chunk_means[r], chunk_variances[r]
        return means, variances

    compute_moments.__name__ = f"compute_moments_of_{sampler.__name__}"  # the kernel cache uses this name
    compute_moments.__qualname__ = compute_moments.__name__
    return kernel(compute_moments)


class StreamedArray(DeferredArray):
    """The values `sampler(seeds, n, parameters)`, for one of the kernels in `pair_samplers`."""

    def __init__(self, sampler: Function, seeds: WordArray, n: int, parameters: tuple[Any, ...]) -> None:
        self.shape = (n, len(seeds))
        self._sampler = sampler
        self._arguments = seeds, n, parameters

    @override
    def _compute_observations(self) -> FloatArray:
        values: FloatArray = self._sampler(*self._arguments)
        return values

    @override
    def count_stored_values(self) -> int:
        # Streamed values take time but no memory, so a fraction of them counts towards the size of a block.
        return len(self) if "observations" in self.__dict__ else 2 + len(self) // 64

    @override
    def compute_moments(self) -> tuple[FloatArray, FloatArray]:
        n = len(self)
        chunk_size = max(_CHUNK_VALUES // n // 16 * 16, min(_MIN_CHUNK_SIZE, _MAX_CHUNK_VALUES // n), 1)
        moments: tuple[FloatArray, FloatArray] = _build_moments_kernel(self._sampler)(*self._arguments, chunk_size)
        return moments
