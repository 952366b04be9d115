import re
import subprocess
import sys

import pytest
from support import ROOT, assert_near, get_row

import mcstudy


def test_the_first_study_prints_a_table_that_fits_and_stores_parquet(command, tmp_path):
    status, output, _ = command("run", ROOT / "configs" / "coverage.toml", "--replicates", "1e5")
    assert status == 0
    assert max(map(len, output.splitlines())) <= 100
    assert re.search(r"sd +chi_square +raw +own +55\.\d+ ± 0\.\d+ liberal", output)
    assert len(re.findall(r"log +own", output)) == 6  # in percent units they give way to the stated rows
    assert (tmp_path / "results" / "coverage" / "summary.parquet").exists()


def test_design_name_runs_without_a_study_file(command):
    arguments = ["n=10,20", "distribution=contaminated(0.05, 3),normal", "sd2=2*sd", "methods=welch", "levels=90,95"]
    assert command("run", "two_groups", *arguments, "null_values.difference=5", "--replicates=100", "--quiet")[:2] == (
        0,
        "",
    )
    summary = mcstudy.load("results/two_groups").summary
    assert (len(summary), set(summary.sd2), set(summary.null_value)) == (8, {100}, {5})


def test_a_wide_and_long_table_still_fits(command):
    axes = ["n=10,20", "n2=1000,2000", "mean=1234.5,9", "sd=1,2.25", "distribution=contaminated(0.05,3),uniform"]
    output = command("run", "two_groups", *axes, "--replicates", "50")[1]
    assert max(map(len, output.splitlines())) <= 100
    assert "first 96 rows" in output


def test_strict_fails_unless_every_verdict_holds(command):
    assert command("run", "one_sample", "methods=t", "--strict")[0] == 0
    status, _, errors = command("run", "one_sample", "methods=z", "n=5", "--strict")
    assert (status, "liberal" in errors) == (1, True)


def test_designs_and_version(command):
    assert "two_groups" in command("designs")[1]
    assert re.search(r"welch \* +difference: Welch", command("designs", "two_groups")[1])
    assert command("--version")[1] == f"mcstudy {mcstudy.__version__}\n"


@pytest.mark.parametrize(
    "arguments", [["--shard", "0/2"], ["--time-limit", "soon"], ["--jobs", "0"], ["n"], ["n=1", "n=2"]]
)
def test_invalid_options_exit_with_status_2(arguments, command, tmp_path):
    assert command("run", "one_sample", *arguments)[0] == 2
    assert not list(tmp_path.iterdir())


def test_help_loads_no_numerical_library():
    script = "import sys, mcstudy.cli.main; assert not {'numpy', 'numba', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_trimmed_mean_example():
    results = mcstudy.run(ROOT / "configs" / "own_estimator.toml", replicates=10_000, jobs=1)
    outliers = results.summary.query("distribution != 'normal' and difference == 25")
    assert get_row(outliers, method="yuen").rejection > get_row(outliers, method="welch").rejection + 0.2


def test_the_peeking_example():
    results = mcstudy.run(ROOT / "configs" / "peeking.toml", replicates=4000, jobs=1)
    assert get_row(results, method="peeking", lift=0).size_verdict == "liberal"
    assert get_row(results, method="pocock", lift=0).rejection < 0.06
    assert_near(get_row(results, method="welch", lift=0.5), "bias", 0)
    assert get_row(results.extras, method="peeking", lift=0.5).value < 1000


def test_an_assignment_replaces_the_value_in_chosen_cells(command, tmp_path):
    (tmp_path / "s.toml").write_text('design = "one_sample"\nreplicates = 10\ncells = [{ n = 5 }, { n = 6 }]')
    assert command("run", "s.toml", "n=7", "methods=t")[0] == 0
    assert list(mcstudy.load("results/s").summary.n) == [7]
    assert command("run", "s.toml", "design.n=7")[0] == 2


def test_a_parameter_named_like_a_printed_measure_keeps_its_column(command):
    output = command("run", "clustered", "size=7,13", "methods=naive", "--replicates", "2000")[1]
    assert re.search(r"^ +13 +naive .* \d+\.\d% +liberal", output, re.MULTILINE)
    goal = ["plan.solve=size", "plan.at_least=0.8", "difference=40", "methods=cluster_means"]
    header = command("plan", "clustered", *goal)[1].splitlines()[1].split()
    assert header.count("size") == 2


def test_an_exact_table_shows_neither_rounding_nor_monte_carlo_error(command):
    output = command("run", "two_proportions", "exact=true", "methods=pearson,newcombe")[1]
    assert "newcombe" in output
    assert not re.search(r"±|\de-\d", output)


def test_a_row_with_no_truth_is_explained(command):
    assert "mean has no true value" in command("run", "one_sample", "distribution=t(1)", "methods=t")[1]
