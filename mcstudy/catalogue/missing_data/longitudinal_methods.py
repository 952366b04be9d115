"""Methods for the effect at the last visit of a trial with dropout."""

from collections.abc import Callable

import numpy as np

from mcstudy.catalogue.missing_data.longitudinal_trial import EFFECT
from mcstudy.estimators.mmrm import Visits, estimate_final_ancova, estimate_mmrm_effect
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import Method, method


def _read_visits(y: Array, baseline: Array | None) -> Visits:
    """Convert the masked arrays of one arm. A subject with no baseline contributes no visit."""
    y = y[:, None] if y.ndim == 2 else y
    if y.ndim != 3 or (baseline is not None and baseline.shape != y.shape[::2]):
        raise ValueError("y1 and y2 must be shaped (subject, visit), with one baseline for each subject")
    observed = ~np.ma.getmaskarray(y)
    if baseline is None:
        return Visits(np.ma.getdata(y), observed, baseline_count=0)
    has_baseline = ~np.ma.getmaskarray(baseline)[:, None]
    values = np.concatenate([np.ma.getdata(baseline)[:, None], np.ma.getdata(y)], axis=1)
    return Visits(values, np.concatenate([has_baseline, observed & has_baseline], axis=1), baseline_count=1)


def _read_arms(y1: Array, y2: Array, baseline1: Array | None, baseline2: Array | None) -> tuple[Visits, Visits]:
    return _read_visits(y1, baseline1), _read_visits(y2, baseline2)


def _declare_method(for_data: bool) -> Callable[[Callable[..., dict[str, Estimate]]], Method]:
    decorator: Callable[..., Method] = method(
        batch=True,
        masked=True,
        estimands=[EFFECT],
        designs=["longitudinal_trial"],
        optional=("baseline1", "baseline2"),
        for_data=for_data,
    )
    return decorator


@_declare_method(for_data=True)
def mmrm(y1: Array, y2: Array, baseline1: Array | None = None, baseline2: Array | None = None) -> dict[str, Estimate]:
    """The mixed model for repeated measures: REML with an unstructured covariance matrix, and Satterthwaite's df.

    Each visit has its own intercept, effect and slope on the baseline. It assumes that values are missing at random.
    """
    return {"effect": estimate_mmrm_effect(*_read_arms(y1, y2, baseline1, baseline2))}


@_declare_method(for_data=False)
def complete_cases(
    y1: Array, y2: Array, baseline1: Array | None = None, baseline2: Array | None = None
) -> dict[str, Estimate]:
    """The last visit of the subjects who have one, adjusted for the baseline: a comparator."""
    return {"effect": estimate_final_ancova(*_read_arms(y1, y2, baseline1, baseline2))}


def _carry_forward(arm: Visits) -> Visits:
    """Return the baseline, and each subject's last observed value as the only visit."""
    last = arm.values[:, 0]
    for index in range(1, arm.values.shape[1]):
        last = np.where(arm.observed[:, index], arm.values[:, index], last)
    values = np.concatenate([arm.values[:, : arm.baseline_count], last[:, None]], axis=1)
    return Visits(values, np.broadcast_to(arm.observed.any(axis=1)[:, None], values.shape), arm.baseline_count)


@_declare_method(for_data=False)
def locf(y1: Array, y2: Array, baseline1: Array | None = None, baseline2: Array | None = None) -> dict[str, Estimate]:
    """The last observation carried forward, which may be the baseline, adjusted for the baseline: a comparator."""
    return {"effect": estimate_final_ancova(*map(_carry_forward, _read_arms(y1, y2, baseline1, baseline2)))}
