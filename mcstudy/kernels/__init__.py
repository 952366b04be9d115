"""Compiled code that designs and methods share. The replicate is the last axis of every array."""

from mcstudy.kernels.ranking.ranks import midranks
from mcstudy.kernels.ranking.u_statistic import pairs_above
from mcstudy.kernels.regression.glm import logistic_fit, poisson_fit
from mcstudy.kernels.regression.least_squares import sweep
from mcstudy.kernels.sampling.resampling import resample, resampled_means
from mcstudy.kernels.special.critical_values import chi_square_critical, f_critical, t_critical
from mcstudy.kernels.special.elementary import exp, log
from mcstudy.kernels.statistics.groups import split
from mcstudy.kernels.statistics.memoization import once_per_count
from mcstudy.kernels.statistics.weighted import cross_products, mean, mean_variance

__all__ = [
    "chi_square_critical",
    "cross_products",
    "exp",
    "f_critical",
    "log",
    "logistic_fit",
    "mean",
    "mean_variance",
    "midranks",
    "once_per_count",
    "pairs_above",
    "poisson_fit",
    "resample",
    "resampled_means",
    "split",
    "sweep",
    "t_critical",
]
