"""A SIMD lookup in a table of cubics, written in LLVM IR."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def evaluate_four_cubics(
    _typing_context: Any,
    table: Any,
    work: Any,
    offsets_index: Any,
    points_index: Any,
    scale: Any,
    shift: Any,
    out: Any,
    out_index: Any,
) -> Any:
    """For i in 0..3, set `out[out_index + i]` to `shift` + `scale` × a cubic at `work[points_index + i]`.

    Its coefficients, constant first, are in `table` from the offset whose bits are `work[offsets_index + i]`. Loading
    four rows and transposing them is twice as fast as the gathers that LLVM would generate.
    """
    index = types.int64
    return types.void(table, work, index, index, types.float64, types.float64, out, index), _generate_four_cubics


def _generate_four_cubics(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    _, _, offsets_index, points_index, scale, shift, _, out_index = arguments
    table, work, out = (context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 1, 6))
    int64, vector = ir.IntType(64), ir.VectorType(ir.DoubleType(), 4)
    vector_fma = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector] * 3), "llvm.fma.v4f64")

    def get_pointer(array: Any, index: Any, item_type: Any) -> Any:
        return builder.bitcast(builder.gep(array, [index]), item_type.as_pointer())

    def load_item(array: Any, index: Any, item_type: Any) -> Any:
        return builder.load(get_pointer(array, index, item_type), align=8)

    def shuffle_lanes(first: Any, second: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), 4), lanes))

    def broadcast_scalar(value: Any) -> Any:
        single = builder.insert_element(ir.Constant(vector, None), value, int64(0))
        return shuffle_lanes(single, single, [0] * 4)

    offsets = [load_item(work, builder.add(offsets_index, int64(i)), int64) for i in range(4)]
    coefficients = []
    for power in (0, 2):
        halves = [
            load_item(table, builder.add(offset, int64(power)), ir.VectorType(ir.DoubleType(), 2)) for offset in offsets
        ]
        even, odd = (shuffle_lanes(halves[i], halves[i + 2], [0, 1, 2, 3]) for i in (0, 1))
        coefficients += [shuffle_lanes(even, odd, [0, 4, 2, 6]), shuffle_lanes(even, odd, [1, 5, 3, 7])]
    points = load_item(work, points_index, vector)
    total = coefficients.pop()
    while coefficients:
        total = builder.call(vector_fma, [total, points, coefficients.pop()])
    total = builder.call(vector_fma, [total, broadcast_scalar(scale), broadcast_scalar(shift)])
    builder.store(total, get_pointer(out, out_index, vector), align=8)
