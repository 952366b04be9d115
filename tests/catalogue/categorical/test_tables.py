"""Contingency tables and paired categories, against SciPy, statsmodels and R."""

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats import contingency_tables as sm
from support import as_batch, assert_near, assert_reference, get_row, run, run_with_samples

import mcstudy
from mcstudy.catalogue.categorical import contingency, paired_binary, paired_categories

WIDE = {"n": 45, "table": [[3, 1, 2, 0.3], [1, 4, 2, 0], [2, 2, 1, 0.3]]}
SQUARE = [[20, 10, 5], [3, 30, 15], [0, 5, 40]]


def get_p_value(result):
    (estimate,) = result.values()
    return np.asarray(estimate.p)[0]


@pytest.mark.parametrize(("method", "power"), [("pearson", 1), ("likelihood_ratio", 0)])
def test_chi_square_tests_match_scipy_and_fail_for_an_empty_margin(method, power):
    pairs = run_with_samples("contingency", method, "cramers_v", WIDE, 40)
    assert any(actual.failed for _, actual in pairs)
    for sample, actual in pairs:
        counts = sample["counts"].astype(int)
        assert bool(actual.failed) == (not counts.sum(0).all())
        if not actual.failed:
            assert actual.p_value == pytest.approx(stats.chi2_contingency(counts, False, power).pvalue, rel=1e-9)
            assert not power or actual.estimate == pytest.approx(stats.contingency.association(counts), rel=1e-9)


def test_two_by_two_table_matches_published_values():
    counts = as_batch([[28, 72], [15, 85]])
    assert_reference("chi_cramer_v", contingency.pearson(counts)["cramers_v"].estimate[0])
    assert_reference("chi_pearson", contingency.pearson(counts)["cramers_v"].extras["chi_square"][0])
    assert_reference("chi_lr_p", get_p_value(contingency.likelihood_ratio(counts)))
    assert_reference("chi_yates_p", get_p_value(contingency.yates(counts)))
    assert_reference("chi_fisher_p", get_p_value(contingency.fisher(counts)))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[5, 5], [5, 5]], True),
        ([[4, 8], [8, 16]], False),  # one expected count of 4
        ([[2, 5, 5, 5, 5], [2, 5, 5, 5, 5]], True),  # exactly a fifth are small
        ([[1, 5, 5, 5, 5], [1, 5, 5, 5, 5]], False),
        ([[2, 4, 5, 5, 5], [2, 4, 5, 5, 5]], False),
    ],
)
def test_conditions_met_follows_fields_rule(counts, expected):
    assert contingency.pearson(as_batch(counts))["cramers_v"].extras["conditions_met"][0] == expected


def test_independent_table_is_null_and_enumeration_agrees_with_sampling():
    cell = {"n": 14, "table": np.outer([0.1, 0.7], [0.3, 0.9, 0.7]).tolist()}
    enumerated, sampled = (get_row(run("contingency", ["pearson"], cell, exact=exact)) for exact in (True, False))
    assert enumerated.null_true
    assert_near(sampled, "rejection", enumerated.rejection)
    assert_near(sampled, "mean_estimate", enumerated.mean_estimate)


