"""The design for a two-group trial with a time-to-event outcome."""

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from mcstudy.catalogue.survival.hazards import HazardModel
from mcstudy.errors import require
from mcstudy.estimators.censoring import FollowUp, cut_at_date, find_event_date
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.design import design
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import ParameterSpec, Positive, Size, same_as
from mcstudy.model.schema import Schema, Variable

LOG_HAZARD_RATIO = Estimand("log_hazard_ratio", "unitless", null=0.0, display="exp", null_proxy="equal_survival")
EQUAL_SURVIVAL = Estimand("equal_survival", "unitless", null=0.0)
RMST_DIFFERENCE = Estimand("rmst_difference", "unitless", null=0.0)
SURVIVAL_PROBABILITIES = [Estimand("survival1", "unitless"), Estimand("survival2", "unitless")]

NonNegative = Annotated[float, ParameterSpec(at_least=0)]

_SCHEMA = Schema(
    Variable("time", ("time1", "time2"), role="time"),
    Variable("event", ("event1", "event2"), kind="binary", role="event"),
    Variable("entry", ("entry1", "entry2"), role="entry"),
    Variable("x", ("x1", "x2")),
    size_parameters=("n", "n2"),
)


class _DrawnGroup(NamedTuple):
    follow_up: FollowUp
    x: FloatArray | None


def _build_hazard_models(
    median: float, shape: float, hazard_ratio: float, delay: float, covariate_hazard_ratio: float
) -> tuple[HazardModel, HazardModel]:
    treated = HazardModel(median, shape, hazard_ratio, delay, covariate_hazard_ratio)
    return treated._replace(hazard_ratio=1.0, delay=0.0), treated


def _compute_truths(
    median: float, shape: float, hazard_ratio: float, delay: float, covariate_hazard_ratio: float, horizon: float
) -> dict[str, Any]:
    control, treated = _build_hazard_models(median, shape, hazard_ratio, delay, covariate_hazard_ratio)
    has_effect = (hazard_ratio != 1) & (delay < horizon)
    return {
        "log_hazard_ratio": lambda: np.where((delay == 0) | (hazard_ratio == 1), np.log(hazard_ratio), math.nan)[()],
        "equal_survival": np.log(hazard_ratio),
        "rmst_difference": lambda: np.where(
            has_effect, treated.compute_restricted_mean(horizon) - control.compute_restricted_mean(horizon), 0.0
        )[()],
        "survival1": lambda: control.compute_survival(horizon),
        "survival2": lambda: treated.compute_survival(horizon),
    }


def _validate_parameters(n: int, n2: int, events: int | None, accrual: float, follow_up: float | None) -> None:
    require(events is None or events <= n + n2, f"events must be at most n + n2 = {n + n2}, got {events}.")
    require(follow_up is None or accrual + follow_up > 0, "accrual + follow_up must be above 0.")


def _round_up(times: FloatArray, rounding: float) -> FloatArray:
    return np.ceil(times / rounding) * rounding if rounding else times


def _draw_group(
    rng: BatchGenerator, size: int, model: HazardModel, accrual: float, dropout_hazard: float, rounding: float
) -> _DrawnGroup:
    """Draw a group that is followed until each subject has an event or drops out."""
    x = rng.normal(0.0, 1.0, size) if np.any(model.covariate_hazard_ratio != 1) else None
    entry = rng.uniform(0.0, accrual, size) if np.any(accrual) else None
    times = _round_up(model.draw_times(rng, size, x), rounding)
    if not np.any(dropout_hazard):
        return _DrawnGroup(FollowUp(times, event=None, entry=entry), x)
    dropout_times = _round_up(rng.exponential(1.0, size) / dropout_hazard, rounding)
    return _DrawnGroup(FollowUp(np.minimum(times, dropout_times), event=times <= dropout_times, entry=entry), x)


@design(
    batch=True,
    truth=_compute_truths,
    check=_validate_parameters,
    schema=_SCHEMA,
    estimands=[LOG_HAZARD_RATIO, EQUAL_SURVIVAL, RMST_DIFFERENCE, *SURVIVAL_PROBABILITIES],
    null_parameters=dict.fromkeys(
        ["log_hazard_ratio", "equal_survival", "rmst_difference", "survival2"], "hazard_ratio"
    ),
)
def survival(
    rng: BatchGenerator,
    n: Size = 100,
    n2: Size = same_as("n"),
    median: Positive = 12.0,
    shape: Annotated[float, ParameterSpec(at_least=0.1, at_most=50)] = 1.0,
    hazard_ratio: Positive = 1.0,
    delay: NonNegative = 0.0,
    accrual: NonNegative = 0.0,
    follow_up: NonNegative = 24.0,
    events: Annotated[int | None, ParameterSpec(is_integer=True, at_least=2, replaces="follow_up")] = None,
    dropout_hazard: NonNegative = 0.0,
    covariate_hazard_ratio: Positive = 1.0,
    rounding: NonNegative = 0.0,
    horizon: Positive = same_as("median"),
) -> dict[str, FloatArray]:
    """Two groups followed to an event (arrays time1, event1, time2, event2; optionally entry1, entry2, x1, x2).

    n: the size of the first group, the control
    n2: the size of the second group
    median: the control group's median time to the event, where the covariate is 0
    shape: the Weibull shape, in S(t) = 2^(-(t / median)^shape); 1 is exponential
    hazard_ratio: the second group's hazard divided by the first's, after the delay
    delay: the time until which the hazard ratio is 1
    accrual: entry is uniform from 0 to this date
    follow_up: the analysis is this long after accrual ends
    events: in place of follow_up, the analysis is at this event
    dropout_hazard: the constant hazard of dropout in both groups
    covariate_hazard_ratio: the hazard ratio for one SD of a normal covariate x
    rounding: times of events and dropouts are rounded up to a multiple of this, which ties them; 0 for none
    horizon: the time for the restricted mean and the Kaplan-Meier estimates
    """
    models = _build_hazard_models(median, shape, hazard_ratio, delay, covariate_hazard_ratio)
    groups = [
        _draw_group(rng, size, model, accrual, dropout_hazard, rounding)
        for size, model in zip((n, n2), models, strict=True)
    ]
    date = accrual + follow_up if events is None else find_event_date([group.follow_up for group in groups], events)
    arrays: dict[str, FloatArray] = {}
    for number, group in enumerate(groups, 1):
        variables = cut_at_date(group.follow_up, date)._asdict() | {"x": group.x}
        arrays |= {f"{name}{number}": values for name, values in variables.items() if values is not None}
    return arrays
