"""Prevent a command from overwriting a file that it reads."""

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mcstudy.errors import InputError

_input_paths: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("input_paths", default=None)


@contextlib.contextmanager
def track_inputs() -> Iterator[None]:
    """Collect the inputs of one command, in this thread. Every public function that takes `out` is decorated by it."""
    paths = _input_paths.get()
    with _input_paths.set(set() if paths is None else paths):
        yield


def record_input(path: str | bytes | os.PathLike[str]) -> None:
    """Record that the current command reads `path`."""
    if (paths := _input_paths.get()) is not None:
        paths.add(os.path.abspath(os.fsdecode(path)))


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int) and not arguments[2] & (os.O_WRONLY | os.O_CREAT):
        record_input(arguments[0])


@functools.cache  # once for each process, since an audit hook cannot be removed
def record_opened_files() -> None:
    """From now on, also record as an input each file that Python code opens for reading, such as a user's design."""
    sys.addaudithook(_record_open)


def check_not_input(output_path: Path) -> None:
    """Raise InputError if `output_path` is a recorded input, under any name: a link, or another letter case."""
    if not os.path.isfile(output_path):
        return
    for input_path in sorted(_input_paths.get() or ()):
        with contextlib.suppress(OSError):
            if output_path.samefile(input_path):
                raise InputError(
                    f"The output {output_path} would overwrite the data in {input_path}, which is an input. "
                    "Choose another --out."
                )
