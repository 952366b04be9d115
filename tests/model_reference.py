"""Compare results with the rows of tests/reference/FAMILY.csv."""

import csv
import math

from support import ROOT


def assert_model_reference(family, scenario, measure, value, mcse=0.0):
    """Assert that `value` matches the only row whose scenario and measure contain the given texts."""
    with (ROOT / "tests" / "reference" / f"{family}.csv").open(encoding="utf-8") as file:
        (record,) = (row for row in csv.DictReader(file) if scenario in row["scenario"] and measure in row["measure"])
    kind, allowance = record["tolerance_or_mcse"].split()
    tolerance = 4 * math.hypot(mcse, float(allowance)) if kind == "mcse" else 4 * mcse + float(allowance)
    assert abs(value - float(record["value"])) <= tolerance, f"{value} is not {record['value']} ± {tolerance:.2g}"
