"""Methods for the odds ratio, risk ratio, risk difference and risks of a binary outcome, adjusted and unadjusted."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.glm.binary_outcome import CONDITIONAL_ESTIMANDS, MARGINAL_ESTIMANDS
from mcstudy.catalogue.glm.linear_predictor import build_coefficient_estimates, pair_optional_arrays
from mcstudy.estimators.firth import FIRST_SLOPE, GROUP_COEFFICIENT, estimate_profiled_coefficient
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.kernels.regression.glm import EMPTY_CELL, NOT_BINARY, GlmFit, count_events, logistic_fit
from mcstudy.kernels.regression.least_squares import cross_products
from mcstudy.kernels.special.critical_values import t_critical
from mcstudy.kernels.special.elementary import exp, log
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import ParameterSpec

_REGRESSION_OPTIONS: dict[str, Any] = {
    "batch": True,
    "deferred": True,
    "designs": ["binary_outcome"],
    "optional": ("x1", "x2"),
}


class _RiskEstimates(NamedTuple):
    """The two groups' estimated risks, from which every estimand follows by the delta method."""

    p: FloatArray  # (group, replicate)
    q: FloatArray  # 1 - p, computed separately to avoid cancellation near p = 1
    covariance: FloatArray  # (group, group, replicate)
    failed: dict[str, BoolArray]

    def estimate_log_odds_ratio(self) -> Estimate:
        return self._estimate_contrast(log(self.p / self.q), 1 / (self.p * self.q), self._find_empty_cells(slice(None)))

    def estimate_log_risk_ratio(self) -> Estimate:
        return self._estimate_contrast(log(self.p), 1 / self.p, {"a group has no events": (self.p == 0).any(axis=0)})

    def estimate_risk_difference(self) -> Estimate:
        return self._estimate_contrast(self.p, np.ones(2), {})

    def estimate_risk(self, group: int) -> Estimate:
        """Estimate the risk in `group`, 0 or 1. Its interval is computed on the logit scale, so it stays in [0, 1]."""
        p = self.p[group]
        q = self.q[group]
        logit_se = np.sqrt(self.covariance[group, group]) / (p * q)

        def compute_interval(level: float) -> tuple[FloatArray, FloatArray]:
            z = t_critical(level)
            return p / (p + q * exp(logit_se, z)), p / (p + q * exp(logit_se, -z))

        failed = self.failed | self._find_empty_cells(slice(group, group + 1))
        return Estimate(p, limits=compute_interval, failed=failed)

    def _estimate_contrast(
        self, transformed: FloatArray, derivatives: FloatArray, failed: dict[str, BoolArray]
    ) -> Estimate:
        """Estimate the difference of the `transformed` risks, given the transformation's `derivatives` at each."""
        d1, d2 = derivatives
        covariance = self.covariance
        variance = d1 * d1 * covariance[0, 0] - 2 * d1 * d2 * covariance[0, 1] + d2 * d2 * covariance[1, 1]
        return Estimate(transformed[1] - transformed[0], np.sqrt(np.abs(variance)), failed=self.failed | failed)

    def _find_empty_cells(self, groups: slice) -> dict[str, BoolArray]:
        """Return the failure mask for a risk of 0 or 1 in `groups`, unless the fit already reports it."""
        if EMPTY_CELL in self.failed:
            return {}
        return {EMPTY_CELL: (self.p[groups] * self.q[groups] == 0).any(axis=0)}


def _build_risk_estimates(compute_risks: Callable[[], _RiskEstimates], prefix: str = "") -> dict[str, Any]:
    """Build a lazy estimate for each function of the risks. `compute_risks` is called at most once."""
    get_risks = functools.cache(compute_risks)
    return {
        f"{prefix}log_odds_ratio": lambda: get_risks().estimate_log_odds_ratio(),
        f"{prefix}log_risk_ratio": lambda: get_risks().estimate_log_risk_ratio(),
        f"{prefix}risk_difference": lambda: get_risks().estimate_risk_difference(),
        f"{prefix}risk1": lambda: get_risks().estimate_risk(0),
        f"{prefix}risk2": lambda: get_risks().estimate_risk(1),
    }


