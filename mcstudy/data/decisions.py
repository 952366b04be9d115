"""The decisions that a study's settings ask for on real data, and the check that every setting was used."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from mcstudy.errors import InputError
from mcstudy.estimators.magnitudes import describe_statistics
from mcstudy.evaluation.evaluator import EstimandResult
from mcstudy.evaluation.intervals import BatchInference
from mcstudy.formatting import format_list
from mcstudy.model.units import UnitConverter
from mcstudy.scoring.optional_measures import SETTING_REQUIREMENTS, is_equivalent, is_narrow
from mcstudy.scoring.smallest_effects import LevelEvaluator, MagnitudeRules
from mcstudy.study.settings import StudySettings
from mcstudy.study.specification import SimulationSpec

_INVERSION_Z_STEP = 0.05  # an interpolated probability is then accurate to about 0.0001
_SIMULATION_KEYS = ("replicates", "tolerance", "reference", "target_mcse", "priors", "exact", "keep", "plan")


class Decisions:
    """The decisions about the estimand `name`, from one method's `result` on the converter's scale."""

    def __init__(
        self,
        spec: SimulationSpec,
        name: str,
        result: EstimandResult,
        converter: UnitConverter,
        evaluate: LevelEvaluator,
    ) -> None:
        self._spec = spec
        self._name = name
        self._result = result
        self._converter = converter
        self._magnitude_columns = {} if result.failures else self._describe_magnitude(evaluate)

    def build_columns(self, level: float, against: str, inference: BatchInference) -> dict[str, Any]:
        """Return the decision columns of the row at `level`, whose `inference` is in the units named by `against`."""
        spec = self._spec
        if self._result.failures:
            return {}
        columns = dict(self._magnitude_columns)
        if inference.p_value is not None:
            is_significant = bool(inference.p_value.is_significant(spec.alpha)[0])
            columns |= {"alternative": spec.alternative, "alpha": spec.alpha, "significant": is_significant}
        columns |= self._describe_stopping()
        if level not in inference.intervals:
            return columns
        own_interval = self._result.inference.intervals[level]
        extras = {
            key.name: values[0] for key, values in self._result.returned.extras.items() if key.level in (None, level)
        }
        if "equivalence" in extras:  # as in a simulation, the method's own rule takes precedence
            columns["equivalent"] = bool(extras["equivalence"])
            if "scaled" in extras and "reference_cv" in extras:
                columns |= {"scaled": bool(extras["scaled"]), "reference_cv": float(extras["reference_cv"])}
        elif margins := spec.equivalence_margins.get(self._name):
            scaled_margins = [self._converter.convert_value(self._name, margin) for margin in margins]
            columns |= {"lower_margin": margins[0], "upper_margin": margins[1]}
            if self._converter.scale.has_stated_rows and spec.get_kind(self._name) in ("effect", "spread"):
                columns["margin_units"] = "%"
            columns["equivalent"] = bool(is_equivalent(own_interval, scaled_margins)[0])
        if max_width := spec.target_width:
            interval = inference.intervals[level]
            if against == "own" or not self._converter.scale.has_stated_rows:
                interval = own_interval
                max_width = self._converter.convert_distance(self._name, max_width)
            columns["target_width"] = spec.target_width
            columns["within_target_width"] = bool(is_narrow(interval, max_width)[0])
        return columns

    def _describe_stopping(self) -> dict[str, Any]:
        """Return the look at which a sequential method stopped, and its sample size."""
        extras = {key.name: values[0] for key, values in self._result.returned.extras.items()}
        looks = [name.removeprefix("stopped_at_") for name, value in extras.items() if value == 1]
        look = next(filter(str.isdecimal, looks), None)
        return {"look": int(look), "sample_size": extras["sample_size"]} if look and "sample_size" in extras else {}

    def _describe_magnitude(self, evaluate: LevelEvaluator) -> dict[str, Any]:
        spec = self._spec
        if self._name not in spec.smallest_effect:
            return {}
        rules = MagnitudeRules(spec.smallest_effect, spec.null_values, spec.magnitude_thresholds)
        statistics = rules.compute_statistics(self._name, self._result, self._converter, evaluate, _INVERSION_Z_STEP)
        if statistics is None or not statistics.is_defined.all():
            return {}
        columns = describe_statistics(statistics, spec.magnitude_thresholds)._asdict()
        if spec.smallest_effect[self._name].in_sds:
            columns["baseline_sd"] = float(np.ravel(self._converter.get_baseline_sd())[0])
        return {"smallest_effect": str(spec.smallest_effect[self._name]), **columns}


def check_settings_used(settings: StudySettings, frame: pd.DataFrame) -> Iterator[str]:
    """Yield a note for each setting that only some rows of the analysis `frame` use, or that concerns simulation.

    Raises:
        InputError: If a setting names an estimand for which no method can use it.
    """
    columns = {"null_values": "significant", "equivalence_margins": "equivalent", "smallest_effect": "non_clinical"}
    for setting, column in columns.items():
        requirement = SETTING_REQUIREMENTS.get(setting, "a test")
        for name in getattr(settings, setting):
            rows = frame[frame["estimand"] == name]
            valid_rows = rows[rows["failure"].isna()]
            is_used = valid_rows.get(column, pd.Series(math.nan, valid_rows.index)).notna()
            # A null value is also the origin of a smallest effect, so it may have a use without a test.
            if setting in SETTING_REQUIREMENTS and not is_used.any() and len(valid_rows) == len(rows):
                raise InputError(f"{setting}.{name} cannot be used: no method gives {requirement} for {name} here.")
            if methods := dict.fromkeys(valid_rows["method"][~is_used.groupby(valid_rows["method"]).transform("any")]):
                yield f"{setting}.{name} needs {requirement}, so it gives no result for {format_list(methods)}."
    if settings.target_width and "target_width" not in frame and frame["failure"].isna().all():
        raise InputError("target_width cannot be used: no method gives a confidence interval here.")
    if unused_keys := [key for key in _SIMULATION_KEYS if key in settings.model_fields_set]:
        yield f"Settings that apply only to simulation: {format_list(unused_keys)}."
