"""The method `sequential`: interim looks at any method's test."""

import functools
import itertools
from typing import Annotated, Any, Literal

from mcstudy.errors import InputError
from mcstudy.evaluation.wrapping import InnerMethod, build_wrapper, require_inner_method
from mcstudy.model.design import Design
from mcstudy.model.method import Method, method
from mcstudy.model.parameters import OneOf, ParameterSpec
lazy from mcstudy.catalogue.wrappers.looks import LookSchedule
lazy from mcstudy.catalogue.wrappers.monitoring import MonitoringPlan, monitor_trials

_MAX_LOOKS = 100
_MIN_FRACTION_STEP = 0.002
_LOOK_COUNT_SPEC = ParameterSpec(is_integer=True, at_least=1, at_most=_MAX_LOOKS)


def _parse_spending(value: Any) -> str | float:
    if isinstance(value, str):
        return OneOf("obrien_fleming", "pocock", "none")(value.replace("'", "").replace("’", ""))
    power: float = ParameterSpec(above=0).validate_value("a power", value)
    return power


def _parse_futility(value: Any) -> Any:
    return None if value is None else ParameterSpec(allow_list=True).validate_value("a z bound", value)


def resolve_fractions(looks: Any) -> tuple[float, ...]:
    """Return the information fractions for the option `looks`, which is their number or their list."""
    if not isinstance(looks, list | tuple):
        count = _LOOK_COUNT_SPEC.validate_value("looks", looks)
        return tuple(number / count for number in range(1, count + 1))
    fractions = tuple(map(float, looks))
    steps = [later - earlier for earlier, later in itertools.pairwise((0, *fractions))]
    if len(fractions) > _MAX_LOOKS or fractions[-1] != 1 or min(steps) < _MIN_FRACTION_STEP - 1e-12:
        raise InputError(
            f"looks must be up to {_MAX_LOOKS} fractions that increase by at least {_MIN_FRACTION_STEP} and end at 1, "
            f"as in [0.5, 0.75, 1], got {list(looks)!r:.60}."
        )
    return fractions


def resolve_futility(futility: Any, look_count: int) -> tuple[float, ...]:
    """Return a z bound for each look but the last, or none, for the option `futility`."""
    if futility is None:
        return ()
    bounds = tuple(futility) if isinstance(futility, list | tuple) else (futility,) * max(look_count - 1, 1)
    if len(bounds) != look_count - 1:
        raise InputError(
            f"futility needs {look_count - 1} z bounds, one for each look but the last, got {len(bounds)}."
        )
    return bounds


@method(bind=True, batch=True, usual=False)
def sequential(
    design: Design,
    method: InnerMethod = None,
    looks: Annotated[Any, ParameterSpec(above=0, allow_list=True)] = 3,
    spending: Annotated[str | float, ParameterSpec(parse=_parse_spending)] = "obrien_fleming",
    futility: Annotated[Any, ParameterSpec(parse=_parse_futility)] = None,
    limits: Literal["naive", "repeated", "stagewise"] = "naive",
) -> Method:
    """A group-sequential test, which repeats a method at interim looks and stops at an alpha-spending boundary.

    `looks` is a count or a list of information fractions. `spending` is "obrien_fleming", "pocock", a power, or "none"
    for unadjusted looks. `futility` lists non-binding z bounds. `limits` is "naive", "repeated" or "stagewise".
    """
    inner = require_inner_method("sequential", method)
    fractions = resolve_fractions(looks)
    fixed_level = inner.method.fixed_level
    if limits == "repeated" and spending == "none":
        raise InputError('limits = "repeated" requires a spending function, got spending = "none".')
    if limits == "repeated" and fixed_level:
        raise InputError(f'limits = "repeated" requires limits at any level, but {inner.label} has a fixed level.')
    schedule = LookSchedule(design, fractions)
    # Copying the continuing replicates costs about as much as the cheapest methods.
    is_cheap = inner.method.built_in and inner.method.deferred
    plan = MonitoringPlan(
        label=inner.label,
        schedule=schedule,
        spending=spending,
        futility=resolve_futility(futility, len(fractions)),
        limits=limits,
        max_unfiltered_fraction=0.3 if is_cheap else 0.85 if inner.method.built_in else 1.0,
    )
    return build_wrapper(
        functools.partial(monitor_trials, plan),
        inner,
        inputs=schedule.required_inputs,
        optional=schedule.optional_inputs,
        level=fixed_level if limits == "naive" else None,
        decides_equivalence=inner.method.decides_equivalence,
    )
