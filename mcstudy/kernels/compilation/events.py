"""Observe Numba's compilations."""

import contextlib
from collections.abc import Callable
from typing import Any

from numba.core import event


class _CallbackListener(event.Listener):
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def on_start(self, _event: Any) -> None:
        self._callback()

    def on_end(self, _event: Any) -> None:
        self._callback()


def report_compilations(callback: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Return a context in which `callback` is called before and after each compiler pass."""
    context: contextlib.AbstractContextManager[None] = event.install_listener(
        "numba:run_pass", _CallbackListener(callback)
    )
    return context
