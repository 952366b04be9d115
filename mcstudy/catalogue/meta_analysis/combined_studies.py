"""Independent studies of one effect, each reported as a z score."""

from typing import Annotated

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.kernels.statistics.moments import mean, mean_variance
from mcstudy.model import tails
from mcstudy.model.design import design
from mcstudy.model.estimand import Estimand
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method
from mcstudy.model.parameters import Count, ParameterSpec, Size
from mcstudy.model.schema import Schema, Variable
from mcstudy.model.subjects import select_generator

MEAN_EFFECT = Estimand("mean_effect", "unitless", 0.0)
EQUAL_EFFECTS = Estimand("equal_effects", "unitless", 0.0)


def _compute_truths(effect: float, heterogeneity: float) -> dict[str, float]:
    return {"mean_effect": effect, "equal_effects": heterogeneity}


@design(
    batch=True,
    deferred=True,
    truth=_compute_truths,
    schema=Schema(Variable("z"), size_parameters=("studies",)),
    estimands=[MEAN_EFFECT, EQUAL_EFFECTS],
)
def combined_studies(
    rng: BatchGenerator,
    studies: Size = 5,
    n: Count = 20,
    effect: float = 0.0,
    heterogeneity: Annotated[float, ParameterSpec(at_least=0)] = 0.0,
) -> dict[str, FloatArray]:
    """Independent studies that each compare two groups by a z test (array z, a signed score for each study).

    studies: the number of studies
    n: the size of each group in each study
    effect: the mean over studies of the true standardized difference
    heterogeneity: the SD over studies of the true standardized difference
    """
    z_mean = effect * np.sqrt(n / 2)
    z_sd = np.sqrt(1 + heterogeneity**2 * n / 2)
    return {"z": select_generator(rng, studies, 1, size_margin=2).normal(z_mean, z_sd, studies)}


@method(batch=True, deferred=True, estimands=[MEAN_EFFECT], designs=["combined_studies"])
def stouffer(z: FloatArray, alternative: str) -> dict[str, Estimate]:
    """Stouffer's combined test: the sum of the z scores divided by the square root of their number."""
    return {"mean_effect": Estimate(p=tails.normal(mean(z) * np.sqrt(len(z)), alternative))}


@method(batch=True, deferred=True, estimands=[EQUAL_EFFECTS], designs=["combined_studies"])
def compare_results(z: FloatArray) -> dict[str, Estimate]:
    """The chi-square test of homogeneity of the studies' z scores. For two, it is the z test of (z1 - z2) / √2."""
    df = len(z) - 1
    return {"equal_effects": Estimate(p=tails.chi_square(mean_variance(z)[1] * df, df))}
