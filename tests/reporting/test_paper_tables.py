"""Tables for papers: their numbers, and each file format as an independent reader sees it."""

import html
import math
import re
import shutil
import subprocess

import docx
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import ROOT, get_row, run

import mcstudy
from mcstudy.reporting.text.estimates import format_estimates

LABELS = ['=1+1 & a_b $x$ 5% #^~ "q"', "[x]* <b>|\\input{y} _z_ α字"]
SUFFIXES = [".tex", ".md", ".docx", ".xlsx", ".csv"]


def parse_entry(entry):
    return tuple(map(float, re.fullmatch(r"(\S+) \((\S+)\)†?", entry).groups()))


@pytest.fixture(scope="module")
def results():
    methods = [{"name": name, "label": label} for name, label in zip(["welch", "student"], LABELS, strict=True)]
    return run("two_groups", methods, {"n2": 8}, replicates=2000, grid={"sd2": [25, 100], "difference": [0, -40]})


@pytest.mark.parametrize(
    ("values", "mcses", "is_proportion", "expected"),
    [
        ([-0.01234, 0.5, -0.0001], [0.0034, 0.021, 0.004], False, ["-0.012 (0.003)", "0.500 (0.021)", "0.000 (0.004)"]),
        ([0.9512, 1.0, math.nan], [0.0048, 0.0, math.nan], True, ["95.1 (0.5)", "100.0 (0.0)", ""]),
        ([1234567.0], [2345.0], False, ["1234600 (2300)"]),
        ([1.234e-9], [3.1e-11], False, ["1.23e-9 (0.03e-9)"]),
        ([0.95001], [0.00007], True, ["95.001 (0.007)"]),
    ],
)
def test_mcse_sets_the_digits(values, mcses, is_proportion, expected):
    assert format_estimates(values, mcses, is_proportion=is_proportion, exact=False) == expected


@given(st.floats(-1e4, 1e4), st.floats(1, 9.99), st.integers(-30, 30))
def test_rounding_is_within_the_mcse_at_every_magnitude(ratio, mantissa, exponent):
    mcse = mantissa * 10.0**exponent
    (entry,) = format_estimates([ratio * mcse], [mcse], is_proportion=False, exact=False)
    assert parse_entry(entry) == pytest.approx((ratio * mcse, mcse), abs=0.5001 * mcse)
    assert len(entry) < 36


def test_rows_are_cells_and_columns_are_methods(results):
    table = results.make_table("bias, Coverage,power")
    assert list(table.columns) == ["measure", "sd2", "difference", *LABELS]
    assert table.measure.value_counts().to_dict() == {"Bias": 4, "Coverage (%)": 4, "Power (%)": 2}
    columns = {"Bias": ("bias", 1), "Coverage (%)": ("coverage", 100), "Power (%)": ("rejection", 100)}
    for _, table_row in table.iterrows():
        column, factor = columns[table_row.measure]
        for label in LABELS:
            expected = get_row(results, method=label, sd2=float(table_row.sd2), difference=float(table_row.difference))
            pair = (factor * expected[column], factor * expected[f"{column}_mcse"])
            assert parse_entry(table_row[label]) == pytest.approx(pair, abs=0.05001)


def test_estimands_scales_and_levels_get_their_own_rows():
    results = run("two_groups", ["welch", "f_ratio"], {"units": "percent"}, replicates=500, levels=[0.8, 0.95])
    table = results.make_table("coverage")
    assert list(table.columns) == ["measure", "estimand", "scale", "against", "level", "welch", "f_ratio"]
    for table_row in table.itertuples():
        keys = {key: getattr(table_row, key) for key in ("estimand", "scale", "against")}
        expected = get_row(results, level=float(table_row.level), **keys)
        entry = getattr(table_row, expected.method)
        assert parse_entry(entry)[0] == pytest.approx(100 * expected.coverage, abs=0.51)
    assert len(results.make_table("coverage", {"level": 0.8, "scale": "log", "method": "welch"})) == 1


def test_exact_summarised_planned_and_format_1_results():
    exact = run("proportion", ["wilson"], exact=True)
    assert exact.make_table("coverage").wilson.tolist() == [f"{100 * get_row(exact).coverage:.2f}"]
    summarised = mcstudy.summarise(pd.DataFrame({"b": [1.0, 2, 3, 4, 15]}), "b", truth=2)
    bias, median_bias = summarised.make_table("bias,median_bias").iloc[:, -1]
    assert (bias, parse_entry(median_bias)[0]) == ("3 (3)", 1)
    plan = mcstudy.load(ROOT / "tests/format_1/plan").make_table()
    assert plan.to_numpy().tolist() == [["Solution for n", "26"], ["Power (%)", "80.72 (0.04)"]]
    old = mcstudy.load(ROOT / "tests/format_1/study")
    mse, mcse = parse_entry(old.make_table("mse").welch[0])
    assert mse == pytest.approx(get_row(old, n=5, method="welch").rmse ** 2, abs=mcse / 10)
    with pytest.raises(mcstudy.InputError, match=r'Add measures = \["median_bias"\]'):
        old.make_table("median_bias")


