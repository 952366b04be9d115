"""Build the manifest of a resolved study."""

import json

from mcstudy.execution.resolved_study import ResolvedStudy
from mcstudy.hashing import compute_digest
from mcstudy.model.varying_options import list_operands
from mcstudy.scoring.tallies import Track
from mcstudy.simulation.cell import enumerate_outcomes
from mcstudy.storage.manifest import Manifest, TrackEntry, build_manifest


def build_study_manifest(resolved_study: ResolvedStudy) -> Manifest:
    """Build the manifest of `resolved_study`, whose fingerprint covers its settings, tracks and cells."""
    study = resolved_study.study
    settings = study.to_dict(resolved_study.spec)
    identity = json.dumps([settings, [track.key for track in resolved_study.tracks]], sort_keys=True)
    return build_manifest(
        study=settings,
        code_fingerprints=_collect_code_fingerprints(resolved_study),
        parameter_names=study.grid.names,
        varied_names=[name for name in study.grid.varied if name in settings["grid"]],
        cells=study.cells,
        replicate_counts=_count_replicates(resolved_study),
        tracks=[_build_track_entry(resolved_study, track) for track in resolved_study.tracks],
        fingerprint=compute_digest(identity, [cell.key for cell in study.cells]),
        extra_metadata={
            "notices": list(resolved_study.spec.notices),
            "specified": _list_specified_names(resolved_study),
            **_list_option_operands(resolved_study),
            "libraries": resolved_study.library_versions,
        },
    )


def _list_specified_names(resolved_study: ResolvedStudy) -> dict[str, object]:
    """Return the names of the parameters, and of each method's options, that the study sets."""
    methods = resolved_study.spec.configured_methods
    return {
        "parameters": sorted(set().union(*resolved_study.study.grid.assignments)),
        "options": {
            configured.label: list((configured.method.inner and configured.method.structure) or configured.options)
            for configured in methods
        },
    }


def _list_option_operands(resolved_study: ResolvedStudy) -> dict[str, object]:
    """Return the key `option_operands`: by label, the names other than the design's that a method's options use."""
    spec = resolved_study.spec
    names_by_label = {
        configured.label: names
        for configured in spec.configured_methods
        if (names := [name for name in list_operands(configured) if name not in spec.design.parameters])
    }
    return {"option_operands": names_by_label} if names_by_label else {}


def _count_replicates(resolved_study: ResolvedStudy) -> list[int]:
    """Return each cell's number of replicates, which in an exact study is its number of outcomes."""
    study = resolved_study.study
    if resolved_study.spec.exact:
        return [len(enumerate_outcomes(resolved_study.spec, cell)[1]) for cell in study.cells]
    return [study.settings.replicates] * len(study.cells)


def _build_track_entry(resolved_study: ResolvedStudy, track: Track) -> TrackEntry:
    methods = resolved_study.spec.configured_methods
    label = methods[track.method_index].label
    if track.reference_index is None:
        summary_keys = resolved_study.preflight.summary_keys.get(label, ())
        return TrackEntry(key=track.key, method=label, reference=None, rows=summary_keys)
    return TrackEntry(key=track.key, method=label, reference=methods[track.reference_index].label, rows=[])


def _collect_code_fingerprints(resolved_study: ResolvedStudy) -> dict[str, str]:
    study = resolved_study.study
    user_estimands = [estimand for estimand in resolved_study.spec.estimands if estimand.is_from_user_file]
    return {
        "design": study.design_fingerprint,
        **resolved_study.method_fingerprints,
        **{estimand.name: study.resolver.compute_fingerprint(estimand) for estimand in user_estimands},
    }
