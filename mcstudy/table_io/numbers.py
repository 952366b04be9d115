"""Parse numbers that have a decimal point or a decimal comma."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

SPREADSHEET_ERRORS = ("#N/A", "#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#SPILL!", "#CALC!")
MISSING_VALUES = frozenset(
    ["", "na", "n/a", "<na>", "nan", "null", "missing", ".", "-", "–", *map(str.lower, SPREADSHEET_ERRORS)]
)


def _build_pattern(decimal_mark: str, thousands_separators: str) -> str:
    ungrouped = rf"(\d+[{decimal_mark}]?\d*|[{decimal_mark}]\d+)(e[+-]?\d+)?"
    grouped = rf"[1-9]\d{{0,2}}([{thousands_separators}]\d{{3}})+([{decimal_mark}]\d*)?"
    return rf"^[+-]?({ungrouped}|{grouped}|inf|infinity)$"


_PATTERNS = {".": _build_pattern(".", ", '"), ",": _build_pattern(",", ". '")}


def normalize_cells(cells: pa.Array, none_is_missing: bool = False) -> pa.Array:
    """Return `cells` in lower case, with ASCII digits and minus signs, and null for each missing-value code.

    "None" is such a code only with `none_is_missing`, because people also write it for a count of 0.
    """
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    cells = pc.ascii_lower(cells)
    missing_values = MISSING_VALUES | {"none"} if none_is_missing else MISSING_VALUES
    return pc.if_else(pc.is_in(cells, pa.array(list(missing_values))), None, cells)


def match_numbers(cells: pa.Array, decimal_mark: str) -> NDArray[np.bool_]:
    """Return a mask of the normalized `cells` that are null or are numbers with `decimal_mark`."""
    return pc.match_substring_regex(cells, _PATTERNS[decimal_mark]).fill_null(True).to_numpy(zero_copy_only=False)


def parse_cells(cells: pa.Array, decimal_mark: str) -> NDArray[np.float64]:
    """Convert normalized `cells` that have `decimal_mark` to floats, with NaN for null."""
    for thousands_separator in ",. '".replace(decimal_mark, ""):
        cells = pc.replace_substring(cells, thousands_separator, "")
    return pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy(zero_copy_only=False)


def find_decimal_marks(cells: pa.Array) -> set[str]:
    """Return the decimal marks of the normalized `cells` that are numbers with only one of the two marks."""
    matches_point = match_numbers(cells, ".")
    matches_comma = match_numbers(cells, ",")
    unambiguous_masks = {".": matches_point & ~matches_comma, ",": matches_comma & ~matches_point}
    return {mark for mark, mask in unambiguous_masks.items() if mask.any()}


def parse_leniently(cells: pa.Array) -> NDArray[np.float64]:
    """Convert normalized `cells` to floats with the decimal mark that fits most, and NaN for any other text."""
    with contextlib.suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    encoded = cells.dictionary_encode(null_encoding="encode")  # a column of labels has few distinct cells
    masks = {mark: match_numbers(encoded.dictionary, mark) for mark in ",."}
    decimal_mark = max(masks, key=lambda mark: np.count_nonzero(masks[mark]))
    values = parse_cells(pc.if_else(masks[decimal_mark], encoded.dictionary, None), decimal_mark)
    return values[encoded.indices.to_numpy()]