def _convert_to_probabilities(logits: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return p and 1 - p, each to full precision."""
    return 1 / exp(logits, -1.0, shift=1.0), 1 / exp(logits, shift=1.0)


def _compute_mean_covariance(groups: list[FloatArray]) -> FloatArray:
    """Compute the sampling covariance of the overall means of `groups`, each (observation, variable, replicate)."""
    n = sum(map(len, groups))
    terms = [cross_products(values)[1] * (len(values) / max(len(values) - 1, 1) / n**2) for values in groups]
    return np.sum(terms, axis=0)


def _propagate_covariance(fit: GlmFit, gradients: FloatArray) -> FloatArray:
    """Apply the delta method to the coefficients' covariance, for `gradients` (group, coefficient, replicate)."""
    return np.einsum("gjr,hjr->ghr", np.einsum("gir,ijr->gjr", gradients, fit.covariance), gradients)


def _compute_conditional_risks(fit: GlmFit, x: list[FloatArray] | None) -> _RiskEstimates:
    """Predict the risks at the sample mean of the covariate. Their covariance includes that mean's sampling error."""
    x_mean = np.average(fit.centres, axis=0, weights=[len(values) for values in x]) if x else 0.0
    design_rows = np.array([fit.build_design_row(group, x_mean) for group in (0, 1)])
    logit_covariance = _propagate_covariance(fit, design_rows)
    if x:
        logit_covariance += np.einsum("ir,ijr,jr->r", fit.slopes, _compute_mean_covariance(x), fit.slopes)
    p, q = _convert_to_probabilities(np.einsum("gir,ir->gr", design_rows, fit.coefficients))
    derivatives = p * q
    return _RiskEstimates(p=p, q=q, covariance=logit_covariance * derivatives * derivatives[:, None], failed=fit.failed)


def _compute_marginal_risks(fit: GlmFit, x: list[FloatArray] | None) -> _RiskEstimates:
    """Average the predicted risks over all subjects. Their covariance includes the sampling of those subjects."""
    if not x:
        return _compute_conditional_risks(fit, None)
    pooled_x = np.concatenate(x).reshape(-1, *fit.slopes.shape)
    logits = np.stack([fit.compute_linear_predictor(group, pooled_x) for group in (0, 1)], axis=1)
    p, q = _convert_to_probabilities(logits)
    derivatives = p * q
    gradients = np.zeros((2, *fit.coefficients.shape))
    for group in (0, 1):
        gradients[group, group] = derivatives[:, group].sum(axis=0)
        gradients[group, 2:] = np.einsum("nr,nir->ir", derivatives[:, group], pooled_x - fit.centres[group])
    model_covariance = _propagate_covariance(fit, gradients / len(pooled_x))
    covariance = model_covariance + _compute_mean_covariance(np.split(p, [len(x[0])]))
    return _RiskEstimates(p=p.mean(axis=0), q=q.mean(axis=0), covariance=covariance, failed=fit.failed)


def _estimate_conditional_effects(y: list[FloatArray], x: list[FloatArray] | None, firth: bool) -> dict[str, Any]:
    fit = logistic_fit(y, x, firth)
    risk_estimates = _build_risk_estimates(lambda: _compute_conditional_risks(fit, x))
    return risk_estimates | build_coefficient_estimates(fit, "log_odds_ratio")


@method(estimands=CONDITIONAL_ESTIMANDS, **_REGRESSION_OPTIONS)
def logistic(
    y1: FloatArray, y2: FloatArray, x1: FloatArray | None = None, x2: FloatArray | None = None
) -> dict[str, Any]:
    """Logistic regression on the group and any covariate, with Wald intervals.

    Risks are at the covariate's mean. It fails under separation.
    """
    return _estimate_conditional_effects([y1, y2], pair_optional_arrays("x", x1, x2), firth=False)


@method(estimands=CONDITIONAL_ESTIMANDS, for_data=False, **_REGRESSION_OPTIONS)
def firth(y1: FloatArray, y2: FloatArray, x1: FloatArray | None = None, x2: FloatArray | None = None) -> dict[str, Any]:
    """Logistic regression with Firth's penalty, and Wald intervals.

    The penalty removes most of the bias, and gives finite estimates under separation.
    """
    return _estimate_conditional_effects([y1, y2], pair_optional_arrays("x", x1, x2), firth=True)


@method(estimands=MARGINAL_ESTIMANDS, usual=False, **_REGRESSION_OPTIONS)
def averaged_risks(
    y1: FloatArray, y2: FloatArray, x1: FloatArray | None = None, x2: FloatArray | None = None, firth: bool = False
) -> dict[str, Any]:
    """Marginal effects from logistic regression: each subject's risk is predicted in both groups, and averaged."""
    x = pair_optional_arrays("x", x1, x2)
    fit = logistic_fit([y1, y2], x, firth)
    return _build_risk_estimates(lambda: _compute_marginal_risks(fit, x), "marginal_")


@method(batch=True, deferred=True, estimands=MARGINAL_ESTIMANDS, designs=["binary_outcome"])
def unadjusted(
    y1: FloatArray, y2: FloatArray, added: Annotated[float, ParameterSpec(at_least=0)] = 0.0
) -> dict[str, Any]:
    """The 2 × 2 table with Wald intervals, for the marginal estimands; `added` (often 0.5) is added to each cell."""
    events, invalid = np.array([count_events(y) for y in (y1, y2)]).swapaxes(0, 1)
    sizes = np.array([[len(y1)], [len(y2)]])
    adjusted_sizes = sizes + 2 * added
    p = (events + added) / adjusted_sizes
    q = (sizes - events + added) / adjusted_sizes
    covariance = np.eye(2)[..., None] * (p * q / adjusted_sizes)
    risks = _RiskEstimates(p=p, q=q, covariance=covariance, failed={NOT_BINARY: invalid.any(axis=0)})
    return _build_risk_estimates(lambda: risks, "marginal_")


@method(estimands=CONDITIONAL_ESTIMANDS, usual=False, for_data=True, **_REGRESSION_OPTIONS)
def firth_profile(
    y1: FloatArray,
    y2: FloatArray,
    null_value: float,
    alternative: str,
    x1: FloatArray | None = None,
    x2: FloatArray | None = None,
) -> dict[str, Any]:
    """Logistic regression with Firth's penalty, and profile penalised-likelihood intervals and tests, as in logistf.

    Those apply to the odds ratio and the slope. The risks and their contrasts have firth's Wald intervals.
    """
    y = [y1, y2]
    x = pair_optional_arrays("x", x1, x2)
    fit = logistic_fit(y, x, firth=True)
    estimate = functools.partial(
        estimate_profiled_coefficient, y, x, fit, null_value=null_value, alternative=alternative
    )
    return _build_risk_estimates(lambda: _compute_conditional_risks(fit, x)) | {
        "log_odds_ratio": lambda: estimate(GROUP_COEFFICIENT),
        "covariate_slope": (lambda: estimate(FIRST_SLOPE)) if len(fit.slopes) == 1 else None,
    }
