"""Studies with compile=True have the samples, results and failures of the uncompiled functions."""

import inspect
import linecache
import math
import pickle

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from numba.core.runtime import _nrt_python, rtsys
from scipy import stats
from support import assert_same, draw_samples, get_row, run

import mcstudy
from mcstudy import Estimate
from mcstudy.execution import compile_hint
from mcstudy.model.compiled.function import CompiledFunction


def waiting_times(rng, n=20, mean=1.0):
    return {"y": rng.exponential(mean, n)}


def t_interval(y):
    if y.min() == y.max():
        raise ValueError("y is constant")
    return {"mean": mcstudy.Estimate(y.mean(), se=y.std(ddof=1) / len(y) ** 0.5, df=len(y) - 1)}


def declare_design(function, is_compiled):
    return mcstudy.design(function, truth=lambda mean: {"mean": mean}, compile=is_compiled)


def run_both_forms(design, method, **settings):
    """Return the results with compile=True, after asserting that they are those without it."""
    compiled, uncompiled = (
        run(
            design if isinstance(design, str) else declare_design(design, is_compiled),
            [method if isinstance(method, str) else mcstudy.method(method, compile=is_compiled)],
            **{"replicates": 300} | settings,
        )
        for is_compiled in (True, False)
    )
    assert_same(compiled, uncompiled)
    return compiled


@pytest.mark.parametrize(
    ("design", "method", "settings"),
    [
        (waiting_times, t_interval, {"grid": {"n": [2, 7, 8, 129, 1001]}}),
        (waiting_times, t_interval, {"priors": {"mean": "uniform(1, 3)"}}),
        (waiting_times, "t", {}),
        ("one_sample", t_interval, {"parameters": {"units": "percent"}, "alternative": "less"}),
        ("one_sample", t_interval, {"parameters": {"n": 2, "rounding": 100}}),
    ],
)
def test_results_equal_those_of_uncompiled_code(design, method, settings):
    assert len(run_both_forms(design, method, **settings).summary)


def test_prior_gives_each_replicate_its_own_parameter():
    results = run(declare_design(waiting_times, True), ["t"], {"n": 2000}, priors={"mean": "uniform(1, 9)"})
    assert get_row(results).coverage == pytest.approx(0.9, abs=4 * get_row(results).coverage_mcse)


def test_samples_are_identical_for_ragged_and_mixed_arrays():
    def mixed(rng, n=300, mean=0.0):
        x = rng.normal(mean, 2, n)
        count = rng.poisson(3)
        return {
            "y": x[x > 0],
            "centred": (x - x.mean()) / x.std(ddof=1),
            "count": count,
            "flags": rng.random((count, 2)) < 0.5,
            "integers": rng.integers(2, 9, size=3),
            "successes": rng.binomial(50, 0.4),
        }

    compiled, uncompiled = (
        draw_samples(declare_design(mixed, is_compiled), count=200, methods=["t"]) for is_compiled in (True, False)
    )
    for actual, expected in zip(compiled, uncompiled, strict=True):
        for name in expected:
            np.testing.assert_array_equal(actual[name], expected[name], strict=True)


def estimate_mean(values, *, scale=1.0):
    if values[0] > 2:
        raise RuntimeError(f"{values[0]:.2f} is too large")
    return {"mean": Estimate(np.mean(values), scale / math.sqrt(values.size), first=values[0])}


def test_failures_keep_their_reasons_messages_and_counts():
    def fragile(y, level):
        assert y[1] < 2, "outlier"
        if y[2] > 2:
            return None
        if y[3] > 2:
            return {"mean": Estimate(y[10**9], se=1)}
        if y[4] > 2:
            return {"mean": Estimate(np.log(-y[4]), se=1)}
        if y[5] > 2:
            return {"mean": Estimate(y[y[:5] > 0][0], se=1)}
        if y[6] > 2:
            return {"mean": Estimate(y[0], se=1, df=3, failed={"no convergence": y[7] > 1})}
        return estimate_mean(y, scale=2.0) if y[8] < 2 else {"mean": (0, level)}

    failures = run_both_forms(waiting_times, fragile, levels=[0.9, 0.95]).failures
    for text in ("AssertionError: outlier", "IndexError", "is too large", "no convergence", "RuntimeWarning"):
        assert failures.reason.str.contains(text).any(), text


def test_method_receives_options_rng_truth_and_hypothesis():
    def jittered(y, rng, truth, null_value, alternative, scale=1.0):
        mean = rng.normal(y.mean(), scale)
        p = mcstudy.tails.t(mean - null_value, 5, alternative)
        is_above = mean > truth["mean"]
        return Estimate(mean, limits=lambda level: stats.t.interval(level, 5, mean), p=p, is_above=is_above)

    results = run_both_forms(waiting_times, jittered, levels=[0.8, 0.99], null_values={"mean": 2}, alternative="less")
    assert set(results.extras.extra) == {"is_above"}


