"""Masked samples in the engine: what methods receive, on every scale and in every layout."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats
from support import assert_near, draw_samples, get_row, run

import mcstudy
from mcstudy.catalogue import registry
from mcstudy.kernels.special.f_tails import compute_f_p_values
from mcstudy.model.sample import build_batch_sample
from mcstudy.model.scales import Scale
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.user_inputs import prepare_for_built_in_method
from mcstudy.study.study import Study


@mcstudy.design(batch=True, outcome=("y1", "y2"))
def random_allocation(rng, n=30):
    y = rng.lognormal(size=n)
    is_treated = rng.random(n) < 0.5
    # The hidden values are outside the domain of the log and root scales.
    return {"y1": np.ma.array(np.where(is_treated, -1, y), mask=is_treated), "y2": np.ma.array(y, mask=~is_treated)}


@mcstudy.design(outcome=("pre", "post"), truth={"change": 0.0})
def varying_pairs(rng):
    n = rng.integers(12, 15)
    pre, post = rng.lognormal(size=(2, n))
    return {"pre": np.ma.masked_where(rng.random(n) < 0.1, pre), "post": np.ma.masked_greater(post, 3)}


@pytest.mark.parametrize(
    ("method", "scale"), [("welch", "raw"), ("welch", "log"), ("welch", "rank"), ("pooled_d", "root")]
)
def test_built_in_method_gets_each_groups_observed_values(method, scale):
    estimates = run(random_allocation, [method], replicates=8, keep="estimates", scales=[scale]).estimates
    for sample, actual in zip(
        draw_samples(random_allocation, count=8, methods=["welch"]), estimates.itertuples(), strict=True
    ):
        y1, y2 = sample["y1"].compressed(), sample["y2"].compressed()
        transform = {"raw": np.asarray, "log": np.log, "root": np.sqrt, "rank": stats.rankdata}[scale]
        y1, y2 = np.split(transform(np.r_[y1, y2]), [len(y1)])
        assert actual.p_value == pytest.approx(stats.ttest_ind(y1, y2, equal_var=method != "welch").pvalue)


def test_random_group_codes_take_one_call_for_each_set_of_group_sizes():
    @mcstudy.design(batch=True, outcome="y")
    def random_groups(rng):
        return {"y": np.ma.masked_greater(rng.normal(size=24), 1.5), "group": rng.integers(1, 3, 24)}

    estimates = run(random_groups, ["anova"], replicates=20, keep="estimates").estimates
    for sample, actual in zip(draw_samples(random_groups, methods=["anova"]), estimates.itertuples(), strict=True):
        groups = [np.ma.compressed(sample["y"][sample["group"] == code]) for code in (1, 2)]
        assert actual.p_value == pytest.approx(stats.f_oneway(*groups).pvalue)
    study = Study.read({"design": random_groups, "methods": ["welch_anova"]})
    sample = CellSimulator(study.spec, study.cells[0]).draw(0, 2000)
    prepared = prepare_for_built_in_method(sample, study.spec.configured_methods[0], ("y",))
    assert all((arrays["group"] == arrays["group"][:, :1]).all() for _, arrays in prepared.groups)
    assert len(prepared.groups) <= 25 * 26 / 2


def test_percent_effect_refers_to_the_mean_of_the_observed_control_subjects():
    parameters = {"units": "percent", "dropout": 0.3}
    estimates = run("controlled_trial", ["change_scores"], parameters, replicates=5, keep="estimates").estimates
    for replicate, sample in enumerate(draw_samples("controlled_trial", parameters, 5), 1):
        own, stated = (
            get_row(estimates, replicate=replicate, scale="raw", against=against) for against in ("own", "stated")
        )
        assert stated.estimate == pytest.approx(100 * own.estimate / sample["post1"].mean())


def test_subject_needs_every_array_that_the_method_takes():
    def count_subjects(pre):
        return {"count": len(pre)}

    estimates = run(varying_pairs, ["paired_t", count_subjects], replicates=10, keep="estimates").estimates
    for replicate, sample in enumerate(draw_samples(varying_pairs, count=10, methods=["paired_t"]), 1):
        expected = stats.ttest_1samp(np.ma.compressed(sample["post"] - sample["pre"]), 0).pvalue
        assert get_row(estimates, replicate=replicate, estimand="change").p_value == pytest.approx(expected)
        assert get_row(estimates, replicate=replicate, estimand="count").estimate == np.ma.count(sample["pre"])


@pytest.mark.parametrize("batch", [False, True])
def test_masked_method_gets_masks_and_no_hidden_value(batch):
    @mcstudy.method(batch=batch, masked=True)
    def count_missing(post):
        assert (np.isnan(post.data) == post.mask).all()
        if post.mask[0].any():
            raise ValueError("the first value is missing")
        return {"count": post.mask.sum(axis=0)}

    estimates = run(varying_pairs, [count_missing], replicates=40, keep="estimates").estimates
    masks = [
        np.ma.getmaskarray(sample["post"]) for sample in draw_samples(varying_pairs, count=40, methods=["paired_t"])
    ]
    np.testing.assert_array_equal(estimates.estimate, [np.nan if mask[0] else mask.sum() for mask in masks])


def test_truth_is_that_of_the_complete_data():
    @mcstudy.design(batch=True, outcome="y")
    def truncated(rng):
        return {"y": np.ma.masked_greater(rng.normal(size=50), 0)}

    summary_row = get_row(run(truncated, ["t"], replicates=2000))
    assert summary_row.truth == pytest.approx(0, abs=4 * summary_row.truth_mcse)
    assert summary_row.mean_estimate == pytest.approx(-np.sqrt(2 / np.pi), abs=4 * summary_row.bias_mcse)


@pytest.mark.parametrize("parameters", [{"n": 30}, {"n": 6}, {"n": 30, "units": "percent"}])
def test_padded_methods_equal_their_results_on_complete_cases_in_one_call(parameters):
    parameters = parameters | {"dropout": 0.3, "pre_tests": 2, "responses": 5}
    methods = [
        method for method in registry.get_design_methods(registry.get_designs()["controlled_trial"]) if method.padded
    ]
    study = Study.read(
        {"design": "controlled_trial", "methods": [method.name for method in methods], "parameters": parameters}
    )
    simulator = CellSimulator(study.spec, study.cells[0])
    block = ScaledBlock(simulator.draw_block(0, 40), simulator.get_scale("raw"))
    for configured in study.spec.configured_methods:
        regrouped = configured.with_changes(method=configured.method.__replace__(padded=False))
        padded_results = block.evaluate(configured)
        for name, expected in block.evaluate(regrouped).items():
            actual = padded_results[name]
            np.testing.assert_array_equal(actual.valid_mask, expected.valid_mask)
            np.testing.assert_allclose(actual.inference.estimate, expected.inference.estimate, rtol=1e-7, atol=1e-9)
            for level, interval in expected.inference.intervals.items():
                np.testing.assert_allclose(actual.inference.intervals[level], interval, rtol=1e-6, atol=1e-7)
            if expected.inference.p_value is not None:
                np.testing.assert_allclose(actual.inference.p_value, expected.inference.p_value, atol=1e-8)
    group_counts = {
        len(sample.deferred_groups)
        for sample in block.sample.selections.values()
        if sample.deferred_groups[0].indices is None
    }
    assert group_counts == {1}


def test_sufficient_statistics_are_exact_when_few_subjects_are_left():
    parameters = {"n": 20, "dropout": 0.85, "effect": 5}
    results = run("controlled_trial", ["control_error", "mover"], parameters, replicates=40_000, levels=[0.5, 0.9])
    for level in (0.5, 0.9):
        assert_near(get_row(results, method="control_error", level=level), "coverage", level)
    assert_near(get_row(results, estimand="response_variance", level=0.9), "rejection", 0.05)
    pooled = np.ma.concatenate(
        [sample["pre1"] for sample in draw_samples("controlled_trial", parameters, 2000)]
    ).compressed()
    assert stats.kstest(pooled, stats.norm(400, np.hypot(50, 10)).cdf).pvalue > 1e-4


def test_missing_values_do_not_affect_ranks():
    y = np.ma.array([[3.0], [1], [2], [9], [2]], mask=[[0], [1], [0], [1], [0]])
    (ranked,) = build_batch_sample({"y": y}, 1).apply_scale(Scale("rank"), ["y"]).replicates
    assert ranked["y"].tolist() == [3, None, 1.5, None, 1.5]


def test_sample_and_analyse_reproduce_a_replicate_of_a_users_design():
    @mcstudy.method(masked=True)
    def count_missing(pre, post):
        return {"count": pre.mask.sum() - post.mask.sum()}

    study = {"design": varying_pairs, "methods": ["paired_t", count_missing]}
    expected = mcstudy.run(study | {"keep": "estimates"}, replicates=4, jobs=1, progress=False).estimates
    for replicate, rows in expected.groupby("replicate"):
        assert list(mcstudy.analyse(study, mcstudy.sample(study, replicate)).estimate) == pytest.approx(
            list(rows.estimate)
        )


@pytest.mark.parametrize("method", ["fit", {"name": "gee", "correlation": "independence"}])
def test_formula_fits_the_complete_rows(method):
    model = {"formula": "y ~ x + C(visit)", "index": ["subject", "visit"], "missing": {"y": "expit(a + x)", "x": 0.2}}
    model["variables"] = {"x": {"per": "subject"}}
    parameters = {"n_subject": 30, "n_visit": 3, "a": -1, "b_x": 5, "b_intercept": 100, "units": "percent"}
    study = {"design": "formula", "model": model, "methods": [method], "parameters": parameters, "scales": ["raw"]}
    estimates = mcstudy.run(study | {"keep": "estimates"}, replicates=3, jobs=1, progress=False).estimates
    for actual in estimates.query("against == 'own' and estimand.str.endswith('b_x')").itertuples():
        table = mcstudy.sample(study, actual.replicate)
        assert table.x.isna().groupby(table.subject).nunique().max() == 1
        assert actual.estimate == pytest.approx(smf.ols("y ~ x + C(visit)", table).fit().params.x)


def test_formula_probability_of_missingness_is_its_expression():
    model = {"formula": "y ~ x", "missing": {"x": "expit(-1 + y)"}}
    (sample,) = draw_samples("formula", {"n": 20_000}, 1, model=model)
    for rows in (sample["y"] > 0, sample["y"] <= 0):
        expected = special.expit(sample["y"][rows] - 1).mean()
        assert stats.binomtest(sample["x"].mask[rows].sum(), rows.sum(), expected).pvalue > 1e-4


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ({"z": 0.1}, "variable in model.missing"),
        ({"arm": 0.1}, "fixed by the layout"),
        ({"x": "y"}, "must be a probability"),
        ({"x": "rate"}, "name in model.missing"),
    ],
)
def test_invalid_missing_table_is_refused(missing, message):
    model = {"formula": "y ~ x + arm", "variables": {"arm": {"levels": ["a", "b"]}}, "missing": missing}
    with pytest.raises(mcstudy.InputError, match=message):
        run("formula", None, {"n": 20}, model=model)


@pytest.mark.parametrize("replicate_count", [1, 13])
def test_weighted_kernels_agree_with_numpy(replicate_count):
    rng = np.random.default_rng(1)
    values = 1e6 + rng.normal(size=(17, 3, replicate_count))
    weights = rng.integers(0, 4, (17, replicate_count))
    with_nan = np.where(weights[:, None] > 0, values, np.nan)
    means, products = mcstudy.kernels.cross_products(with_nan, weights=weights)
    _, variances = mcstudy.kernels.mean_variance(with_nan, weights)
    _, masked_variances = mcstudy.kernels.mean_variance(np.ma.masked_invalid(with_nan))
    np.testing.assert_allclose(masked_variances, np.nanvar(with_nan, axis=0, ddof=1), rtol=1e-8)
    for index, frequencies in enumerate(weights.T):
        repeated = np.repeat(values[..., index], frequencies, axis=0)
        np.testing.assert_allclose(means[:, index], repeated.mean(axis=0), rtol=1e-14)
        np.testing.assert_allclose(products[..., index], np.cov(repeated.T) * (len(repeated) - 1), rtol=1e-7)
        np.testing.assert_allclose(variances[:, index], repeated.var(axis=0, ddof=1), rtol=1e-8)


def test_f_p_values_with_varying_df_agree_with_scipy():
    rng = np.random.default_rng(2)
    df1, df2 = np.floor(10 ** rng.uniform(0, 4, (2, 1001)))
    statistic = np.r_[0, np.inf, 1, stats.f.ppf(rng.random(998), df1[3:], df2[3:])]
    for alternative, tail in {"less": stats.f.cdf, "greater": stats.f.sf}.items():
        expected = tail(statistic, df1, df2)
        np.testing.assert_allclose(compute_f_p_values(statistic, df1, df2, alternative), expected, atol=1e-9)
