"""Durations are parsed in the forms that users type."""

import pytest

from mcstudy.errors import InputError
from mcstudy.execution.cancellation import parse_duration


@pytest.mark.parametrize(
    ("duration", "expected"),
    [(90, 90), ("1.5", 1.5), ("90s", 90), ("5 mins", 300), ("2 Hrs", 7200), ("1h30m", 5400), ("3:50:00", 13_800)],
)
def test_duration_is_converted_to_seconds(duration, expected):
    assert parse_duration(duration, "--time-limit") == expected


@pytest.mark.parametrize("duration", ["", "0", -1, "5ms", "3:50", "soon"])
def test_invalid_duration_is_rejected_with_option_name(duration):
    with pytest.raises(InputError, match=f"--time-limit must be .* got '{duration}'"):
        parse_duration(duration, "--time-limit")
