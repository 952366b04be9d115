"""F tests and eta squared from sums of squares, which are shaped (replicate,)."""

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.statistics.groups import GroupMoments
from mcstudy.model import tails
from mcstudy.model.estimate import Estimate

ZERO_ERROR_VARIANCE = "there is no error variance"


def require_upper_tail(alternative: str) -> None:
    """Raise `InputError` if `alternative` is "less". For an omnibus test, "greater" is the same as "two-sided"."""
    if alternative == "less":
        raise InputError(
            'alternative = "less" is not valid for an omnibus test, which tests whether a non-directional effect size '
            'is above 0. Use "two-sided" or "greater", or list only directional methods.'
        )


def run_f_test(
    effect_ss: FloatArray, effect_df: float, error_ss: FloatArray, error_df: float, alternative: str
) -> Estimate:
    """Test the sum of squares `effect_ss` against `error_ss`. A replicate fails if `error_ss` is 0."""
    require_upper_tail(alternative)
    p = tails.f(effect_ss / error_ss * (error_df / effect_df), effect_df, error_df)
    return Estimate(p=p, failed={ZERO_ERROR_VARIANCE: error_ss == 0})


def run_one_way_anova(groups: GroupMoments, alternative: str) -> Estimate:
    """Test whether `groups` have equal means, with one pooled variance."""
    between_df = len(groups.sizes) - 1
    return run_f_test(
        groups.compute_between_ss(), between_df, groups.compute_within_ss(), groups.within_df, alternative
    )


def estimate_eta_squared(effect_ss: FloatArray, error_ss: FloatArray) -> Estimate:
    """Estimate partial eta squared. Under the null hypothesis its mean is effect df / (effect df + error df)."""
    total_ss = effect_ss + error_ss
    return Estimate(effect_ss / total_ss, failed={ZERO_ERROR_VARIANCE: total_ss == 0})
