"""The design for meta-analysis: studies' estimates of an effect that varies between them."""

from typing import Annotated, Any

import numpy as np
from scipy import special

from mcstudy.catalogue.shared.list_parameters import infer_list_length, require_length, stack_trial_values
from mcstudy.errors import require
from mcstudy.estimators.effect_sizes import compute_hedges_factor
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.design import design
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import OneOf, ParameterSpec
from mcstudy.model.schema import Schema, Variable

EFFECT = Estimand("effect", "unitless", null=0.0)
TAU2 = Estimand("tau2", "unitless", null=0.0)
NEW_EFFECT = Estimand("new_effect", "unitless")

_DEFAULT_STUDY_COUNT = 10
_DEFAULT_RISK = 0.3


def _select_new_effect(true_new_effect: FloatArray) -> FloatArray:
    return true_new_effect[0]


def _compute_truths(effect: float, tau: float) -> dict[str, Any]:
    return {"effect": effect, "tau2": tau**2, "new_effect": _select_new_effect}


def _validate_parameters(studies: int | None, variances: Any, n: Any, outcome: str | None, risk: float | None) -> None:
    study_count = infer_list_length(studies, variances, n, default=_DEFAULT_STUDY_COUNT)
    require(study_count >= 2, f"A meta-analysis needs at least 2 studies, got {study_count}.")
    require_length("variances", variances, study_count, "study")
    require_length("n", n, study_count, "study")
    require(outcome is None or n is not None, f'outcome = "{outcome}" needs n, the size of each group in a study.')
    require(risk is None or outcome == "log_odds_ratio", 'risk applies only with outcome = "log_odds_ratio".')


def _draw_hedges_g(rng: BatchGenerator, effects: FloatArray, n: Any) -> tuple[FloatArray, FloatArray]:
    """Draw Hedges' g for two normal groups of `n`, from its sufficient statistics, with its large-sample variance."""
    study_count = len(effects)
    df = 2.0 * n - 2.0
    differences = effects + rng.normal(0.0, np.sqrt(2.0 / n), study_count)
    pooled_variances = rng.chisquare(df, study_count) / df
    g = differences / np.sqrt(pooled_variances) * compute_hedges_factor(np.ravel(df)).reshape(np.shape(df))
    return g, (2.0 + g * g / 4.0) / n


def _draw_log_odds_ratio(rng: BatchGenerator, effects: FloatArray, n: Any, risk: Any) -> tuple[FloatArray, FloatArray]:
    """Draw the log odds ratio of two groups of `n`, with Woolf's variance, adding 0.5 where a cell is empty."""
    control_events = rng.binomial(n, risk, len(effects))
    treated_events = rng.binomial(n, special.expit(special.logit(risk) + effects), len(effects))
    cells = np.array([treated_events, n - treated_events, control_events, n - control_events], float)
    cells += 0.5 * (cells.min(axis=0) == 0)
    return np.log(cells[0] * cells[3] / (cells[1] * cells[2])), (1.0 / cells).sum(axis=0)


@design(
    batch=True,
    truth=_compute_truths,
    check=_validate_parameters,
    schema=Schema(
        Variable("y"),
        Variable("variance", role="variance"),
        Variable("true_new_effect", role="latent"),
        size_parameters=("studies",),
    ),
    estimands=[EFFECT, TAU2, NEW_EFFECT],
    null_parameters={"effect": "effect", "tau2": "tau"},
)
def meta_analysis(
    rng: BatchGenerator,
    studies: Annotated[int | None, ParameterSpec(is_integer=True, at_least=2)] = None,
    effect: float = 0.0,
    tau: Annotated[float, ParameterSpec(at_least=0)] = 0.2,
    variances: Annotated[Any, ParameterSpec(above=0, allow_list=True)] = 0.04,
    n: Annotated[Any, ParameterSpec(is_integer=True, at_least=2, allow_list=True, replaces="variances")] = None,
    outcome: Annotated[str | None, ParameterSpec(parse=OneOf("standardized", "log_odds_ratio"))] = None,
    risk: Annotated[float | None, ParameterSpec(above=0, below=1)] = None,
) -> dict[str, FloatArray]:
    """Studies' estimates (array y) and their sampling variances (array variance), with normal true effects.

    studies: the number of studies; by default the length of a list in variances or n, or else 10
    effect: the mean of the studies' true effects
    tau: their SD
    variances: the known sampling variance of every study, or a list with one for each
    n: in place of variances, the size of each of a study's two groups, or a list; variances are then estimated
    outcome: with n, "standardized" (the default; Hedges' g) or "log_odds_ratio" (0.5 is added where a cell is empty)
    risk: for log odds ratios, the risk in the control groups; 0.3 by default
    """
    study_count = infer_list_length(studies, variances, n, default=_DEFAULT_STUDY_COUNT)
    new_effects = rng.normal(effect, tau, 1)
    if n is None:
        variance = stack_trial_values(variances) * np.ones((study_count, 1))
        y = rng.normal(effect, np.sqrt(variance + tau**2), study_count)
    else:
        effects = rng.normal(effect, tau, study_count)
        if outcome == "log_odds_ratio":
            y, variance = _draw_log_odds_ratio(
                rng, effects, stack_trial_values(n), _DEFAULT_RISK if risk is None else risk
            )
        else:
            y, variance = _draw_hedges_g(rng, effects, stack_trial_values(n))
    return {"y": y, "variance": variance, "true_new_effect": np.broadcast_to(new_effects, y.shape)}
