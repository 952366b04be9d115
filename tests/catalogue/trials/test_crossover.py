import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from model_reference import assert_model_reference
from support import assert_agrees, assert_near, draw_samples, get_row, run, run_with_samples

import mcstudy
from mcstudy.catalogue.trials.crossover import EFFECT

MARGINS = {"effect": [-20, 25]}
FULL_REPLICATE = ["TRTR", "RTRT"]


def simulate_equivalence(method, design="crossover", estimand="effect", **parameters):
    results = run(
        design,
        [method],
        parameters | {"units": "percent"},
        scales=["log"],
        equivalence_margins={estimand: [-20, 25]},
        replicates=200_000,
    )
    return get_row(results.extras, extra="equivalence", against="own")


def convert_to_long_form(sample):
    records = [
        {"subject": subject, "period": period, "test": float(sequence[period] == "T"), "y": y}
        for subject, (sequence, values) in enumerate(zip(sample["sequence"], sample["y"], strict=True))
        for period, y in enumerate(values)
    ]
    return pd.DataFrame(records)


@pytest.mark.parametrize(
    ("sequences", "n"),
    [
        (["TR", "RT"], [4, 7]),
        (FULL_REPLICATE, [3, 5]),
        (["TRR", "RTR", "RRT"], [2, 3, 4]),
        (["RR", "TT", "RT", "TR"], 3),
    ],
)
def test_anova_matches_statsmodels_on_unbalanced_sequences(sequences, n):
    parameters = {"sequences": sequences, "n": n, "period_effect": 7, "effect": 10, "carryover": 4}
    for sample, actual in run_with_samples("crossover", "anova", "effect", parameters, count=2):
        fit = smf.ols("y ~ C(subject) + C(period) + test", convert_to_long_form(sample)).fit()
        assert_agrees(actual, fit.t_test("test"))


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize("sequences", [FULL_REPLICATE, ["TRR", "RTR", "RRT"], ["TRT", "RTR"]])
def test_abel_reference_cv_matches_the_anova_of_the_reference_periods(sequences):
    parameters = {"sequences": sequences, "n": 4, "units": "percent", "cv": 40, "period_effect": 10}
    study = {"design": "crossover", "parameters": parameters}
    table = mcstudy.sample(study)
    long_form = convert_to_long_form({"sequence": table.sequence, "y": np.log(table.filter(like="y_").to_numpy())})
    variance = smf.ols("y ~ C(subject) + C(period)", long_form.query("test == 0")).fit().scale
    actual = get_row(run("crossover", ["abel"], parameters, replicates=1).extras, extra="reference_cv").value
    assert actual == pytest.approx(100 * math.sqrt(math.expm1(variance)))


@pytest.mark.parametrize(
    ("scenario", "method", "parameters"),
    [
        ("10 in each", "anova", {"n": 10, "cv": 20, "effect": -5}),
        ("20 in each", "anova", {"n": 20, "cv": 30, "effect": -10, "sequences": FULL_REPLICATE}),
        ("crossover, 6 in each", "anova", {"n": 6, "cv": 30, "effect": 25}),
        ("EMA ABEL", "abel", {"n": 17, "cv": 35, "effect": 29.4796, "sequences": FULL_REPLICATE}),
        ("FDA RSABE", "rsabe", {"n": 16, "cv": 30, "effect": 25, "sequences": FULL_REPLICATE}),
    ],
)
def test_probability_of_equivalence_matches_the_reference_values(scenario, method, parameters):
    actual = simulate_equivalence(method, **parameters)
    assert_model_reference("bioequivalence", scenario, "", actual.value, actual.value_mcse)


def test_parallel_groups_match_the_reference_value():
    sd = 100 * math.expm1(math.sqrt(math.log1p(0.35**2)))
    actual = simulate_equivalence("student", "two_groups", "difference", n=52, n2=49, sd=sd, difference=-5)
    assert_model_reference("bioequivalence", "parallel", "", actual.value, actual.value_mcse)


