"""Convert a study's null values and thresholds with a sample's own statistics, for simulated and real data alike."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from mcstudy.evaluation.batch_estimate import PerReplicate
from mcstudy.evaluation.failures import Failure
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.model.reference import compute_baseline_sds, compute_reference_means
from mcstudy.model.sample import Sample
from mcstudy.model.scales import Scale
from mcstudy.model.units import UnitConverter
from mcstudy.simulation.targets import get_estimand
from mcstudy.study.specification import SimulationSpec

_UNCONVERTIBLE_NULL = "the null value has no equivalent on this scale at the sample's reference mean"


def build_sample_converter(spec: SimulationSpec, scale: Scale, get_sample: Callable[[Scale], Sample]) -> UnitConverter:
    """Build the converter to `scale` that uses only the data. `get_sample` returns them on a given scale."""
    cached_means: dict[tuple[object, Scale], FloatArray] = {}

    def get_reference_means(name: str, reference_scale: Scale) -> FloatArray:
        estimand = get_estimand(spec, name)
        key = (name if estimand.reference else estimand.kind == "effect", reference_scale)
        if key not in cached_means:
            cached_means[key] = compute_reference_means(spec.design, estimand, name, get_sample(reference_scale))
        return cached_means[key]

    return UnitConverter(
        scale=scale,
        get_estimand=functools.partial(get_estimand, spec),
        get_kind=spec.get_kind,
        get_reference_mean=get_reference_means,
        get_baseline_sd=lambda: compute_baseline_sds(spec.design, get_sample(scale)),
    )


def get_stated_null_value(spec: SimulationSpec, scale: Scale, name: str) -> float:
    """Return the study's null value for the estimand `name`, else its natural null, else NaN."""
    null_value = spec.null_values.get(name, get_estimand(spec, name).get_natural_null(scale))
    return math.nan if null_value is None else null_value


def convert_null_value(spec: SimulationSpec, converter: UnitConverter, name: str) -> PerReplicate:
    """Return the value against which the estimand `name` is tested on the converter's scale, or NaN if it has none."""
    null_value = get_stated_null_value(spec, converter.scale, name)
    if math.isnan(null_value) or not converter.scale.has_true_values:
        return null_value
    converted: PerReplicate = converter.convert_value(name, null_value)
    return converted


def find_null_value_failures(spec: SimulationSpec, null_values: Mapping[str, PerReplicate]) -> dict[str, Failure]:
    """Return, by estimand, the replicates in which the study's null value could not be converted."""
    return {
        name: Failure(_UNCONVERTIBLE_NULL, _UNCONVERTIBLE_NULL, ~np.isfinite(values))
        for name, values in null_values.items()
        if name in spec.null_values and isinstance(values, np.ndarray) and not np.isfinite(values).all()
    }
