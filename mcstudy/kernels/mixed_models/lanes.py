"""A Numba number type that holds one float for each replicate of a tile.

Model fits are loops over small matrices whose sizes are known only at run time, which LLVM does not vectorise. With
this type the code reads as if it fitted one replicate, and every operation is a SIMD instruction. A branch that depends
on a value becomes `select`. All lanes execute the same instructions, so a result is independent of its lane.

In Python, an array of lanes is a float array shaped (tile, ..., lane). Kernels convert it with `view_lanes`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin, lower_cast
from numba.core.typing import templates
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array

from mcstudy.kernels.compilation.jit import Array, FloatArray, allocate_aligned, inline

LANE_COUNT = 8

# Annotations for values that exist only inside kernels.
type Lanes = Any
type LaneMask = Any
type LaneArray = Any

_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_MASK_VECTOR = ir.VectorType(ir.IntType(1), LANE_COUNT)
_BITS_VECTOR = ir.VectorType(ir.IntType(64), LANE_COUNT)


class _LanesType(types.Type):
    """LANE_COUNT floats. A scalar converts to it by broadcasting."""

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return templates.Conversion.safe if isinstance(other, types.Float | types.Integer) else None

    def unify(self, context: Any, other: Any) -> Any:
        return self if isinstance(other, types.Float | types.Integer) else None


class _MaskType(types.Type):
    """LANE_COUNT booleans."""


_LANES = _LanesType("lanes")
_MASK = _MaskType("lane_mask")
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))
register_model(_MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _MASK_VECTOR))


@lower_cast(types.Float, _LanesType)
@lower_cast(types.Integer, _LanesType)
def _cast_scalar(context: Any, builder: Any, source_type: Any, _: Any, value: Any) -> Any:
    scalar = context.cast(builder, value, source_type, types.float64)
    vector = builder.insert_element(_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), LANE_COUNT)(None))


def _register_operator(function: Any, signature: Any, emit: Callable[..., Any]) -> None:
    """Type and lower `function` where an argument is lanes or a mask. `emit` receives the builder and the operands."""

    class Template(templates.AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            is_match = len(arguments) == len(signature.args) and signature.args[0] in arguments
            return signature if is_match else None

    templates.infer_global(function)(Template)

    @lower_builtin(function, *signature.args)
    def emit_operator(context: Any, builder: Any, _: Any, operands: Any) -> Any:
        # Loops over lanes are short and already vectorised. Unrolling them is slower to compile and to run.
        builder.function.attributes.add("optsize")
        return emit(builder, *operands)


def _emit_call(name: str) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANE_COUNT}f64"), [value]
        )

    return emit


def _emit_arithmetic(instruction: str) -> Callable[..., Any]:
    # "contract" fuses a product and a sum, and changes nothing about NaN or infinity.
    return lambda builder, left, right: getattr(builder, instruction)(left, right, flags=("contract",))


def _emit_comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


def _register_operators() -> None:
    for name, instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
        for function in (getattr(operator, name), getattr(operator, f"i{name}")):
            _register_operator(function, _LANES(_LANES, _LANES), _emit_arithmetic(instruction))
    for name, symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
        _register_operator(getattr(operator, name), _MASK(_LANES, _LANES), _emit_comparison(symbol))
    for function in (operator.and_, operator.iand):
        _register_operator(function, _MASK(_MASK, _MASK), ir.IRBuilder.and_)
    for function in (operator.or_, operator.ior):
        _register_operator(function, _MASK(_MASK, _MASK), ir.IRBuilder.or_)
    _register_operator(operator.invert, _MASK(_MASK), lambda builder, mask: builder.xor(mask, _MASK_VECTOR(1)))
    _register_operator(operator.neg, _LANES(_LANES), ir.IRBuilder.fneg)
    _register_operator(abs, _LANES(_LANES), _emit_call("fabs"))
    _register_operator(math.sqrt, _LANES(_LANES), _emit_call("sqrt"))


_register_operators()


@intrinsic
def broadcast(_: Any, value: Any) -> Any:
    """Return the scalar `value` in every lane."""
    return _LANES(_LANES), lambda context, builder, signature, operands: operands[0]


@intrinsic
def select(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is set, and `if_false` in the others."""
    return _LANES(_MASK, _LANES, _LANES), lambda context, builder, signature, operands: builder.select(*operands)


