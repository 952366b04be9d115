"""Build the result tables from stored tallies, one batch of cells at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mcstudy.kernels.compilation.jit import IntArray
from mcstudy.scoring import measures
from mcstudy.scoring.histogram_measures import HISTOGRAM_MEASURES, compute_histogram_measures
from mcstudy.scoring.messages import split_message
from mcstudy.scoring.tallies import ESTIMATE_COLUMNS, THRESHOLDS, get_first_replicates, view_tallies
from mcstudy.storage.aggregation import MergedTallies, TallyReader
from mcstudy.storage.columns import join_columns
from mcstudy.storage.estimates import iterate_sorted_estimates
from mcstudy.storage.histograms import read_histograms
from mcstudy.storage.manifest import Manifest
from mcstudy.storage.measures import compute_summary_columns
from mcstudy.storage.parts import PartStore

REQUIRED_TABLES = ("summary", "p_values", "comparisons", "failures")  # written even if they have no rows
TABLES = (*REQUIRED_TABLES, "extras", "magnitudes", "estimates")
_ROWS_PER_BATCH = 16_000
_ROWS_PER_SMALLEST_EFFECT = 10  # approximate number of magnitude rows for each summary row
_ROWS_PER_HISTOGRAM_MEASURE = 20  # holds a batch's histograms to about 100 MB
_NULLABLE_BOOLEAN_COLUMNS = ("null_true", "heavy_tails")

type Columns = dict[str, Any]  # NumPy or Arrow arrays of equal length, by column name


def _build_text_column(texts: Sequence[str | None], indices: IntArray) -> pa.Array:
    """Return `texts[indices]` as a dictionary-encoded array."""
    return pa.array(texts, pa.string()).dictionary_encode().take(indices)


def _list_histogram_measures(manifest: Manifest) -> list[str]:
    return [name for name in manifest.study.get("measures", ()) if name in HISTOGRAM_MEASURES]  # not in format 1


def _convert_column(name: str, values: Any) -> pa.Array:
    """Convert `values` to an Arrow array, with null in place of NaN."""
    if not isinstance(values, np.ndarray):
        return values
    if values.dtype == object:
        return pa.array(values, pa.string())
    if name in _NULLABLE_BOOLEAN_COLUMNS:
        return pa.array(values == 1, mask=np.isnan(values))
    return pa.array(values, from_pandas=True)


class TableBuilder:
    """Builds the tables of `cells`, which are rows of `manifest.cells` with the given `replicate_targets`."""

    def __init__(self, manifest: Manifest, store: PartStore, cells: pa.Table, replicate_targets: Sequence[int]) -> None:
        self._manifest = manifest
        self._criteria = manifest.criteria
        self._temporary_directory = store.writable_directory
        self._reader = TallyReader(store, cells["key"].to_pylist(), replicate_targets, manifest.tracks)
        identifying = cells.drop_columns(["key", "replicates"])
        self._cell_columns = {
            name: (column.dictionary_encode() if pa.types.is_string(column.type) else column).combine_chunks()
            for name, column in zip(identifying.column_names, identifying.columns, strict=True)
        }

    def build_tables(self) -> Iterator[tuple[str, pa.Table]]:
        """Yield (table name, table). The estimates table is yielded in several chunks."""
        for table_name, columns in self._iterate_columns():
            yield table_name, pa.table({name: _convert_column(name, values) for name, values in columns.items()})

    def _iterate_columns(self) -> Iterator[tuple[str, Columns]]:
        merged = self._reader.read_tallies()
        yield "summary", self._build_summary(merged["summary"])
        yield "p_values", self._build_p_values(merged["summary"])
        yield "comparisons", self._build_comparisons(merged["comparisons"])
        yield "failures", self._build_failures(merged["failures"])
        if len(merged["extras"].tallies):
            yield "extras", self._build_extras(merged["extras"])
        if len(merged["magnitudes"].tallies):
            yield "magnitudes", self._build_magnitudes(merged["magnitudes"])
        if self._manifest.study["keep"] == "estimates":
            for columns in self._iterate_estimates():
                yield "estimates", columns

    def _build_key_columns(
        self,
        cell_indices: IntArray,
        track_indices: IntArray,
        key_indices: IntArray,
        omit: Sequence[str] = (),
    ) -> Columns:
        """Build the columns from `cell` to `alpha` that identify each row, except those named in `omit`."""
        keys = self._reader.tally_keys
        arrow_cell_indices = pa.array(cell_indices)
        columns = {name: column.take(arrow_cell_indices) for name, column in self._cell_columns.items()}
        columns |= {
            "method": _build_text_column([track["method"] for track in self._manifest.tracks], track_indices),
            "scale": _build_text_column([key.scale for key in keys], key_indices),
            "estimand": _build_text_column([key.estimand for key in keys], key_indices),
            "against": _build_text_column([key.against for key in keys], key_indices),
            "level": np.array([key.level for key in keys], float)[key_indices],
            "alpha": np.full(len(cell_indices), self._criteria.alpha),
        }
        return {name: column for name, column in columns.items() if name not in omit}

    def _add_key_columns(self, merged: MergedTallies, columns: Columns, omit: Sequence[str] = ()) -> Columns:
        key_columns = self._build_key_columns(merged.cell_indices, merged.track_indices, merged.key_indices, omit)
        return join_columns(key_columns, columns)

    def _build_summary(self, merged: MergedTallies) -> Columns:
        columns = compute_summary_columns(self._reader, merged, self._criteria)
        if names := _list_histogram_measures(self._manifest):
            histograms = read_histograms(self._reader, merged)
            columns |= compute_histogram_measures(merged.tallies, histograms, names, self._criteria.exact)
        return self._add_key_columns(merged, columns)

    def _build_p_values(self, merged: MergedTallies) -> Columns:
        summary = view_tallies("summary", merged.tallies)
        has_p_values = ~np.isnan(summary["rejections"][:, 1])  # see `tails.Decision`
        tested_rows = np.flatnonzero((summary["tested_weight"] > 0) & has_p_values)
        rows = np.repeat(tested_rows, len(THRESHOLDS))
        return join_columns(
            self._build_key_columns(merged.cell_indices[rows], merged.track_indices[rows], merged.key_indices[rows]),
            measures.compute_p_value_measures(merged.tallies[tested_rows], self._criteria.exact),
        )

    def _build_comparisons(self, merged: MergedTallies) -> Columns:
        references = [track["reference"] for track in self._manifest.tracks]
        columns = {
            "reference": _build_text_column(references, merged.track_indices),
            "replicates": view_tallies("comparisons", merged.tallies)["shared_count"].astype(np.int64),
            **measures.compute_comparison_measures(merged.tallies, self._criteria.exact),
        }
        return self._add_key_columns(merged, columns)

    def _build_failures(self, merged: MergedTallies) -> Columns:
        messages = [split_message(message or "") for message in merged.messages]
        columns = {
            "kind": _build_text_column([key.group for key in self._reader.tally_keys], merged.key_indices),
            "reason": pa.array([message.reason for message in messages], pa.string()),
            "count": view_tallies("failures", merged.tallies)["count"].astype(np.int64),
            "first_replicate": get_first_replicates(merged.tallies),
            "traceback": pa.array([message.traceback for message in messages], pa.string()),
        }
        return self._add_key_columns(merged, columns, omit=("against", "level", "alpha"))

    def _build_extras(self, merged: MergedTallies) -> Columns:
        columns = {
            "extra": _build_text_column([key.name for key in self._reader.tally_keys], merged.key_indices),
            **measures.compute_average("value", merged.tallies, self._criteria.exact),
        }
        return self._add_key_columns(merged, columns)

    def _build_magnitudes(self, merged: MergedTallies) -> Columns:
        keys = self._reader.tally_keys
        columns = {
            "inference": _build_text_column([key.group for key in keys], merged.key_indices),
            "outcome": _build_text_column([key.name for key in keys], merged.key_indices),
            **measures.compute_rate("rate", merged.tallies, self._criteria.exact),
        }
        return self._add_key_columns(merged, columns, omit=("level", "alpha"))

    def _iterate_estimates(self) -> Iterator[Columns]:
        """Yield the per-replicate estimates in chunks, because together they may not fit in memory."""
        for ids, values in iterate_sorted_estimates(self._reader, self._temporary_directory):
            columns = dict(zip(ESTIMATE_COLUMNS, values.T, strict=True))
            columns["replicate"] = columns["replicate"].astype(np.int64)
            columns["failed"] = columns["failed"] == 1
            yield join_columns(self._build_key_columns(ids["cell"], ids["track"], ids["key"]), columns)


def compute_batch_size(manifest: Manifest) -> int:
    """Return the number of cells to aggregate at a time, which bounds the memory that a large grid needs."""
    summary_rows_per_cell = sum(len(track["rows"]) or 1 for track in manifest.tracks)
    rows_per_cell = summary_rows_per_cell * (1 + _ROWS_PER_SMALLEST_EFFECT * len(manifest.study["smallest_effect"]))
    if "summarised" not in manifest.metadata:  # whose histograms have only a few bins
        rows_per_cell += summary_rows_per_cell * _ROWS_PER_HISTOGRAM_MEASURE * len(_list_histogram_measures(manifest))
    return max(1, _ROWS_PER_BATCH // rows_per_cell)


def build_tables(
    manifest: Manifest, store: PartStore, replicate_targets: Sequence[int]
) -> Iterator[tuple[str, pa.Table]]:
    """Yield (table name, chunk) for all result tables, using each cell's replicates up to its target."""
    batch_size = compute_batch_size(manifest)
    for start in range(0, len(manifest.cells), batch_size):
        batch = slice(start, start + batch_size)
        yield from TableBuilder(manifest, store, manifest.cells[batch], replicate_targets[batch]).build_tables()
