"""Export replicates as a table, for other software to analyse."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import pandas as pd

from mcstudy.data.cell_context import CellContext, convert_to_index, report_user_errors
from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.count_tables import expand_counts
from mcstudy.model.frames import build_frame
from mcstudy.model.scales import STATED_KINDS
from mcstudy.output_guard import track_inputs
from mcstudy.scoring.target import Truth
from mcstudy.simulation.cell import Block
from mcstudy.study.settings import MAX_REPLICATES, StudySource
from mcstudy.study.study import Study
from mcstudy.table_io.chunked_writing import open_chunk_writer
from mcstudy.table_io.writing import validate_output_path, validate_sheet_size, write_table

_REPLICATE_COLUMN = "replicate"
_REPLICATE_TEXT = re.compile(r"\s*(?P<first>\d{1,18})\s*(?:\.\.\s*(?P<last>\d{1,18})\s*)?")
_CHUNK_VALUES = 2**19
_MAX_CHUNK_REPLICATES = 4096
_MAX_RETURNED_VALUES = 2 * 10**8
_MAX_RETURNED_VALUES_WITH_FILE = 10**7


class SampleChunk(NamedTuple):
    """Consecutive replicates as tables. `truths` is None if it would repeat that of the first chunk."""

    subjects: pd.DataFrame
    truths: pd.DataFrame | None


def _parse_replicates(replicate: Any) -> tuple[range, bool]:
    """Return the indices, from 0, that the argument `replicate` selects, and whether it is written as a range."""
    first, last = replicate, None
    if isinstance(replicate, range) and replicate.step == 1:
        first, last = replicate.start, replicate.stop - 1
    elif isinstance(replicate, str) and (match := _REPLICATE_TEXT.fullmatch(replicate)):
        first, last = int(match["first"]), int(match["last"]) if match["last"] else None
    elif isinstance(replicate, Iterable):
        raise InputError(f"replicate must be an integer or a consecutive range such as 1..1000, got {replicate!r:.40}.")
    start = convert_to_index("replicate", first, MAX_REPLICATES)
    if last is None:
        return range(start, start + 1), False
    if last < first:
        raise InputError(f"replicate = {replicate!r} is an empty range.")
    return range(start, convert_to_index("replicate", last, MAX_REPLICATES) + 1), True


class SampleExporter:
    """Draws the replicates that `replicate` selects in `cell`, both from 1.

    Attributes:
        is_range: Whether `replicate` is a range, so that the tables have a column of replicate numbers.
        description: Names the replicates and the cell.
        value_count: The approximate number of values in all the replicates.
    """

    def __init__(self, study: Study, replicate: int | str | range, cell: int) -> None:
        self._indices, self.is_range = _parse_replicates(replicate)
        first, last = self._indices.start + 1, self._indices.stop
        with report_user_errors():
            self._context = context = CellContext(study, cell, first, study.settings.methods is None)
            self._layout = None if context.design.counts else context.simulator.build_layout()
            (columns,) = self._list_columns(context.simulator.draw_block(first - 1, 1))
        if self.is_range and _REPLICATE_COLUMN in columns:
            raise InputError(f"The design has an array named {_REPLICATE_COLUMN}. Rename it to export a range.")
        self._column_names = list(columns)
        replicate_size = max(1, sum(map(len, columns.values())))
        self._chunk_size = min(max(1, _CHUNK_VALUES // replicate_size), _MAX_CHUNK_REPLICATES)
        self.value_count = replicate_size * len(self._indices)
        numbers = f"Replicates {first:,} to {last:,}" if self.is_range else f"Replicate {first:,}"
        self.description = f"{numbers} of {study.describe_cell(context.cell)}"

    def iterate_chunks(self) -> Iterator[SampleChunk]:
        """Yield the replicates in order, a bounded number of values at a time."""
        for start in self._indices[:: self._chunk_size]:
            count = min(self._chunk_size, self._indices.stop - start)
            with report_user_errors():
                block = self._context.simulator.draw_block(start, count)
                chunk = SampleChunk(self._build_subjects(block), self._build_truths(block))
            yield chunk

    def _list_columns(self, block: Block) -> list[Mapping[str, Array]]:
        context = self._context
        replicates = context.simulator.get_observable_arrays(block.sample)
        if self._layout:
            return list(map(self._layout.build_columns, replicates))
        return [expand_counts(context.design, arrays, context.cell.values) for arrays in replicates]

    def _build_subjects(self, block: Block) -> pd.DataFrame:
        replicates = self._list_columns(block)
        if any(list(columns) != self._column_names for columns in replicates):
            raise InputError("The columns differ between replicates, so export one replicate at a time.")
        row_counts = [max(map(len, columns.values())) for columns in replicates]
        columns = {
            name: _concatenate_padded([arrays[name] for arrays in replicates], row_counts)
            for name in self._column_names
        }
        if self.is_range:
            columns = {_REPLICATE_COLUMN: np.repeat(_list_numbers(block), row_counts), **columns}
        return build_frame(columns, self._layout.frame_dtypes if self._layout else {})

    def _build_truths(self, block: Block) -> pd.DataFrame | None:
        """Return the true values, for each replicate of a range if a prior or the sample determines any of them."""
        truths = dict(self._iterate_truths(block))
        is_varying = self.is_range and any(np.ndim(truth.value) for truth in truths.values())
        if not is_varying and block.start > self._indices.start:
            return None
        count = block.sample.replicate_count if is_varying else 1
        values = np.ravel([np.broadcast_to(truth.value, count) for truth in truths.values()], order="F")
        keys = pd.DataFrame(list(truths), columns=["estimand", "scale", "against"])
        frame = keys.take(np.tile(np.arange(len(keys)), count)).reset_index(drop=True)
        frame["truth"] = values
        frame["truth_mcse"] = np.where(
            np.isnan(values), np.nan, np.tile([truth.mcse for truth in truths.values()], count)
        )
        if is_varying:
            frame.insert(0, _REPLICATE_COLUMN, np.repeat(_list_numbers(block), len(keys)))
        return frame

    def _iterate_truths(self, block: Block) -> Iterator[tuple[tuple[str, str, str], Truth]]:
        """Yield each (estimand, scale, against) with its true value."""
        simulator = self._context.simulator
        for scale in simulator.get_scales():
            if not scale.has_true_values:
                continue
            methods = simulator.spec.configured_methods
            for name in dict.fromkeys([*block.list_scored_estimands(method, scale) for method in methods]):
                has_stated_row = scale.has_stated_rows and simulator.get_estimand(name).kind in STATED_KINDS
                for against in ("own", "stated") if has_stated_row else ("own",):
                    yield (name, scale.name, against), block.resolve_target(scale, name, against).truth


def _list_numbers(block: Block) -> Array:
    return np.arange(block.sample.replicate_count) + block.start + 1


def _concatenate_padded(columns: Sequence[Array], row_counts: Sequence[int]) -> Any:
    """Concatenate one column of several replicates, each padded with missing values to its entry in `row_counts`."""
    values = np.concatenate(columns)
    if len(values) == sum(row_counts):
        return values
    is_present = np.concatenate(
        [np.arange(count) < len(column) for column, count in zip(columns, row_counts, strict=True)]
    )
    return pd.Series(values, np.flatnonzero(is_present)).reindex(range(len(is_present))).to_numpy()


def _concatenate_chunks(chunks: Sequence[SampleChunk]) -> tuple[pd.DataFrame, pd.DataFrame]:
    subjects = pd.concat([chunk.subjects for chunk in chunks], ignore_index=True)
    return subjects, pd.concat([chunk.truths for chunk in chunks if chunk.truths is not None], ignore_index=True)


def _write_workbook(path: Path, chunks: Iterable[SampleChunk]) -> list[Path]:
    collected = []
    row_count = 0
    for chunk in chunks:
        collected.append(chunk)
        row_count += len(chunk.subjects)
        validate_sheet_size(path, row_count, chunk.subjects.shape[1])
    subjects, truths = _concatenate_chunks(collected)
    return write_table(path, subjects, truth=truths)


def write_samples(path: Path, chunks: Iterable[SampleChunk]) -> list[Path]:
    """Write `chunks` to `path`, with the true values in a second sheet or file. Return the paths written."""
    if path.suffix.lower() == ".xlsx":
        return _write_workbook(path, chunks)
    paths = [path, path.with_suffix(f".truth{path.suffix}")]
    with open_chunk_writer(paths[0]) as subject_writer, open_chunk_writer(paths[1]) as truth_writer:
        for subjects, truths in chunks:
            subject_writer.write_chunk(subjects)
            if truths is not None:
                truth_writer.write_chunk(truths)
    return paths


@overload
def sample(
    study: StudySource, replicate: int = 1, out: str | os.PathLike[str] | None = None, *, cell: int = 1
) -> pd.DataFrame: ...


@overload
def sample(
    study: StudySource, replicate: str | range, out: str | os.PathLike[str] | None = None, *, cell: int = 1
) -> pd.DataFrame | None: ...


@track_inputs()
def sample(
    study: StudySource, replicate: int | str | range = 1, out: str | os.PathLike[str] | None = None, *, cell: int = 1
) -> pd.DataFrame | None:
    """Return the sample that `study` draws, with a row for each subject. `attrs["truth"]` has the true values.

    Args:
        study: A TOML file or a dict.
        replicate: The replicate, from 1. A range, as "1..1000" or range(1, 1001), adds the column `replicate`.
        out: A CSV, xlsx or Parquet file to write. The true values go in a second sheet, or in a file beside it such as
            sample.truth.csv. A range of over 10 million values is only written, in bounded memory, and returns None.
        cell: The cell, from 1.
    """
    if out is not None:
        validate_output_path(Path(out))
    exporter = SampleExporter(Study.read(study), replicate, cell)
    if out is not None and exporter.is_range and exporter.value_count > _MAX_RETURNED_VALUES_WITH_FILE:
        write_samples(Path(out), exporter.iterate_chunks())
        return None
    if exporter.value_count > _MAX_RETURNED_VALUES:
        raise InputError(
            f"These replicates have about {exporter.value_count:,} values, and at most {_MAX_RETURNED_VALUES:,} can be "
            "returned. Set out to write them to a file."
        )
    chunks = list(exporter.iterate_chunks())
    if out is not None:
        write_samples(Path(out), chunks)
    subjects, truths = _concatenate_chunks(chunks)
    subjects.attrs["truth"] = truths.to_dict("records")
    return subjects
