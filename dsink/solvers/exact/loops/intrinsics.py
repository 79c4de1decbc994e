"""Instructions that the simplex needs beyond those of `cpu/loops/simd.py`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dsink.solvers.cpu.loops.simd import LANES, VectorType, as_vector, call_llvm

SET_CHUNK_BITS = 256  # A bit set is a whole number of these chunks.
SET_CHUNK_BYTES = SET_CHUNK_BITS // 8

_I64 = ir.IntType(64)
_TAG_MASK = 2**32 - 1


@intrinsic
def with_pointers(typer: Any, given: Any) -> Any:
    """A named tuple of contiguous arrays, with a pointer in place of each.

    Numba tests an array's index for being negative, but not a pointer's. Pointers also compile much sooner.
    """
    fields = getattr(given, "target", given)  # The tuple may have been passed by its address.
    kind = types.BaseTuple.from_types([types.CPointer(field.dtype) for field in fields], fields.instance_class)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0] if fields is given else builder.load(values[0])
        arrays = (
            context.make_array(field)(context, builder, builder.extract_value(value, place))
            for place, field in enumerate(fields)
        )
        return context.make_tuple(builder, kind, [array.data for array in arrays])

    return kind(given), emit


@intrinsic
def floor(typer: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, values: call_llvm(builder, "floor", *values)


@intrinsic
def narrow(typer: Any, vector: Any) -> Any:
    """The vector in float32."""
    kind = VectorType(types.float32)
    return kind(vector), lambda context, builder, _, values: builder.fptrunc(values[0], context.get_value_type(kind))


@intrinsic
def tagged(typer: Any, vector: Any, first: Any) -> Any:
    """A vector of float64 whose lanes have `first`, `first + 1` and so on in their lowest 32 bits.

    A minimum then carries its own position. Signs are kept, and sizes to 20 bits. `first` is a multiple of `LANES`.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        firsts = as_vector(context, builder, values[1], types.int64, VectorType(types.int64))
        tags = builder.or_(firsts, firsts.type(list(range(LANES))))
        kept = builder.and_(builder.bitcast(values[0], firsts.type), firsts.type([~_TAG_MASK] * LANES))
        return builder.bitcast(builder.or_(kept, tags), values[0].type)

    return vector(vector, types.int64), emit


@intrinsic
def tag_of(typer: Any, number: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.and_(builder.bitcast(values[0], _I64), _I64(_TAG_MASK))

    return types.int64(types.float64), emit


@intrinsic
def where_set(typer: Any, sets: Any, byte: Any, number: Any) -> Any:
    """A vector with `number` in each lane whose bit is set, from `sets[byte]` on, and 0 in the others."""
    kind = VectorType(types.float64)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.load(_at(builder, values[0], values[1], ir.IntType(LANES)), align=1)
        numbers = as_vector(context, builder, values[2], number, kind)
        return builder.select(builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES)), numbers, numbers.type(None))

    return kind(sets, types.int64, number), emit


@intrinsic
def toggle_chunk(typer: Any, sets: Any, byte: Any, other_byte: Any) -> Any:
    """Flip those bits of the chunk at `sets[byte]` that are set in the chunk at `sets[other_byte]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        chunk, other = (_at(builder, values[0], at, ir.VectorType(_I64, SET_CHUNK_BITS // 64)) for at in values[1:])
        builder.store(builder.xor(builder.load(chunk, align=1), builder.load(other, align=1)), chunk, align=1)

    return types.void(sets, types.int64, types.int64), emit


def _at(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())
