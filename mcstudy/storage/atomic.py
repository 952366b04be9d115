"""Atomic file writes: a reader sees either the complete new file or the previous one."""

import contextlib
import os
import platform
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

lazy import psutil

from mcstudy.errors import StorageError
from mcstudy.hashing import compute_digest

_TEMPORARY_NAME = re.compile(r"\.(?P<target>.+)\.[0-9a-f]{8}(?:-(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9}))?")
_MAX_TEMPORARY_AGE_SECONDS = 86_400


def _hash_host_name() -> str:
    return compute_digest(platform.node())[:8]


@contextlib.contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to a `StorageError` that names `path`."""
    try:
        yield
    except StorageError:
        raise  # from a nested write, which has named its own file
    except OSError as error:
        advice = "The stored replicates are intact; run the same command again to resume."
        if isinstance(error, PermissionError) and path.exists():
            advice = f"Close any program that has the file open. {advice}"  # Windows cannot replace an open file
        raise StorageError(f"Could not write {path}: {error.strerror or error}. {advice}") from error


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a hidden temporary file, and on success sync it to disk and rename it to `path`.

    No lock is taken, because locks are unreliable on cluster file systems.

    Raises:
        StorageError: If the file cannot be written.
    """
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}-{_hash_host_name()}-{os.getpid()}")
    try:
        with convert_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomically(path) as file:
        file.write(content)


def sync_directory(directory: Path) -> None:
    """Make the renames in `directory` durable, so that a power failure cannot reorder them with a later deletion."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_writer_running(path: Path, name_match: re.Match[str]) -> bool:
    if name_match["host"] == _hash_host_name():
        return psutil.pid_exists(int(name_match["pid"]))
    return bool(name_match["host"]) and time.time() < path.stat().st_mtime + _MAX_TEMPORARY_AGE_SECONDS


def remove_abandoned_files(directory: Path, target_name: re.Pattern[str]) -> None:
    """Remove the temporary files that killed processes left in `directory`, for targets that match `target_name`."""
    for path in directory.glob(".*"):
        name_match = _TEMPORARY_NAME.fullmatch(path.name)
        with contextlib.suppress(OSError):
            if name_match and target_name.fullmatch(name_match["target"]) and not _is_writer_running(path, name_match):
                path.unlink()
