"""Test the findings, the HTML report and the notebook view. The report is also opened in Chromium, if installed."""

import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import get_row, run

import mcstudy
from mcstudy.reporting.findings import findings, headlines
from mcstudy.reporting.gallery import best_plot, recommend_plots

LABEL = "<b>$a_$</b><img src=x>"
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def raise_for_large_values(y1, y2):
    if y1[0] > 450:
        raise ValueError("<i>too high</i>")
    return {"difference": mcstudy.Estimate(y2.mean() - y1.mean(), se=20.0)}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    methods = [{"name": "welch", "label": LABEL}, raise_for_large_values]
    study = {"design": "two_groups", "methods": methods, "replicates": 200, "seed": 2**70, "grid": {"n": [5, 20, 100]}}
    output_directory = tmp_path_factory.mktemp("page")
    mcstudy.run(study, output_directory, jobs=1)
    return mcstudy.report(output_directory, details=True)


def read_page_text(path):
    source = re.sub(r"<(style|script)>.*?</\1>", "", path.read_text("utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", source)).split())


def test_findings_name_failing_method_cells_and_worst_rate():
    results = run(
        "two_groups", ["welch", "student"], {"n": 40}, replicates=200_000, grid={"n2": [10, 15, 40], "sd2": [50, 100]}
    )
    welch, student = findings(results)
    worst = get_row(results, method="student", n2=10, sd2=100)
    assert welch.verdict in ("holds", "undecided")
    assert student.sentences[0].startswith(
        "Its 90% limits cover too seldom in 2 of 6 cells (those with sd2 = 100 and n2 ≤ 15): "
        f"down to {100 * worst.coverage:.1f}% at n2 = 10, sd2 = 100. They hold in 4 ("
    )
    assert headlines([student._replace(method="a", verdict="holds"), student])["difference"] == [
        "a holds throughout.",
        f"student is liberal in 2 of 6 cells (those with sd2 = 100 and n2 ≤ 15): its 90% limits cover as little as "
        f"{100 * worst.coverage:.1f}% and its 5% test rejects up to {100 * worst.rejection:.1f}% of true nulls. "
        "It holds in 4.",
    ]


def test_rare_failing_verdict_is_attributed_to_monte_carlo_error_unless_extreme():
    """199 of 200 cells have the nominal error rate. In the last, 20 errors in 100 are plausible and 50 are not."""

    def get_gist(error_count):
        misses = np.arange(100) < np.r_[error_count, [10] * 199][:, None]
        table = pd.DataFrame({"b": 5.0 * misses.ravel() + 1, "se": 1.0, "case": np.repeat(range(200), 100)})
        return findings(mcstudy.summarise(table, "b", "se", 1, by="case"))[0].gist

    assert get_gist(20).startswith("is liberal in 1 of 200 cells, which Monte Carlo error alone could explain")
    assert get_gist(50).startswith("is liberal in 1 of 200 cells: its 90% limits cover 50.0% (at case = 0)")


def test_one_sided_study_reports_and_plots_one_tail():
    results = run("one_sample", ["z"], {"n": 4}, alternative="greater", levels=[0.9])
    (finding,) = findings(results)
    match = re.match(r"Its 95% lower limits cover too seldom: ([\d.]+)%\.", finding.sentences[0])
    assert float(match[1]) / 100 == pytest.approx(stats.t.cdf(stats.norm.ppf(0.95), 3), abs=0.0045)
    assert best_plot(results).options == {"measure": "miss_high"}


def test_best_plot_depends_on_study_measures_and_cell_count():
    def get_best_plot_name(parameters=None, **keys):
        return best_plot(run("two_groups", ["student"], parameters, replicates=100, **keys)).what

    assert get_best_plot_name(grid={"n": [5, 10]}) == "coverage"
    assert get_best_plot_name({"difference": 20}, grid={"n": [5, 10]}) == "power"
    assert get_best_plot_name(smallest_effect={"difference": 10}) == "magnitudes"
    assert get_best_plot_name(grid={"distribution": ["normal", "laplace"]}) == "lollipop"
    assert get_best_plot_name(grid=dict.fromkeys(["n", "n2", "sd", "sd2"], (20, 21, 22, 23))) == "nested_loop"


def test_report_has_all_sections_and_escapes_user_text(page):
    text = read_page_text(page)
    source = page.read_text("utf-8")
    assert re.findall(r"<h2>(.*?)</h2>", source) == ["Findings", "Plots", "Failures", "Table", "Methods"]
    for expected in (
        LABEL,
        "<i>too high</i>",
        "returns no result in up to",
        f"seed {2**70}",
        f"NumPy {np.__version__}",
    ):
        assert expected in text
    assert "<b>" not in source
    assert "<i>" not in source
    assert all(url.startswith(("data:", "#")) for url in re.findall(r'(?:src|href)="([^"]*)', source))
    fragment = mcstudy.load(page.parent)._repr_html_()
    assert html.escape(LABEL) in fragment
    assert fragment.count("<tr>") == 1 + 6


