"""`analyse` uses or refuses each setting of a study."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import get_row, run

import mcstudy

GROUPS = mcstudy.sample({"design": "two_groups", "parameters": {"difference": 10}})
Y1, Y2 = (GROUPS.y[GROUPS.group == group] for group in (1, 2))
X = np.array([101, 202, 303, 407, 1005, 2009, 3007, 4003.0])
W = np.array([3, 1, 4, 1, 5, 9, 2, 6.0])
GROUP = np.repeat([1, 2], 4)


def analyse(design, method, table, **keys):
    return mcstudy.analyse({"design": design, "methods": [method], **keys}, table)


def test_equivalence_is_two_one_sided_tests_at_the_stated_alpha():
    margin = max(map(abs, stats.ttest_ind(Y2, Y1, equal_var=False).confidence_interval(0.95)))
    for factor, expected in ((1.001, True), (0.999, False)):
        keys = {"alpha": 0.025, "equivalence_margins": {"difference": factor * margin}}
        assert get_row(analyse("two_groups", "welch", GROUPS, **keys)).equivalent == expected


def test_smallest_effect_of_a_mean_is_measured_from_its_null_value():
    table = pd.DataFrame({"y": [399, 401, 400.5, 398.5, 402, 400]})
    keys = {"null_values": {"mean": 400}, "smallest_effect": {"mean": 10}}
    assert get_row(analyse("one_sample", "t", table, **keys)).non_clinical == "most likely trivial"


@pytest.mark.parametrize("smallest", [0.1, -0.3])
def test_magnitude_of_r_follows_fisher_z(smallest):
    table = mcstudy.sample({"design": "correlation", "parameters": {"r": 0.3, "n": 20}})
    actual = get_row(analyse("correlation", "fisher_z", table, smallest_effect={"r": smallest}))
    z = stats.norm(np.sign(smallest) * np.arctanh(actual.estimate), 17**-0.5)
    expected = z.sf(np.arctanh(abs(smallest))), z.cdf(-np.arctanh(abs(smallest)))
    assert (actual.beneficial, actual.harmful) == pytest.approx(expected, abs=2e-4)


def test_magnitude_of_an_sd_follows_chi_square():
    actual = get_row(analyse("one_sample", "chi_square", pd.DataFrame({"y": Y1}), smallest_effect={"sd": 45}))
    assert actual.beneficial == pytest.approx(stats.chi2.cdf(19 * Y1.var() / 45**2, 19), abs=2e-4)


def test_smallest_effect_in_sds_uses_the_pooled_sd():
    in_units = get_row(
        analyse("two_groups", "welch", GROUPS, smallest_effect={"difference": 0.2 * np.sqrt((Y1.var() + Y2.var()) / 2)})
    )
    in_sds = get_row(analyse("two_groups", "welch", GROUPS, smallest_effect={"difference": "0.2 sd"}))
    assert in_sds.beneficial == pytest.approx(in_units.beneficial)


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("kolmogorov_smirnov", {"equivalence_margins": {"equal_distributions": 0.1}}, "cannot be used"),
        ("kolmogorov_smirnov", {"smallest_effect": {"equal_distributions": 0.1}}, "cannot be used"),
        ("kolmogorov_smirnov", {"target_width": 1}, "cannot be used"),
        ("cohen", {"smallest_effect": {"standardized": "0.2 sd"}}, "Give a number"),
        ("welch", {"smallest_effect": {"difference": "small"}}, "a number of SDs"),
    ],
)
def test_setting_that_cannot_apply_is_refused(method, keys, message):
    with pytest.raises(mcstudy.InputError, match=message):
        analyse("two_groups", method, GROUPS, **keys)
    if "target_width" not in keys:
        with pytest.raises(mcstudy.InputError, match=message):
            run("two_groups", [method], replicates=10, **keys)


def test_output_states_sidedness_decisions_and_simulation_settings(command, tmp_path):
    GROUPS.to_csv(tmp_path / "d.csv", index=False)
    settings = [
        "methods=welch",
        "alternative=greater",
        "equivalence_margins.difference=200",
        "replicates=5",
        "levels=0.1",
    ]
    status, out, _ = command("analyse", "two_groups", "d.csv", *settings, "--out", "result.csv")
    assert status == 0
    for text in ("one-sided (greater)", "welch: equivalent", "only to simulation: replicates", "write 0.9"):
        assert text in out
    assert list(pd.read_csv(tmp_path / "result.csv").alternative) == ["greater"]


def test_equal_decimal_changes_have_no_variance():
    pre = np.array([101, 202, 303, 407, 1005, 2009, 3007, 4003])
    table = pd.DataFrame({"group": np.repeat([1, 2], 4), "pre": pre / 10, "post": (pre + 1) / 10})
    analysis = mcstudy.analyse({"design": "controlled_trial"}, table)
    assert (analysis.estimate == 0).all()
    assert list(analysis.p_value.dropna()) == pytest.approx([1] * 4)


def test_method_that_indexes_truth_gets_nan_for_real_data():
    def compare_with_truth(y1, y2, truth):
        return {"difference": mcstudy.Estimate(y2.mean() - y1.mean(), error=truth["difference"])}

    assert get_row(analyse("two_groups", compare_with_truth, GROUPS)).estimate == pytest.approx(Y2.mean() - Y1.mean())


@pytest.mark.parametrize(
    ("design", "measurements", "other_columns", "keys"),
    [
        ("regression", {"x_1": X, "x_2": W, "y": 3 * X + 7}, {}, {}),
        ("validity", {"x": X, "y": X + 1}, {}, {}),
        ("mediation", {"x": X, "y": X + 1}, {"m": W}, {}),
        ("two_groups_covariate", {"x": X, "y": X + 1}, {"group": GROUP}, {}),
        ("controlled_trial", {"pre": X, "post": 2 * X + 1}, {"group": GROUP}, {}),
        ("repeated_measures", {"y_1": X, "y_2": X + 1, "y_3": X + 3}, {}, {}),
        ("k_groups", {"x": X, "y": X + 1}, {"group": GROUP}, {"methods": ["ancova"]}),
        ("crossover", {"y_1": X, "y_2": X + 1}, {"sequence": np.repeat(["RT", "TR"], 4)}, {}),
    ],
)
def test_exact_fit_has_the_same_p_values_in_tenths_as_in_integers(design, measurements, other_columns, keys):
    in_integers, in_tenths = (
        mcstudy.analyse({"design": design, **keys}, (pd.DataFrame(measurements) / divisor).assign(**other_columns))
        for divisor in (1, 10)
    )
    np.testing.assert_allclose(in_tenths.p_value, in_integers.p_value, atol=1e-9)
    assert list(in_tenths.se == 0) == list(in_integers.se == 0)
