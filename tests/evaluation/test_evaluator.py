"""`evaluate_method` on arrays, without a study."""

import warnings

import numpy as np
import pytest
from scipy import stats
from support import get_row, run
from user_code_examples import estimate_mean, normal_batch

import mcstudy
from mcstudy import Estimate, InputError
from mcstudy.catalogue.means.one_sample import t
from mcstudy.evaluation.evaluator import EvaluationContext, evaluate_method
from mcstudy.evaluation.failures import Failure
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.sample import build_batch_sample

Y = np.random.default_rng(1).normal(0.3, 1, (12, 40))


def evaluate_mean(method, y=Y, null_value=0.0, **context):
    sample = build_batch_sample({"y": y}, y.shape[-1])
    context = EvaluationContext(null_values={"mean": null_value}, **context)
    return evaluate_method(ConfiguredMethod(label=method.name, method=method), sample, context)["mean"]


@pytest.mark.parametrize("method", [t, mcstudy.method(estimate_mean)])
@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize("null_value", [0.5, np.linspace(-1, 1, Y.shape[-1])])
def test_derived_intervals_and_p_values_match_scipy(method, alternative, null_value):
    result = evaluate_mean(method, null_value=null_value, levels=(0.8, 0.95), alternative=alternative)
    expected = stats.ttest_1samp(Y - null_value, 0, alternative=alternative)
    assert result.valid_mask is None
    np.testing.assert_allclose(result.inference.p_value, expected.pvalue, rtol=1e-9)
    for level in (0.8, 0.95):
        expected_interval = stats.ttest_1samp(Y, 0).confidence_interval(level)
        np.testing.assert_allclose(result.inference.intervals[level], expected_interval, rtol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_each_failed_replicate_is_attributed_to_its_first_reason(seed):
    bad_input, raises, reported, not_finite = np.random.default_rng(seed).random((4, Y.shape[-1])) < 0.3

    @mcstudy.method(batch=True)
    def fail_by_index(y):
        indices = y[0].astype(int)
        if raises[indices].any():
            raise ValueError("singular")
        return {"mean": Estimate(np.where(not_finite[indices], np.nan, y[0]), failed={"diverged": reported[indices]})}

    indices = np.arange(Y.shape[-1], dtype=float)
    result = evaluate_mean(fail_by_index, indices[None], input_failures=[Failure("input", "input", bad_input)])
    reasons = ["input", "ValueError: singular", "diverged", "the estimate is NaN or infinite"]
    expected = np.select([bad_input, raises, reported, not_finite], reasons, "")
    assert {failure.message: failure.mask.tolist() for failure in result.failures} == {
        reason: (expected == reason).tolist() for reason in reasons if reason in expected
    }
    np.testing.assert_array_equal(result.expand(result.inference.estimate), np.where(expected == "", indices, np.nan))


def test_warnings_are_returned_instead_of_emitted():
    @mcstudy.method
    def warn_on_negative(y):
        if y[0] < 0:
            warnings.warn("negative", stacklevel=1)
        return estimate_mean(y)

    with warnings.catch_warnings(action="error"):
        (warning,) = evaluate_mean(warn_on_negative).warnings.values()
    assert warning.message == "UserWarning: negative"
    assert warning.indices == np.flatnonzero(Y[0] < 0).tolist()


def test_method_with_a_fixed_level_is_evaluated_at_that_level():
    method = mcstudy.method(lambda y: {"mean": (y.min(), y.max())}, level=0.99)
    assert list(evaluate_mean(method, levels=(0.8, 0.9)).inference.intervals) == [0.99]


@pytest.mark.parametrize(("function", "name"), [(lambda y, rng: None, "rng"), (lambda y, truth: None, "truth")])
def test_argument_missing_from_the_context_is_rejected(function, name):
    with pytest.raises(InputError, match=f"takes `{name}`"):
        evaluate_mean(mcstudy.method(function))


def test_wrapper_method_matches_its_inner_method_on_a_subsample():
    @mcstudy.method(batch=True)
    def analyse_first_look(y, level, null_value):
        result = evaluate_mean(t, y[:5], null_value, levels=(level,))
        lower, upper = map(result.expand, result.inference.intervals[level])
        return {"mean": Estimate(lower=lower, upper=upper, p=result.expand(result.inference.p_value))}

    def estimate_first_look(y):
        return estimate_mean(y[:5])

    results = run(normal_batch, [analyse_first_look, estimate_first_look], null_values={"mean": 0.4}, replicates=300)
    actual = get_row(results, method="analyse_first_look")
    expected = get_row(results, method="estimate_first_look")
    for measure in ("coverage", "width", "rejection"):
        assert actual[measure] == pytest.approx(expected[measure], rel=1e-9)
