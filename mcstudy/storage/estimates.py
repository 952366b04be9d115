"""Read per-replicate estimates in an order that does not depend on how the work was split, in bounded memory."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.scoring.tallies import ESTIMATE_COLUMNS
from mcstudy.storage.aggregation import TallyReader
from mcstudy.storage.atomic import convert_write_errors

_ROW_BYTES = 8 * len(ESTIMATE_COLUMNS)
_MAX_IN_MEMORY_BYTES = 64 << 20
_CHUNK_BYTES = 16 << 20


def iterate_sorted_estimates(
    reader: TallyReader, temporary_directory: Path | None
) -> Iterator[tuple[dict[str, Array], FloatArray]]:
    """Yield the estimates of `reader` in chunks, ordered by cell, track, `rank_keys` and replicate.

    Parts interleave cells and methods, so their values are first copied to an unnamed file in `temporary_directory`,
    or in the system's if that is None.

    Yields:
        Each row's cell, track and key indices, by those names, and its values, shaped (row, len(ESTIMATE_COLUMNS)).
    """
    directory = str(temporary_directory) if temporary_directory else None
    with (
        convert_write_errors(temporary_directory or Path("a temporary file")),
        tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES, prefix=".", dir=directory) as file,
    ):
        id_chunks, size_chunks = [], []
        for stored in reader.iterate_parts():
            row_indices = reader.find_table_rows(stored, "estimates")
            if len(row_indices):
                value_lists = stored.rows["values"].take(row_indices).combine_chunks()
                file.write(value_lists.flatten().to_numpy())
                id_chunks.append(stored.ids.take(row_indices))
                size_chunks.append(8 * value_lists.value_lengths().to_numpy().astype(np.int64))
        if not id_chunks:
            return
        ids, sizes = np.concatenate(id_chunks), np.concatenate(size_chunks)
        offsets = np.cumsum(sizes) - sizes
        order = np.lexsort((ids["rank"], reader.rank_keys()[ids["key"]], ids["track"], ids["cell"]))
        chunk_numbers = np.cumsum(sizes[order]) // _CHUNK_BYTES
        for indices in np.split(order, np.flatnonzero(np.diff(chunk_numbers)) + 1):
            content = bytearray()
            for offset, size in zip(offsets[indices].tolist(), sizes[indices].tolist(), strict=True):
                file.seek(offset)
                content += file.read(size)
            row_counts = sizes[indices] // _ROW_BYTES
            row_ids = {field: np.repeat(ids[field][indices], row_counts) for field in ("cell", "track", "key")}
            yield row_ids, np.frombuffer(content).reshape(-1, len(ESTIMATE_COLUMNS))
