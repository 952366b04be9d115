"""Build the tracks of a study, each keyed by everything on which its tallies depend."""

from collections.abc import Mapping, Sequence

from mcstudy.hashing import compute_digest, to_canonical
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.estimand import match_either_name
from mcstudy.scoring.optional_measures import build_optional_measures, filter_by_estimand
from mcstudy.scoring.tallies import Track
from mcstudy.study.specification import SimulationSpec
from mcstudy.study.study import Study
from mcstudy.study.user_code.fingerprints import hash_referenced_contents


def compute_base_keys(study: Study, spec: SimulationSpec, fingerprints: Mapping[str, str]) -> list[str]:
    """Return a key for each method of `spec` that covers its settings and its code's entry in `fingerprints`."""
    keys = [_compute_track_key(study, spec, method, fingerprints[method.label]) for method in spec.configured_methods]
    # One method under two labels would otherwise store its tallies twice under one key.
    return [compute_digest(key, keys[:index].count(key)) for index, key in enumerate(keys)]


def build_tracks(spec: SimulationSpec, keys: Sequence[str], reference_label: str | None) -> tuple[Track, ...]:
    """Build a track for each method, with its entry in `keys`, and then one for each comparison."""
    tracks = [Track(key=key, method_index=index) for index, key in enumerate(keys)]
    for index, key in enumerate(keys):
        for reference_index, patterns in _assign_references(spec, index, reference_label).items():
            comparison_key = compute_digest(key, keys[reference_index], patterns)
            tracks.append(
                Track(
                    key=comparison_key, method_index=index, reference_index=reference_index, estimands=tuple(patterns)
                )
            )
    return tuple(tracks)


def _list_scored_patterns(spec: SimulationSpec, configured_method: ConfiguredMethod) -> list[str]:
    """Return the patterns of the estimands that the method returns and the study requests."""
    if spec.requested_estimands is None:
        return list(configured_method.estimands)
    return [
        requested if "*" in returned else returned
        for returned in configured_method.estimands
        for requested in spec.requested_estimands
        if match_either_name(returned, requested)
    ]


def _assign_references(spec: SimulationSpec, method_index: int, reference_label: str | None) -> dict[int, list[str]]:
    """Return, by the index of each other method, the estimand patterns for which it is this method's reference.

    An estimand's reference is the method `reference_label` if that returns it, and otherwise the first that does.
    """
    methods = spec.configured_methods
    priority = sorted(range(len(methods)), key=lambda index: methods[index].label != reference_label)
    patterns_by_reference: dict[int, list[str]] = {}
    for pattern in _list_scored_patterns(spec, methods[method_index]):
        reference_index = next(
            index for index in priority if any(match_either_name(pattern, name) for name in methods[index].estimands)
        )
        if reference_index != method_index:
            patterns_by_reference.setdefault(reference_index, []).append(pattern)
    return patterns_by_reference


def _compute_track_key(
    study: Study, spec: SimulationSpec, configured_method: ConfiguredMethod, code_fingerprint: str
) -> str:
    method = configured_method.method
    patterns = sorted(set(_list_scored_patterns(spec, configured_method)))
    user_estimands = [
        (estimand.name, estimand.kind, estimand.null, study.resolver.compute_fingerprint(estimand))
        for estimand in map(spec.find_estimand, patterns)
        if estimand and not estimand.is_versioned
    ]
    option_hashes = "" if method.is_pure else hash_referenced_contents(configured_method.options)

    # A study that spells out the default scales must find the tallies of one that omits them.
    has_default_scales = spec.scales is None or all(
        spec.scales == spec.get_default_scales(cell) for cell in study.cells
    )
    measure_keys = {
        type(measure).__name__: measure.get_cache_key(patterns) for measure in build_optional_measures(spec)
    }
    settings: dict[str, object] = {
        "options": method.options | configured_method.options if method.is_versioned else configured_method.options,
        "scales": None if has_default_scales else spec.scales,
        "levels": spec.get_levels(configured_method),
        "test": (spec.alpha, spec.alternative, filter_by_estimand(spec.null_values, patterns)),
        "measures": {name: key for name, key in measure_keys.items() if key is not None},
    }
    if method.structure is not None:
        settings["structure"] = method.structure
    return compute_digest(
        code_fingerprint,
        method.name,
        configured_method.default_estimand,
        patterns,
        user_estimands,
        to_canonical(settings),
        option_hashes,
    )
