"""Translate a study's settings into the inputs of `evaluate_method`, for simulated and for real data alike."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mcstudy.errors import InputError
from mcstudy.evaluation.batch_estimate import PerReplicate
from mcstudy.evaluation.evaluator import EvaluationContext
from mcstudy.evaluation.failures import Failure
from mcstudy.kernels.sampling.streams import derive_stream_key
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.design import Design
from mcstudy.model.priors import PriorSpec
from mcstudy.model.sample import Sample
from mcstudy.model.scales import Scale
from mcstudy.simulation.sample_units import find_null_value_failures
from mcstudy.simulation.targets import get_estimand
from mcstudy.simulation.user_inputs import validate_argument_names
from mcstudy.study.grid import Cell
from mcstudy.study.specification import SimulationSpec


def build_context(
    spec: SimulationSpec,
    cell: Cell,
    configured_method: ConfiguredMethod,
    scale: Scale,
    sample: Sample,
    *,
    start: int,
    null_values: Mapping[str, PerReplicate],
    true_values: Mapping[str, Any] | None,
    input_failures: Sequence[Failure] = (),
) -> EvaluationContext:
    """Build the context in which a method is evaluated on `sample`, whose first replicate has the index `start`.

    `null_values` selects the estimands, and `true_values` is passed to a method that takes `truth`.
    """
    method = configured_method.method
    if not scale.has_design_units:
        _reject_parameters_with_units(spec, cell, configured_method, sample)
    parameters = {name: cell.values[name] for name in spec.design.parameters}
    if not method.built_in:
        validate_argument_names(spec, configured_method.innermost, parameters, sample)
    takes_rng = "rng" in method.requested_arguments
    return EvaluationContext(
        null_values=null_values,
        levels=spec.levels,
        alpha=spec.alpha,
        alternative=spec.alternative,
        parameters=parameters,
        extra_arguments={"truth": true_values},
        stream_key=derive_stream_key(cell.stream, "method", method.name) if takes_rng else None,
        start=start,
        input_failures=input_failures,
        estimand_failures=find_null_value_failures(spec, null_values),
        on_unrequested_estimand=(
            None if method.estimands else functools.partial(_reject_undiscovered_estimand, spec, configured_method)
        ),
        rescale=functools.partial(_rank_derived_sample, spec.design, scale) if scale.is_pooled else None,
    )


def _rank_derived_sample(design: Design, scale: Scale, sample: Sample) -> Sample:
    """Rank the ranks in `sample` again, so that a look or a resample does not depend on the subjects that it omits."""
    names = [name for name in design.outcome if name in sample.names]
    return sample.apply_scale(Scale(scale.name), names, design.pools_ranks) if names else sample


def _reject_parameters_with_units(
    spec: SimulationSpec, cell: Cell, configured_method: ConfiguredMethod, sample: Sample
) -> None:
    parameters = spec.design.parameters
    for name in configured_method.method.required_inputs:
        is_parameter = name in parameters and (name not in sample.names or isinstance(cell.values[name], PriorSpec))
        if is_parameter and parameters[name].kind:
            raise InputError(
                f"Method '{configured_method.label}' takes the parameter {name}, which has the outcome's units, "
                "so it can run only in raw units on the raw scale."
            )


def _reject_undiscovered_estimand(spec: SimulationSpec, configured_method: ConfiguredMethod, name: str) -> None:
    if name not in configured_method.estimands and spec.is_requested(name):
        raise InputError(
            f"Method '{configured_method.label}' returned the estimand '{name}', which it did not return in the "
            "preflight. Declare every estimand that it can return: @mcstudy.method(estimands=[...])."
        )


def validate_own_p_value(spec: SimulationSpec, configured_method: ConfiguredMethod, name: str) -> None:
    """Reject a p value or a decision that `has_fixed_null`, if the study shifts the null value of `name`."""
    if name in spec.null_values and spec.null_values[name] != (get_estimand(spec, name).null or 0):
        raise InputError(
            f"Method '{configured_method.innermost.label}' returns a p value but has no `null_value` parameter, "
            f"so it cannot be scored with null_values.{name} = {spec.null_values[name]:g}."
        )


def find_domain_failures(scaled_sample: Sample, scale: Scale, outcome: Sequence[str]) -> list[Failure]:
    """Return the failure of the replicates whose `outcome` arrays had a value outside the domain of `scale`."""
    if not scale.requires_positive:
        return []
    filled = scaled_sample.fill_missing(outcome, 0.0)
    total = sum([filled.compute_means(name) for name in outcome if name in scaled_sample.names])
    is_finite = np.isfinite(total)
    if is_finite.all():
        return []
    return [Failure(key=scale.domain_failure, message=scale.domain_failure, mask=~is_finite)]
