"""Write a table in chunks of rows, so that it need not fit in memory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from mcstudy.errors import InputError
from mcstudy.table_io.writing import format_delimited, validate_output_path


def format_delimited_rows(chunk: pd.DataFrame, separator: str = ",", *, has_header: bool) -> str:
    """Return the rows of `chunk` as `format_delimited` does. Arrow formats numeric tables, since it is faster."""
    header = format_delimited(chunk[:0], separator)
    if not all(dtype.kind in "iuf" for dtype in chunk.dtypes):
        return format_delimited(chunk, separator)[0 if has_header else len(header) :]
    sink = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    pyarrow.csv.write_csv(pa.Table.from_pandas(chunk, preserve_index=False), sink, options)
    return (header if has_header else "") + sink.getvalue().to_pybytes().decode()


class ChunkWriter:
    """Appends chunks with equal columns to `file`, in the format of `suffix`: ".csv", ".tsv" or ".parquet"."""

    def __init__(self, file: BinaryIO, suffix: str) -> None:
        self._file = file
        self._suffix = suffix
        self._parquet_writer: pq.ParquetWriter | None = None

    def write_chunk(self, chunk: pd.DataFrame) -> None:
        """Append the rows of `chunk`."""
        if self._suffix == ".parquet":
            self._write_row_group(pa.Table.from_pandas(chunk, preserve_index=False))
            return
        is_first = self._file.tell() == 0
        text = format_delimited_rows(chunk, "\t" if self._suffix == ".tsv" else ",", has_header=is_first)
        self._file.write(text.encode("utf-8-sig" if is_first and not text.isascii() else "utf-8"))

    def close(self) -> None:
        """Complete the file."""
        if self._parquet_writer:
            self._parquet_writer.close()

    def _write_row_group(self, table: pa.Table) -> None:
        self._parquet_writer = self._parquet_writer or pq.ParquetWriter(self._file, table.schema)
        try:
            self._parquet_writer.write_table(table.cast(self._parquet_writer.schema))
        except pa.ArrowException as error:
            raise InputError(f"A column changes its type, so write CSV instead of Parquet. {error}") from None


@contextlib.contextmanager
def open_chunk_writer(path: Path) -> Iterator[ChunkWriter]:
    """Yield a writer of a temporary file, which replaces `path` only if no exception is raised."""
    validate_output_path(path)
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file, contextlib.closing(ChunkWriter(file, path.suffix.lower())) as writer:
            yield writer
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()
