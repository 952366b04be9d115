"""Users' designs and methods that are built from a study's structure."""

import pytest
from support import get_row, run

import mcstudy
from mcstudy.errors import InputError


@mcstudy.design(bind=True)
def shifted(model):
    def draw(rng, n=5):
        return {"y": rng.normal(model["centre"], 1, n)}

    return mcstudy.design(draw, batch=True, truth={"mean": model["centre"]})


@mcstudy.method(bind=True)
def first_rows(design, count=2):
    def check_size(n):
        if n < count:
            raise ValueError(f"n must be at least {count}")

    def estimate_mean(y):
        return {"mean": mcstudy.Estimate(y[:count].mean(axis=0), se=count**-0.5)}

    return mcstudy.method(estimate_mean, batch=True, check=check_size)


def test_factories_receive_the_structure_and_the_options():
    results = run(shifted, [{"name": first_rows, "count": 4}], model={"centre": 7}, replicates=100)
    assert (get_row(results).method, get_row(results).truth, get_row(results).model_se) == ("first_rows", 7, 0.5)
    assert results.manifest["study"]["model"] == {"centre": 7}
    assert results.manifest["study"]["methods"][0]["count"] == 4


def test_method_check_rejects_a_cell():
    with pytest.raises(InputError, match="n = 3: n must be at least 4"):
        run(shifted, [{"name": first_rows, "count": 4}], model={"centre": 7}, grid={"n": [9, 3]})
