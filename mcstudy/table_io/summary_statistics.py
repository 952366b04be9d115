"""Detect summary rows in any language: rows whose numbers are the mean, total or SD of the rows above them.

A subject can equal the mean by coincidence, so each match is weighed by the probability of that coincidence.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mcstudy.table_io import numbers
from mcstudy.table_io.columns import Column, Indices, Mask
from mcstudy.table_io.header import normalize_name
from mcstudy.table_io.summary_labels import MAX_FOOTER_ROWS

type _Values = NDArray[np.float64]

_MAX_SUBTOTAL_ROWS = 5_000  # a longer table is searched only for a footer that summarises all of it
_MAX_SUBTOTAL_CANDIDATES = 20
_MAX_GROUP_COUNT = 6
_MAX_DECIMALS = 9
_MAX_WEIGHED_COLUMNS = 10
# Thresholds for the probability of a coincidence.
_CERTAIN = 1e-5
_AMBIGUOUS = 1e-4
_AMBIGUOUS_AMONG_NAMES = 1e-2  # in a column of names, a statistic's label cannot be told from a subject's
_UNINFORMATIVE = 0.2
_IRREGULAR_LABEL = 1e-3  # the probability that a subject's label breaks the pattern of its column

_STATISTICS: dict[str, Callable[[_Values], float]] = {
    "mean": np.mean,
    "total": np.sum,
    "median": np.median,
    "SD": functools.partial(np.std, ddof=1),
    "population SD": np.std,
    "SE": lambda values: values.std(ddof=1) / math.sqrt(len(values)),
    "variance": functools.partial(np.var, ddof=1),
    "CV": lambda values: 100 * values.std(ddof=1) / values.mean(),
    "count": len,
    "minimum": np.min,
    "maximum": np.max,
}
_PRIMARY_STATISTICS = frozenset({"mean", "total", "SD"})
_QUANTILES = frozenset({"minimum", "median", "maximum"})  # a subject often equals one of these


class NumericSummaries(NamedTuple):
    """The result of the search."""

    mask: Mask  # the rows that are summaries
    ambiguous_mask: Mask  # the rows that may be summaries or subjects
    ambiguous_statistic: str = ""  # the statistic that the first of those equals


class _Match(NamedTuple):
    """A row whose numbers, in `columns`, all equal one statistic."""

    row: int
    statistic: str
    columns: list[_Values]


class _Run(NamedTuple):
    """Consecutive rows that equal statistics of the rows above. Runs are ordered by `probability`."""

    probability: float
    rows: list[int]
    statistic: str
    starts_with_quantile: bool


def _count_decimals(values: _Values) -> int:
    return next((count for count in range(_MAX_DECIMALS) if (values.round(count) == values).all()), _MAX_DECIMALS)


def _is_rounding_of(values: _Values, exact: _Values | float) -> Mask:
    """Return which `values` equal `exact` rounded to some number of decimals."""
    error = np.abs(values - exact)
    scale = 10 ** np.floor(-np.log10(2 * error) + 1e-6).clip(0, _MAX_DECIMALS)
    is_round = np.abs(values * scale - np.round(values * scale)) <= 1e-15 * np.abs(values * scale)
    return (error <= 1e-9 * np.abs(values)) | ((error <= 0.500001) & is_round)


def _compute_cell_probability(value: float, data: _Values) -> float:
    """Approximate the probability that one more subject has exactly `value`, by a Cauchy density fitted to `data`."""
    if (data == value).any():
        return 1.0
    decimals = _count_decimals(np.array([value]))
    data_decimals = _count_decimals(data)
    step = 10.0**-decimals
    if decimals == data_decimals == 0 and np.abs(data).max() < 2**53:
        step = float(np.gcd.reduce(np.append(data, value).astype(np.int64)))
    sd = data.std(ddof=1)
    density = sd / (math.pi * (sd**2 + (value - data.mean()) ** 2)) if sd else 1 / (1 + abs(value - data[0]))
    probability = min(step * density, 1.0)
    return probability / (len(data) + 1) if decimals > data_decimals else probability


def _is_unusual(value: float, data: _Values) -> bool:
    """Return whether `value` has more decimals than `data`, or is further from them than their range."""
    data = data[np.isfinite(data)]
    is_distant = not data.min() - np.ptp(data) <= value <= data.max() + np.ptp(data)
    return is_distant or _count_decimals(np.array([value])) > _count_decimals(data)


def _compute_row_probability(columns: Sequence[_Values], row: int, data_rows: Indices) -> float:
    """Approximate the probability that a subject like those in `data_rows` has the values of `row` in `columns`."""
    probability = 1.0
    previous: list[_Values] = []
    for values in columns[:_MAX_WEIGHED_COLUMNS]:
        data = values[data_rows]
        is_present = np.isfinite(data)
        filled = np.where(is_present, data, data[is_present].mean())
        # A column that another predicts adds less evidence. With few rows, high correlations arise by chance.
        correlations = np.corrcoef([filled, *previous])[0, 1:] if previous and len(data) > 3 else 0.0
        residual_fraction = math.sqrt(max(1 - np.max(np.nan_to_num(correlations) ** 2), 1e-18))
        probability *= min(_compute_cell_probability(values[row], data[is_present]) / residual_fraction, 1.0)
        previous.append(filled)
    return probability


class _ParsedColumn:
    """A column's numbers and labels, parsed on first use."""

    def __init__(self, column: Column) -> None:
        self._column = column

    @functools.cached_property
    def values(self) -> _Values:
        """The finite numbers, with NaN for any other cell."""
        cells = self._column.cells
        if self._column.is_text:
            values = numbers.parse_leniently(numbers.normalize_cells(cells))
        elif self._column.is_numeric:
            values = cells.cast("float64", safe=False).to_numpy(zero_copy_only=False)
        else:
            values = np.full(len(cells), np.nan)
        return np.where(np.isfinite(values), values, np.nan)

    @functools.cached_property
    def is_numeric(self) -> bool:
        """Whether most nonempty cells are numbers."""
        return 2 * np.isfinite(self.values).sum() > self._column.nonempty_mask.sum()

    @functools.cached_property
    def codes(self) -> Indices:
        """The index of each cell among the distinct cells."""
        return pc.dictionary_encode(self._column.cells, null_encoding="encode").indices.to_numpy()

    def is_row_counter(self, rows: Indices) -> bool:
        """Return whether the values in `rows` are consecutive integers."""
        return bool((np.diff(self.values[rows]) == 1).all())

    def has_names(self, rows: Indices) -> bool:
        """Return whether `rows` have distinct text labels."""
        return not self.is_numeric and len(np.unique(self.codes[rows])) == len(rows)

    def has_text_for_number(self, row: int, data_rows: Indices) -> bool:
        """Return whether `row` has a label where all `data_rows` have numbers."""
        cell = normalize_name(self._column.cells[row].as_py()) if self._column.is_text else ""
        is_label = np.isnan(self.values[row]) and cell not in numbers.MISSING_VALUES
        return bool(is_label and np.isfinite(self.values[data_rows]).all())

    def is_irregular(self, row: int, data_rows: Indices) -> bool:
        """Return whether `row` has a blank or a unique label where `data_rows` have a pattern."""
        is_nonempty = self._column.nonempty_mask
        if not is_nonempty[data_rows].all():
            return not is_nonempty[data_rows].any() and is_nonempty[row]
        if self.is_numeric:
            return not is_nonempty[row] and self.is_row_counter(data_rows)
        counts = np.bincount(self.codes)
        has_repeated_labels = len(data_rows) > 3 and (counts[self.codes[data_rows]] > 1).all()
        return not is_nonempty[row] or bool(has_repeated_labels and counts[self.codes[row]] == 1)