def test_exception_does_not_leak_arrays():
    def leaky(size):
        values = np.empty(size)
        return values[size] + values.size

    function = CompiledFunction(leaky, "leaky")
    _nrt_python.memsys_enable_stats()
    try:
        function.run_block(0, 1, {"size": 5}, None)
        before = rtsys.get_allocation_stats()
        _, (group,) = function.run_block(0, 1000, {"size": 5}, None)
        after = rtsys.get_allocation_stats()
    finally:
        _nrt_python.memsys_disable_stats()
    assert group.items is None
    assert after.alloc - before.alloc == after.free - before.free >= 1000


def call_scipy(y):
    return {"mean": Estimate(p=stats.ttest_1samp(y, 0).pvalue)}


def call_global_generator(y):
    return Estimate(np.random.normal(), se=1)


def call_unknown_sampler(y, rng):
    return Estimate(rng.dirichlet(y)[0], se=1)


def overflow_integer(y):
    return Estimate(float(len(y) ** 20), se=1)


@pytest.mark.parametrize(
    ("method", "expected_advice"),
    [(call_scipy, "Compute the statistic"), (call_global_generator, "argument rng"), (call_unknown_sampler, "gamma")],
)
def test_unsupported_code_is_rejected_with_its_line_and_advice(method, expected_advice):
    with pytest.raises(mcstudy.InputError, match=expected_advice) as error:
        run("one_sample", [mcstudy.method(method, compile=True)])
    assert f"line {method.__code__.co_firstlineno + 1}: return" in str(error.value)


def test_preflight_rejects_results_that_differ_when_compiled():
    with pytest.raises(mcstudy.InputError, match="different results with compile=True"):
        run("one_sample", [mcstudy.method(overflow_integer, compile=True)])


def test_compile_is_rejected_for_batch_code():
    with pytest.raises(mcstudy.InputError, match="per-replicate"):
        mcstudy.method(t_interval, batch=True, compile=True)


def test_notebook_function_follows_its_globals_and_survives_pickling(monkeypatch):
    source = "def get_offset():\n    return OFFSET\ndef shifted(y):\n    return {'mean': Estimate(get_offset(), 1)}\n"
    monkeypatch.setitem(linecache.cache, "cell.py", (len(source), None, source.splitlines(keepends=True), "cell.py"))
    namespace = {"Estimate": Estimate, "OFFSET": 1.0, "__name__": "__main__"}
    exec(compile(source, "cell.py", "exec"), namespace)
    method = mcstudy.method(namespace["shifted"], compile=True)
    pickled = cloudpickle.dumps(method)
    for offset in (1.0, 2.0):
        namespace["OFFSET"] = offset
        assert get_row(run("one_sample", [method], replicates=100)).mean_estimate == offset
    monkeypatch.delitem(linecache.cache, "cell.py")
    assert get_row(run("one_sample", [pickle.loads(pickled)], replicates=100)).mean_estimate == 1.0


def test_analyse_matches_scipy():
    y = np.array([1.2, 0.4, 3.1, 2.2, 0.9])
    study = {"design": "one_sample", "methods": [mcstudy.method(t_interval, compile=True)]}
    result = mcstudy.analyse(study, pd.DataFrame({"y": y})).iloc[0]
    assert (result.lower, result.upper) == pytest.approx(stats.ttest_1samp(y, 0).confidence_interval(0.9))


@pytest.mark.parametrize(("is_compiled", "expected_count"), [(False, 1), (True, 0)])
def test_long_uncompiled_run_suggests_compiling_once(is_compiled, expected_count, monkeypatch, capsys):
    monkeypatch.setattr(compile_hint, "_MIN_RUN_SECONDS", 0)
    monkeypatch.setattr(compile_hint, "_MIN_MEASURED_SECONDS", 0)
    run("one_sample", [mcstudy.method(t_interval, compile=is_compiled)], replicates=2000, grid={"n": [5, 6, 7]})
    assert capsys.readouterr().err.count("compile=True") == expected_count


def test_worker_processes_run_cached_machine_code(tmp_path):
    sources = "\n\n".join(map(inspect.getsource, (waiting_times, t_interval)))
    declarations = "design = mcstudy.design(waiting_times, truth={'mean': 1}, compile=True)\n"
    declarations += "method = mcstudy.method(t_interval, compile=True)\n"
    (tmp_path / "code.py").write_text(f"import mcstudy\n\n{sources}\n{declarations}")
    expected = run(declare_design(waiting_times, True), [mcstudy.method(t_interval, compile=True)], replicates=500)
    assert_same(run(f"{tmp_path}/code.py:design", [f"{tmp_path}/code.py:method"], replicates=500), expected)


@mcstudy.kernel
def read_element(values, index):
    return values[index]


def test_bad_index_in_user_kernel_is_a_failure():
    def read_far(y):
        return {"mean": Estimate(read_element(y, 10**12 if y[0] > 1 else 0), se=1.0)}

    results = run(declare_design(waiting_times, True), [mcstudy.method(read_far, compile=True)], replicates=300)
    assert get_row(results.failures).reason.startswith("IndexError")
    assert get_row(results).failure_rate == pytest.approx(math.exp(-1), abs=0.11)
