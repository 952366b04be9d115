"""Detection of the files that user code reads or imports, through an audit hook."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcstudy.locations import KERNEL_CACHE_NAME, PACKAGE_DIRECTORY
from mcstudy.output_guard import record_input

# The state of an opened file is the hash of its content, or one of these.
WRITTEN = "written"  # by the watched code, so it is an output
MODIFIED = "modified"  # by something else while it was watched: an editor, or a program that the code started

_LIBRARY_DIRECTORIES = [
    os.path.join(root, name) for root in (sys.prefix, sys.base_prefix, "/usr") for name in ("lib", "share")
]
_SYSTEM_DIRECTORIES = ["/proc", "/sys", "/dev", "/etc", "/System", "/Library", os.environ.get("SYSTEMROOT", "/proc")]
_IGNORED_PREFIXES = tuple(
    os.path.normcase(os.path.join(directory, ""))
    for directory in (*_LIBRARY_DIRECTORIES, *_SYSTEM_DIRECTORIES, sysconfig.get_path("stdlib"), str(PACKAGE_DIRECTORY))
)
_IGNORED_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages", "__pycache__", ".cache", "Caches"})
# Not O_RDWR, with which np.memmap opens a file that it only reads.
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_TIMESTAMP_LAG_NANOSECONDS = 20_000_000  # file systems use a coarse clock

_active_logs: dict[int, dict[str, int]] = {}  # for each active `watch_files`, the union of each path's flags


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _active_logs:
        return
    path, _, flags = arguments
    is_for_traceback = (caller := sys._getframe().f_back) and caller.f_globals.get("__name__") == "tokenize"
    if not (isinstance(path, int) or is_for_traceback):  # an int is a file descriptor
        absolute_path = os.path.abspath(os.fsdecode(path))
        for log in list(_active_logs.values()):
            log[absolute_path] = log.get(absolute_path, 0) | flags


@functools.cache  # once for each process, since an audit hook cannot be removed
def _install_audit_hook() -> None:
    sys.addaudithook(_record_open)


@functools.lru_cache(maxsize=4096)
def _hash_file_version(path: str, *_version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_file(path: str | os.PathLike[str]) -> str:
    """Return the hash of the bytes of the file at `path`, or "" if there is no such readable file."""
    if not os.path.isfile(path):
        return ""
    record_input(path)
    try:
        status = os.stat(path)
        return _hash_file_version(str(path), status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
    except OSError:
        return ""


def is_user_file(path: str) -> bool:
    """Return whether `path` is not a file of the system, an installed library or a cache."""
    if os.path.normcase(path).startswith(_IGNORED_PREFIXES):
        return False
    parsed = Path(path)
    is_compiled_kernel = parsed.parent.name == KERNEL_CACHE_NAME and not parsed.suffix
    return not is_compiled_kernel and _IGNORED_DIRECTORY_NAMES.isdisjoint(parsed.parts)


def _get_source_path(path: str) -> str:
    """Map cached bytecode to its source, which an import opens only if the cache is out of date."""
    try:
        return importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    except ValueError:
        return path


def _get_state(path: str, flags: int, start_time: int) -> str:
    """Return the state of the file at `path`, or "" if it does not exist."""
    try:
        modification_time = os.stat(path).st_mtime_ns
    except OSError:
        return ""
    if flags & _WRITE_FLAGS:
        return WRITTEN
    return MODIFIED if start_time <= modification_time <= time.time_ns() else hash_file(path)


@contextlib.contextmanager
def watch_files() -> Iterator[dict[str, str]]:
    """Yield a dict that on exit has the state of each user file that was opened, by absolute path."""
    _install_audit_hook()
    start_time = time.time_ns() - _TIMESTAMP_LAG_NANOSECONDS
    states: dict[str, str] = {}
    log = _active_logs[id(states)] = {}
    try:
        yield states
    finally:
        del _active_logs[id(states)]
    for opened_path, flags in list(log.items()):
        path = _get_source_path(opened_path)
        if is_user_file(path) and (state := _get_state(path, flags if path == opened_path else 0, start_time)):
            states[path] = state