def test_report_command_writes_page_and_rejects_invalid_paths(command, tmp_path):
    command("run", "proportion", "exact=true", "methods=wald", "n=10", "p=0.2")
    assert command("report", "results/proportion")[:2] == (0, "results/proportion/report.html\n")
    text = read_page_text(tmp_path / "results/proportion/report.html")
    # The limits cover 0.2 for 1 to 4 successes.
    assert f"cover {100 * stats.binom.pmf([1, 2, 3, 4], 10, 0.2).sum():.1f}%" in text
    assert "no Monte Carlo error" in text
    assert "seed" not in text
    for arguments, message in ((["."], "not a results"), (["results/proportion", "--out", "a.toml"], ".html")):
        status, _, error = command("report", *arguments)
        assert status == 2
        assert message in error


def test_report_of_unstored_results_requires_output_path():
    with pytest.raises(mcstudy.InputError, match=r"no (folder|directory)"):
        mcstudy.report(run("one_sample", replicates=10))


@pytest.mark.parametrize("shards", [2, 50])
def test_report_of_incomplete_run_has_alert(tmp_path, shards):
    study = {"design": "one_sample", "methods": ["t"], "replicates": 100, "grid": {"n": [5, 6, 7]}}
    mcstudy.run(study, tmp_path, jobs=1, shard=(1, shards))
    assert "The run is incomplete" in read_page_text(mcstudy.report(tmp_path))


def test_run_without_replicates_has_no_recommended_plots(tmp_path):
    mcstudy.run({"design": "one_sample", "replicates": 100}, tmp_path, jobs=1)
    shutil.rmtree(tmp_path / "parts")
    (tmp_path / "summary.parquet").unlink()
    assert "1 have none" in read_page_text(mcstudy.report(tmp_path))
    assert not recommend_plots(mcstudy.load(tmp_path))


def test_report_of_summarised_p_values_describes_size(tmp_path):
    table = pd.DataFrame({"p": np.linspace(0, 1, 2000) ** 2})
    results = mcstudy.summarise(table, p="p", truth=0, out=tmp_path)
    text = read_page_text(mcstudy.report(tmp_path))
    assert "rejects 22.4% of true nulls" in text  # the square root of 0.05
    assert "simulated elsewhere" in text
    assert "seed" not in text
    assert [recommendation.what for recommendation in recommend_plots(results)] == ["lollipop", "p_values"]


def test_plan_report_omits_fixed_values_of_searched_parameters(tmp_path):
    study = {"design": "two_groups", "methods": ["welch"], "replicates": 2000, "parameters": {"difference": 50}}
    plan = mcstudy.plan(study | {"plan": {"solve": "n", "at_least": 0.8}}, tmp_path, jobs=1)
    text = read_page_text(mcstudy.report(tmp_path))
    assert plan.plan.sentence[0] in text
    assert plan.plan.sentence[0] in html.unescape(plan._repr_html_())
    assert "n (and with it n2) at which the power is at least 0.8" in text
    assert " n2 =" not in text.rpartition("Methods")[2]


def test_report_of_ten_thousand_cells_is_small_and_keeps_worst_row(tmp_path):
    grid = {"n": range(2, 102), "p": np.linspace(0.005, 0.995, 100).tolist()}
    results = run("proportion", ["wald"], exact=True, grid=grid)
    page = mcstudy.report(results, tmp_path / "large.html")
    assert page.stat().st_size < 3e6
    assert "the summary has all 10,000" in read_page_text(page)
    assert f'data-order="{results.summary.coverage.min():.10g}"' in page.read_text("utf-8")
    assert best_plot(results).what == "overview"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.mark.parametrize("width", [1280, 360])
def test_report_renders_and_sorts_in_browser_without_network_requests(page, browser, width):
    tab = browser.new_page(viewport={"width": width, "height": 800})
    browser_errors = []
    requests = []
    tab.on("console", lambda message: browser_errors.append(message.text))
    tab.on("pageerror", lambda error: browser_errors.append(error))
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(page.as_uri())
    widths = tab.evaluate("Array.from(document.images, image => image.naturalWidth)")
    assert len(widths) >= 3
    assert min(widths) > 0
    assert tab.evaluate("document.documentElement.scrollWidth") <= width

    # A point is 4/3 of a CSS pixel, so this is the displayed size of the plots' 8-point tick labels.
    scales = tab.evaluate("Array.from(document.images, image => image.clientWidth / image.naturalWidth)")
    assert min(scales) * 8 * 4 / 3 >= 9
    assert tab.evaluate("Math.max(...Array.from(document.images, image => image.clientWidth))") <= width

    def sort_by_column(heading):
        headings = tab.locator("#table th")
        column_index = headings.all_inner_texts().index(heading)
        headings.nth(column_index).click()
        return tab.locator(f"#table td:nth-child({column_index + 1})").all_inner_texts()

    assert sort_by_column("n") == ["5", "5", "20", "20", "100", "100"]
    assert sort_by_column("n") == ["100", "100", "20", "20", "5", "5"]
    assert sort_by_column("method") == [LABEL] * 3 + ["raise_for_large_values"] * 3
    biases = [float(text.split()[0].replace("−", "-")) for text in sort_by_column("bias")]
    assert biases == sorted(biases)
    for _ in range(2):
        assert sort_by_column("failed %")[3:] == [""] * 3
    assert not browser_errors
    assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
