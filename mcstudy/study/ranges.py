"""Ranges of parameter values, such as "10..40 by 10"."""

import re
from decimal import Decimal

from mcstudy.errors import InputError

_NUMBER = r"\s*([-+]?(?:\d[\d_]*(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,2})?)\s*"
_RANGE = re.compile(rf"{_NUMBER}\.\.{_NUMBER}(?:by{_NUMBER})?", re.IGNORECASE)


def parse_range(key: str, text: str, max_count: int) -> list[float] | None:
    """Return the values of the inclusive range `text` for the parameter `key`, or None if `text` has no ".."."""
    if ".." not in text:
        return None
    match = _RANGE.fullmatch(text)
    if not match:
        raise InputError(f'{key} = "{text:.60}" should be a range such as "10..40 by 10".')
    # Decimal steps give 0.3, not 0.30000000000000004, so a range and the equivalent list draw the same samples.
    start, stop, step = (Decimal(number or 1) for number in match.groups())
    if step == 0 or (stop - start) / step < 0:
        raise InputError(f'{key} = "{text}" is an empty range.')
    count = int((stop - start) / step) + 1
    if count > max_count:  # checked first, because the remainder of a huge Decimal raises
        count_text = f"{count:,}" if count < 10**15 else f"{Decimal(count):.1e}"
        raise InputError(f'{key} = "{text:.60}" has {count_text} values; the limit is {max_count:,} cells.')
    if not match[3] and (stop - start) % 1:
        raise InputError(f'{key} = "{text}" needs a step, as in "0..0.5 by 0.1".')
    return [float(start + index * step) for index in range(count)]
