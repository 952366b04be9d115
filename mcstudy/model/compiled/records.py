"""Write each replicate's return value to a buffer in compiled code, and read the buffer as arrays.

A record is a sequence of items, one for each key of the returned dict. An item is these 8-byte words:

    key: an index into the program's keys, or minus the length of a computed key, followed by its code points
    kind: the index of the `Estimate(...)` call that made the value, or minus the character code of its dtype
    ndim, then the shape, then the data

A record's layout is a hash of everything except its data, so records with one layout form a matrix.
"""

# mypy: allow-untyped-defs
# Numba requires an overload and its implementation to have equal signatures, annotations included.

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload
from numba.np.numpy_support import as_dtype

from mcstudy.kernels.compilation.jit import Array, IntArray, inline
from mcstudy.model.compiled.fixed_dicts import get_fixed_keys
from mcstudy.model.compiled.memory import count_words, export_address, store_array, store_scalar, unwrap_optional
from mcstudy.model.compiled.pipeline import define_function
from mcstudy.model.estimate import NUMERIC_FIELDS

UNNAMED_KEY = 0  # of a return value that is not a dict
UNKNOWN_ERROR = -1  # the layout of a replicate that raised; lower values identify one of the user's raise statements
STANDARD_FIELDS = NUMERIC_FIELDS
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FLOAT_KIND = -ord("d")

# The state of the record being written. Compiled users' code holds the GIL, so one copy serves all threads.
_CURSOR, _END, _LAYOUT, _ERROR = range(4)
_state = np.zeros(4, np.uint64)
_get_state = export_address("mcstudy_record_state", _state.ctypes.data)


class CompiledEstimate(NamedTuple):
    """An `Estimate` in compiled code. All have one type, so that branches may set different fields.

    Attributes:
        others: A zero, then extras, failure flags and limits, padded to the longest in the program.
        site: The index of the `Estimate(...)` call, which determines the fields that are set.
    """

    estimate: float
    se: float
    df: float
    lower: float
    upper: float
    p: float
    rejected: float
    others: tuple[float, ...]
    site: int


@inline
def build_compiled_estimate(estimate, se, df, lower, upper, p, rejected, others, site):
    """Construct a `CompiledEstimate` whose type does not depend on the constant `site`."""
    return CompiledEstimate(estimate, se, df, lower, upper, p, rejected, others, np.int64(site))


@inline
def begin_record(buffer: IntArray, offset: int) -> None:
    """Start a record at word `offset` of `buffer`."""
    state = _get_state()
    state[_CURSOR] = np.int64(buffer.ctypes.data) + 8 * offset
    state[_END] = np.int64(buffer.ctypes.data) + 8 * len(buffer)
    state[_LAYOUT] = 0
    state[_ERROR] = UNKNOWN_ERROR


@inline
def end_record(buffer: IntArray) -> tuple[np.int64, np.int64]:
    """Return the record's layout, and the offset of its end, which exceeds `len(buffer)` if it did not fit."""
    state = _get_state()
    return np.int64(state[_LAYOUT] >> np.uint64(1)), (np.int64(state[_CURSOR]) - np.int64(buffer.ctypes.data)) >> 3


@inline
def set_error(code: int) -> None:
    """Identify the raise statement that is about to execute."""
    _get_state()[_ERROR] = code


@inline
def get_error() -> np.int64:
    """Return the code of the last `set_error` in this record, or `UNKNOWN_ERROR`."""
    return np.int64(_get_state()[_ERROR])


@inline
def _reserve_words(count: int) -> np.int64 | int:
    """Advance the cursor by `count` words, and return their address, or 0 if they do not fit."""
    state = _get_state()
    address = np.int64(state[_CURSOR])
    state[_CURSOR] = address + 8 * count
    return address if state[_CURSOR] <= state[_END] else 0


@inline
def _write_header(words: tuple[int, ...]) -> None:
    address = _reserve_words(len(words))
    layout = _get_state()[_LAYOUT]
    for index in range(len(words)):
        layout = (layout + np.uint64(words[index]) + np.uint64(1)) * _HASH_MULTIPLIER
        layout ^= layout >> np.uint64(32)
        if address:
            store_scalar(address + 8 * index, words[index])
    _get_state()[_LAYOUT] = layout


@inline
def _write_floats(kind: int, values: tuple[float, ...]) -> None:
    _write_header((kind, 1, len(values)))
    address = _reserve_words(len(values))
    if address:
        for index in range(len(values)):
            store_scalar(address + 8 * index, values[index])


def convert_to_float(value: Any) -> Any:
    """Convert a number, or an array with one element, to a float. None gives NaN."""


@overload(convert_to_float)
def _implement_convert_to_float(value):
    if isinstance(value, types.NoneType):
        return lambda value: np.nan
    if isinstance(value, types.Optional):
        return lambda value: np.nan if value is None else np.float64(unwrap_optional(value))
    if isinstance(value, types.Array):
        return lambda value: np.float64(value.item())
    return lambda value: np.float64(value)


