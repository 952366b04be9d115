"""Numba's compilation options, and the array types and allocation helpers that kernels share."""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import event
from numpy.typing import ArrayLike, NDArray

from mcstudy.kernels.compilation.cache import KernelCache

type Array = NDArray[Any]
type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]
type Function = Callable[..., Any]
TILE = 256  # replicates whose running totals fit in the L1 cache while a kernel iterates over the observations


def kernel(function: Function | None = None, *, reorder_sums: bool = False) -> Any:
    """Compile `function` with Numba on its first call. Division by zero gives inf or NaN, as in NumPy.

    `reorder_sums` lets a sum along one array use SIMD. Its last bits then depend on the machine; NaN still propagates.
    """
    if function is None:
        return functools.partial(kernel, reorder_sums=reorder_sums)
    fastmath_flags = {"reassoc", "contract", "nsz"} if reorder_sums else False
    dispatcher = numba.njit(function, error_model="numpy", nogil=True, fastmath=fastmath_flags, no_cfunc_wrapper=True)
    # Only the package's sources are hashed, so only its kernels can be cached safely.
    if function.__module__.startswith("mcstudy."):
        dispatcher._cache = KernelCache(function)
    return dispatcher


def inline(function: Function) -> Any:
    """Compile `function` as a helper for kernels only. It is always inlined, so the calling loop still vectorises."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, error_model="numpy", fastmath=False, **options)


def as_readonly_float_array(values: ArrayLike) -> FloatArray:
    """Convert `values` to a C-contiguous, read-only float64 array. With one array type, each kernel compiles once."""
    array = np.ascontiguousarray(values, np.float64)
    if array.flags.writeable:
        array = array.view()
        array.setflags(write=False)
    return array


@inline
def allocate_aligned(count: int) -> FloatArray:
    """Allocate `count` uninitialised floats aligned to a cache line, so that no SIMD access spans two lines."""
    padded = np.empty(count + 8)
    offset = -(np.int64(padded.ctypes.data) >> 3) & 7
    return padded[offset : offset + count]


@inline
def get_tile_range(start: int, replicate_count: int) -> range:
    """Return the indices of up to `TILE` replicates from `start`, below `replicate_count`.

    They are unsigned, because the check for a negative index prevents vectorisation.
    """
    return range(np.uint64(start), np.uint64(min(start + TILE, replicate_count)))


class _CompilationListener(event.Listener):
    """A listener that, while `enabled`, prints one notice to explain the delay when a built-in kernel compiles."""

    enabled = False

    def on_start(self, compile_event: Any) -> None:
        if self.enabled and isinstance(compile_event.data["dispatcher"]._cache, KernelCache):
            self.enabled = False
            print("Compiling kernels for this machine. This is needed only once.", file=sys.stderr)

    def on_end(self, _compile_event: Any) -> None:
        pass


compilation_listener = _CompilationListener()
_compiler_timer = event.TimingListener()
event.register("numba:compile", compilation_listener)
event.register("numba:compiler_lock", _compiler_timer)


def get_compute_time() -> float:
    """Return `time.perf_counter()` minus the seconds that Numba has spent compiling or loading kernels."""
    return time.perf_counter() - (_compiler_timer.duration if _compiler_timer.done else 0.0)
