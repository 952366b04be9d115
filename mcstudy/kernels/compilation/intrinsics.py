"""Single machine instructions that Numba does not expose."""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def fma(_typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Compute a * b + c with one rounding. The explicit instruction gives the same bits on every machine."""
    signature = types.float64(types.float64, types.float64, types.float64)
    return signature, _generate_fma


def _generate_fma(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.fma(*arguments)


def _generate_bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def cast_to_bits(_typing_context: Any, value: Any) -> Any:
    """Reinterpret the float64 `value` as a uint64."""
    return types.uint64(types.float64), _generate_bitcast


@intrinsic
def cast_to_float(_typing_context: Any, bits: Any) -> Any:
    """Reinterpret the uint64 `bits` as a float64."""
    return types.float64(types.uint64), _generate_bitcast