class _SummarySearch:
    """A search from the top of a table down, for subtotals and then for a footer."""

    def __init__(self, columns: Sequence[Column], row_numbers: Indices) -> None:
        self._columns = [_ParsedColumn(column) for column in columns]
        self._numeric_columns = [column for column in self._columns if column.is_numeric]
        self._row_numbers = row_numbers
        self._is_short = len(row_numbers) <= _MAX_SUBTOTAL_ROWS
        has_number = np.zeros(len(row_numbers), bool)
        for column in self._numeric_columns:
            has_number |= np.isfinite(column.values)
        self._rows = np.flatnonzero(has_number)
        self._mask = np.zeros(len(row_numbers), bool)

    def _list_subsets(self, block: Indices, data_rows: Indices) -> list[Indices]:
        """List the sets of rows that a summary may describe: its block, all rows above, or one group of those."""
        subsets = [block] if len(block) == len(data_rows) else [block, data_rows]
        for column in self._columns if self._is_short else ():
            codes = column.codes[data_rows]
            if 1 < len(groups := np.unique(codes)) <= min(_MAX_GROUP_COUNT, len(codes) / 3):
                subsets += [data_rows[codes == group] for group in groups]
        return [subset for subset in subsets if len(subset) > 1]

    def _match_statistic(self, row: int, subset: Indices, statistic: str) -> list[_Values]:
        """Return the columns in which `row` has numbers, if each is the `statistic` of the rows in `subset`."""
        matched = []
        for column in self._numeric_columns:
            if np.isnan(value := column.values[row]):
                continue
            data = column.values[subset]
            data = data[np.isfinite(data)]
            if len(data) > 1 and _is_rounding_of(value, _STATISTICS[statistic](data)):
                matched.append(column.values)
            elif len(data) > 1 and not (data == value).all() and not column.is_row_counter(np.append(subset, row)):
                return []
        return matched

    def _match_run(self, block_start: int, start: int) -> _Run | None:
        """Match the rows from position `start` of `_rows` to statistics, each of which may occur once."""
        data_rows = self._rows[:start][~self._mask[self._rows[:start]]]
        subsets = self._list_subsets(self._rows[block_start:start], data_rows)
        statistics = _STATISTICS if self._is_short else [name for name in _STATISTICS if name != "median"]
        unused = [(index, name) for index in range(len(subsets)) for name in statistics]
        matches = []
        for row in self._rows[start : start + MAX_FOOTER_ROWS]:
            for index, statistic in unused:
                if columns := self._match_statistic(row, subsets[index], statistic):
                    matches.append(_Match(int(row), statistic, columns))
                    unused.remove((index, statistic))
                    break
            else:
                break
        primary_statistic = next((match.statistic for match in matches if match.statistic in _PRIMARY_STATISTICS), None)
        if primary_statistic is None:
            return None
        other_rows = np.concatenate([data_rows, self._rows[start + len(matches) :]])
        probability = self._weigh_matches(matches, len(subsets), data_rows, other_rows)
        return _Run(
            probability, [match.row for match in matches], primary_statistic, matches[0].statistic in _QUANTILES
        )

    def _weigh_matches(
        self, matches: Sequence[_Match], subset_count: int, data_rows: Indices, other_rows: Indices
    ) -> float:
        """Return the probability that subjects like those in `other_rows` would give `matches` and their labels."""
        probability = 1.0
        for match in matches:
            candidate_count = subset_count * (1 if match.statistic in ("mean", "total") else len(_STATISTICS) / 2)
            probability *= min(candidate_count * _compute_row_probability(match.columns, match.row, other_rows), 1.0)
        row = matches[0].row
        gaps = np.diff(self._row_numbers[np.append(data_rows, row)]) > 1
        has_text_for_number = any(column.has_text_for_number(row, data_rows) for column in self._numeric_columns)
        is_irregular = (gaps[-1] and not gaps[:-1].any()) or any(
            column.is_irregular(row, data_rows) for column in self._columns
        )
        if has_text_for_number or (is_irregular and probability < _UNINFORMATIVE):
            return min(probability * _IRREGULAR_LABEL, _AMBIGUOUS / 2)
        if len(data_rows) < 3 and (matches[0].statistic != "total" or probability > 10 * _AMBIGUOUS):
            return 1.0
        has_unusual_value = any(
            _is_unusual(values[match.row], values[data_rows]) for match in matches for values in match.columns
        )
        text_columns = [column for column in self._columns if not column.is_numeric]
        has_known_labels = text_columns and all(
            column.codes[row] in column.codes[other_rows] for column in text_columns
        )
        if has_known_labels and not has_unusual_value:
            return 1.0
        # Rows that look like subjects in every way are never left out unasked.
        return probability if has_unusual_value and len(data_rows) > 2 else max(probability, _CERTAIN)

    def _iterate_subtotal_starts(self, block_start: int) -> Iterator[int]:
        """Yield the positions, at least two rows into the block, whose numbers equal its running mean or total."""
        is_candidate = np.ones((2, len(self._rows) - block_start), bool)
        for column in self._numeric_columns:
            values = column.values[self._rows[block_start:]]
            totals = np.nancumsum(values) - np.nan_to_num(values)
            means = totals / (np.cumsum(np.isfinite(values)) - np.isfinite(values))
            is_unchanged = np.diff(values, prepend=np.nan) == 0
            is_candidate &= np.isnan(values) | is_unchanged | _is_rounding_of(values, np.array([means, totals]))
        for offset in np.flatnonzero(is_candidate.any(axis=0)[2:])[:_MAX_SUBTOTAL_CANDIDATES]:
            yield block_start + 2 + int(offset)

    def _find_next_run(self, block_start: int) -> _Run | None:
        row_count = len(self._rows)
        for start in self._iterate_subtotal_starts(block_start) if self._is_short else ():
            run = self._match_run(block_start, start)
            # Every row is a candidate, which multiplies the probability of a coincidence.
            if run and run.probability * row_count < _CERTAIN:
                return run
        starts = range(max(row_count - MAX_FOOTER_ROWS, block_start + 2), row_count)
        matched = (self._match_run(block_start, start) for start in starts)
        runs = [run for run in matched if run and (run.rows[-1] == self._rows[-1] or run.probability < _CERTAIN)]
        best = min(runs, default=None)
        if best and best.starts_with_quantile and any(run.rows == best.rows[1:] for run in runs):
            return best._replace(probability=max(best.probability, _CERTAIN))  # its first row may be a subject
        return best

    def find_summaries(self) -> NumericSummaries:
        """Run the search."""
        block_start = 0
        ambiguous_mask = np.zeros_like(self._mask)
        while run := self._find_next_run(block_start):
            if run.probability >= _CERTAIN:
                data_rows = self._rows[self._rows < run.rows[0]]
                has_names = any(column.has_names(data_rows) for column in self._columns)
                ambiguous_mask[run.rows] = run.probability < (_AMBIGUOUS_AMONG_NAMES if has_names else _AMBIGUOUS)
                return NumericSummaries(self._mask, ambiguous_mask, run.statistic)
            self._mask[run.rows] = True
            block_start = int(np.searchsorted(self._rows, run.rows[-1])) + 1
        return NumericSummaries(self._mask, ambiguous_mask)


@np.errstate(all="ignore")
def find_numeric_summaries(columns: Sequence[Column], row_numbers: Indices) -> NumericSummaries:
    """Find the rows of `columns` that summarise the rows above. A gap in `row_numbers` is a blank row."""
    return _SummarySearch(columns, row_numbers).find_summaries()
