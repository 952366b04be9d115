"""Raw memory access for compiled code. Addresses are linked by name, so that the machine code can be cached."""

import math
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np import arrayobj

_WORD = ir.IntType(64)


def export_address(symbol: str, address: int) -> Any:
    """Return a function without arguments that gives compiled code `address` as a pointer to uint64."""
    binding.add_symbol(symbol, address)

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        array_type = ir.ArrayType(_WORD, 0)
        variable = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, array_type, symbol)
        return builder.bitcast(variable, _WORD.as_pointer())

    return intrinsic(lambda _typing_context: (types.CPointer(types.uint64)(), generate))


def link_function(symbol: str, address: int, signature: Any) -> Any:
    """Return the C function at `address`, which compiled code can call with `signature`."""
    binding.add_symbol(f"mcstudy_{symbol}", address)
    return types.ExternalFunction(f"mcstudy_{symbol}", signature)


@intrinsic
def store_scalar(_typing_context: Any, address: Any, value: Any) -> Any:
    """Store `value` at the integer `address`, as an array of its type would."""
    value_type = types.unliteral(value)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], context.get_data_type(value_type).as_pointer())
        context.pack_value(builder, value_type, arguments[1], pointer)
        return context.get_dummy_value()

    return types.none(types.int64, value_type), generate


@intrinsic
def store_array(_typing_context: Any, address: Any, array: Any) -> Any:
    """Copy the elements of the C-contiguous `array` to the integer `address`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[1])
        target = builder.inttoptr(arguments[0], source.data.type)
        cgutils.raw_memcpy(builder, target, source.data, source.nitems, source.itemsize)
        return context.get_dummy_value()

    return types.none(types.int64, array), generate


@intrinsic
def view_replicate(_typing_context: Any, rows: Any, index: Any) -> Any:
    """Return `rows[index]`, which must be C-contiguous, as a read-only view that needs no reference counting."""
    view_type = types.Array(rows.dtype, rows.ndim - 1, "C", readonly=True)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        source = context.make_array(rows)(context, builder, arguments[0])
        shape = cgutils.unpack_tuple(builder, source.shape)[1:]
        item_size = _WORD(context.get_abi_sizeof(context.get_data_type(rows.dtype)))
        strides = [item_size]
        for length in reversed(shape[1:]):
            strides.insert(0, builder.mul(strides[0], length))
        offset = builder.mul(builder.extract_value(source.strides, 0), arguments[1])
        view = context.make_array(view_type)(context, builder)
        data = cgutils.pointer_add(builder, source.data, offset)
        arrayobj.populate_array(view, data=data, shape=shape, strides=strides, itemsize=item_size, meminfo=None)
        return view._getvalue()

    return view_type(rows, types.int64), generate


@intrinsic
def unwrap_optional(_typing_context: Any, value: Any) -> Any:
    """Return `value` without None in its type. Numba raises TypeError if it is None."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.nrt.incref(builder, signature.return_type, arguments[0])
        return arguments[0]

    return value.type(value.type), generate


def count_words(shape: tuple[int, ...], item_size: int) -> int:
    """Return the number of 8-byte words that hold an array of `shape`."""
    return (math.prod(shape) * item_size + 7) // 8
