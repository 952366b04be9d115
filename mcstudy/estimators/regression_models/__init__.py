"""Linear, generalised linear, ordinal and mixed models and GEE, fitted to a block of replicates at once."""

from mcstudy.estimators.regression_models.data import RandomTerm, RegressionData
from mcstudy.estimators.regression_models.fitting import (
    fit_gee,
    fit_regression,
    split_replicates,
    validate_model,
    validate_size,
)
from mcstudy.estimators.regression_models.inference import ContrastEstimate, JointTest, RegressionFit
from mcstudy.estimators.regression_models.likelihood_ratio import compute_likelihood_ratio, compute_profile_interval

__all__ = [
    "ContrastEstimate",
    "JointTest",
    "RandomTerm",
    "RegressionData",
    "RegressionFit",
    "compute_likelihood_ratio",
    "compute_profile_interval",
    "fit_gee",
    "fit_regression",
    "split_replicates",
    "validate_model",
    "validate_size",
]
