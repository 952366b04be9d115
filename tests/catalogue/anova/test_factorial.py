"""Two-factor ANOVA, against statsmodels and reference values."""

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm
from support import assert_reference, get_row, run, run_with_samples

CROSSED = {"n": [[3, 7], [6, 2], [4, 9]], "means": [[1, 0], [0, 0.5], [0, 1]], "sd": 1}


@pytest.mark.parametrize("ss_type", [2, 3])
def test_unbalanced_factorial_matches_statsmodels(ss_type):
    for estimand, term in (("a_effect", "C(a, Sum)"), ("b_effect", "C(b, Sum)"), ("ab_effect", "C(a, Sum):C(b, Sum)")):
        for sample, actual in run_with_samples("factorial", f"type_{ss_type}", estimand, CROSSED, count=2):
            table = anova_lm(smf.ols("y ~ C(a, Sum) * C(b, Sum)", pd.DataFrame(sample)).fit(), typ=ss_type)
            assert actual.p_value == pytest.approx(table["PR(>F)"][term], rel=1e-9)


@pytest.mark.parametrize("means", [{"means": [[1, 0], [0, 0], [0, 0]]}, {"means": [1, 0, 0, 0, 0, 0], "a_levels": 3}])
def test_interaction_power_matches_reference(means):
    summary_row = get_row(run("factorial", ["type_3"], means | {"sd": 1}), estimand="ab_effect")
    assert_reference("anova_interaction_power", summary_row.rejection, summary_row.rejection_mcse)
    assert 60 * summary_row.truth**2 == pytest.approx(10 / 3)
