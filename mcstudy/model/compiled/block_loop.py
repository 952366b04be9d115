"""Generate, compile and cache the loop that runs a translated function on each replicate of a block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from mcstudy.kernels.compilation.cache import KernelCache
from mcstudy.kernels.compilation.jit import Array, IntArray
from mcstudy.model.compiled import records
from mcstudy.model.compiled.bit_generator import seed_bit_generator
from mcstudy.model.compiled.generator import get_generator
from mcstudy.model.compiled.memory import view_replicate
from mcstudy.model.compiled.pipeline import define_function
from mcstudy.model.compiled.translation import ENTRY_NAME

_INITIAL_RECORD_WORDS = 16
_NO_SEEDS = np.zeros((4, 0), np.uint64)
_LOOP_SOURCE = """
def run_block(start, buffer, offsets, layouts, seeds, {parameters}):
    for index in range(start, len(layouts)):
        if seeds.shape[1]:
            seed_bit_generator(seeds, index)
        begin_record(buffer, offsets[index])
        has_raised = call_guarded(({arguments},))
        layout, end = end_record(buffer)
        if has_raised:
            layout, end = get_error(), offsets[index]
        layouts[index] = layout
        offsets[index + 1] = end
        if end > len(buffer):
            return index
    return len(layouts)
"""


class Rows(NamedTuple):
    """An argument that differs between replicates. `values[r]` is that of replicate r, and is C-contiguous."""

    values: Array


def convert_to_rows(values: Array) -> Rows:
    """Convert a batch array, shaped (..., replicate), copying it only if a replicate's values are not contiguous."""
    rows = values.transpose(-1, *range(values.ndim - 1))
    return Rows(rows if rows[:1].flags.c_contiguous else np.ascontiguousarray(rows))


def infer_type(value: Any) -> Any:
    """Return the Numba type with which the loop receives the argument `value`."""
    if isinstance(value, Rows):
        return types.Array(numba.from_dtype(value.values.dtype), value.values.ndim, "A", readonly=True)
    return numba.typeof(value)


def _define_guarded_call(dispatcher: Any) -> Any:
    """Return a function that calls `dispatcher` with a tuple of arguments, and returns whether it raised.

    Numba's own try statement depends on the order in which blocks are lowered, and can miss the exception.
    """

    def resolve_call(_typing_context: Any, arguments: Any) -> Any:
        argument_types = tuple(arguments)
        dispatcher.compile(argument_types)
        callee = dispatcher.overloads[argument_types]

        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            context.add_linking_libs([callee.library])
            unpacked = [builder.extract_value(values[0], index) for index in range(len(argument_types))]
            status, _ = context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, unpacked)
            return status.is_error

        return types.boolean(arguments), generate

    return intrinsic(resolve_call)


class RecordBuffer(NamedTuple):
    """The output of a block. Record r is `words[offsets[r] : offsets[r + 1]]`; a negative layout is an error code."""

    words: IntArray
    offsets: IntArray
    layouts: IntArray


class BlockLoop:
    """The machine code of a translated function for one combination of argument types.

    Args:
        namespace: The program's functions.
        digest: Identifies the program in the disk cache.
        arguments: Examples of the entry function's arguments, apart from the last, which is `rng`.
    """

    def __init__(self, namespace: dict[str, Any], digest: str, arguments: list[Any]) -> None:
        names = [f"argument{index}" for index in range(len(arguments))]
        expressions = [*map(_write_argument, names, arguments, strict=True), "get_generator()"]
        function = define_function(
            _LOOP_SOURCE.format(parameters=", ".join(names), arguments=", ".join(expressions)),
            "run_block",
            {
                **{name: getattr(records, name) for name in ("begin_record", "end_record", "get_error")},
                "call_guarded": _define_guarded_call(namespace[ENTRY_NAME]),
                "get_generator": get_generator,
                "seed_bit_generator": seed_bit_generator,
                "view_replicate": view_replicate,
            },
        )
        kinds = "".join("r" if isinstance(argument, Rows) else "c" for argument in arguments)
        function.__name__ = function.__qualname__ = f"run_block_{digest}_{kinds}"
        function.__module__ = __name__  # the cache hashes this module and its imports
        self._dispatcher = numba.njit(function, no_cfunc_wrapper=True)
        self._dispatcher._cache = KernelCache(function)
        words = types.int64[::1]
        signature = (types.int64, words, words, words, infer_type(_NO_SEEDS), *map(infer_type, arguments))
        self._run_block: Callable[..., int] = self._dispatcher.compile(signature)
        self._record_words = _INITIAL_RECORD_WORDS

    def run_replicates(self, count: int, arguments: list[Any], seeds: Array | None) -> RecordBuffer:
        """Run `count` replicates. `seeds` has the generator's state for each, shaped (4, replicate)."""
        values = [argument.values if isinstance(argument, Rows) else argument for argument in arguments]
        seeds = _NO_SEEDS if seeds is None else np.ascontiguousarray(seeds)
        words = np.empty(count * self._record_words, np.int64)
        offsets = np.zeros(count + 1, np.int64)
        layouts = np.empty(count, np.int64)
        start = 0
        while (start := self._run_block(start, words, offsets, layouts, seeds, *values)) < count:
            larger = np.empty(max(2 * len(words), int(offsets[start + 1]) * count // (start + 1)), np.int64)
            larger[: offsets[start]] = words[: offsets[start]]
            words = larger
        self._record_words = int(offsets[-1]) * 9 // (8 * count) + 1
        return RecordBuffer(words, offsets, layouts)


def _write_argument(name: str, value: Any) -> str:
    if not isinstance(value, Rows):
        return name
    return f"view_replicate({name}, index)" if value.values.ndim > 1 else f"{name}[index]"
