"""Disable `numba.njit(cache=True)` in user code. Numba's cache misses edits to callees and to global values."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import caching

from mcstudy.study.user_code.file_tracking import is_user_file

_is_disabled = contextvars.ContextVar("is_numba_cache_disabled", default=False)


@functools.cache
def _patch_function_cache() -> None:
    # Numba has no setting for this. Every decorator that takes `cache` creates a FunctionCache.
    initialize = caching.FunctionCache.__init__

    def initialize_disabled(self: caching.FunctionCache, function: Callable[..., Any]) -> None:
        initialize(self, function)
        if _is_disabled.get() and is_user_file(inspect.getfile(function)):
            self.disable()

    caching.FunctionCache.__init__ = initialize_disabled


@contextlib.contextmanager
def disable_numba_cache() -> Iterator[None]:
    """Make the functions that users' files decorate within this context compile anew. Libraries keep their caches."""
    _patch_function_cache()
    token = _is_disabled.set(True)
    try:
        yield
    finally:
        _is_disabled.reset(token)
