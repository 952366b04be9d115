"""A cache of the true values that have no closed form and are therefore expensive to compute."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mcstudy.hashing import compute_digest
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.model.scales import Scale
from mcstudy.scoring.target import Truth
from mcstudy.study.specification import SimulationSpec

_MAX_ENTRY_COUNT = 2**14


class TruthFunction(NamedTuple):
    """A true value that is conditional on the sample.

    Attributes:
        function: Takes arrays of the latent sample by name.
        mcse: The Monte Carlo standard error of the intercept.
        coefficients: The intercept and the slope of the `ConditionalTruth`, if they were simulated.
    """

    function: Callable[..., FloatArray]
    mcse: float = 0.0
    coefficients: tuple[float, ...] = ()


class TruthKey(NamedTuple):
    """Identifies a simulated true value. `population` is a digest of everything else on which it depends."""

    population: str
    scale: Scale
    estimand: str

    @property
    def stored_name(self) -> str:
        """The name under which the true value is stored."""
        return compute_digest(self.population, tuple(self.scale), self.estimand)


type SimulatedTruths = Mapping[TruthKey, Truth | TruthFunction]


def encode_truths(truths: SimulatedTruths) -> dict[str, bytes]:
    """Return, by stored name, the floats (mcse, value) or for a conditional true value (mcse, intercept, slope)."""
    return {
        key.stored_name: np.array(
            [truth.mcse, *(truth.coefficients if isinstance(truth, TruthFunction) else [truth.value])], "<f8"
        ).tobytes()
        for key, truth in truths.items()
    }


class TruthCache:
    """A bounded mapping of simulated true values that evicts its oldest entries."""

    def __init__(self) -> None:
        self._entries: dict[TruthKey, Truth | TruthFunction] = {}

    def get(self, key: TruthKey) -> Truth | TruthFunction | None:
        """Return the true value of `key`, or None if it is not cached."""
        return self._entries.get(key)

    def update(self, truths: SimulatedTruths) -> None:
        """Add `truths`, which another process may have computed."""
        self._entries.update(truths)
        while len(self._entries) > _MAX_ENTRY_COUNT:
            del self._entries[next(iter(self._entries))]


_PROCESS_CACHE = TruthCache()


def select_truth_cache(spec: SimulationSpec) -> TruthCache:
    """Return the process-wide cache, or a new one if the truths use the user's code, which may change between runs."""
    return _PROCESS_CACHE if spec.has_pure_truths else TruthCache()
