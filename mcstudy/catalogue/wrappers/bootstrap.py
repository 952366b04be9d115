"""The method `bootstrap`, for any method's estimates or for a design's usual statistic."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mcstudy.catalogue.shared.estimands import CHANGE, DIFFERENCE, INDIRECT, MEAN
from mcstudy.errors import InputError
from mcstudy.estimators.bootstrap import IntervalType, ResampleCount
from mcstudy.estimators.differences import subtract_measurements
from mcstudy.estimators.indirect_effect import estimate_indirect_by_bootstrap
from mcstudy.estimators.means import estimate_mean_by_bootstrap
from mcstudy.evaluation.wrapping import InnerMethod, build_wrapper
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.binding import KeywordFunction
from mcstudy.model.design import Design
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import Method, method
lazy from mcstudy.catalogue.wrappers.resamples import BootstrapPlan, bootstrap_inner_method
lazy from mcstudy.catalogue.wrappers.sampling_units import SamplingUnits

_SUPPLIED_ARGUMENTS = ("rng", "null_value", "alternative")


class _Statistic(NamedTuple):
    """A design's usual statistic. It is a function of means, so no resample is stored."""

    estimand: Estimand
    arrays: tuple[str, ...]
    estimate: Callable[..., Estimate]


def _estimate_change(pre: Array, post: Array, **options: Any) -> Estimate:
    return estimate_mean_by_bootstrap(subtract_measurements(post, pre), **options)


_STATISTICS = {
    "one_sample": _Statistic(MEAN, ("y",), estimate_mean_by_bootstrap),
    "paired": _Statistic(CHANGE, ("pre", "post"), _estimate_change),
    "two_groups": _Statistic(DIFFERENCE, ("y1", "y2"), estimate_mean_by_bootstrap),
    "mediation": _Statistic(INDIRECT, ("x", "m", "y"), estimate_indirect_by_bootstrap),
}


def _bootstrap_statistic(design_name: str, options: Mapping[str, Any], arguments: Mapping[str, Any]) -> Any:
    estimand, arrays, estimate = _STATISTICS[design_name]
    supplied = {name: arguments[name] for name in _SUPPLIED_ARGUMENTS}
    return {estimand.name: estimate(*(arguments[name] for name in arrays), **supplied, **options)}


def _build_statistic_method(design_name: str, options: Mapping[str, Any]) -> Method:
    estimand, arrays, _ = _STATISTICS[design_name]
    function = KeywordFunction(
        functools.partial(_bootstrap_statistic, design_name, options), [*arrays, *_SUPPLIED_ARGUMENTS]
    )
    return Method(function, batch=True, estimands=[estimand], designs=[design_name], structure=options)


@method(bind=True, batch=True, designs=list(_STATISTICS), order=20, usual=False)
def bootstrap(
    design: Design, method: InnerMethod = None, resamples: ResampleCount = 999, interval: IntervalType = "percentile"
) -> Method | list[Method]:
    """The bootstrap interval (percentile, bca or t) from resampling within groups, and the test that inverts it.

    It is for the estimates of `method`, or without one for the mean, change, difference or indirect effect.
    """
    if method is None:
        return [_build_statistic_method(name, {"resamples": resamples, "interval": interval}) for name in _STATISTICS]
    if design.counts:
        raise InputError(f"bootstrap cannot resample the design {design.name}: its arrays are counts, not subjects.")
    units = SamplingUnits(design)
    has_event_target = design.built_in and bool(design.schema and design.schema.find_role("event"))
    plan = BootstrapPlan(method.label, units, resamples, interval, has_event_target)
    return build_wrapper(
        functools.partial(bootstrap_inner_method, plan), method, optional=units.label_names, takes_rng=True
    )
