"""The empirical distribution of pilot data, which a study names as "pilot.csv:revenue"."""

import functools
import hashlib
import math
from typing import Any, override

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.sampling.streams import ArrayShape, BatchGenerator, InversionTable
from mcstudy.model.distributions import Discrete
from mcstudy.model.scales import convert_log_to_percent


class EmpiricalDistribution(Discrete):
    """Resampling with replacement from the distinct ascending `values`, which occur `counts` times.

    Attributes:
        note: A message about the rows of the file that were omitted, or "".
    """

    _IDENTITY_PREFIX = "Pilot"  # Part of the stream key: changing it changes every sample.

    def __init__(self, text: str, values: FloatArray, counts: IntArray, note: str = "") -> None:
        super().__init__(InversionTable(values, counts))
        self.text = text
        self.note = note
        self._counts = counts
        self._hash = hashlib.sha256(values.tobytes() + counts.tobytes()).hexdigest()[:32]

    @property
    @override
    def identity(self) -> str:
        return f"{self._IDENTITY_PREFIX} {self._hash}"

    @property
    def mean_and_sd(self) -> tuple[float, float]:
        """The mean and SD, in the cell's units, with which a design reproduces the values unchanged."""
        return self.mean, self.sd

    @functools.cached_property
    def in_percent_units(self) -> EmpiricalDistribution:
        """The distribution of the latent values, 100·ln of the data, for a cell in percent units."""
        values = self.table.values
        if values[0] < 0:
            raise InputError(f"{self} has negative values, such as {values[0]:g}, so it cannot be in percent units.")
        if np.count_nonzero(values) < 2:
            raise InputError(f"In percent units {self} needs at least two different values above 0.")
        return _LogEmpiricalDistribution(self.text, values, self._counts)


class _LogEmpiricalDistribution(EmpiricalDistribution):
    """100·ln of the values, standardized over the positive ones. A 0 is drawn as -inf, so any factor leaves it 0."""

    _IDENTITY_PREFIX = "_LogPilot"

    def __init__(self, text: str, values: FloatArray, counts: IntArray) -> None:
        is_positive = values > 0
        super().__init__(text, 100 * np.log(values[is_positive]), counts[is_positive])
        self.zero_probability = float(counts[~is_positive].sum() / counts.sum())
        log_zeros = np.full(len(values) - len(self.points), -np.inf)
        self._table_with_zeros = InversionTable(np.append(log_zeros, self.points), counts)
        self._hash += f" {self.zero_probability}"

    @property
    @override
    def mean_and_sd(self) -> tuple[float, float]:
        return convert_log_to_percent("location", self.mean), convert_log_to_percent("spread", self.sd)

    @override
    def draw(self, rng: BatchGenerator, mean: float | Array, sd: float | Array, size: ArrayShape) -> Array:
        return rng.from_table(self._table_with_zeros, size, mean, sd)

    @override
    def compute_log_mgf(self, t: Any) -> Any:
        log_mgf = super().compute_log_mgf(t)
        if not self.zero_probability:
            return log_mgf
        return np.where(t > 0, log_mgf + math.log1p(-self.zero_probability), np.where(t == 0, 0.0, np.nan))
