"""Hashes that are equal in every process. They key random streams and stored tallies."""

import hashlib
from collections.abc import Mapping
from typing import Any

import cloudpickle


def to_canonical(value: Any) -> Any:
    """Return a form of `value` whose `repr` is equal for equivalent values, such as 1 and 1.0, or a list and a tuple.

    A type supplies its own form by defining the method `__canonical__()`. The form enters stream keys, so changing it
    changes samples.
    """
    if hasattr(type(value), "__canonical__"):
        return value.__canonical__()
    if isinstance(value, str):
        return str(value)
    if value is None or isinstance(value, bool | bytes):
        return value
    if isinstance(value, int | float):
        return float(value) if abs(value) < 2**53 else value
    if isinstance(value, list | tuple):
        return tuple(map(to_canonical, value))
    if isinstance(value, Mapping):
        return tuple(sorted((str(key), to_canonical(item)) for key, item in value.items()))
    return getattr(value, "__qualname__", None) or hashlib.sha256(cloudpickle.dumps(value)).hexdigest()


def compute_digest(*parts: object) -> str:
    """Return the 128-bit hexadecimal hash of `parts`, which must already be canonical."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