@pytest.mark.parametrize("cv", [20, 30])
def test_plan_finds_the_exact_sample_size(cv):
    study = {
        "design": "crossover",
        "scales": ["log"],
        "parameters": {"units": "percent", "cv": cv, "effect": -5},
        "equivalence_margins": MARGINS,
        "plan": {"goal": "equivalence", "at_least": 0.8},
        "replicates": 60_000,
    }
    n = get_row(mcstudy.plan(study, jobs=1, progress=False).plan).value
    if cv == 20:
        assert_model_reference("bioequivalence", "equal sequences", "", 2 * n)
    else:
        assert n == 20


def test_plan_for_a_scaled_rule_needs_no_margins_and_reports_no_size():
    parameters = {"units": "percent", "cv": 45, "effect": -10, "sequences": FULL_REPLICATE}
    study = {"design": "crossover", "methods": ["abel"], "parameters": parameters, "replicates": 20_000}
    solution = get_row(
        mcstudy.plan(study | {"plan": {"goal": "equivalence", "at_least": 0.8}}, jobs=1, progress=False).plan
    )
    below, at = (
        simulate_equivalence("abel", n=n, **parameters).value
        for n in (int(solution.value) - 2, int(solution.value) + 1)
    )
    assert below < 0.8 < at
    assert math.isnan(solution["size"])


def test_carryover_biases_a_two_period_trial_by_half_its_size():
    actual = get_row(
        run("crossover", None, {"effect": 10, "carryover": 8, "period_effect": [0, 30]}, replicates=20_000)
    )
    assert actual.truth == 10
    assert_near(actual, "bias", -4)


def test_sequence_labels_determine_the_sign_in_real_data():
    table = pd.DataFrame({"sequence": ["tr", "RT", "TR", "rt"], "y_1": [15, 10, 25, 21], "y_2": [10, 16, 21, 26]})
    assert get_row(mcstudy.analyse({"design": "crossover"}, table)).estimate == pytest.approx(5)
    with pytest.raises(mcstudy.InputError, match="one letter"):
        mcstudy.analyse({"design": "crossover"}, table.assign(sequence=["AB", "BA", "AB", "BA"]))


@pytest.mark.parametrize(
    ("method", "parameters", "message"),
    [
        ("anova", {"cv": 30}, 'cv needs units = "percent"'),
        ("anova", {"cv": 30, "error": 30, "units": "percent"}, "cv replaces error"),
        ("anova", {"sequences": ["RR", "TT"]}, "cannot be estimated"),
        ("anova", {"sequences": ["RT", "TRT"]}, "same number of periods"),
        ("abel", {"units": "percent"}, "gives R twice"),
        ("abel", {"sequences": FULL_REPLICATE}, "scale"),
        ("rsabe", {"sequences": ["TRR", "RTR"], "units": "percent"}, "period effects cancel"),
    ],
)
def test_invalid_studies_are_rejected(method, parameters, message):
    with pytest.raises(mcstudy.InputError, match=message):
        run("crossover", [method], parameters, replicates=10)


def test_sequences_may_differ_between_replicates():
    @mcstudy.design(truth={"effect": 3.0})
    def randomized_trial(rng):
        sequence = rng.permutation(["RT", "TR"] * 5)
        is_test = np.array([[letter == "T" for letter in label] for label in sequence])
        return {"sequence": sequence, "y": rng.normal(size=(10, 2)) + 3 * is_test}

    methods = ["crossover.anova"]
    estimates = run(randomized_trial, methods, replicates=6, keep="estimates").estimates
    for sample, actual in zip(
        draw_samples(randomized_trial, count=6, methods=methods), estimates.itertuples(), strict=True
    ):
        differences = sample["y"][:, 1] - sample["y"][:, 0]
        expected = (differences[sample["sequence"] == "RT"].mean() - differences[sample["sequence"] == "TR"].mean()) / 2
        assert actual.estimate == pytest.approx(expected)


def test_reference_mean_uses_the_sequences_of_each_replicate():
    y = np.repeat([[[1.0], [10.0]], [[100.0], [1000.0]]], 2, axis=-1)
    sequence = np.array([["RT", "TR"], ["TR", "RT"]])
    np.testing.assert_allclose(EFFECT.reference(y, sequence), [500.5, 55.0])
