"""Mediation: the decomposition of a predictor's effect into a direct effect and an indirect effect."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np
from scipy import special

from mcstudy.catalogue.shared.estimands import INDIRECT
from mcstudy.catalogue.shared.linear_projection import compute_linear_projection
from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.estimators.linear import build_slope_estimate
from mcstudy.kernels.compilation.jit import BoolArray, FloatArray
from mcstudy.kernels.regression.least_squares import (
    LeastSquaresFit,
    add_combination,
    fit_least_squares,
    stack_weights,
)
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model import tails
from mcstudy.model.design import design
from mcstudy.model.distributions import NORMAL, Distribution
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Effect, Location, OutcomeDistribution, ParameterSpec, Spread
from mcstudy.model.population import Population
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator

DIRECT = Estimand("direct", "effect")
TOTAL = Estimand("total", "effect")

_T_WITH_P_VALUE_1 = {"two-sided": 0.0, "greater": -math.inf, "less": math.inf}


def _compute_truths(
    population: Population, a: float, b: Any, direct: float, mean: float, error: float, distribution: Distribution
) -> dict[str, Any]:
    x = population.term()
    m = a * x + population.term(distribution)
    y = population.outcome(mean + direct * x + b * m + error * population.term(distribution))
    if not population.is_linear:
        direct, mediator_slope = compute_linear_projection(y, x, m).slopes
        # A path of 0 is exactly 0 on every scale. The product keeps the NaN of an undefined projection.
        b = np.where(b == 0, 0.0 * mediator_slope, mediator_slope)[()]
    return {"indirect": a * b, "direct": direct, "total": round_negligible_to_zero(direct + a * b, direct)}


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    outcome="y",
    schema=Schema(Variable("x"), Variable("m"), Variable("y"), size_parameters=("n",)),
    estimands=[INDIRECT, DIRECT, TOTAL],
)
def mediation(
    rng: BatchGenerator,
    n: Annotated[int, ParameterSpec(is_integer=True, at_least=4)] = 100,
    a: float = 0.39,
    b: Effect = 0.39,
    direct: Effect = 0.0,
    mean: Location = 400.0,
    error: Spread = 1.0,
    distribution: OutcomeDistribution = NORMAL,
) -> dict[str, FloatArray]:
    """A standard normal predictor (array x) that affects an outcome (y) directly and through a mediator (m).

    n: the number of subjects
    a: the mediator's slope on the predictor; its errors have an SD of 1
    b: the outcome's slope on the mediator, so that the indirect effect is a × b
    direct: the outcome's slope on the predictor, with the mediator held constant
    mean: the outcome's mean
    error: the SD of the outcome's errors
    """
    rng = select_generator(rng, n, 3, distribution)
    x = rng.normal(size=n)
    m = add_combination(distribution.draw(rng, 0.0, 1.0, n), [x], a)
    y = add_combination(distribution.draw(rng, mean, error, n), [x, m], stack_weights(direct, b))
    return {"x": x, "m": m, "y": y}


class _PathModel(NamedTuple):
    """The regression of m on x, and that of y on x and m."""

    mediator_fit: LeastSquaresFit
    outcome_fit: LeastSquaresFit

    @property
    def a(self) -> FloatArray:
        return self.mediator_fit.slopes[0]

    @property
    def b(self) -> FloatArray:
        return self.outcome_fit.slopes[1]

    @property
    def direct(self) -> FloatArray:
        return self.outcome_fit.slopes[0]

    def estimate_total_effect(self) -> Estimate:
        """Estimate the slope of y on x alone, which follows from the two fits without a third."""
        rss = self.outcome_fit.rss + self.b**2 * self.mediator_fit.rss
        df = self.mediator_fit.df
        se = np.sqrt(self.mediator_fit.inverse[0, 0] * rss / df)
        return Estimate(self.direct + self.a * self.b, se, df, failed=self.outcome_fit.failed)


def _fit_path_model(x: FloatArray, m: FloatArray, y: FloatArray) -> _PathModel:
    return _PathModel(mediator_fit=fit_least_squares([x], m), outcome_fit=fit_least_squares([x, m], y))


@method(batch=True, deferred=True, estimands=[INDIRECT], designs=["mediation"])
def sobel(x: FloatArray, m: FloatArray, y: FloatArray) -> dict[str, Estimate]:
    """The product of the two slopes, with Sobel's first-order SE and a normal interval."""
    model = _fit_path_model(x, m, y)
    a_se = model.mediator_fit.compute_slope_se(0)
    b_se = model.outcome_fit.compute_slope_se(1)
    se = np.sqrt((model.b * a_se) ** 2 + (model.a * b_se) ** 2)
    return {"indirect": Estimate(model.a * model.b, se, failed=model.outcome_fit.failed)}


