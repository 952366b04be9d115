"""Lists in NAME=VALUE arguments."""

import pytest

from mcstudy.cli.arguments import parse_study_arguments


@pytest.mark.parametrize(
    ("text", "table", "expected"),
    [
        ("[normal,t(5),contaminated(0.1,4)]", "parameters", ["normal", "t(5)", "contaminated(0.1,4)"]),
        ("[normal,t(5)],uniform", "grid", [["normal", "t(5)"], "uniform"]),
        ("[[1,2],[3,4]]", "parameters", [[1, 2], [3, 4]]),
        ("[1,2],[3,4]", "grid", [[1, 2], [3, 4]]),
    ],
)
def test_only_commas_outside_brackets_make_an_axis(text, table, expected):
    assert parse_study_arguments("k_groups", [f"x={text}"]).keys[table] == {"x": expected}
