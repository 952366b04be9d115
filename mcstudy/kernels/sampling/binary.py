"""Independent 0/1 observations as a count of events first, and an arrangement of those events on demand."""

from typing import Any, override

from mcstudy.kernels.compilation.jit import FloatArray, IntArray, kernel
from mcstudy.kernels.sampling.continuous import WordArray
from mcstudy.kernels.sampling.pair_samplers import draw_uniform
from mcstudy.kernels.sampling.streams import BatchGenerator, ScalarOrArray, check_size
from mcstudy.kernels.statistics.deferred import DeferredArray, materialize


@kernel
def _arrange_events(uniforms: FloatArray, remaining_counts: FloatArray) -> FloatArray:
    """Replace (observation, replicate) `uniforms` by 0s and 1s, with `remaining_counts` 1s in a uniform order."""
    n, replicate_count = uniforms.shape
    for i in range(n):
        row = uniforms[i]
        for r in range(replicate_count):
            is_event = 1.0 if row[r] * (n - i) < remaining_counts[r] else 0.0
            row[r] = is_event
            remaining_counts[r] -= is_event
    return uniforms


class BinaryArray(DeferredArray):
    """`n` observations of 0 or 1 in each replicate, of which `event_counts` are 1, in an order drawn from `seeds`."""

    def __init__(self, n: int, event_counts: FloatArray, seeds: WordArray) -> None:
        self.shape = (n, len(event_counts))
        self.event_counts = event_counts
        self._seeds = seeds

    @override
    def _compute_observations(self) -> FloatArray:
        return _arrange_events(draw_uniform(self._seeds, len(self), (0.0, 1.0)), self.event_counts.copy())

    @override
    def count_stored_values(self) -> int:
        return len(self) if "observations" in self.__dict__ else 2

    def take(self, indices: IntArray, axis: int | None = None) -> Any:
        """Select as NumPy does."""
        if axis == -1:
            return BinaryArray(len(self), self.event_counts[indices], self._seeds[indices])
        return self.observations.take(indices, axis)


def draw_binary(rng: BatchGenerator, p: ScalarOrArray, n: int) -> FloatArray:
    """Draw (`n`, replicate) independent events of probability `p`; if `rng` allows it, only their count."""
    check_size(n)
    values: Any = BinaryArray(n, rng.binomial(n, p), rng.seeds())
    result: FloatArray = values if rng.allows_deferred else materialize(values)
    return result
