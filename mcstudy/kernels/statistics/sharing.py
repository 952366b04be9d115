"""Statistics that several methods need, computed once for each block."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from mcstudy.kernels.statistics.deferred import DeferredArray

_ARRAY_TYPES = (np.ndarray, DeferredArray)
_SEQUENCE_TYPES = (list, tuple)


class StatisticsCache:
    """The results of shared functions on immutable `arrays`, and on the results of other shared functions."""

    def __init__(self, arrays: Iterable[Any]) -> None:
        self._results: dict[Hashable, Any] = {}
        # Arrays are identified by `id`. The references keep Python from reusing one.
        self._immutable: dict[int, Any] = {id(array): array for array in arrays}

    def _build_key(self, values: Iterable[Any]) -> Hashable:
        """Return a key that identifies `values`, or None if they contain an array that may change."""
        key: list[Hashable] = []
        for value in values:
            if id(value) in self._immutable:
                key.append((id(value),))
            elif isinstance(value, _ARRAY_TYPES):
                return None
            elif not isinstance(value, _SEQUENCE_TYPES):
                key.append(value)
            elif (nested_key := self._build_key(value)) is not None:
                key.append(("sequence", nested_key))
            else:
                return None
        return tuple(key)

    def _freeze(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, _ARRAY_TYPES):
                self._immutable[id(value)] = value
                if type(value) is np.ndarray:
                    value.setflags(write=False)
            elif isinstance(value, _SEQUENCE_TYPES):
                self._freeze(value)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Return `function(*arguments, **keywords)`, from the cache if possible."""
        key = self._build_key((function, *arguments, *keywords, *keywords.values()))
        if key is None:
            return function(*arguments, **keywords)
        if key not in self._results:
            self._results[key] = result = function(*arguments, **keywords)
            self._freeze((result,))
        return self._results[key]


active_cache: contextvars.ContextVar[StatisticsCache | None] = contextvars.ContextVar("active_cache", default=None)


def share_within_block[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Let the `deferred` methods of a block share the results of the pure `function`, whose arrays become read-only."""

    @functools.wraps(function)
    def call_shared(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        cache = active_cache.get()
        result: Result = (
            function(*arguments, **keywords) if cache is None else cache.call(function, arguments, keywords)
        )
        return result

    return call_shared
