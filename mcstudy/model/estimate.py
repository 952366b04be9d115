"""The return type of methods."""

from collections.abc import Callable, Mapping
from typing import Any

NUMERIC_FIELDS = ("estimate", "se", "df", "lower", "upper", "p", "rejected")


class Estimate:
    """A method's result for one estimand. Every field is optional, and is a number or in batch code an array.

    Attributes:
        estimate: The point estimate.
        se: The standard error. From it the engine derives confidence intervals at every level, p values and
            magnitude inferences.
        df: The degrees of freedom of `se`. Without them the engine uses the normal distribution.
        lower: The method's own lower confidence limit, at the `level` that it requested or declared.
        upper: The corresponding upper limit.
        limits: Instead of `lower` and `upper`, a function from a level to (lower, upper), so that expensive work is
            done once for all levels.
        p: The method's own p value: a number, an array, or a statistic from `mcstudy.tails`.
        rejected: Instead of `p`, whether the method rejects the null hypothesis, if it has a decision but no p value.
        failed: {reason: whether the replicate failed for that reason}.
        extras: Any other keyword arguments. Their means are stored in extras.parquet.
    """

    __slots__ = ("df", "estimate", "extras", "failed", "limits", "lower", "p", "rejected", "se", "upper")

    def __init__(
        self,
        estimate: Any = None,
        se: Any = None,
        df: Any = None,
        *,
        lower: Any = None,
        upper: Any = None,
        limits: Callable[[float], tuple[Any, Any]] | None = None,
        p: Any = None,
        rejected: Any = None,
        failed: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> None:
        self.estimate = estimate
        self.se = se
        self.df = df
        self.lower = lower
        self.upper = upper
        self.limits = limits
        self.p = p
        self.rejected = rejected
        self.failed = failed
        self.extras: dict[Any, Any] = extras

    def __repr__(self) -> str:
        fields = {name: getattr(self, name) for name in NUMERIC_FIELDS} | self.extras
        return f"Estimate({', '.join(f'{name}={value!r}' for name, value in fields.items() if value is not None)})"
