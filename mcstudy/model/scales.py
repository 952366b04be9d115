"""Analysis scales and units: the transformation of the outcome, and the conversion of each kind of quantity.

A design draws latent values from a linear model. In raw units they are the outcome, and in percent units they are
100·ln of the outcome.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.ranking.ranks import midranks
from mcstudy.kernels.special.elementary import exp, log

SCALES = ("raw", "log", "root", "rank")
STATED_KINDS = ("location", "effect", "spread", "unitless")  # the kinds that can be expressed in percent units

_EXPONENTIAL_RATES = {"raw": 0.01, "root": 0.005}
# These texts are stored in the failures table.
_DOMAIN_FAILURES = {
    "log": "a value is not positive, so it has no log",
    "root": "a value is negative, so it has no root",
}


def convert_percent_to_log(kind: str, value: Any) -> Any:
    """Convert a geometric mean (`kind` "location") or a percent to 100·ln of its factor, elementwise."""
    if isinstance(value, tuple):
        return tuple(convert_percent_to_log(kind, element) for element in value)
    logs = 100 * (np.log(value) if kind == "location" else np.log1p(value / 100))
    return logs if isinstance(value, np.ndarray) else float(logs)


def convert_log_to_percent(kind: str, value: Any) -> Any:
    """Invert `convert_percent_to_log` for a number or an array. A `value` of `kind` "unitless" is unchanged."""
    if kind == "unitless":
        return value
    if isinstance(value, np.ndarray):
        return exp(value, 0.01) if kind == "location" else exp(value, 0.01, 100.0, -100.0)
    return float(np.exp(value / 100) if kind == "location" else 100 * np.expm1(value / 100))


class Scale(NamedTuple):
    """The transformation from a design's latent values to the values that a method receives.

    Attributes:
        name: One of `SCALES`. Other modules test the properties below instead of the name.
        percent: Whether the cell is in percent units.
        rounding: The multiple to which the raw outcome is rounded, or 0 for no rounding.
    """

    name: str
    percent: bool = False
    rounding: float = 0.0

    @property
    def is_linear(self) -> bool:
        """Whether methods receive the latent values unchanged."""
        return self.name == ("log" if self.percent else "raw") and not self.rounding

    @property
    def is_logarithmic(self) -> bool:
        """Whether methods receive 100·ln of the outcome."""
        return self.name == "log"

    @property
    def is_pooled(self) -> bool:
        """Whether a transformed value depends on all outcome arrays of its replicate, as a rank does."""
        return self.name == "rank"

    @property
    def has_true_values(self) -> bool:
        """Whether estimands have true values. If not, only tests of their natural nulls are scored."""
        return not self.is_pooled

    @property
    def has_design_units(self) -> bool:
        """Whether the transformed outcome has the same units as the design's parameters."""
        return self.name == "raw" and not self.percent

    @property
    def has_stated_rows(self) -> bool:
        """Whether estimates are also converted to percent units and scored against the stated parameter."""
        return self.percent and self.name in ("raw", "log")

    @property
    def requires_positive(self) -> bool:
        """Whether the transformation is undefined below 0 (and for the log, at 0)."""
        return self.name in _DOMAIN_FAILURES

    @property
    def domain_failure(self) -> str:
        """The failure reason of a replicate that cannot be transformed, where `requires_positive` is true."""
        return _DOMAIN_FAILURES[self.name]

    @property
    def rate(self) -> float | None:
        """The constant k if methods receive exp(k × latent value), otherwise None."""
        return _EXPONENTIAL_RATES.get(self.name) if self.percent and not self.rounding else None

    @property
    def moment_order_factor(self) -> float:
        """The k for which a moment of order m exists on this scale if the raw outcome has one of order k·m."""
        return {"log": 0.0, "root": 0.5}.get(self.name, 1.0)

    @property
    def latent(self) -> Scale:
        """The scale, in the same units, on which methods would receive the latent values."""
        return Scale("log" if self.percent else "raw", self.percent)

    def transform(self, values: Array) -> Array:
        """Transform latent `values` elementwise. For a pooled scale, return values with the same order and ties."""
        if self.is_linear or (self.is_pooled and not self.rounding):
            return values
        if self.rate:
            return exp(values, self.rate)
        raw = exp(values, 0.01) if self.percent else values
        if self.rounding:
            raw = np.rint(raw / self.rounding) * self.rounding
        if self.is_logarithmic:
            return log(raw, 100.0)
        return np.sqrt(raw) if self.name == "root" else raw

    def transform_outcomes(self, outcomes: list[Array]) -> list[Array]:
        """Transform all `outcomes` of a sample, each shaped (..., replicate). Ranks are pooled within a replicate."""
        transformed = [self.transform(values) for values in outcomes]
        if not self.is_pooled:
            return transformed
        ranks = midranks(np.concatenate([values.reshape(-1, values.shape[-1]) for values in transformed]))
        stops = np.cumsum([math.prod(values.shape[:-1]) for values in transformed])
        parts = np.split(ranks, stops[:-1])
        return [part.reshape(values.shape) for part, values in zip(parts, transformed, strict=True)]

    def from_design_units(self, kind: str | None, value: float, reference: Any) -> Any:
        """Convert a null value or a smallest effect from the design's units to this scale.

        Args:
            kind: The kind of the estimand.
            value: The value in the design's units.
            reference: The mean of the reference outcome: on this scale in percent units, otherwise on the raw scale.
                If it is an array shaped (replicate,), so is a result that depends on it.
        """
        if kind in (None, "unitless") or (value == 0 and kind != "location"):
            return value
        if kind == "variance":
            sd = self.from_design_units("spread", math.sqrt(abs(value)), reference)
            return math.copysign(1.0, value) * sd**2
        if not self.has_true_values:
            return math.nan
        if self.name == "raw":
            return value / 100 * reference if self.percent and kind != "location" else value
        if kind == "location":
            return float(100 * np.log(value) if self.is_logarithmic else np.sqrt(value))
        if not self.percent:
            start, end = self._replace(rounding=0.0).transform(np.array([reference, reference + value]))
            return end - start
        # A factor on the outcome shifts its log, and multiplies its square root by the factor's square root.
        if self.is_logarithmic:
            return float(100 * np.log1p(value / 100))
        return reference * float(np.sqrt(1 + value / 100) - 1)

    def convert_to_stated_units(self, kind: str, values: Array, reference: Callable[[], Array] | None) -> Array:
        """Convert estimates or confidence limits, shaped (replicate,), to percent units.

        `reference()` returns each replicate's mean of the reference outcome. It may be None on the log scale.
        """
        if self.is_logarithmic:
            return convert_log_to_percent(kind, values)
        if kind in ("location", "unitless"):
            return values
        assert reference is not None
        return values * (100 / reference())

    def convert_se_to_stated_units(
        self, kind: str, se: Array, stated: Array, reference: Callable[[], Array] | None
    ) -> Array:
        """Convert `se` to percent units by the delta method, at the already converted estimates `stated`."""
        if self.is_logarithmic and kind != "unitless":
            return se * (0.01 * stated if kind == "location" else 1 + 0.01 * stated)
        return self.convert_to_stated_units(kind, se, reference)
