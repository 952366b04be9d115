"""Recover a confidence interval and a magnitude-based inference from a published estimate and its p value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
from scipy import special

from mcstudy.errors import InputError
from mcstudy.estimators import magnitudes
from mcstudy.kernels.special.critical_values import T_DISTRIBUTION, t_critical
from mcstudy.model.parameters import OneOf, ParameterSpec, parse_level

# A published r and p are rounded, so the t statistics that they imply may differ by this much, or by this factor.
_MAX_T_DIFFERENCE = 0.5
_MAX_T_RATIO = 1.5


class EffectScale(NamedTuple):
    """The transformation under which a kind of estimate is approximately normal, with a null value of 0."""

    transform: Callable[[float], float] = float
    back_transform: Callable[[float], float] = float
    domain: ParameterSpec = ParameterSpec()
    magnitude_scale: str | None = None  # a key of `magnitudes.SIZE_THRESHOLDS`


EFFECT_SCALES = {
    "difference": EffectScale(),
    "standardized": EffectScale(magnitude_scale="d"),
    "percent": EffectScale(
        transform=lambda percent: 100 * math.log1p(percent / 100),
        back_transform=lambda log_value: 100 * np.expm1(log_value / 100),
        domain=ParameterSpec(above=-100),
    ),
    "ratio": EffectScale(transform=math.log, back_transform=np.exp, domain=ParameterSpec(above=0)),
    "r": EffectScale(
        transform=math.atanh, back_transform=math.tanh, domain=ParameterSpec(above=-1, below=1), magnitude_scale="r"
    ),
}


class PValueInterval(NamedTuple):
    """The result of `from_p`. `se` is on the analysis scale: ln for a ratio, 100·ln for a percent, atanh for r."""

    estimate: float
    lower: float
    upper: float
    level: float
    se: float
    widest: bool  # p was an upper bound, so the exact interval lies within this one
    magnitude: str | None
    inference: magnitudes.Inference | None

    def _format_interval(self) -> str:
        width = self.upper - self.lower
        digits = 4
        if 0 < width < abs(self.estimate):  # add enough digits to distinguish the two limits
            digits += min(11, int(math.log10(abs(self.estimate) / width)))
        interval = f"{self.lower:.{digits}g} to {self.upper:.{digits}g}"
        return f"no wider than {interval}" if self.widest else interval

    def __str__(self) -> str:
        rows = {
            "estimate": f"{self.estimate:.15g}",
            f"{100 * self.level:.10g}% limits": self._format_interval(),
            "magnitude": self.magnitude,
        }
        if inference := self.inference:
            rows["chances"] = (
                f"{inference.beneficial:.1%} beneficial, {inference.trivial:.1%} trivial, "
                f"{inference.harmful:.1%} harmful"
            )
            rows["non-clinical"] = inference.non_clinical
            rows["clinical"] = inference.clinical
            rows["odds-ratio rule"] = inference.odds_ratio
        return "\n".join(f"{name:<15}  {text}" for name, text in rows.items() if text)


def _parse_p_value(p: float | str) -> tuple[float, bool]:
    """Return the numeric value of `p`, and whether it is an upper bound such as "<0.05"."""
    is_upper_bound = isinstance(p, str) and p.strip().startswith(("<", "≤"))
    if isinstance(p, str):
        try:
            p = float(p.strip().lstrip("<≤="))
        except ValueError:
            raise InputError(f'p must be a number, or an upper bound such as "<0.05", not {p!r}.') from None
    if ParameterSpec().validate_value("p", p) == 0:
        raise InputError('p = 0 does not determine an interval. If p was rounded to 0.000, pass "<0.0005".')
    return ParameterSpec(above=0, below=1).validate_value("p", p), is_upper_bound


def _compute_standard_error(effect: float, p_value: float, df: float) -> float:
    """Return the SE at which the two-sided t test of `effect` against 0 has `p_value`."""
    statistic = T_DISTRIBUTION.isf(p_value / 2, df)
    se = abs(effect) / statistic if statistic > 0 else math.inf
    if not (0 < se < math.inf and math.isclose(2 * T_DISTRIBUTION.sf(statistic, df), p_value, rel_tol=1e-6)):
        raise InputError(f"p = {p_value:.17g} is too close to {round(p_value)} to determine an interval.")
    return float(se)


@dataclass(frozen=True)
class _CentralModel:
    """An `effect` whose error, divided by `se`, has a t distribution. `is_widest` if `se` is an upper bound."""

    effect: float
    se: float
    df: float
    is_widest: bool

    def compute_interval(self, level: float) -> tuple[float, float]:
        half_width = float(t_critical(level, self.df)) * self.se
        return self.effect - half_width, self.effect + half_width

    def describe_magnitude(self, threshold: float) -> magnitudes.Inference:
        return magnitudes.describe(self.effect, self.se, self.df, threshold)


class _NoncentralModel(_CentralModel):
    """An effect divided by a sample SD, so that `effect / se` has a noncentral t distribution."""

    @override
    def compute_interval(self, level: float) -> tuple[float, float]:
        lower, upper = self.se * special.nctdtrinc(self.df, [(1 + level) / 2, (1 - level) / 2], self.effect / self.se)
        return lower, upper

    @override
    def describe_magnitude(self, threshold: float) -> magnitudes.Inference:
        t = math.copysign(1, threshold) * self.effect / self.se
        t_values = np.array([t, -t])
        noncentrality = abs(threshold) / self.se
        probabilities = special.nctdtr(self.df, noncentrality, t_values)
        # SciPy returns NaN far in a tail.
        probabilities = np.where(np.isnan(probabilities), t_values > noncentrality, probabilities)
        benefit_z, harm_z = special.ndtri(probabilities)[:, None]
        statistics = magnitudes.MagnitudeStatistics(benefit_z, harm_z)
        return magnitudes.describe_statistics(statistics, magnitudes.MagnitudeThresholds())


def _validate_correlation_test(r: float, p_value: float, df: float, is_upper_bound: bool) -> None:
    """Raise `InputError` unless `p_value` could be that of the t test of `r` on `df` degrees of freedom."""
    if df <= 1:
        raise InputError(f"df must be above 1 for kind = 'r', where it is n - 2, not {df:g}.")
    implied_t = abs(r) * math.sqrt(df / (1 - r * r))
    stated_t = float(T_DISTRIBUTION.isf(p_value / 2, df))
    smaller, larger = (implied_t, stated_t) if is_upper_bound else sorted([implied_t, stated_t])
    if larger > max(smaller + _MAX_T_DIFFERENCE, _MAX_T_RATIO * smaller):
        raise InputError(
            f"r = {r:g} on df = {df:g} has p = {2 * T_DISTRIBUTION.sf(implied_t, df):.2g}, not {p_value:g}. "
            'df is n - 2. If p is only an upper bound, pass it as one, such as "<0.001".'
        )


def _select_model(
    kind: str, estimate: float, effect: float, p_value: float, df: float, is_upper_bound: bool
) -> _CentralModel:
    """Return the sampling model of `effect`, which is `estimate` on its analysis scale."""
    if kind == "r" and df < math.inf:  # the t test of r is not a test of atanh(r), whose SE follows from df alone
        _validate_correlation_test(estimate, p_value, df, is_upper_bound)
        return _CentralModel(effect, se=1 / math.sqrt(df - 1), df=math.inf, is_widest=False)
    model = _NoncentralModel if kind == "standardized" and df < math.inf else _CentralModel
    return model(effect, _compute_standard_error(effect, p_value, df), df, is_widest=is_upper_bound)


def from_p(
    estimate: float,
    p: float | str,
    df: float | None = None,
    *,
    kind: str = "difference",
    level: float | str = 0.9,
    smallest_effect: float | None = None,
) -> PValueInterval:
    """Compute a confidence interval for `estimate` from the two-sided p value of its test of no effect.

    Args:
        estimate: The published estimate.
        p: A number, or an upper bound such as "<0.05", which gives the widest possible interval.
        df: The degrees of freedom of the t test. None means a z test.
        kind: "difference", "standardized", "percent", "ratio" or "r".
        level: The confidence level.
        smallest_effect: Adds a magnitude-based inference. It is in the units of `estimate`. If lower values are
            beneficial it is negative, or for a ratio below 1.
    """
    kind = ParameterSpec(parse=OneOf(*EFFECT_SCALES)).validate_value("kind", kind)
    scale = EFFECT_SCALES[kind]
    p_value, is_upper_bound = _parse_p_value(p)
    df = math.inf if df in (None, math.inf) else ParameterSpec(at_least=1).validate_value("df", df)
    estimate = scale.domain.validate_value("estimate", estimate)
    level = parse_level(level, "level")
    effect = scale.transform(estimate)
    if effect == 0:
        raise InputError(f"estimate must not be {estimate:g}, which is no effect: p then does not determine its SE.")
    model = _select_model(kind, estimate, effect, p_value, df, is_upper_bound)
    inference = None
    if smallest_effect is not None:
        threshold = scale.transform(scale.domain.validate_value("smallest_effect", smallest_effect))
        if threshold == 0:
            raise InputError(f"smallest_effect must not be {smallest_effect:g}, which is no effect.")
        if model.is_widest:
            raise InputError(f"smallest_effect requires an exact p, not the upper bound {p!r}.")
        inference = model.describe_magnitude(threshold)
    with np.errstate(over="ignore"):
        lower, upper = (float(scale.back_transform(limit)) for limit in model.compute_interval(level))
    return PValueInterval(
        estimate=estimate,
        lower=lower,
        upper=upper,
        level=level,
        se=model.se,
        widest=model.is_widest,
        magnitude=magnitudes.magnitude(estimate, scale.magnitude_scale) if scale.magnitude_scale else None,
        inference=inference,
    )
