"""Represent the dict that a helper function returns as a named tuple.

Numba's dicts are slow, and one whose values differ in type loses its contents when it is returned.
"""

# mypy: allow-untyped-defs

import collections
import functools
from typing import Any

from numba import types
from numba.extending import overload

from mcstudy.hashing import compute_digest


@functools.cache
def define_fixed_dict(keys: tuple[str, ...]) -> Any:
    """Return the named tuple class for a dict with `keys`."""
    fields = [f"value{index}" for index in range(len(keys))]
    tuple_class = collections.namedtuple(f"Dict_{compute_digest(keys)}", fields)  # type: ignore[misc]
    tuple_class.dict_keys = keys  # type: ignore[attr-defined]
    return tuple_class


def get_fixed_keys(numba_type: Any) -> tuple[str, ...]:
    """Return the keys of a class from `define_fixed_dict`, given its Numba type, and otherwise no keys."""
    return getattr(getattr(numba_type, "instance_class", None), "dict_keys", ())


def get_named_item(container, key):
    """Return `container[key]` for the constant string `key`."""


@overload(get_named_item, prefer_literal=True)
def _implement_get_named_item(container, key):
    if not isinstance(key, types.StringLiteral):
        return None
    name = key.literal_value
    if keys := get_fixed_keys(container):
        index = keys.index(name)
        return lambda container, key: container[index]
    return lambda container, key: container[name]
