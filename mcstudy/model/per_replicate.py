"""Call per-replicate code in the interpreter, with as little overhead for each replicate as possible."""

import ctypes
import functools
import itertools
import keyword
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mcstudy.kernels.compilation.jit import Array
from mcstudy.kernels.sampling.continuous import generate_words
from mcstudy.kernels.sampling.streams import BatchGenerator

_STATE_WORD_COUNT = 4
_STATE_SIZE = 40  # bytes of NumPy's sfc64_state: the words, then a buffered half word and its flag


def draw_generator_states(rng: BatchGenerator) -> Array:
    """Return the state of NumPy's SFC64 for each replicate of `rng`, shaped (word, replicate)."""
    return generate_words(rng.seeds(), _STATE_WORD_COUNT)


def iterate_generators(states: Array) -> Iterator[np.random.Generator]:
    """Yield one NumPy generator repeatedly, each time in the state of the next column of `states`."""
    bit_generator = np.random.SFC64(0)
    generator = np.random.Generator(bit_generator)
    rows = np.zeros((states.shape[1], _STATE_SIZE // 8), np.uint64)
    rows[:, :_STATE_WORD_COUNT] = states.T
    source = rows.tobytes()
    # Writing the C struct takes a tenth of the time of assigning to `bit_generator.state`.
    target = memoryview((ctypes.c_ubyte * _STATE_SIZE).from_address(bit_generator.ctypes.state_address)).cast("B")
    for start in range(0, len(source), _STATE_SIZE):
        target[:] = source[start : start + _STATE_SIZE]
        yield generator


@functools.lru_cache(maxsize=256)
def _define_keyword_call(names: tuple[str, ...]) -> Callable[..., Any]:
    """Return a function of (callee, *values) that passes them as the keywords `names`, without building a dict."""
    values = [f"value{index}" for index in range(len(names))]
    keywords = [
        f"{name}={value}"
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        else f"**{{{name!r}: {value}}}"  # a DataFrame's column may have any name
        for name, value in zip(names, values, strict=True)
    ]
    source = f"lambda {', '.join(['callee', *values])}: callee({', '.join(keywords)})"
    call: Callable[..., Any] = eval(source, {"__name__": __name__})  # each name is an identifier or quoted
    return call


def iterate_calls(
    function: Callable[..., Any], count: int, constants: Mapping[str, Any], varying: Mapping[str, Iterable[Any]]
) -> Iterator[Any]:
    """Return an iterator over `count` calls of `function`, each with the next value of every `varying` argument.

    If a call raises, the iterator continues with the next.
    """
    arguments = {name: itertools.repeat(value) for name, value in constants.items()} | dict(varying)
    return map(
        _define_keyword_call(tuple(arguments)), itertools.repeat(function, count), *arguments.values(), strict=False
    )
