import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcstudy.formatting import (
    escape_control_characters,
    format_duration,
    format_key_value,
    format_list,
    format_value,
)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.1 + 0.2, "0.3"),
        (10.0, "10"),
        (2**70, "1180591620717411303424"),
        ("normal", "normal"),
        (math.sqrt, "sqrt"),
        ((1.0, (2, 1 / 3), None), "[1, [2, 0.333333333333333], None]"),
        ([[1.0, 2.5]], "[[1, 2.5]]"),
    ],
)
def test_format_value_defaults_to_the_stored_text(value, expected):
    assert format_value(value) == expected


def test_format_value_applies_its_options_to_nested_items():
    assert format_value(["a", [1 / 3]], significant_digits=2, format_other=repr) == "['a', [0.33]]"


@pytest.mark.parametrize(("first", "second"), [(10, 10.0), ([1, 2.0], "[1, 2]"), (None, math.nan), ("n ", "n")])
def test_equivalent_key_values_have_equal_text(first, second):
    assert format_key_value(first) == format_key_value(second)


@given(st.text())
def test_escaped_text_is_printable(text):
    assert escape_control_characters(text).isprintable()


def test_allowed_control_characters_are_not_escaped():
    assert escape_control_characters("a\n\x1b[2J", allowed_characters="\n") == "a\n\\x1b[2J"


@pytest.mark.parametrize(
    ("items", "expected"), [("", ""), ("a", "a"), ("ab", "a and b"), ("abc", "a, b and c"), ("abcd", "a, b and 2 more")]
)
def test_format_list_counts_items_beyond_the_maximum(items, expected):
    assert format_list(items, max_items=3) == expected


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0, "0.1 seconds"), (119, "119.0 seconds"), (120, "2.0 minutes"), (9000, "2.5 hours")]
)
def test_format_duration_uses_the_largest_unit_spanned_twice(seconds, expected):
    assert format_duration(seconds) == expected
