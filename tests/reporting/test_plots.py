"""Compare the data in each plot's artists with the result tables or with theory."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text
from scipy import stats
from support import draw_samples, get_row, run

import mcstudy
from mcstudy.replay import ReplayUnavailableError
from mcstudy.reporting.plots.layout import FacetLayout, PlotOptions
from mcstudy.reporting.plots.zip_plot import load_intervals
from mcstudy.reporting.result_frame import read_result_frame

STUDY = {
    "design": "two_groups",
    "methods": ["welch", "student"],
    "replicates": 2000,
    "levels": [0.9, 0.95],
    "smallest_effect": {"difference": 10},
    "parameters": {"n2": "2 * n", "sd2": 100},
    "grid": {"n": [5, 10, 20], "difference": [0, 30]},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return mcstudy.run(STUDY, tmp_path_factory.mktemp("study"), jobs=1)


def get_series_data(ax):
    """Return the x, the y and the error bar half-widths of each series in `ax`."""
    series = []
    for line, _, bars in ax.containers:
        half_widths = [np.ptp(segment[:, 1]) / 2 for bar in bars for segment in bar.get_segments()]
        series.append((*(np.array(values, float) for values in line.get_data()), np.array(half_widths)))
    return series


def get_panel_titles(figure):
    return [ax.get_title("left").replace("\n", " ") for ax in figure.axes]


def get_figure_text(figure):
    return " ".join(text.get_text().replace("\n", " ") for text in figure.findobj(Text))


def test_parameter_that_clashes_with_a_column_is_labelled_without_prefix():
    study = {"design": "count_outcome", "methods": ["poisson"], "smallest_effect": {"log_rate_ratio": 0.1}}
    results = mcstudy.run(study | {"grid": {"rate": [1, 3]}}, replicates=50, jobs=1, progress=False)
    assert "param_rate" in results.magnitudes
    assert results.plot("magnitudes", x="rate").axes[0].get_xlabel() == "rate"
    assert results.plot("magnitudes", param_rate=3).get_suptitle().endswith("rate = 3")


def test_coverage_plot_draws_each_row_once_with_error_bars_and_band(results):
    figure = results.plot("coverage", x="n")
    cases = [(level, difference) for level in (90, 95) for difference in (0, 30)]
    assert get_panel_titles(figure) == [f"{level}% limits, difference = {difference}" for level, difference in cases]
    for ax, (level, difference) in zip(figure.axes, cases, strict=True):
        for method, (x, y, bars) in zip(STUDY["methods"], get_series_data(ax), strict=True):
            rows = results.summary.query(
                f"method == '{method}' and level == {level / 100} and difference == {difference}"
            )
            np.testing.assert_allclose([x, y, bars], [rows.n, rows.coverage, 1.96 * rows.coverage_mcse])
            assert ax.get_ylim()[0] < min(y - bars) < max(y + bars) < ax.get_ylim()[1]
        band = ax.patches[0]
        edges = {90: (0.89, 0.91), 95: (0.945, 0.955)}[level]
        assert (band.get_y(), band.get_y() + band.get_height()) == pytest.approx(edges)


KEYS = st.sampled_from([None, "n", "n2", "difference", "method", "level"])


@given(KEYS, KEYS, KEYS)
def test_layout_gives_each_row_a_distinct_position_for_any_roles(results, x, colour, facet):
    rows = read_result_frame(results, "summary")
    try:
        layout = FacetLayout.from_options(rows, PlotOptions(x=x, colour=colour, facet=facet))
    except mcstudy.InputError as error:
        assert "more than one" in str(error)
    else:
        assert not rows.frame.duplicated(list({*layout.x, *layout.colour, *layout.facet})).any()


def test_size_and_power_plots_select_rows_with_true_and_false_nulls(results):
    welch = results.summary.query("method == 'welch' and level == 0.9")
    for plot_name, difference in (("size", 0), ("power", 30)):
        (ax,) = results.plot(plot_name, x="n").axes
        np.testing.assert_allclose(get_series_data(ax)[0][1], welch[welch.difference == difference].rejection)
    (ax,) = results.plot("power", x="difference", n=5).axes
    np.testing.assert_allclose(get_series_data(ax)[0][1], welch[welch.n == 5].rejection)


def test_p_value_plot_matches_p_values_table(results):
    (ax,) = results.plot("p_values", n=10).axes
    rates = results.p_values.query("method == 'student' and n == 10 and difference == 0 and level == 0.9")
    np.testing.assert_allclose(get_series_data(ax)[1][:2], [rates.threshold, rates.rejection])


def test_factorial_plots_match_summary_table(results):
    filters = {"level": 95, "method": "student"}
    rows = results.summary.query("method == 'student' and level == 0.95")
    np.testing.assert_allclose(get_series_data(results.plot("lollipop", **filters).axes[0])[0][0], rows.coverage)
    steps = results.plot("nested_loop", x="difference", **filters).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(steps[:-1], rows.sort_values(["difference", "n"]).coverage)
    lowest, highest, medians = results.plot("overview", measure="width", **filters).axes[1].lines
    expected = rows.groupby("difference").width.agg(["min", "max", "median"])
    np.testing.assert_allclose([line.get_ydata() for line in (lowest, highest, medians)], expected.T)


@pytest.mark.parametrize("inference", ["non_clinical", "clinical", "odds_ratio"])
def test_magnitude_outcome_rates_sum_to_one_in_every_bar(results, inference):
    (ax,) = results.plot("magnitudes", x="n", difference=30, method="welch", inference=inference).axes
    heights = np.array([bars.datavalues for bars in ax.containers])
    np.testing.assert_allclose(heights.sum(axis=0), 1)
    first_outcome = "beneficial" if inference == "non_clinical" else "use"
    assert (
        heights[0, 2]
        == get_row(
            results.magnitudes, n=20, difference=30, method="welch", inference=inference, outcome=first_outcome
        ).rate
    )


def test_raw_vs_log_plot_matches_lognormal_theory():
    results = run("one_sample", ["t"], {"units": "percent", "sd": 100}, replicates=20_000)
    (_, raw, bars), (_, log, _) = get_series_data(results.plot("raw_vs_log").axes[0])
    variance = np.log(2) ** 2
    assert [*raw, *log] == pytest.approx([np.expm1(variance / 2), np.expm1(variance / 40)], abs=2 * bars[0])
    # Biases in different units get separate panels.
    assert get_panel_titles(results.plot("bias")) == [
        "raw scale, own truth",
        "raw scale, stated truth",
        "log scale, stated truth",
    ]


def test_stored_and_replayed_intervals_match_scipy(results):
    stored_estimates = mcstudy.run(STUDY | {"keep": "estimates"}, jobs=1)
    stored_estimates.origin = None
    summary_row = get_row(results, n=10, difference=30, method="student", level=0.95)
    expected = [
        stats.ttest_ind(sample["y2"], sample["y1"]).confidence_interval(0.95)
        for sample in draw_samples("two_groups", {"n": 10, "n2": 20, "sd2": 100, "difference": 30})
    ]
    for source in (stored_estimates, results, mcstudy.load(results.folder)):
        actual = load_intervals(source, summary_row, 20)
        np.testing.assert_allclose(np.column_stack([actual.lower, actual.upper]), expected)


def get_first_miss_height(figure):
    return figure.axes[0].collections[1].get_paths()[0].vertices[:, 1].min()


@pytest.mark.parametrize(
    "study",
    [
        {"design": "two_groups", "methods": ["welch"], "parameters": {"units": "percent", "difference": 20}},
        {"design": "proportion", "methods": ["wald"], "exact": True},
        {"design": "proportion", "methods": ["wald"], "priors": {"p": "beta(1, 1)"}, "keep": "estimates"},
    ],
)
def test_zip_plot_misses_start_at_observed_coverage(study, tmp_path):
    """Cover stated units, probability weights, and a true value that varies by replicate."""
    summary_row = mcstudy.run(study | {"replicates": 500}, tmp_path, jobs=1).summary.iloc[-1]
    figure = mcstudy.load(tmp_path).plot("zip", scale=summary_row.scale, against=summary_row.against)
    assert get_first_miss_height(figure) == pytest.approx(summary_row.coverage)


def test_summarised_results_support_zip_plot_but_not_histogram():
    table = pd.DataFrame({"b": np.arange(61) + np.linspace(-3, 3, 61), "se": 1.0, "true": np.arange(61)})
    results = mcstudy.summarise(table, "b", "se", "true")
    assert get_first_miss_height(results.plot("zip")) == pytest.approx(33 / 61)
    with pytest.raises(mcstudy.InputError, match="made elsewhere"):
        results.plot("histogram")


def test_plots_of_loaded_results_do_not_run_user_code(tmp_path):
    def record_call(y):
        calls.append(1)
        return {"mean": mcstudy.Estimate(y.mean(), se=y.std() / 4)}

    calls = []
    results = mcstudy.run({"design": "one_sample", "methods": [record_call], "replicates": 50}, tmp_path, jobs=1)
    assert get_first_miss_height(results.plot("zip")) == pytest.approx(get_row(results).coverage)
    calls.clear()
    for loaded in (mcstudy.load(tmp_path), pickle.loads(pickle.dumps(results))):
        with pytest.raises(mcstudy.InputError, match=r'record_call.*keep = "estimates"'):
            loaded.plot("zip")
        assert len(loaded.plot("histogram").axes) == 2
    assert not calls


def test_replay_is_rejected_after_pilot_file_changes(tmp_path):
    pilot = tmp_path / "pilot.csv"
    pilot.write_text("x\n" + "\n".join(map(str, range(1, 40))))
    study = {"design": "one_sample", "replicates": 50, "parameters": {"distribution": f"{pilot}:x"}}
    mcstudy.run(study, tmp_path / "out", jobs=1)
    assert sum(bar.get_height() for bar in mcstudy.load(tmp_path / "out").plot("histogram").axes[0].patches) == 20
    pilot.write_text("x\n" + "\n".join(map(str, range(1, 400))))
    with pytest.raises(ReplayUnavailableError, match="data file"):
        mcstudy.load(tmp_path / "out").plot("histogram")


def test_histogram_and_residuals_match_numpy_on_both_scales(tmp_path):
    parameters = {"units": "percent", "sd": 60, "n": 30}
    mcstudy.run({"design": "paired", "parameters": parameters, "replicates": 10}, tmp_path, jobs=1)
    results, sample = mcstudy.load(tmp_path), draw_samples("paired", parameters)[6]
    figures = results.plot("residuals", replicate=7), results.plot("histogram", replicate=7)
    for column, scale in enumerate([np.asarray, lambda y: 100 * np.log(y)]):
        pre, post = scale(sample["pre"]), scale(sample["post"])
        predicted = np.polyval(np.polyfit(pre, post, 1), pre)
        np.testing.assert_allclose(
            figures[0].axes[column].lines[1].get_data(), [predicted, post - predicted], atol=1e-8
        )
        counts = [bar.get_height() for bar in figures[1].axes[column].patches]
        assert counts == np.histogram(pre, np.histogram_bin_edges([pre, post], len(counts)))[0].tolist()
    assert "no log" in get_figure_text(run("one_sample", parameters={"mean": 0}, replicates=10).plot("residuals"))


def test_plan_curve_matches_table_and_labels_solution():
    study = {"design": "two_groups", "methods": ["student"], "replicates": 4000, "parameters": {"difference": 50}}
    plan = mcstudy.plan(study | {"plan": {"solve": "n", "at_least": 0.8}}, jobs=1)
    figure = plan.plot()
    ((x, y, _),) = get_series_data(figure.axes[0])
    np.testing.assert_allclose([x, y], plan.curve[["value", "achieved"]][: len(x)].T)
    assert f"n = {plan.plan.value[0]:g}" in get_figure_text(figure)
    with pytest.raises(mcstudy.InputError, match="A plan has one plot"):
        plan.plot("zip")


@pytest.mark.parametrize(
    ("plot_name", "options"), [("coverage", {}), ("width", {"x": "method"}), ("lollipop", {}), ("zip", {})]
)
def test_method_labels_are_not_parsed_as_math(plot_name, options):
    labels = ["<b>$a_$</b>", "[red]", "_x", "=1+1"]
    results = run("one_sample", [{"name": "t", "label": label} for label in labels], replicates=50, grid={"n": [5, 9]})
    figure = results.plot(plot_name, **options)
    figure.savefig(io.BytesIO(), format="svg")  # as math, $a_$ would raise
    visible_texts = [text for text in figure.findobj(Text) if text.get_visible()]
    assert all(
        any(label in text.get_text() and not text.get_parse_math() for text in visible_texts) for label in labels
    )


def test_footnote_counts_omitted_panels():
    results = run("one_sample", ["t"], replicates=10, grid={"n": range(2, 16)})
    assert "first 12 of 14 panels" in get_figure_text(results.plot("zip"))


@pytest.mark.parametrize(
    ("plot_name", "options", "message"),
    [
        ("covrage", {}, "Did you mean 'coverage'"),
        ("coverage", {"x": "diference"}, "Did you mean 'difference'"),
        ("coverage", {"method": "welsh"}, "Did you mean 'welch'"),
        ("coverage", {"n": 7}, "No row has n = 7. The values are 5, 10 and 20"),
        ("coverage", {"n": 5, "n2": 40}, "No row has n = 5 and n2 = 40"),
        ("coverage", {"metod": "welch"}, "Did you mean 'method'"),
        ("coverage", {"x": "n", "color": "n"}, "more than one"),
        ("lollipop", {"measure": "bais"}, "Did you mean 'bias'"),
        ("power", {"difference": 0}, "no row has a test of a false null"),
        ("p_values", {"difference": 30}, "no row has a test of a true null"),
        ("raw_vs_log", {}, "requires estimates on both scales"),
        ("magnitudes", {"inference": "clinic"}, "Did you mean 'clinical'"),
        ("zip", {"x": "n"}, "takes no x"),
        ("histogram", {"replicate": 0}, "replicate must be a positive integer, not 0"),
        ("curve", {}, "comes from a finished plan"),
    ],
)
def test_plot_rejects_invalid_names_and_unavailable_plots(results, plot_name, options, message):
    with pytest.raises(mcstudy.InputError, match=message):
        results.plot(plot_name, **options)


def test_figure_renders_in_notebook_without_importing_pyplot(results):
    code = (
        "import sys, mcstudy; image, _ = mcstudy.load(sys.argv[1]).plot('size')._repr_png_();"
        "print(image[1:4].decode(), 'matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, results.folder], text=True).split() == ["PNG", "False"]
