"""The SFC64 state that compiled code draws from, and NumPy's own C samplers, which give NumPy's exact values."""

import ctypes
from typing import Any

import numpy as np
from numba import types
from numba.np.random._constants import ki_double, wi_double

from mcstudy.kernels.compilation.jit import Array, FloatArray, inline
from mcstudy.model.compiled.memory import export_address, link_function
from mcstudy.model.compiled.pipeline import compile_unchecked

U64 = np.uint64
POINTER = types.CPointer(types.uint64)

_bit_generator = np.random.SFC64(0)
# NumPy exports its samplers for this use: https://numpy.org/doc/stable/reference/random/extending.html
_library = ctypes.CDLL(np.random._generator.__file__)  # type: ignore[attr-defined]
_get_state = export_address("mcstudy_sfc64_state", _bit_generator.ctypes.state_address)
get_bit_generator = export_address("mcstudy_bit_generator", _bit_generator.ctypes.bit_generator.value)


def link_sampler(name: str, return_type: Any, *parameter_types: Any) -> Any:
    """Return NumPy's C function random_`name`, whose first argument is `get_bit_generator()`."""
    address = ctypes.cast(getattr(_library, f"random_{name}"), ctypes.c_void_p).value
    assert address
    return link_function(f"random_{name}", address, return_type(POINTER, *parameter_types))


_draw_standard_normal = link_sampler("standard_normal", types.float64)


@inline
def seed_bit_generator(words: Array, index: int) -> None:
    """Set the state to `words[:, index]`, as `per_replicate.iterate_generators` does."""
    state = _get_state()
    for position in range(4):
        state[position] = words[position, index]
    state[4] = 0  # the buffered half of a word


@compile_unchecked
def fill_normal(values: FloatArray, loc: float, scale: float) -> None:
    """Fill `values` with NumPy's normal draws, at under half its cost.

    The state stays in registers while the ziggurat accepts its first word. NumPy redraws the other 1% of values.
    """
    state = _get_state()
    a, b, c, counter = state[0], state[1], state[2], state[3]
    for index in range(len(values)):
        word = a + b + counter
        layer = word & U64(0xFF)
        magnitude = (word >> U64(9)) & U64(2**52 - 1)
        if magnitude < ki_double[layer]:
            sign = -np.int64((word >> U64(8)) & U64(1))
            z = ((np.int64(magnitude) ^ sign) - sign) * wi_double[layer]
            a, b, c = b ^ (b >> U64(11)), c + (c << U64(3)), ((c << U64(24)) | (c >> U64(40))) + word
            counter += U64(1)
        else:
            state[0], state[1], state[2], state[3] = a, b, c, counter
            z = _draw_standard_normal(get_bit_generator())
            a, b, c, counter = state[0], state[1], state[2], state[3]
        values[index] = loc + scale * z
    state[0], state[1], state[2], state[3] = a, b, c, counter
