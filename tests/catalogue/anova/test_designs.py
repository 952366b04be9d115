"""Properties that all the ANOVA designs share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import as_batch, assert_near, run

from mcstudy.catalogue.anova.factorial import type_3
from mcstudy.catalogue.anova.one_way import anova, welch_anova
from mcstudy.errors import InputError


@pytest.mark.parametrize(
    ("design", "parameters"),
    [
        ("k_groups", {"means": 0.1, "n": [3, 7, 11], "distribution": "t(2)"}),
        ("k_groups", {"rounding": 30, "covariate_r": 0.4, "distribution": "exponential"}),
        ("factorial", {"units": "percent", "means": [[100, 110], [300, 330], [70, 77]], "n": [[3, 4], [5, 6], [2, 9]]}),
        ("factorial", {"means": [[0.1, 0.3], [0.8, 1.0]]}),
    ],
)
def test_true_null_is_recognised_despite_rounding_error(design, parameters):
    scales = ["log"] if "units" in parameters else ["raw"]
    estimand = "ab_effect" if design == "factorial" else "equal_means"
    assert run(design, None, parameters, replicates=10, scales=scales, estimands=[estimand]).summary.null_true.all()


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([(0, 1), (1e9, 1), (0, 2.0**-20)]))
def test_p_values_are_invariant_to_row_order_group_codes_origin_and_unit(seed, units):
    rng = np.random.default_rng(seed)
    cell_sizes = [2, 3, 4, 2, 3, 5]
    a = np.repeat([1, 1, 2, 2, 3, 3], cell_sizes)
    b = np.repeat([1, 2] * 3, cell_sizes)
    y = np.rint(rng.normal(size=len(a)) * 2**20) / 2**20
    order = rng.permutation(len(a))
    transformed = as_batch(units[0] + units[1] * y[order]), as_batch(10 * a[order]), as_batch(b[order] - 1)
    for method, count in ((anova, 2), (welch_anova, 2), (type_3, 3)):
        expected = method.function(*map(as_batch, (y, a, b)[:count]), "two-sided")
        for name, actual in method.function(*transformed[:count], "two-sided").items():
            assert np.asarray(actual.p) == pytest.approx(np.asarray(expected[name].p), abs=1e-5 if units[0] else 1e-10)


@pytest.mark.parametrize("design", ["k_groups", "factorial", "repeated_measures", "multivariate"])
def test_omnibus_test_accepts_greater_and_rejects_less(design):
    two_sided, greater = (
        run(design, replicates=200, alternative=alternative).summary for alternative in ("two-sided", "greater")
    )
    assert list(two_sided.rejection) == list(greater.rejection)
    with pytest.raises(InputError, match="omnibus"):
        run(design, replicates=200, alternative="less")


@pytest.mark.parametrize(
    ("design", "parameters", "message"),
    [
        ("k_groups", {"means": [0, 0, 0], "n": [5, 5]}, r"n must be .* list of 3 \(one for each group\), not 2"),
        ("k_groups", {"means": [1]}, "2 to 1,000 groups"),
        ("k_groups", {"means": [0, 0], "units": "percent"}, "means must be above 0"),
        ("k_groups", {"means": [[1, 2], [3, 4]], "units": "percent"}, "nested lists"),
        ("k_groups", {"covariate_means": [0, 1]}, "requires covariate_r"),
        ("k_groups", {"n": 4_000_000}, "the limit is 10,000,000"),
        ("factorial", {"means": [1, 0, 0, 0, 0, 0]}, r"list of 4 \(one for each cell.*, not 6"),
        ("factorial", {"means": [[1, 0], [0]]}, "2 rows"),
        ("factorial", {"means": [[1, 0], 0]}, "2 rows"),
        ("factorial", {"means": [[1, 0]]}, "1 by 2"),
        ("repeated_measures", {"correlation": -0.5}, "above -0.5"),
        ("repeated_measures", {"trials": 4, "sd": [1, 2, 3]}, r"sd must be .* list of 4 \(one for each trial\), not 3"),
        ("multivariate", {"means": [[0, 0], [0, 0, 1]]}, r"list of 2 \(one for each outcome\), not 3"),
        ("multivariate", {"means": [0, 0], "sd": [1, 1, 1]}, "each of 2 groups"),
    ],
)
def test_invalid_list_parameters_raise_input_error(design, parameters, message):
    with pytest.raises(InputError, match=message):
        run(design, None, parameters)


@pytest.mark.parametrize(
    ("design", "method", "prior"),
    [
        ("k_groups", "anova", "sd"),
        ("k_groups", "tukey", "means"),
        ("factorial", "type_3", "means"),
        ("repeated_measures", "rm_anova", "correlation"),
        ("multivariate", "wilks", "correlation"),
    ],
)
def test_exact_tests_have_nominal_size_under_a_prior(design, method, prior):
    summary_row = run(design, [method], priors={prior: "beta(2, 2)"}, replicates=20_000).summary.iloc[0]
    assert summary_row.null_true
    assert_near(summary_row, "rejection", 0.05)
