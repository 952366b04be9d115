"""Convert a regression fit to the estimates that a method returns."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.estimators.anova import require_upper_tail
from mcstudy.estimators.regression_models import (
    RegressionData,
    RegressionFit,
    compute_likelihood_ratio,
    compute_profile_interval,
)
from mcstudy.formulas.columns import ModelColumns
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.truths import list_estimable_contrasts
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate

_UNDEFINED_CORRELATION = "an SD is estimated as 0, so the correlation is undefined"
_INFINITE_THETA = "theta is infinite, because the counts are not overdispersed"


class Result(NamedTuple):
    """One estimand's values, each shaped (replicate,).

    Attributes:
        statistic: For a test that does not follow from `se`: a z statistic, or with `numerator_df` an F statistic.
        df: The df of `se`, or the denominator df of F. None is infinite.
        limits: Returns the confidence interval at a level, if that does not follow from `se`.
    """

    failed: Mapping[str, BoolArray]
    singular: BoolArray
    estimate: FloatArray | None = None
    se: FloatArray | None = None
    df: FloatArray | None = None
    statistic: FloatArray | None = None
    numerator_df: int = 0
    limits: Callable[[float], tuple[FloatArray, FloatArray]] | None = None

    def to_estimate(self, alternative: str, reports_singular: bool) -> Estimate:
        """Return the `Estimate`, whose test is against `alternative`."""
        extras: dict[str, Any] = {"singular": self.singular} if reports_singular else {}
        failed = {reason: mask for reason, mask in self.failed.items() if mask.any()}
        if self.statistic is None or not self.numerator_df:
            p = None if self.statistic is None else tails.normal(self.statistic, alternative)
            return Estimate(self.estimate, self.se, self.df, limits=self.limits, p=p, failed=failed, **extras)
        try:
            require_upper_tail(alternative)
        except InputError:
            raise InputError(
                f'alternative = "{alternative}" is not valid for an omnibus test (joint_...). '
                "List the coefficients and contrasts to test in `estimands`."
            ) from None
        if self.df is None:
            p = tails.chi_square(self.statistic * self.numerator_df, self.numerator_df)
        else:
            p = tails.f(self.statistic, self.numerator_df, self.df)
        return Estimate(p=p, failed=failed, **extras)


type LazyResults = dict[str, Callable[[], Result]]


class FitResults:
    """The results of `fit`, a fit of `data`. With a `null_value`, inference is by the likelihood ratio."""

    def __init__(self, columns: ModelColumns, data: RegressionData, fit: RegressionFit, null_value: Any = None) -> None:
        self._columns = columns
        self._data = data
        self._fit = fit
        self._null_value = null_value

    def list_coefficient_results(self, model: FormulaModel) -> LazyResults:
        """Return the results for the coefficients, the contrasts of `model`, and the omnibus tests."""
        weights = {name: {name: 1.0} for name in self._columns.fixed}
        weights |= {name: model.contrasts[name] for name in list_estimable_contrasts(model, self._columns)}
        return {
            **{name: functools.partial(self._estimate_contrast, row) for name, row in weights.items()},
            **{name: functools.partial(self._test_joint, names) for name, names in self._columns.joint_terms.items()},
        }

    def list_variance_results(self) -> LazyResults:
        """Return the results for the SDs, the correlations and theta."""
        fit = self._fit
        results: LazyResults = {}
        for block, covariance in zip(self._columns.random_blocks, fit.random_covariances, strict=True):
            for index, name in enumerate(block.sd_names):
                results[name] = functools.partial(self._estimate_sd, covariance[index, index])
            for name, _, first, second in block.correlations:
                results[name] = functools.partial(self._estimate_correlation, covariance, first, second)
        if fit.residual_sd is not None:
            results["sd"] = lambda: Result(fit.failed, fit.singular, fit.residual_sd)
        if (theta := fit.theta) is not None:
            results["theta"] = lambda: Result(fit.failed | {_INFINITE_THETA: np.isinf(theta)}, fit.singular, theta)
        return results

    def _build_weights(self, weights: Mapping[str, float]) -> list[float]:
        return [weights.get(name, 0.0) for name in self._columns.fixed]

    def _estimate_contrast(self, weights: Mapping[str, float]) -> Result:
        fit = self._fit
        row = self._build_weights(weights)
        estimate, se, df = fit.estimate_contrast(row)
        result = Result(fit.failed, fit.singular, estimate, se, df)
        if self._null_value is None:
            return result
        result = result._replace(limits=functools.partial(compute_profile_interval, self._data, fit, row))
        if np.isnan(self._null_value).all():
            return result
        test = compute_likelihood_ratio(self._data, fit, row, self._null_value)
        statistic = np.sign(estimate - self._null_value) * np.sqrt(test.chi_square)
        return result._replace(failed=test.failed, statistic=statistic)

    def _test_joint(self, names: list[str]) -> Result:
        rows = [self._build_weights({name: 1.0}) for name in names]
        if self._null_value is None:
            test = self._fit.test_joint(rows)
        elif np.any(self._null_value):
            raise InputError(f"null_values: the omnibus test of {', '.join(names)} can only test that they are all 0.")
        else:
            test = compute_likelihood_ratio(self._data, self._fit, rows)
        return Result(
            test.failed, self._fit.singular, df=test.denominator_df, statistic=test.statistic, numerator_df=len(names)
        )

    def _estimate_sd(self, variance: FloatArray) -> Result:
        return Result(self._fit.failed, self._fit.singular, np.sqrt(variance))

    def _estimate_correlation(self, covariance: FloatArray, first: int, second: int) -> Result:
        scale = np.sqrt(covariance[first, first] * covariance[second, second])
        failed = self._fit.failed | {_UNDEFINED_CORRELATION: scale == 0}
        return Result(failed, self._fit.singular, np.clip(covariance[first, second] / scale, -1.0, 1.0))


def _concatenate_results(results: list[Result]) -> Result:
    reasons = dict.fromkeys(reason for result in results for reason in result.failed)
    failed = {
        reason: np.concatenate([result.failed.get(reason, np.zeros_like(result.singular)) for result in results])
        for reason in reasons
    }
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(result, name) for result in results])
        for name, value in results[0]._asdict().items()
        if isinstance(value, np.ndarray)
    }

    def compute_limits(level: float) -> Any:
        return np.concatenate([result.limits(level) for result in results if result.limits], axis=1)

    return results[0]._replace(failed=failed, limits=compute_limits if results[0].limits else None, **arrays)


def evaluate_results(results: LazyResults) -> LazyResults:
    """Evaluate `results` now, so that the memory of their fit can be freed."""
    return {name: functools.partial(copy.copy, compute()) for name, compute in results.items()}


def concatenate_pieces(pieces: Sequence[LazyResults]) -> LazyResults:
    """Join the results of consecutive ranges of replicates."""

    def concatenate(name: str) -> Result:
        return _concatenate_results([piece[name]() for piece in pieces])

    return {name: functools.partial(concatenate, name) for name in pieces[0]}
