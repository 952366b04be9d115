"""A library's interval function, checked from pytest.

Usage: pytest configs/test_library_interval.py
"""

from scipy import stats

import mcstudy


@mcstudy.method(batch=True)
def scipy_welch(y1, y2, level):
    return stats.ttest_ind(y2, y1, equal_var=False).confidence_interval(level)


def test_scipy_welch_interval_has_nominal_coverage():
    study = {
        "design": "two_groups",
        "methods": [scipy_welch],
        "estimands": ["difference"],
        "levels": [0.90, 0.95],
        "grid": {"n": [10, 40], "sd2": [50, 150]},
    }
    mcstudy.run(study).check()
