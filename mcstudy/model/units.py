"""Convert the values that a study states, such as null values and margins, from the design's units to a scale."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mcstudy.errors import InputError
from mcstudy.model.estimand import Estimand
from mcstudy.model.scales import Scale

_RELATIVE_KINDS = ("effect", "spread", "variance")  # their conversion depends on a reference mean


class UnitConverter(NamedTuple):
    """Converts to `scale` by the statistics of a sample, as an analyst does, or by those of the population.

    A converted value is a number, or an array shaped (replicate,).

    Attributes:
        scale: The scale on which methods run.
        get_estimand: Returns the declaration of an estimand's name.
        get_kind: Returns its declared or inferred kind.
        get_reference_mean: Returns, for an estimand's name and a scale, the mean that its percents refer to.
        get_baseline_sd: Returns the SD on `scale` that standardizes an effect.
    """

    scale: Scale
    get_estimand: Callable[[str], Estimand]
    get_kind: Callable[[str], str | None]
    get_reference_mean: Callable[[str, Scale], Any]
    get_baseline_sd: Callable[[], Any]

    def convert_value(self, name: str, value: float) -> Any:
        """Convert `value`, of the estimand `name`. The result is NaN where it has no equivalent on the scale."""
        scale = self.scale
        if scale.has_design_units:
            return value
        kind = self.get_kind(name)
        if kind is None and value and scale.has_true_values:
            raise InputError(
                f"Estimand '{name}' has no kind, so the value {value:g} cannot be converted to the {scale.name} scale"
                f'{" from percent units" if scale.percent else ""}. Declare it with @mcstudy.estimand(kind="..."), '
                "where kind is location, effect, spread, variance or unitless."
            )
        reference_mean = float("nan")
        if value and kind in _RELATIVE_KINDS and not (scale.percent and scale.is_logarithmic):
            reference_mean = self.get_reference_mean(name, scale if scale.percent else scale._replace(name="raw"))
        return scale.from_design_units(kind, value, reference_mean)

    def convert_distance(self, name: str, distance: float) -> Any:
        """Convert a `distance` between two values of the estimand `name`, such as an interval's width."""
        if self.get_kind(name) != "location":
            return self.convert_value(name, distance)
        if self.scale.name == "raw":  # a location has raw units even in a study in percent units
            return distance
        reference_mean = self.get_reference_mean(name, self.scale._replace(name="raw"))
        return Scale(self.scale.name).from_design_units("effect", distance, reference_mean)
