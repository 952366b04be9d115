import math

import pandas as pd
import pytest

from mcstudy.reporting.terminal.analysis import build_analysis_view
from mcstudy.reporting.terminal.console import render_text


@pytest.mark.parametrize(
    ("estimand", "is_exponentiated", "expected"),
    [
        ("log_hazard_ratio", True, "hazard_ratio wald 2.00 90% 1.00 4.00 0.100 1"),
        ("log_odds_ratio", False, "log_odds_ratio wald 0.69 90% 0.00 1.39 0.100 0"),
    ],
)
def test_ratio_display_depends_on_declaration_and_not_on_name(estimand, is_exponentiated, expected):
    keys = {"method": "wald", "scale": "raw", "estimand": estimand, "against": "own", "units": "raw", "level": 0.9}
    values = {"estimate": math.log(2), "lower": 0.0, "upper": math.log(4), "null_value": 0.0, "p_value": 0.1}
    frame = pd.DataFrame(
        [keys | values | {"alternative": "two-sided", "alpha": 0.05, "failure": None, "warning": None}]
    )
    frame.attrs = {"notes": [], "exponentiated_estimands": [estimand] if is_exponentiated else []}
    lines = render_text(build_analysis_view(frame)).splitlines()
    assert expected.split() in [line.split() for line in lines]
