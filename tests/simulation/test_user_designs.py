"""Users' designs and files, simulated in whole studies."""

import numpy as np
import pytest
from support import assert_near, get_row, run
from user_code_examples import estimate_mean

import mcstudy
from mcstudy import InputError


def test_samples_are_independent_of_the_global_numpy_seed():
    def reseed_and_estimate(y):
        np.random.seed(1)
        return estimate_mean(y)

    @mcstudy.design(truth={"mean": 0})
    def per_replicate_design(rng, n=8):
        return {"y": rng.normal(size=n)}

    with_reseeding = run(per_replicate_design, [reseed_and_estimate, "t"], replicates=500)
    assert get_row(with_reseeding, method="t").bias == pytest.approx(
        get_row(run(per_replicate_design, ["t"], replicates=500)).bias, rel=1e-9
    )
    assert_near(get_row(with_reseeding, method="reseed_and_estimate"), "empirical_se", 8**-0.5)


def test_design_or_io_error_stops_its_cell_instead_of_failing_replicates(capsys):
    @mcstudy.design(truth={"mean": 0})
    def failing_design(rng, n=5):
        if n == 6:
            raise ValueError("no such population")
        return {"y": rng.normal(size=n)}

    def read_file(y):
        if len(y) == 7:
            raise OSError("the disk went away")
        return estimate_mean(y)

    summary = run(failing_design, [read_file], grid={"n": [5, 6, 7]}, replicates=50).summary
    assert summary[["replicates", "failed", "complete"]].values.tolist() == [
        [50, 0, True],
        [0, 0, False],
        [0, 0, False],
    ]
    errors = capsys.readouterr().err
    assert "no such population" in errors
    assert "the disk went away" in errors


IMPORTED_SOURCE = """
import mcstudy

@mcstudy.estimand
def maximum(y):
    return 1.0

def estimate_maximum(y):
    return frozendict(maximum=y.max())
"""


MAIN_SOURCE = """
from typing import TYPE_CHECKING
lazy from neighbour import maximum, estimate_maximum
if TYPE_CHECKING:
    from numpy.random import Generator

type Count = int

def uniform(rng: Generator, k: Count = 9):
    return {"y": rng.uniform(size=k)}
"""


@pytest.mark.parametrize("jobs", [1, 2])
def test_user_file_may_use_lazy_imports_type_aliases_and_type_checking_imports(tmp_path, jobs):
    (tmp_path / "neighbour.py").write_text(IMPORTED_SOURCE)
    (tmp_path / "modern.py").write_text(MAIN_SOURCE)
    study = {
        "design": f"{tmp_path}/modern.py:uniform",
        "methods": [f"{tmp_path}/modern.py:estimate_maximum"],
        "replicates": 2000,
    }
    summary_row = get_row(mcstudy.run(study, jobs=jobs).summary)
    assert (summary_row.estimand, summary_row.truth) == ("maximum", 1.0)
    assert_near(summary_row, "bias", -1 / 10)  # the maximum of k uniform values has the mean k / (k + 1)
    with pytest.raises(InputError, match="k must be an integer"):
        mcstudy.run(study | {"parameters": {"k": 2.5}})
