"""Evaluate a batch statistic on samples, their bootstrap resamples and their jackknife samples, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.resampling import resample, resampled_means
from mcstudy.kernels.statistics.moments import mean
from mcstudy.model.estimate import Estimate

type Statistic = Callable[..., Array | Estimate]

_MAX_CHUNK_VALUES = 2**18


def split_into_chunks(item_count: int, values_per_item: int) -> list[slice]:
    """Split `range(item_count)` into consecutive slices whose values fit in the CPU cache."""
    chunk_size = max(_MAX_CHUNK_VALUES // max(values_per_item, 1), 1)
    return [slice(start, min(start + chunk_size, item_count)) for start in range(0, item_count, chunk_size)]


class Resampler:
    """Evaluate `statistic` on resamples of independent groups.

    Args:
        statistic: Takes the arrays of all groups in order, and returns one value for each index of their last axis.
        groups: For each group, its arrays, shaped (observation, ..., replicate). They are resampled jointly, by case.
        seeds: For each group, its resampling seeds, shaped (replicate,).
        of_means: Whether `statistic` takes each array's mean over the observations instead of the array.
    """

    def __init__(
        self, statistic: Statistic, groups: Sequence[Sequence[FloatArray]], seeds: Sequence[Array], of_means: bool
    ) -> None:
        self._statistic = statistic
        self._groups = groups
        self._seeds = seeds
        self._of_means = of_means
        self.replicate_count = len(seeds[0])
        first_axis = 1 if of_means else 0
        self.values_per_resample = sum(math.prod(array.shape[first_axis:-1]) for group in groups for array in group)

    def select_replicates(self, replicates: slice) -> Resampler:
        """Return a resampler for a slice of the replicates. Their resamples are unchanged."""
        groups = [[array[..., replicates] for array in group] for group in self._groups]
        return Resampler(self._statistic, groups, [seeds[replicates] for seeds in self._seeds], self._of_means)

    def _prepare_argument(self, array: FloatArray) -> FloatArray:
        return mean(array) if self._of_means else array

    def _call_statistic(self, arrays: Sequence[FloatArray]) -> Estimate:
        with np.errstate(all="ignore"):
            returned = self._statistic(*arrays)
        fit = returned if isinstance(returned, Estimate) else Estimate(returned)
        expected_shape = arrays[0].shape[-1:]
        if np.shape(fit.estimate) != expected_shape:
            # No shapes in this message: they vary with the block, and failures are grouped by their message.
            raise InputError(
                "bootstrap: statistic must return an array, or an Estimate, with one value for each column. "
                "Its arguments are shaped (observation, column), so reduce them with axis=0."
            )
        return fit

    def evaluate_original(self) -> Estimate:
        """Evaluate the statistic on the original sample of each replicate."""
        return self._call_statistic([self._prepare_argument(array) for group in self._groups for array in group])

    def _evaluate_in_chunks(
        self,
        sample_count: int,
        build_arrays: Callable[[slice], list[FloatArray]],
        extract_value: Callable[[Estimate], FloatArray],
    ) -> FloatArray:
        """Evaluate the statistic on `sample_count` derived samples of each replicate.

        Args:
            sample_count: The number of derived samples, such as resamples, for each replicate.
            build_arrays: Returns the statistic's arguments for a slice of them, shaped (..., replicate, sample).
            extract_value: Returns the value to keep from the statistic's result.

        Returns:
            The values, shaped (replicate, sample), with NaN where the statistic failed.
        """
        values = np.empty((self.replicate_count, sample_count))
        shape = (self.replicate_count, -1)
        for chunk in split_into_chunks(sample_count, self.values_per_resample * self.replicate_count):
            fit = self._call_statistic([array.reshape(*array.shape[:-2], -1) for array in build_arrays(chunk)])
            values[:, chunk] = np.reshape(extract_value(fit), shape)
            for failure_mask in (fit.failed or {}).values():
                values[:, chunk][np.broadcast_to(failure_mask, np.shape(fit.estimate)).reshape(shape)] = np.nan
        return values

    def evaluate_resamples(self, resample_count: int, extract_value: Callable[[Estimate], FloatArray]) -> FloatArray:
        """Return `extract_value` of the statistic's result for each resample, shaped (replicate, resample)."""
        draw_resamples = resampled_means if self._of_means else resample

        def build_arrays(chunk: slice) -> list[FloatArray]:
            return [
                draw_resamples(array, seeds, chunk.stop - chunk.start, chunk.start)
                for group, seeds in zip(self._groups, self._seeds, strict=True)
                for array in group
            ]

        return self._evaluate_in_chunks(resample_count, build_arrays, extract_value)

    def _build_jackknife_samples(self, array: FloatArray, cases: slice) -> FloatArray:
        """Return the statistic's argument with each of `cases` omitted in turn, on a new last axis."""
        n = len(array)
        if self._of_means:
            full_mean = mean(array)
            return np.moveaxis(full_mean + (full_mean - array[cases]) / (n - 1), 0, -1)
        indices = np.arange(n - 1)[:, None]
        return np.moveaxis(array[indices + (indices >= np.arange(cases.start, cases.stop))], 1, -1)

    def _evaluate_jackknife(self, group_index: int) -> FloatArray:
        """Return the estimate with each case of one group omitted in turn, shaped (replicate, case)."""

        def build_arrays(cases: slice) -> list[FloatArray]:
            return [
                self._build_jackknife_samples(array, cases)
                if index == group_index
                else self._prepare_argument(array)[..., None].repeat(cases.stop - cases.start, -1)
                for index, group in enumerate(self._groups)
                for array in group
            ]

        return self._evaluate_in_chunks(len(self._groups[group_index][0]), build_arrays, lambda fit: fit.estimate)

    def iterate_jackknives(self) -> Iterator[FloatArray]:
        """Yield the jackknife estimates of each group that has more than one case, shaped (replicate, case)."""
        return (self._evaluate_jackknife(index) for index, group in enumerate(self._groups) if len(group[0]) > 1)


def compute_acceleration(jackknives: Iterable[FloatArray], replicate_count: int) -> FloatArray:
    """Return each replicate's BCa acceleration: the skewness of the jackknife influence values / 6 (Efron 1987).

    `jackknives` has, for each group, the estimates with each case omitted in turn, shaped (replicate, case).
    """
    sum_of_squares = np.zeros(replicate_count)
    sum_of_cubes = np.zeros(replicate_count)
    for estimates in jackknives:
        n = estimates.shape[1]
        deviations = estimates - estimates[:, :1]
        influence = (deviations.mean(axis=1, keepdims=True) - deviations) * ((n - 1) / n)
        sum_of_squares += np.einsum("ri,ri->r", influence, influence)
        sum_of_cubes += np.einsum("ri,ri,ri->r", influence, influence, influence)
    return np.divide(sum_of_cubes, 6 * sum_of_squares**1.5, out=np.zeros(replicate_count), where=sum_of_squares != 0)
