import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import get_row

import mcstudy


def summarise_rejections(rejection_count, count=2000, failed_count=0, **settings):
    p_values = np.repeat([0.01, 0.5, np.nan], [rejection_count, count - rejection_count, failed_count])
    return mcstudy.summarise(pd.DataFrame({"p": p_values, "id": np.arange(len(p_values))}), p="p", truth=0, **settings)


def read_view(results):
    return " ".join(repr(results).split())


@pytest.mark.parametrize("rejection_count", [74, 76, 100, 125, 126])
def test_consistency_is_whether_the_wilson_interval_contains_nominal(rejection_count):
    interval = stats.binomtest(rejection_count, 2000).proportion_ci(0.99, "wilson")
    is_consistent = interval.low <= 0.05 <= interval.high
    results = summarise_rejections(rejection_count)
    assert ("undecided ≈" if is_consistent else "undecided ≠") in read_view(results)
    for text in (read_view(results), results._repr_html_()):
        assert ("consistent with nominal" in text) == is_consistent


@pytest.mark.parametrize(("rejection_count", "failed_count"), [(80, 0), (100, 0), (117, 0), (100, 9)])
def test_suggested_tolerance_is_the_smallest_that_holds(rejection_count, failed_count):
    view = read_view(summarise_rejections(rejection_count, failed_count=failed_count))
    tolerance = float(re.search(r"tolerance = (\d\.\d+)", view)[1])
    for offset, expected in ((0, "holds"), (-0.01, "undecided")):
        results = summarise_rejections(rejection_count, failed_count=failed_count, tolerance=tolerance + offset)
        assert get_row(results).size_verdict == expected


def test_suggested_replicates_usually_decide_an_exact_test():
    count = int(re.search(r"about ([\d,]+) replicates", read_view(summarise_rejections(100)))[1].replace(",", ""))
    for rejection_count in stats.binom.ppf([0.025, 0.975], count, 0.05).astype(int):
        assert get_row(summarise_rejections(rejection_count, count)).size_verdict == "holds"
