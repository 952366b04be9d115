"""Format values, lists and durations as text."""

import math
from collections.abc import Callable, Iterable

NULL_RELATIONS = {"two-sided": "=", "greater": "≤", "less": "≥"}  # of a null hypothesis, by its alternative
_DURATION_UNITS = (("years", 31_557_600), ("days", 86400), ("hours", 3600), ("minutes", 60))


def escape_control_characters(text: str, allowed_characters: str = "") -> str:
    """Escape the unprintable characters of `text`, except `allowed_characters`, so that a terminal cannot run them."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character in allowed_characters else repr(character)[1:-1]
        for character in text
    )


def _format_object(value: object) -> str:
    return getattr(value, "__name__", None) or str(value)


def format_value(
    value: object, *, significant_digits: int = 15, format_other: Callable[[object], str] = _format_object
) -> str:
    """Format a parameter value, such as `0.1`, `normal` or `[1, [2, 3.5]]`.

    With the defaults, the result is the text that result tables store, so it is part of the stored format.

    Args:
        value: A scalar, or a list or tuple of values.
        significant_digits: The precision of floats.
        format_other: Formats a scalar that is not a float. The default is its `__name__` if it has one, else `str`.
    """
    if isinstance(value, list | tuple):
        items = (format_value(item, significant_digits=significant_digits, format_other=format_other) for item in value)
        return f"[{', '.join(items)}]"
    if isinstance(value, float):
        return f"{value:.{significant_digits}g}"
    return format_other(value)


def format_display_value(value: object) -> str:
    """Format `value` for display: 10 significant digits, control characters escaped, and None as an empty string."""
    return "" if value is None else escape_control_characters(format_value(value, significant_digits=10))


def format_key_value(value: object) -> str:
    """Format a value of a key column for display and matching: 10 equals 10.0, [1, 2] "[1, 2]", and NaN None."""
    if isinstance(value, float) and math.isnan(value):
        value = None
    text = format_value(value, significant_digits=10, format_other=lambda item: "none" if item is None else str(item))
    return escape_control_characters(text).rstrip()


def format_percent(proportion: float, decimals: int = 1) -> str:
    """Format `proportion` as a percentage: 0.05 is "5.0%"."""
    return f"{100 * proportion:.{decimals}f}%"


def count_rate_decimals(nominal_rate: float, minimum: int = 1) -> int:
    """Return the decimals of a percentage that show two digits of `nominal_rate`, or of its complement if smaller."""
    tail_percent = 100 * min(nominal_rate, 1 - nominal_rate)
    return max(minimum, 1 - math.floor(math.log10(tail_percent) + 1e-6)) if tail_percent > 0 else minimum


def format_rate(rate: float, nominal_rate: float) -> str:
    """Format `rate` as a percentage with the digits needed to compare it with `nominal_rate`: "0.050%" for 0.0005."""
    return format_percent(rate, count_rate_decimals(nominal_rate))


def format_level(level: float) -> str:
    """Format a confidence or significance level as a percentage without trailing zeros: 0.9 is "90%"."""
    return f"{100 * level:.10g}%"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`: "1 cell", "1,200 cells"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Iterable[str], max_items: int = 12, conjunction: str = "and") -> str:
    """Join `items` as "a, b and c". If there are more than `max_items`, the last entry counts the omitted ones."""
    entries = list(items)
    if len(entries) > max_items:
        entries[max_items - 1 :] = [f"{len(entries) - max_items + 1:,} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(entries[:-1]), *entries[-1:]]))


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which it spans at least two. The minimum is "0.1 seconds"."""
    for unit, unit_seconds in _DURATION_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{max(seconds, 0.1):.1f} seconds"
