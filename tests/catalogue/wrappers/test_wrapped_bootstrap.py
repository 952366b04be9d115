"""The method `bootstrap` around another method."""

import numpy as np
import pytest
from support import get_row, run, run_with_samples

import mcstudy
from mcstudy import Estimate
from mcstudy.errors import InputError


def bootstrap(method, **options):
    return {"name": "bootstrap", "method": method, "resamples": 199, **options}


@pytest.mark.parametrize("interval", ["percentile", "bca", "t"])
@pytest.mark.parametrize(
    ("design", "method", "estimand", "parameters"),
    [
        ("two_groups", "welch", "difference", {"n": 9, "n2": 14}),
        ("paired", "paired_t", "change", {}),
        ("mediation", "sobel", "indirect", {"n": 30}),
    ],
)
def test_wrapper_equals_the_bootstrap_of_moments(design, method, estimand, parameters, interval):
    methods = [bootstrap(None, interval=interval), bootstrap(method, interval=interval, label="wrapped")]
    settings = {"replicates": 30, "keep": "estimates", "estimands": [estimand], "alternative": "greater"}
    estimates = run(design, methods, parameters, **settings).estimates
    columns = ["estimate", "lower", "upper", "p_value"]
    expected, actual = (estimates[estimates.method == label][columns] for label in ("bootstrap", "wrapped"))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("size", [4, [2, 3, 7]])
def test_clusters_are_resampled_whole_and_relabelled(size):
    def average_cluster_means(y1, cluster1, y2, cluster2):
        assert (len(set(cluster1)), len(set(cluster2))) == (9, 9)
        first, second = (
            np.mean([y[labels == label].mean() for label in set(labels)])
            for y, labels in ((y1, cluster1), (y2, cluster2))
        )
        return {"difference": second - first}

    method = bootstrap(average_cluster_means, resamples=999)
    parameters = {"clusters": 9, "size": size, "icc": 0.6}
    for sample, actual in run_with_samples("clustered", method, "difference", parameters, count=2):
        variance = 0
        for y, labels in ((sample["y1"], sample["cluster1"]), (sample["y2"], sample["cluster2"])):
            variance += np.var([y[labels == label].mean() for label in set(labels)]) / 9
        # The width between two quantiles of 999 resamples has a relative SE of 3%.
        assert actual.upper - actual.lower == pytest.approx(2 * 1.645 * np.sqrt(variance), rel=0.12)


def test_group_sizes_of_stacked_groups_are_fixed():
    def count_first_group(y, group):
        return {"first_size": Estimate(float(np.sum(group == 1)))}

    def stacked(rng):
        return {"y": rng.normal(size=12), "group": np.repeat([1, 2], [4, 8])}

    assert get_row(run(stacked, [bootstrap(count_first_group, interval="percentile")], replicates=3)).width == 0


def test_equal_length_arrays_of_a_design_without_a_schema_stay_paired():
    def twins(rng):
        y = rng.normal(size=10)
        return {"y1": y, "y2": y + 1}

    results = run(twins, [bootstrap(lambda y1, y2: {"gap": np.mean(y2 - y1)})], replicates=3)
    assert get_row(results).width == pytest.approx(0, abs=1e-12)


def test_inner_random_numbers_differ_between_resamples_and_not_between_runs():
    @mcstudy.method(batch=True)
    def noise(y, rng):
        return {"mean": rng.normal()}

    first, second = (
        run("one_sample", [bootstrap(noise, resamples=999)], replicates=count, keep="estimates").estimates
        for count in (3, 40)
    )
    np.testing.assert_array_equal(first.upper, second.upper[:3])
    assert second.upper.mean() == pytest.approx(1.645, abs=4 * 0.067 / np.sqrt(40))


def test_resamples_that_raise_are_excluded_and_counted():
    def mean_without_repeats(y):
        if y[0] == y[1]:
            raise ValueError("the first two values are equal")
        return {"mean": y.mean()}

    results = run("one_sample", [bootstrap(mean_without_repeats)], {"n": 5}, replicates=20)
    assert get_row(results.extras).value == pytest.approx(0.2, abs=4 * 0.4 / np.sqrt(20 * 199))


@pytest.mark.parametrize(
    ("design", "method", "message"),
    [
        ("proportion", bootstrap("wald"), "counts"),
        ("two_groups", bootstrap("f_ratio", interval="t"), "an estimate with an se"),
        ("two_groups", bootstrap({"name": "welch", "label": "w"}), "takes no label"),
    ],
)
def test_invalid_study_is_refused(design, method, message):
    with pytest.raises(InputError, match=message):
        run(design, [method], replicates=5)


@pytest.mark.parametrize("interval", ["percentile", "bca"])
def test_resamples_may_have_fewer_events_than_the_target(interval):
    results = run("survival", [bootstrap("exponential", interval=interval)], {"n": 50, "events": 60}, replicates=5)
    assert get_row(results).failure_rate == 0
    assert get_row(results.extras, extra="undefined_resamples").value == 0
