"""Brown and Forsythe's test of equal means."""

from mcstudy.catalogue.anova.estimands import EQUAL_MEANS
from mcstudy.estimators.anova import require_upper_tail
from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.statistics.groups import split, summarise_groups
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import method


@method(batch=True, deferred=True, estimands=[EQUAL_MEANS], designs=["k_groups"], usual=False)
def brown_forsythe_anova(y: Array, group: Array, alternative: str) -> dict[str, Estimate]:
    """Brown and Forsythe's (1974) F* test of means, which allows unequal variances. Its numerator df is k − 1."""
    require_upper_tail(alternative)
    groups = summarise_groups(split(y, group))
    sizes = groups.sizes[:, None]
    terms = (1 - sizes / sizes.sum()) * groups.variances
    denominator = terms.sum(axis=0)
    denominator_df = 1 / ((terms / denominator) ** 2 / (sizes - 1)).sum(axis=0)
    p_value = tails.f(groups.compute_between_ss() / denominator, len(sizes) - 1, denominator_df)
    return {"equal_means": Estimate(p=p_value, failed={"no group has any variance": denominator == 0})}