@pytest.mark.parametrize(
    ("design", "study_keys", "message"),
    [
        ("contingency", {"parameters": {"table": [1, 2]}}, "table must be two or more equally long lists"),
        ("contingency", {"parameters": {"table": 3}}, "table must be two or more equally long lists"),
        ("contingency", {"parameters": {"table": [[1, 2], [1]]}}, "equally long"),
        ("contingency", {"parameters": {"table": [[1, 0], [1, 0]]}}, "no row or column that is all 0"),
        ("contingency", {"parameters": {"table": [[1, -1], [1, 1]]}}, "table must be at least 0"),
        ("contingency", {"methods": ["fisher"]}, "requires a 2 × 2 table, not 2 × 3"),
        ("contingency", {"parameters": {"n": 10**9}, "exact": True}, "exact: there are too many"),
        ("paired_categories", {"parameters": {"table": [[1, 2, 3], [1, 2, 3]]}}, "table must be square"),
        ("repeated_binary", {"parameters": {"risks": 0.5}}, "risks must be a list of two or more"),
        ("repeated_binary", {"parameters": {"n": 5_000_000}}, "the limit is 10,000,000"),
        ("repeated_binary", {"parameters": {"risks": [0.5] * 40}, "exact": True}, "exact: there are"),
    ],
)
def test_invalid_input_raises_input_error(design, study_keys, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run(design, **study_keys)


@pytest.mark.parametrize("correlation", [0, 0.5, 0.99])
def test_pattern_probabilities_match_bivariate_normal(correlation):
    probabilities = paired_binary.compute_pattern_probabilities((0.2, 0.7), correlation)
    assert (probabilities[1].sum(), probabilities[:, 1].sum(), probabilities.sum()) == pytest.approx(
        (0.2, 0.7, 1), abs=1e-13
    )
    both = paired_binary.compute_pattern_probabilities((0.5, 0.5), correlation)[1, 1]
    assert both == pytest.approx(1 / 4 + np.arcsin(correlation) / (2 * np.pi), abs=1e-13)  # Sheppard's formula


@pytest.mark.parametrize("method", ["mcnemar", "mcnemar_corrected", "mcnemar_exact"])
def test_mcnemar_matches_statsmodels(method):
    for sample, actual in run_with_samples(
        "paired_binary", method, "risk_difference", {"n": 9, "p": 0.2, "p2": 0.3}, 60
    ):
        pairs = sample["pairs"]
        # With as many gains as losses, statsmodels's correction overshoots; R's mcnemar.test gives 1 too.
        tied = pairs[0, 1] == pairs[1, 0]
        expected = 1 if tied else sm.mcnemar(pairs, method == "mcnemar_exact", method != "mcnemar").pvalue
        assert actual.p_value == pytest.approx(expected, rel=1e-9)
        assert actual.estimate == pytest.approx((pairs[:, 1].sum() - pairs[1].sum()) / 9)


@pytest.mark.parametrize(("gains", "losses"), [(0.5, 1), (6, 3), (900, 500), (1e6, 1e6)])
@pytest.mark.parametrize("replicate_count", [5, 4000])
def test_exact_mcnemar_matches_binomial_for_any_block_size(gains, losses, replicate_count):
    pairs = (
        np.random.default_rng(3).poisson([[[9], [gains]], [[losses], [9]]], (2, 2, replicate_count))
        + np.eye(2)[..., None]
    )
    changes = stats.binom(pairs[0, 1] + pairs[1, 0], 0.5)
    lower_tail, upper_tail = changes.cdf(pairs[0, 1]), changes.sf(pairs[0, 1] - 1)
    for alternative, expected in {
        "less": lower_tail,
        "greater": upper_tail,
        "two-sided": np.minimum(2 * lower_tail, 2 * upper_tail),
    }.items():
        p = paired_binary.mcnemar_exact(pairs, alternative)["risk_difference"].p
        np.testing.assert_allclose(p, np.minimum(expected, 1), rtol=1e-10)


def test_one_sided_mcnemar_matches_scipy():
    pairs = as_batch([[7, 12], [4, 9]])
    unchanged = as_batch([[7, 0], [0, 9]])
    assert_reference("mcnemar_p", get_p_value(paired_binary.mcnemar_exact(pairs, "two-sided")))
    assert get_p_value(paired_binary.mcnemar(pairs, "greater")) == pytest.approx(stats.norm.sf(2))
    for alternative in ("less", "greater"):
        assert get_p_value(paired_binary.mcnemar_exact(pairs, alternative)) == pytest.approx(
            stats.binomtest(12, 16, 0.5, alternative).pvalue
        )
        assert (
            get_p_value(paired_binary.mcnemar(unchanged, alternative))
            == get_p_value(paired_binary.mcnemar_exact(unchanged, alternative))
            == 1
        )


def test_paired_wald_se_equals_se_of_subject_changes():
    changes = np.repeat([0, 1, -1], [16, 12, 4])
    fit = paired_binary.wald(as_batch([[7, 12], [4, 9]]))["risk_difference"]
    assert (fit.estimate[0], fit.se[0]) == pytest.approx((changes.mean(), changes.std() / np.sqrt(32)))


def test_cochran_q_matches_statsmodels():
    y = [[int(digit) for digit in subject] for subject in ["110", "100", "111", "010", "110", "100", "000", "101"]]
    assert_reference("cochran_q", paired_binary.cochran_q(as_batch(y))["equal_risks"].extras["chi_square"][0])
    cell = {"n": 4, "risks": [0.1, 0.2, 0.4, 0.2], "correlation": 0.7}
    for sample, actual in run_with_samples("repeated_binary", "cochran_q", "equal_risks", cell, 40):
        assert bool(actual.failed) == (not sample["y"].var(1).any())
        assert actual.failed or actual.p_value == pytest.approx(sm.cochrans_q(sample["y"]).pvalue, rel=1e-9)


@pytest.mark.parametrize(
    ("design", "method", "cell"),
    [
        ("paired_binary", "mcnemar_exact", {"n": 25, "p": 0.3, "p2": 0.6}),
        ("repeated_binary", "cochran_q", {"n": 7, "risks": [0.2, 0.5, 0.8]}),
        ("paired_categories", "ordinal_homogeneity", {"n": 9, "table": SQUARE}),
    ],
)
def test_enumeration_agrees_with_sampling(design, method, cell):
    enumerated = get_row(run(design, [method], cell, exact=True))
    assert_near(get_row(run(design, [method], cell)), "rejection", enumerated.rejection)


def test_stuart_maxwell_matches_statsmodels():
    result = paired_categories.stuart_maxwell(as_batch(SQUARE))
    assert_reference("stuart_maxwell", result["equal_margins"].extras["chi_square"][0])
    cell = {"n": 14, "table": (np.eye(4) * 4 + np.tri(4) + 0.5).tolist()}
    pairs = run_with_samples("paired_categories", "stuart_maxwell", "equal_margins", cell, 60)
    assert any(actual.failed for _, actual in pairs)
    for sample, actual in pairs:
        discordant_counts = sample["pairs"] + sample["pairs"].T
        assert bool(actual.failed) == (np.linalg.matrix_rank(np.diag(discordant_counts.sum(0)) - discordant_counts) < 3)
        if not actual.failed:
            expected = sm.SquareTable(sample["pairs"], shift_zeros=False).homogeneity().pvalue
            assert actual.p_value == pytest.approx(expected, rel=1e-9)


def test_ordinal_homogeneity_matches_r():
    # coin::mh_test(as.table(matrix(c(20,10,5, 3,30,15, 0,5,40), 3, byrow = TRUE)), scores = list(response = 1:3))
    expected = 0.00020829709987001
    assert get_p_value(paired_categories.ordinal_homogeneity(as_batch(SQUARE), "two-sided")) == pytest.approx(
        expected, rel=1e-9
    )
    assert get_p_value(paired_categories.ordinal_homogeneity(as_batch(SQUARE), "greater")) == pytest.approx(
        expected / 2, rel=1e-9
    )
