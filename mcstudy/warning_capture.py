"""Capture the warnings of one thread, leaving those of other threads as they are.

`warnings.catch_warnings` saves and restores process-wide state, so threads that overlap in it corrupt that state. Here
the first capture enters it and the last one exits it, and a context variable routes each warning.
"""

import contextlib
import contextvars
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

type WarningLog = list[warnings.WarningMessage]

_current_log: contextvars.ContextVar[WarningLog | None] = contextvars.ContextVar("warning_log", default=None)


class _CapturingThreadMatcher(type):
    def __subclasscheck__(cls, _category: type) -> bool:
        return _current_log.get() is not None


class _CapturedWarning(Warning, metaclass=_CapturingThreadMatcher):
    """A filter category that matches every warning of a thread that is capturing, and none of any other."""


def _route_warning(show_uncaptured: Callable[..., None], *fields: Any) -> None:
    if (log := _current_log.get()) is None:
        show_uncaptured(*fields)
    else:
        log.append(warnings.WarningMessage(*fields))


class _SharedHook:
    """A reentrant context that routes warnings while any thread is in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._saved_state = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._saved_state.enter_context(warnings.catch_warnings())
                warnings.showwarning = functools.partial(_route_warning, warnings.showwarning)
            self._entry_count += 1
            warnings.simplefilter("always", _CapturedWarning)

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._saved_state.close()
            elif warnings.filters[:1] != [("always", None, _CapturedWarning, None, 0)]:
                warnings.simplefilter("always", _CapturedWarning)  # the captured code has added a filter


_shared_hook = _SharedHook()


@contextlib.contextmanager
def capture_warnings() -> Iterator[WarningLog]:
    """Yield a list that receives every warning of this thread, in place of its display."""
    if sys.flags.context_aware_warnings:  # type: ignore[attr-defined]  # as in free-threaded builds
        with warnings.catch_warnings(record=True, action="always") as context_log:
            yield context_log
        return
    log: WarningLog = []
    with _shared_hook, _current_log.set(log):
        yield log
