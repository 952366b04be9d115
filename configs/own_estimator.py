"""Yuen's test for trimmed means, and the quantity that it estimates."""

from scipy import stats

import mcstudy


@mcstudy.estimand(null=0, kind="effect")
def trimmed_difference(y1, y2):
    return stats.trim_mean(y2, 0.2) - stats.trim_mean(y1, 0.2)


def _estimate_trimmed_mean(y):
    """Return each replicate's 20% trimmed mean, its squared SE and its df (Yuen 1974)."""
    n = len(y)
    trim_count = int(0.2 * n)
    ordered = y.copy()
    ordered.sort(axis=0)
    retained_count = n - 2 * trim_count
    winsorized = ordered.clip(ordered[trim_count], ordered[n - trim_count - 1])
    squared_se = winsorized.var(axis=0) * n / (retained_count * (retained_count - 1))
    return ordered[trim_count : n - trim_count].mean(axis=0), squared_se, retained_count - 1


@mcstudy.method(batch=True)
def yuen(y1, y2):
    mean1, v1, df1 = _estimate_trimmed_mean(y1)
    mean2, v2, df2 = _estimate_trimmed_mean(y2)
    df = (v1 + v2) ** 2 / (v1**2 / df1 + v2**2 / df2)
    return {"trimmed_difference": mcstudy.Estimate(mean2 - mean1, se=(v1 + v2) ** 0.5, df=df)}
