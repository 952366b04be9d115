"""Estimands of the ANOVA designs.

The true value of an omnibus hypothesis is an effect size, which is 0 if and only if the hypothesis holds.
"""

from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.model.estimand import Estimand
from mcstudy.model.reference import compute_group_mean


def _compute_pair_reference(name: str, y: Array, group: Array) -> FloatArray:
    """Compute the mean of group i, for the estimand difference_i_j."""
    return compute_group_mean(y, group, int(name.split("_")[1]) - 1)


EQUAL_MEANS = Estimand("equal_means", "unitless", null=0.0, is_omnibus=True)
EQUAL_VARIANCES = Estimand("equal_variances", "unitless", null=0.0, is_omnibus=True)
SPHERICITY = Estimand("sphericity", "unitless", null=0.0, is_omnibus=True)
ETA_SQUARED = Estimand("eta_squared", "unitless")
PARTIAL_ETA_SQUARED = Estimand("partial_eta_squared", "unitless")

EQUAL_ADJUSTED_MEANS = Estimand("equal_adjusted_means", "unitless", null=0.0, is_omnibus=True)
EQUAL_SLOPES = Estimand("equal_slopes", "unitless", null=0.0, is_omnibus=True)
ADJUSTED_DIFFERENCES = Estimand("adjusted_1_*", "effect")

PAIRWISE_DIFFERENCES = Estimand("difference_*_*", "effect", reference=_compute_pair_reference)
FAMILYWISE = Estimand("familywise", null=0.0, definition=lambda: 0.0)
