"""Import the engine for a command that simulates."""

import functools
import gc
import importlib

lazy from mcstudy.catalogue import registry

_ENGINE_MODULES = ("mcstudy.running", "pandas")  # PyArrow imports pandas when it builds its first array


@functools.cache
def import_engine() -> None:
    """Import the engine and the catalogue, and exclude their objects from garbage collection.

    They live until the process exits, and traversing them would be about a quarter of a small study's CPU time.
    """
    gc.disable()
    try:
        for name in _ENGINE_MODULES:
            importlib.import_module(name)
        registry.get_designs()
        gc.freeze()
    finally:
        gc.enable()
