"""Format measures as "estimate (MCSE)", without the digits that are only Monte Carlo error."""

import math
from collections.abc import Sequence

_EXACT_DIGITS = 4
_EXACT_PERCENT_DECIMALS = 2
_MAX_DECIMALS = 7
_MAX_FIXED_VALUE = 1e12


def _count_decimals(value: float, significant_digits: int) -> int:
    """Return the decimals, which may be negative, that show `significant_digits` of `value`."""
    return significant_digits - 1 - int(f"{value:.{significant_digits - 1}e}".partition("e")[2])


def _format_fixed(value: float, decimals: int) -> str:
    return f"{round(value, decimals):z.{max(decimals, 0)}f}"


def _format_rounded(value: float, mcse: float | None, decimals: int) -> str:
    numbers = [value] if mcse is None else [value, mcse]
    magnitude = max(map(abs, numbers))
    suffix = ""
    if magnitude and (decimals > _MAX_DECIMALS or magnitude >= _MAX_FIXED_VALUE):
        exponent = -_count_decimals(magnitude, 15) + 14
        numbers = [number / 10.0**exponent for number in numbers]
        decimals += exponent
        suffix = f"e{exponent}" if exponent else ""
    texts = [
        _format_fixed(number, decimals if magnitude else min(decimals, _MAX_DECIMALS)) + suffix for number in numbers
    ]
    return texts[0] if mcse is None else f"{texts[0]} ({texts[1]})"


def _format_without_mcse(value: float, is_percent: bool) -> str:
    if is_percent:
        return _format_rounded(value, None, max(_EXACT_PERCENT_DECIMALS, min(_count_decimals(value, 2), 4)))
    return _format_rounded(value, None, max(_count_decimals(value, _EXACT_DIGITS), 0)) if value else "0"


def format_estimates(values: Sequence[float], mcses: Sequence[float], *, is_proportion: bool, exact: bool) -> list[str]:
    """Format the `values` of one measure with their `mcses`. NaN is missing, and a proportion becomes a percentage.

    So that entries align, all have the decimals that show one digit of the smallest MCSE, but none shows more than two
    digits of its own.
    """
    factor = 100 if is_proportion else 1
    positive_mcses = [factor * mcse for mcse in mcses if mcse > 0]
    shared_decimals = _count_decimals(min(positive_mcses), 1) if positive_mcses else 1
    shared_decimals = max(shared_decimals, 1 if is_proportion else 0)
    entries = []
    for unscaled_value, unscaled_mcse in zip(values, mcses, strict=True):
        value, mcse = factor * unscaled_value, factor * unscaled_mcse
        if math.isnan(value):
            entries.append("")
        elif exact or math.isnan(mcse):
            entries.append(_format_without_mcse(value, is_proportion))
        elif mcse > 0:
            entries.append(_format_rounded(value, mcse, min(shared_decimals, _count_decimals(mcse, 2))))
        elif is_proportion:
            entries.append(_format_rounded(value, 0.0, shared_decimals))
        else:
            entries.append(f"{_format_without_mcse(value, False)} (0)")
    return entries