@inline
def convert_interval(interval):
    """Convert a (lower, upper) pair of any kind to two floats."""
    lower, upper = interval
    return convert_to_float(lower), convert_to_float(upper)


def write_item(key: Any, value: Any) -> None:
    """Append `value` to the record under `key`. A dict appends each of its items, and None appends nothing."""


def _write_key(key: Any) -> None: ...


def _write_value(value: Any) -> None: ...


@overload(write_item)
def _implement_write_item(key, value):
    def write_optional(key, value):
        if value is not None:
            write_item(key, unwrap_optional(value))

    def write_dict(key, value):
        for name, item in value.items():
            write_item(name, item)

    def write_pair(key, value):
        _write_key(key)
        _write_value(value)

    if isinstance(value, types.NoneType):
        return lambda key, value: None
    if keys := get_fixed_keys(value) or (isinstance(value, types.LiteralStrKeyDict) and value.fields):
        subscripts = map(repr, keys) if isinstance(value, types.LiteralStrKeyDict) else range(len(keys))
        calls = "; ".join(
            f"write_item({name!r}, value[{subscript}])" for name, subscript in zip(keys, subscripts, strict=True)
        )
        return define_function(f"def write_fields(key, value): {calls}", "write_fields", {"write_item": write_item})
    if isinstance(value, types.Optional):
        return write_optional
    return write_dict if isinstance(value, types.DictType) else write_pair


@overload(_write_key)
def _implement_write_key(key):
    def write_text(key):
        _write_header((-len(key),))
        for character in key:
            _write_header((np.int64(ord(character)),))

    return (lambda key: _write_header((key,))) if isinstance(key, types.Integer) else write_text


@overload(_write_value)
def _implement_write_value(value):
    if getattr(value, "instance_class", None) is CompiledEstimate:
        return lambda value: _write_floats(value.site, value[:7] + value.others)
    if isinstance(value, types.BaseTuple) and len(value) == 2 and any(isinstance(item, types.Float) for item in value):
        return lambda value: _write_floats(_FLOAT_KIND, (convert_to_float(value[0]), convert_to_float(value[1])))
    if isinstance(value, types.BaseTuple | types.List):
        return lambda value: _write_value(np.array(value))
    element_type = value.dtype if isinstance(value, types.Array) else value
    if not isinstance(element_type, types.Integer | types.Float | types.Boolean):
        raise TypingError(f"A returned value must be a number, an array of numbers or an Estimate, got {value}.")
    kind = -ord(as_dtype(element_type).char)

    def write_scalar(value):
        _write_header((kind, 0))
        address = _reserve_words(1)
        if address:
            store_scalar(address, value)

    def write_array(value):
        _write_header((kind, value.ndim) + value.shape)  # noqa: RUF005
        address = _reserve_words((value.size * value.itemsize + 7) >> 3)
        if address:
            store_array(address, value)

    if not isinstance(value, types.Array):
        return write_scalar
    return write_array if value.layout == "C" else lambda value: _write_value(value.copy())


class Item(NamedTuple):
    """One key's values, shaped (replicate, ...). `site` is None unless they are the fields of a `CompiledEstimate`."""

    values: Array
    site: int | None


def _read_items(matrix: IntArray, keys: Sequence[str | None]) -> dict[str | None, Item]:
    """Split `matrix`, whose rows are records with one layout, into its items."""
    items = {}
    header = matrix[0]
    position = 0
    while position < len(header):
        key_index = int(header[position])
        key_length = max(-key_index, 0)
        key = "".join(map(chr, header[position + 1 :][:key_length])) if key_length else keys[key_index]
        position += 1 + key_length
        kind, ndim = header[position : position + 2].tolist()
        shape = tuple(header[position + 2 :][:ndim].tolist())
        position += 2 + ndim
        dtype = np.dtype(chr(-kind) if kind < 0 else float)
        word_count = count_words(shape, dtype.itemsize)
        values = matrix[:, position : position + word_count].view(dtype)[:, : int(np.prod(shape))]
        items[key] = Item(values.reshape(len(matrix), *shape), kind if kind >= 0 else None)
        position += word_count
    return items


def iterate_layouts(layouts: IntArray) -> Iterator[IntArray]:
    """Yield the indices, in increasing order, of the records that share each layout."""
    if layouts.min() == layouts.max():
        yield np.arange(len(layouts))
        return
    order = np.argsort(layouts, kind="stable")
    yield from np.split(order, 1 + np.flatnonzero(np.diff(layouts[order])))


def read_records(
    buffer: IntArray, offsets: IntArray, indices: IntArray, keys: Sequence[str | None]
) -> dict[str | None, Item]:
    """Read the records at `indices`, which share a layout. Record r is `buffer[offsets[r] : offsets[r + 1]]`."""
    start = offsets[indices[0]]
    width = offsets[indices[0] + 1] - start
    if offsets[indices[-1] + 1] - start == width * len(indices):
        return _read_items(buffer[start : start + width * len(indices)].reshape(len(indices), width), keys)
    return _read_items(np.lib.stride_tricks.sliding_window_view(buffer, width)[offsets[indices]], keys)
