"""The order of a column's categories: from the file, from the numbers in their labels, or unknown."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mcstudy.errors import build_unknown_name_error
from mcstudy.table_io.columns import Column, normalize_label
from mcstudy.table_io.header import normalize_name

BINARY_VALUES = dict.fromkeys(("1", "yes", "y", "true"), 1.0) | dict.fromkeys(("0", "no", "n", "false"), 0.0)
_TEST_PHASES = ("pre", "mid", "post")
_MAX_FILLED_LEVELS = 101
_CONTROL_LABEL = re.compile(
    r"(?<![^\W_])(controls?|ctrl|ctl|placebo|sham|reference|untreated|usual)(?![^\W_])|^(con|pla|none)$"
)
_NUMBERED_LABEL = re.compile(
    r"(?P<bound>[<>≤≥]?)=?_?(?P<prefix>\D*?)(?P<number>((?<![^_])[-−])?(\d{1,3}(,\d{3})+|\d*[.,]?\d+))(?P<suffix>.*)",
    re.DOTALL,
)
_UNIT = re.compile(r"_?([nμumck]?[glm]|mcg|ms|s|sec|second|min|minute|h|hr|hour|d|day|wk?|week|mo|month|yr?|year)s?\b")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.]+)?")


class CategoryOrder(NamedTuple):
    """Categories in order.

    Attributes:
        levels: The labels. They include any level of the scale that does not occur.
        is_known: False if the order is only alphabetical.
    """

    levels: list[str]
    is_known: bool


def _is_control(label: str) -> bool:
    return bool(_CONTROL_LABEL.search(normalize_name(label)))


def _parse_number(text: str) -> float:
    has_thousands = re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", text)
    return float(text.replace("−", "-").replace(",", "" if has_thousands else "."))


def _sort_by_number(labels: Sequence[str]) -> list[str] | None:
    """Sort labels such as "5 mg", "1 = poor" or "Week 2". Return None if their numbers are not comparable."""
    if all(map(_ISO_DATE.fullmatch, labels)):
        return sorted(labels)
    keys = {}
    prefixes = set()
    units = set()
    for label in labels:
        if not (match := _NUMBERED_LABEL.fullmatch(normalize_name(label))):
            return None
        if re.match(r"([/.]\d+){1,2}|(-\d+){2}", match["suffix"]):  # a date or a fraction
            return None
        bound = (match["bound"] in (">", "≥")) - (match["bound"] in ("<", "≤"))
        keys[label] = (_parse_number(match["number"]), bound)
        prefixes.add(match["prefix"].strip("_"))
        if unit := _UNIT.match(match["suffix"].replace("_", " ").lstrip()):
            units.add(unit[1])
    if len(prefixes) > 1 or len(units) > 1 or len(set(keys.values())) < len(labels):
        return None
    return sorted(labels, key=keys.__getitem__)


def _fill_integer_scale(codes: Sequence[float]) -> Sequence[float]:
    """Add the integers that a rating scale such as 1, 2, 4, 5 lacks to the sorted `codes`."""
    is_scale = all(code % 1 == 0 for code in codes) and any(code + 1 in codes for code in codes[:_MAX_FILLED_LEVELS])
    if not is_scale or codes[-1] - codes[0] >= _MAX_FILLED_LEVELS:
        return codes
    return range(int(codes[0]), int(codes[-1]) + 1)


def _list_stored_levels(column: Column) -> list[str]:
    """Return the levels of an ordered factor, or the labels of numeric codes in the order of the codes."""
    if not column.value_labels or not column.is_numeric:
        return list(column.levels)
    codes = {*column.cells.unique().drop_null().to_pylist(), *column.value_labels}
    numeric_codes = sorted(code for code in codes if not isinstance(code, str))  # Stata's .a to .z are text
    return list(map(column.get_label, _fill_integer_scale(numeric_codes)))


def _sort_numbers(labels: Sequence[str]) -> list[str] | None:
    try:
        labels_by_number = {float(label): label for label in labels}
    except ValueError:
        return None
    if len(labels_by_number) < len(labels):
        return None
    return [labels_by_number.get(code, str(code)) for code in _fill_integer_scale(sorted(labels_by_number))]


def infer_order(labels: Sequence[str], columns: Sequence[Column]) -> CategoryOrder:
    """Order `labels`, the categories that occur in `columns`."""
    keys = {*map(normalize_label, labels)}
    controls = sorted(filter(_is_control, labels), key=normalize_name)
    others = sorted((label for label in labels if not _is_control(label)), key=normalize_name)
    for column in columns:
        levels = _list_stored_levels(column)
        # Codes of two groups, such as 1 = Treated and 2 = Control, identify them and state no order.
        has_arbitrary_codes = column.value_labels and len(controls) == len(others) == 1
        if levels and keys <= {*map(normalize_label, levels)} and not has_arbitrary_codes:
            return CategoryOrder(levels, True)
    if numbers := _sort_numbers(labels):
        return CategoryOrder(numbers, True)
    if keys <= BINARY_VALUES.keys() and len({BINARY_VALUES[key] for key in keys}) == len(keys):
        return CategoryOrder(sorted(labels, key=lambda label: BINARY_VALUES[normalize_label(label)]), True)
    if keys <= {*_TEST_PHASES}:
        return CategoryOrder(sorted(labels, key=lambda label: _TEST_PHASES.index(normalize_label(label))), True)
    if numbered := _sort_by_number(labels):
        return CategoryOrder(numbered, True)
    numbered = others if len(others) == 1 else _sort_by_number(others)
    return CategoryOrder(controls + (numbered or others), is_known=numbered is not None and len(controls) == 1)


def resolve_labels(names: Sequence[str], labels: Sequence[str], column: Column, key: str | None = None) -> list[str]:
    """Return the distinct `labels` that the user's `names` denote, by spelling or by the code in `column`.

    A name that denotes none raises InputError about data.`key`, or is returned as it is if `key` is None.
    """
    labels_by_key = {normalize_label(code): label for code, label in column.value_labels.items() if label in labels}
    labels_by_key |= {normalize_label(label): label for label in labels}
    for name in names:
        if key and normalize_label(name) not in labels_by_key:
            description = "occasion" if key == "occasions" else "group"
            raise build_unknown_name_error(f"{description} in data.{key}:", name, labels[:50])
    return list(dict.fromkeys(labels_by_key.get(normalize_label(name), name) for name in names))
