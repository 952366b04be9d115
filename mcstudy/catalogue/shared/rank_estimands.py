"""Estimands of the nonparametric methods. The designs of other families state their true values."""

import numpy as np

from mcstudy.catalogue.shared import rank_truths
from mcstudy.kernels.ranking.rounded_differences import compute_rounded_differences
from mcstudy.kernels.ranking.u_statistic import pairs_above
from mcstudy.model.estimand import Estimand

MEDIAN = Estimand("median", "location", definition=lambda y: np.nanmedian(y), description="the median of y")
PSEUDOMEDIAN = Estimand(
    "pseudomedian",
    "location",
    definition=rank_truths.approximate_pseudomedian,
    description="the median of the pairwise means of y",
)

INCREASE_PROBABILITY = Estimand(
    "chance_of_rise",
    "unitless",
    null=0.5,
    definition=lambda pre, post: rank_truths.approximate_increase_probability(compute_rounded_differences(post, pre)),
    description="the probability that post exceeds pre",
)
RANK_BISERIAL = Estimand(
    "rank_biserial",
    "unitless",
    null=0.0,
    definition=lambda pre, post: rank_truths.approximate_rank_biserial(compute_rounded_differences(post, pre)),
    description="the rank-biserial correlation of post minus pre",
)

SUPERIORITY = Estimand(
    "superiority",
    "unitless",
    null=0.5,
    definition=lambda y1, y2: pairs_above(y1[:, None], y2[:, None]).above[0] / (len(y1) * len(y2)),
    description="the probability that y2 exceeds y1",
)
ORDERED_SUPERIORITY = Estimand("ordered_superiority", "unitless", null=0.5)

# The true value is the Kolmogorov distance: the largest difference between the groups' distribution functions.
EQUAL_DISTRIBUTIONS = Estimand("equal_distributions", "unitless", null=0.0, is_omnibus=True)
# The true value is the range of the groups' probabilities of exceeding their pooled median.
EQUAL_MEDIANS = Estimand("equal_medians", "unitless", null=0.0, is_omnibus=True)
# The true value is the population's Kendall's W, which is 0 if and only if the trials have equal mean ranks.
CONCORDANCE = Estimand(
    "concordance",
    "unitless",
    null=0.0,
    definition=lambda y: rank_truths.approximate_concordance(y),
    description="Kendall's W of the columns of y",
)
