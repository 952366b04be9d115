"""Tell mcstudy's files in an output directory from the user's, which are never replaced, moved or deleted."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FINGERPRINT_KEY = "mcstudy.fingerprint"
HASHED_NAME = re.compile(r"[0-9a-f]{12,}(\..+)?")  # of every entry that mcstudy creates in its subdirectories
_REPORT_MARKER = b": mcstudy report</title>"
_REPORT_HEADER_BYTES = 1 << 14


def read_table_metadata(file: bytes | Path) -> dict[bytes, bytes] | None:
    """Return the key-value metadata of the Parquet `file`, or None if it is missing, damaged or in another format."""
    try:
        # Arrow would take a relative path such as "run:1/summary.parquet" for a URI.
        return pq.read_metadata(file.absolute() if isinstance(file, Path) else pa.BufferReader(file)).metadata or {}
    except OSError, pa.ArrowException:
        return None


def is_foreign_table(path: Path, *, has_manifest: bool) -> bool:
    """Return whether another program wrote `path`. Beside a manifest, an unreadable table is a damaged one."""
    if not path.is_file():
        return path.exists()
    metadata = read_table_metadata(path)
    return not has_manifest if metadata is None else FINGERPRINT_KEY.encode() not in metadata


def is_foreign_report(path: Path) -> bool:
    """Return whether `path` exists and is neither empty nor a report that mcstudy wrote."""
    try:
        with path.open("rb") as file:
            header = file.read(_REPORT_HEADER_BYTES)
    except OSError:
        return path.exists()
    return bool(header) and _REPORT_MARKER not in header


def find_foreign_entry(subdirectory: Path) -> Path | None:
    """Return a visible entry of `subdirectory` that is not named by a hash, or `subdirectory` if it is a file."""
    if subdirectory.is_file():
        return subdirectory
    return next((path for path in subdirectory.glob("[!.]*") if not HASHED_NAME.fullmatch(path.name)), None)
