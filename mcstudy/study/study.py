"""A validated study with its cells."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.estimators.magnitudes import MagnitudeThresholds
from mcstudy.hashing import compute_digest
from mcstudy.study.grid import Cell, Grid
from mcstudy.study.resolver import DeclarationResolver
from mcstudy.study.settings import StudySettings, StudySource, parse_smallest_effect, read_source, validate_table
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.user_code.fingerprints import get_source_version
from mcstudy.study.user_code.snapshot import import_state_lock


def _build_spec(settings: StudySettings, resolver: DeclarationResolver) -> SimulationSpec:
    return SimulationSpec(
        design=resolver.design,
        configured_methods=resolver.configured_methods,
        estimands=resolver.estimands,
        borrowed_estimands=resolver.borrowed_estimands,
        requested_estimands=resolver.requested_estimands,
        scales=tuple(dict.fromkeys(settings.scales)) if settings.scales else None,
        levels=tuple(settings.levels),
        alpha=settings.alpha,
        alternative=settings.alternative,
        null_values=settings.null_values,
        smallest_effect={name: parse_smallest_effect(value) for name, value in settings.smallest_effect.items()},
        magnitude_thresholds=MagnitudeThresholds(**settings.magnitude_rules),
        target_width=settings.target_width,
        equivalence_margins=settings.equivalence_margins,
        measures=tuple(settings.measures),
        exact=settings.exact,
        keep_estimates=settings.keep == "estimates",
    )


class Study:
    """A study with the given `keys`, whose file names are relative to `base_directory`.

    `table` is the real data that `analyse` was given, from which a design may take its structure.

    Attributes:
        design_fingerprint: The fingerprint of the design's code.
        grid_fingerprint: That fingerprint combined with the version of mcstudy. It enters every cell's key.
        spec: The specification before the preflight has resolved its methods.
        reference: The label of the study's `reference` method, or None.
    """

    def __init__(self, keys: Mapping[str, Any], base_directory: Path, table: Any = None) -> None:
        self.settings = validate_table(StudySettings, keys)
        self.base_directory = base_directory
        with import_state_lock:
            self.resolver = DeclarationResolver(self.settings, base_directory, table)
        self.design_fingerprint = self.resolver.compute_fingerprint(self.resolver.design)
        self.grid_fingerprint = compute_digest(self.design_fingerprint, get_source_version())
        self.grid = Grid(self.settings, self.resolver.design, self.grid_fingerprint, base_directory)
        self.cells = [self.grid.build_cell(assignment) for assignment in self.grid.assignments]
        self.spec = _build_spec(self.settings, self.resolver)
        self.reference = self._resolve_reference()
        self._validate_scales()
        self._validate_exact()
        self._validate_null_values()
        self._validate_thresholds()

    @classmethod
    def read(cls, source: StudySource, **overrides: Any) -> Study:
        """Read a study from a TOML file or a dict. `overrides` replace its keys, unless they are None."""
        keys, base_directory = read_source(source)
        return cls(keys | {key: value for key, value in overrides.items() if value is not None}, base_directory)

    def describe_cell(self, cell: Cell) -> str:
        """Identify `cell` by its varied parameters, for messages."""
        return f"the cell with {cell.describe(self.grid.varied)}" if self.grid.varied else "the study's one cell"

    def to_dict(self, spec: SimulationSpec) -> dict[str, Any]:
        """Return the study as JSON data with its defaults filled in, given the `spec` that the preflight resolved."""
        fixed = {
            name: value
            for name, value in self.cells[0].values.items()
            if all(cell.values.get(name) == value for cell in self.cells)
        }
        methods = [
            {
                "name": configured.method.name,
                "label": configured.label,
                **configured.method.options,
                **configured.options,
                **(configured.method.structure or {}),
            }
            for configured in spec.configured_methods
        ]
        keys = dict(self.settings) | {
            "design": spec.design.name,
            "model": spec.design.structure,
            "methods": methods,
            "seed": str(self.settings.seed),  # as text, since JSON readers round integers above 2^53
            "scales": list(dict.fromkeys(scale for cell in self.cells for scale in spec.get_scales(cell))),
            "estimands": spec.requested_estimands,
            "reference": self.reference,
            "magnitude_rules": spec.magnitude_thresholds._asdict(),
            "parameters": fixed,
            "grid": {name: self._list_distinct_values(name) for name in self.grid.names if name not in fixed},
            "cells": len(self.cells),
        }
        return json.loads(json.dumps(keys, default=lambda value: getattr(value, "__name__", None) or str(value)))

    def _list_distinct_values(self, name: str) -> list[Any]:
        values = (cell.values.get(name) for cell in self.cells)
        return list({repr(value): value for value in values}.values())  # by repr, since a value may be unhashable

    def _resolve_reference(self) -> str | None:
        reference = self.settings.reference
        if reference is None:
            return None
        normalized = str(reference).rpartition(":")[2].strip().lower()
        for configured in self.spec.configured_methods:
            aliases = (configured.method, configured.method.function, configured.label)
            if reference in aliases or normalized == configured.label.lower():
                return configured.label
        labels = [configured.label for configured in self.spec.configured_methods]
        raise build_unknown_name_error("reference method", reference, labels)

    def _validate_scales(self) -> None:
        design = self.spec.design
        if not design.outcome and set(self.spec.scales or ()) - {"raw"}:
            raise InputError(f"scales: the design {design.name} declares no outcome, so it has only the raw scale.")
        scales = {scale for cell in self.cells for scale in self.spec.get_scales(cell)}
        for configured in self.spec.configured_methods:
            if scales.isdisjoint(configured.method.scales):
                names = " or ".join(configured.method.scales)
                percent_advice = (
                    ', or units = "percent"' if "log" in configured.method.scales and design.has_units else ""
                )
                raise InputError(
                    f"Method '{configured.label}' applies only on the {names} scale. "
                    f'Set scales = ["{configured.method.scales[0]}"]{percent_advice}.'
                )

    def _validate_exact(self) -> None:
        if not self.spec.exact:
            return
        if not self.spec.design.outcomes:
            raise InputError(f"exact: the outcomes of the design {self.spec.design.name} cannot be enumerated.")
        if self.settings.priors or self.settings.target_mcse:
            raise InputError("exact cannot be combined with priors or target_mcse, which need sampling.")
        for configured in self.spec.configured_methods:
            if "rng" in configured.method.requested_arguments:
                raise InputError(
                    f"exact: the method {configured.label} draws random numbers, so its study needs sampling."
                )

    def _validate_null_values(self) -> None:
        """Reject a null value or a threshold that has no log, if the study uses percent units or the log scale."""
        spec = self.spec
        uses_percent = any(spec.design.uses_percent_units(cell.values) for cell in self.cells)
        uses_logs = uses_percent or "log" in (spec.scales or ())
        values_by_setting = {
            "null_values": spec.null_values,
            "equivalence_margins": {name: low for name, (low, _) in spec.equivalence_margins.items()},
            "smallest_effect": {name: value for name, (value, in_sds) in spec.smallest_effect.items() if not in_sds},
        }
        for setting, values in values_by_setting.items():
            for name, value in values.items():
                estimand = spec.find_estimand(name)
                kind = estimand.kind if estimand else None
                if kind == "location" and value <= 0 and uses_logs and setting == "null_values":
                    raise InputError(
                        f"null_values.{name} must be above 0 in percent units and on the log scale, not {value:g}."
                    )
                if kind in ("effect", "spread") and value <= -100 and uses_percent:
                    raise InputError(f"In percent units {setting}.{name} must be above -100, not {value:g}.")

    def _validate_thresholds(self) -> None:
        for name, (value, in_sds) in self.spec.smallest_effect.items():
            if value == 0:
                raise InputError(
                    f"smallest_effect must not be 0, as it is for {name}. Make it negative if less is better."
                )
            if in_sds and not self.spec.design.outcome:
                raise InputError(
                    f"smallest_effect.{name} is in SDs, but the design {self.spec.design.name} declares no outcome."
                )
        for name, (low, high) in self.spec.equivalence_margins.items():
            if not low < high:
                raise InputError(
                    f"equivalence_margins.{name} must be [low, high] with low below high, or one number other than 0."
                )
        for rule, value in self.settings.magnitude_rules.items():
            upper_bound = 0.5 if rule == "clear" else 1
            if rule != "odds_ratio" and value >= upper_bound:
                raise InputError(
                    f"magnitude_rules.{rule} must be a probability in (0, {upper_bound}), "
                    f"such as {MagnitudeThresholds._field_defaults[rule]}, not {value:g}."
                )