def _define_extreme(symbol: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        value, bound = operands
        return builder.select(builder.fcmp_ordered(symbol, bound, value), bound, value)

    return _LANES(_LANES, _LANES), emit


@intrinsic
def maximum(_: Any, value: Any, bound: Any) -> Any:
    """Return the larger argument in each lane, or `value` if either is NaN."""
    return _define_extreme(">")


@intrinsic
def minimum(_: Any, value: Any, bound: Any) -> Any:
    """Return the smaller argument in each lane, or `value` if either is NaN."""
    return _define_extreme("<")


@intrinsic
def has_any(_: Any, mask: Any) -> Any:
    """Return whether `mask` is set in at least one lane."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        bits = builder.bitcast(operands[0], ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(_MASK), emit


def _define_bit_operation(instruction: str, operand: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        bits = builder.bitcast(operands[0], _BITS_VECTOR)
        return builder.bitcast(getattr(builder, instruction)(bits, _BITS_VECTOR(operand)), _VECTOR)

    return _LANES(_LANES), emit


@intrinsic
def shift_into_exponent(_: Any, value: Any) -> Any:
    """Move the low 12 bits of `value` into the sign and exponent fields."""
    return _define_bit_operation("shl", 52)


@intrinsic
def shift_out_exponent(_: Any, value: Any) -> Any:
    """Move the sign and exponent fields of `value` into the low 12 bits."""
    return _define_bit_operation("lshr", 52)


@intrinsic
def merge_bits(_: Any, left: Any, right: Any) -> Any:
    """Return the bitwise OR of two floats."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.bitcast(builder.or_(*(builder.bitcast(value, _BITS_VECTOR) for value in operands)), _VECTOR)

    return _LANES(_LANES, _LANES), emit


@intrinsic
def view_lanes(_: Any, array: Any) -> Any:
    """View a contiguous float array shaped (..., LANE_COUNT) as an array of lanes with one axis fewer."""
    if array.layout != "C" or array.dtype != types.float64:
        return None
    view_type = types.Array(_LANES, array.ndim - 1, "C", readonly=not array.mutable, aligned=False)

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        source = context.make_array(array)(context, builder, operands[0])
        view = context.make_array(view_type)(context, builder)
        populate_array(
            view,
            data=builder.bitcast(source.data, view.data.type),
            shape=cgutils.unpack_tuple(builder, source.shape)[:-1],
            strides=cgutils.unpack_tuple(builder, source.strides)[:-1],
            itemsize=8 * LANE_COUNT,
            meminfo=source.meminfo,
        )
        context.nrt.incref(builder, array, operands[0])
        return view._getvalue()

    return view_type(array), emit


@intrinsic
def load_lanes(_: Any, array: Any, index: Any) -> Any:
    """Read LANE_COUNT consecutive floats of a contiguous array, starting at the tuple `index`."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        source = context.make_array(array)(context, builder, operands[0])
        pointer = cgutils.get_item_pointer(context, builder, array, source, cgutils.unpack_tuple(builder, operands[1]))
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=8)

    return _LANES(array, types.UniTuple(types.intp, array.ndim)), emit


@inline
def allocate_vector(length: int) -> LaneArray:
    """Return an uninitialised array of `length` lanes."""
    return view_lanes(allocate_aligned(length * LANE_COUNT).reshape(length, LANE_COUNT))


@inline
def allocate_matrix(row_count: int, column_count: int) -> LaneArray:
    """Return an uninitialised (row_count, column_count) array of lanes."""
    return allocate_vector(row_count * column_count).reshape(row_count, column_count)


def count_tiles(replicate_count: int) -> int:
    """Return the number of tiles that hold `replicate_count` replicates."""
    return -(-replicate_count // LANE_COUNT)


def allocate_tiles(*shape: int, fill: float | None = None) -> FloatArray:
    """Return a float array shaped (*shape, lane) that starts on a cache line, uninitialised unless `fill` is given."""
    size = math.prod(shape) * LANE_COUNT
    padded = np.empty(size + 8)
    start = -(padded.__array_interface__["data"][0] >> 3) & 7
    tiles = padded[start : start + size].reshape(*shape, LANE_COUNT)
    if fill is not None:
        tiles.fill(fill)
    return tiles


def unpack_tiles(tiles: Array, replicate_count: int) -> Array:
    """Convert (tile, ..., lane) to (..., replicate), dropping the lanes past `replicate_count`."""
    moved = tiles.transpose(*range(1, tiles.ndim - 1), 0, -1)
    return moved.reshape(*tiles.shape[1:-1], len(tiles) * LANE_COUNT)[..., :replicate_count]


def pack_tiles(values: Array) -> FloatArray:
    """Convert (..., replicate) to (tile, ..., lane). Lanes past the end repeat the last replicate."""
    *shape, replicate_count = values.shape
    tile_count = count_tiles(replicate_count)
    padded = values.take(np.arange(tile_count * LANE_COUNT), axis=-1, mode="clip")
    tiles = allocate_tiles(tile_count, *shape)
    tiles[:] = padded.reshape(*shape, tile_count, LANE_COUNT).transpose(-2, *range(len(shape)), -1)
    return tiles
