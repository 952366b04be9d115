"""Valid study files expand to the expected cells, and invalid ones raise a clear error."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run

import mcstudy
from mcstudy.study.study import Study


def build_cell_values(design="two_groups", **keys):
    return [cell.values for cell in Study.read({"design": design, **keys}).cells]


def test_grid_expands_cells_ranges_and_expressions():
    cells = build_cell_values(
        parameters={"n2": "ratio * n", "sd2": "2 * sd"},
        grid={"n": "11..33 by 11", "ratio": [0.5, 1]},
        cells=[{"difference": 0, "sd2": 10}, {"difference": 25}],
    )
    assert [(values["n"], values["n2"]) for values in cells[:6]] == [
        (11, 6),
        (11, 11),
        (22, 11),
        (22, 22),
        (33, 17),
        (33, 33),
    ]
    assert [(values["difference"], values["sd2"]) for values in cells[::6]] == [(0, 10), (25, 100)]
    assert build_cell_values(parameters={"n": 10, "n2": "1.1 * n"})[0]["n2"] == 11
    assert [values["sd"] for values in build_cell_values(grid={"sd": ["0.1..0.3 by 0.1", "2^3"]})] == [0.1, 0.2, 0.3, 8]
    assert [values["n"] for values in build_cell_values(grid={"n": np.array([5.0, 6.0])})] == [5, 6]
    assert [values["n"] for values in build_cell_values(grid={"N": (n for n in (5, 6))})] == [5, 6]


@given(st.integers(2, 500), st.integers(0, 30), st.integers(1, 9))
def test_range_includes_both_endpoints(start, steps, step):
    cells = build_cell_values(grid={"n": f"{start}..{start + steps * step} by {step}"})
    assert [values["n"] for values in cells] == list(range(start, start + steps * step + 1, step))


@given(st.permutations(["n", "n2", "sd", "sd2", "step"]))
def test_expressions_are_independent_of_their_order(order):
    expressions = {"step": 3, "n": "2 * step", "n2": "n + step", "sd": "n2 * n", "sd2": "sd - n2"}
    (values,) = build_cell_values(parameters={name: expressions[name] for name in order})
    assert [values[name] for name in ("n", "n2", "sd", "sd2")] == [6, 9, 54, 45]


def test_settings_accept_alternative_notations():
    settings = Study.read(
        {"Design": "Two_Groups", "levels": [90, "95%", 0.9], "replicates": 1e5, "seed": 2**200}
    ).settings
    assert (settings.levels, settings.replicates, settings.seed) == ([0.9, 0.95], 100_000, 2**200)


INVALID_STUDIES = [
    ("replicats = 5", "'replicats'. Did you mean 'replicates'"),
    ('methods = ["welsh"]', "'welsh'. Did you mean 'welch'"),
    ('methods = ["welch", "welch"]', "welch is listed twice"),
    ('methods = [{ name = "cohen", sd_eror = false }]', "Did you mean 'sd_error'"),
    ('methods = ["t"]', "'y'"),
    ('methods = ["nowhere.py:f"]', "nowhere.py"),
    ("methods = []", "methods"),
    ('estimands = ["diference"]', "Did you mean 'difference'"),
    ("null_values = { diference = 1 }", "Did you mean 'difference'"),
    ('reference = "studnt"', "Did you mean 'student'"),
    ('scales = ["logs"]', "Did you mean 'log'"),
    ("replicates = 0", "replicates"),
    ("replicates = 10.5", "replicates"),
    ("replicates = 1e13", "replicates"),
    ("levels = [0]", "levels"),
    ("levels = [100]", "levels"),
    ("alpha = 5", "alpha"),
    ("exact = true", "cannot be enumerated"),
    ("target_mcse = { bias = 0.1 }", "'bias'"),
    ("[parameters]\nsd = -1", "sd must be above 0"),
    ("[parameters]\nsd = nan", "sd must be a finite number"),
    ("[parameters]\nsd = true", "sd must be a number"),
    ("[parameters]\nn = 10.5", "n must be an integer"),
    ('[parameters]\nn = "10.5"', "n must be an integer"),
    ("[parameters]\nn = [10, 20]", "under [grid]"),
    ("[parameters]\nn = 1e12", "limit"),
    ("[parameters]\nn = 6e6", "limit"),
    ("[parameters]\ndiference = 1", "Did you mean 'difference'"),
    ('[parameters]\nunit = "percent"', "Did you mean 'units'"),
    ('[parameters]\nunits = "percent"\ndifference = -100', "difference must be above -100"),
    ('[parameters]\ndistribution = "lognorml(1)"', "Did you mean 'lognormal'"),
    ('[parameters]\ndistribution = "t"', "t(df)"),
    ('[parameters]\ndistribution = "fleishman(3, 0)"', "excess_kurtosis"),
    ("[parameters]\nn = 5\n[grid]\nn = [5]", "n is in both"),
    ("[grid]\nn = []", "axis n under [grid] is empty"),
    ('[grid]\nn = "40..10"', "empty range"),
    ("[grid]\nn = [5]\nseed = 3", "above the first [table]"),
    ('[grid]\nn = [5, 6]\n[parameters]\nsd = "6 - n"', "cell with n = 6: sd must be above 0"),
    ('[parameters]\nn2 = "2 *"', "n2"),
    ('[parameters]\nn2 = "9**9**9**9"', "too large"),
    ('[parameters]\nn2 = "1 / (n - 20)"', "division"),
    ("[parameters]\nn2 = \"__import__('os').getpid()\"", "n2"),
    ("[parameters]\nn2 = \"'a' * 10**10\"", "only numbers"),
    ('[parameters]\nn2 = "ratio * n"', "'ratio'"),
    ('[parameters]\nn = "n2"', "Circular dependency between parameters: n -> n2 -> n"),
    ('[grid]\nn = "2..10001"\nsd = "1..10000"\nmean = "1..10000"', "1,000,000,000,000 cells"),
    ('[grid]\nn = "1..1e12"', "limit"),
    ("n = = 3", "not valid TOML"),
]


@pytest.mark.parametrize(("text", "expected_message"), INVALID_STUDIES)
def test_invalid_study_reports_the_cause_and_creates_no_directory(text, expected_message, command, tmp_path):
    (tmp_path / "study.toml").write_text(f'design = "two_groups"\n{text}')
    status, _, errors = command("run", "study.toml", "--quiet")
    assert status == 2
    assert expected_message in errors
    assert len(errors.splitlines()) <= 2
    assert not (tmp_path / "results").exists()


def test_unknown_design_missing_file_and_unbounded_axis_are_rejected(command):
    assert command("run", "two_group")[::2] == (2, "Unknown design 'two_group'. Did you mean 'two_groups'?\n")
    assert command("run", "missing.toml")[0] == 2
    with pytest.raises(mcstudy.InputError, match="limit"):
        build_cell_values(grid={"n": itertools.count(2)})


def test_study_file_with_bom_and_crlf_gives_the_same_results(tmp_path):
    path = tmp_path / "study.toml"
    path.write_bytes('\ufeff# 400 ± 50\r\ndesign = "one_sample"\r\nreplicates = 100\r\n'.encode())
    assert mcstudy.run(path).summary.equals(run("one_sample", replicates=100).summary)


@pytest.mark.parametrize(("design", "null_values"), [("one_sample", {"mean": 0}), ("two_groups", {"difference": -100})])
def test_null_value_without_a_log_is_rejected_in_percent_units(design, null_values):
    with pytest.raises(mcstudy.InputError, match="must be above"):
        mcstudy.run({"design": design, "parameters": {"units": "percent"}, "null_values": null_values})
