"""Track keys must change with every setting on which an optional measure depends."""

from mcstudy.simulation.preflight import run_preflight
from mcstudy.simulation.track_keys import compute_base_keys
from mcstudy.study.study import Study


def compute_welch_key(**settings):
    study = Study.read({"design": "two_groups", "methods": ["welch", "cohen"], **settings})
    return compute_base_keys(study, run_preflight(study).spec, {"welch": "", "cohen": ""})[0]


def test_each_optional_measure_setting_changes_the_track_key():
    variants = [
        {},
        {"target_width": 10},
        {"target_width": 20},
        {"keep": "estimates"},
        {"equivalence_margins": {"difference": [-1, 1]}},
        {"equivalence_margins": {"difference": [-1, 2]}},
        {"smallest_effect": {"difference": 1}},
        {"smallest_effect": {"difference": 2}},
        {"smallest_effect": {"difference": 2}, "magnitude_rules": {"clear": 0.1}},
    ]
    assert len({compute_welch_key(**settings) for settings in variants}) == len(variants)


def test_setting_for_another_estimand_leaves_the_track_key_unchanged():
    settings = {"smallest_effect": {"standardized": 0.2}, "equivalence_margins": {"standardized": [-0.2, 0.2]}}
    assert compute_welch_key(**settings) == compute_welch_key()