def _compute_absolute_t(estimate: FloatArray, se: FloatArray) -> FloatArray:
    return np.where(estimate == 0, 0.0, np.abs(estimate / se))


def _select_less_significant_t(first: FloatArray, second: FloatArray, df: int) -> tuple[FloatArray, FloatArray]:
    """Return the absolute t with the larger p value, and its df. `first` has df + 1 df, and `second` has `df`."""
    is_first = first < second
    # Wallace's (1959) bounds on the equivalent normal deviates decide all but near ties without a special function.
    first_upper_bound = (df + 1) * np.log1p(first**2 / (df + 1))
    second_lower_bound = (df - 0.5) * np.log1p(np.divide(second**2, df))
    near_ties = np.flatnonzero(is_first & (first_upper_bound >= second_lower_bound))
    is_first[near_ties] = special.stdtr(df + 1, -first[near_ties]) >= special.stdtr(df, -second[near_ties])
    return np.where(is_first, first, second), np.where(is_first, df + 1.0, df)


def _run_joint_test(
    model: _PathModel, other_t: FloatArray, alternative: str, can_reject: BoolArray | bool = True
) -> Estimate:
    """Test the indirect effect by the larger p value of b and of `other_t`, an absolute t on n - 2 df.

    The sign of a × b gives the direction for a one-sided test. The p value is 1 where `can_reject` is false.
    """
    fit = model.outcome_fit
    indirect = model.a * model.b
    t, df = _select_less_significant_t(other_t, _compute_absolute_t(model.b, fit.compute_slope_se(1)), fit.df)
    t = np.where(can_reject, np.copysign(t, indirect), _T_WITH_P_VALUE_1[alternative])
    return Estimate(indirect, p=tails.t(t, df, alternative), failed=fit.failed)


@method(batch=True, deferred=True, estimands=[INDIRECT], designs=["mediation"])
def joint(x: FloatArray, m: FloatArray, y: FloatArray, alternative: str) -> dict[str, Estimate]:
    """The joint significance test: both slopes must be significant, so p is the larger of their two p values."""
    model = _fit_path_model(x, m, y)
    a_t = _compute_absolute_t(model.a, model.mediator_fit.compute_slope_se(0))
    return {"indirect": _run_joint_test(model, a_t, alternative)}


@method(batch=True, deferred=True, estimands=[INDIRECT], designs=["mediation"], usual=False)
def causal_steps(x: FloatArray, m: FloatArray, y: FloatArray, alternative: str) -> dict[str, Estimate]:
    """Baron and Kenny's steps: the joint test, a significant total effect, and a direct effect below the total."""
    model = _fit_path_model(x, m, y)
    total = model.estimate_total_effect()
    a_t = _compute_absolute_t(model.a, model.mediator_fit.compute_slope_se(0))
    total_t = _compute_absolute_t(total.estimate, total.se)
    is_attenuated = np.abs(model.direct) < np.abs(total.estimate)
    return {"indirect": _run_joint_test(model, np.minimum(a_t, total_t), alternative, is_attenuated)}


@method(batch=True, deferred=True, estimands=[DIRECT, TOTAL], designs=["mediation"])
def path_slopes(x: FloatArray, m: FloatArray, y: FloatArray) -> dict[str, Estimate]:
    """The outcome's slope on the predictor, with and without the mediator in the model, and t intervals."""
    model = _fit_path_model(x, m, y)
    return {"direct": build_slope_estimate(model.outcome_fit, 0), "total": model.estimate_total_effect()}