def test_markdown_word_and_spreadsheets_hold_the_same_text(results, tmp_path):
    paths = {suffix: results.write_table(tmp_path / f"table{suffix}", "bias") for suffix in SUFFIXES}
    expected = [LABELS, *results.make_table("bias")[LABELS].to_numpy().tolist()]
    page = MarkdownIt().enable("table").render(paths[".md"].read_text("utf-8"))
    html_rows = [re.findall(r"<t[hd] [^>]*>([^<]*)</t[hd]>", text) for text in page.split("<tr>")[1:]]
    assert [list(map(html.unescape, cells[-2:])) for cells in html_rows] == expected

    word_rows = [[cell.text for cell in item.cells] for item in docx.Document(paths[".docx"]).tables[0].rows]
    assert set(word_rows.pop(1)) == {"Bias: difference"}
    assert [[text.replace("−", "-") for text in cells[-2:]] for cells in word_rows] == expected

    workbook = openpyxl.load_workbook(paths[".xlsx"])
    assert [list(cells[-2:]) for cells in workbook["data"].values] == expected
    assert not [cell for sheet in workbook for cells in sheet for cell in cells if cell.data_type == "f"]
    assert pd.read_excel(paths[".xlsx"], "numbers", engine="openpyxl").value.tolist() == pytest.approx(
        results.summary.bias.tolist()
    )

    csv_rows = pd.read_csv(paths[".csv"], header=None).iloc[:, -2:].to_numpy().tolist()
    assert csv_rows == [[f"'{LABELS[0]}", LABELS[1]], *expected[1:]]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
def test_latex_compiles_within_the_page_and_labels_stay_text(results, tmp_path):
    symbols = "".join(filter(str.isprintable, map(chr, [*range(33, 0x180), *range(0x391, 0x3CA)]))) + "–—‘’“”†…−∞≈≠≤≥"
    labels = [f"m {symbols[start : start + 40]}" for start in range(0, len(symbols), 40)]
    methods = [{"name": "welch", "label": label} for label in labels]
    run("two_groups", methods, replicates=20, grid={"n": list(range(5, 25))}).write_table(tmp_path / "long.tex")
    results.write_table(tmp_path / "short.tex")
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{booktabs,longtable}"
    (tmp_path / "paper.tex").write_text(preamble + r"\begin{document}\input{short}\clearpage\input{long}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert process.returncode == 0, process.stdout[-1500:]
    assert "Overfull" not in process.stdout.partition("long.tex")[0]
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
    assert all(part in text for part in ("=1+1 &", "$x$", "5%", "input{y}", "[U+5B57]", "Part 2."))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_only_an_earlier_table_is_replaced(results, tmp_path, suffix):
    path = results.write_table(tmp_path / f"table{suffix}", "bias")
    first_content = path.read_bytes()
    assert results.write_table(path, "coverage").read_bytes() != first_content
    if suffix == ".docx":
        docx.Document().save(path)
    else:
        path.write_text("my manuscript")
    content = path.read_bytes()
    with pytest.raises(mcstudy.InputError, match="is not an mcstudy table"):
        results.write_table(path)
    assert path.read_bytes() == content


def test_commands_select_measures(command):
    arguments = ["run", "two_groups", "n=5,10", "methods=welch", "--replicates", "300", "--jobs", "1", "--out", "r"]
    assert "Did you mean 'coverage'?" in command(*arguments, "--measures", "covrage")[2]
    output = command(*arguments, "--measures", "mse,median_width")[1]
    assert output.splitlines()[1].split() == ["n", "method", "mse", "median", "width"]
    assert command("table", "r", "n=10", "--measures", "median_width", "--out", "t.csv")[0] == 0
    (entry,) = pd.read_csv("t.csv").welch
    assert parse_entry(entry)[0] == pytest.approx(get_row(mcstudy.load("r"), n=10).median_width, abs=0.51)
    assert "| Coverage (%): difference, 90% limits |" in command("table", "r")[1]
    assert "no row has a test of a false null" in command("table", "r", "--measures", "power")[2]
    pd.DataFrame({"b": [1.0, 2, 3, 4, 15]}).to_csv("b.csv", index=False)
    output = command("summarise", "b.csv", "--estimate", "b", "--truth", "2", "--measures", "median_bias")[1]
    assert output.splitlines()[1].split() == ["method", "median", "bias"]
    assert "should end in .tex, .md" in command("table", "r", "--out", "t.pdf")[2]
