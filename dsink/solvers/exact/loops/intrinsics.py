"""Instructions that the simplex needs beyond those of `cpu/loops/simd.py`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dsink.solvers.cpu.loops.simd import LANES, VectorType, address, as_vector, call_llvm, data_of

SET_CHUNK_BITS = 256  # A bit set is a whole number of these chunks.
SET_CHUNK_BYTES = SET_CHUNK_BITS // 8

_I64 = ir.IntType(64)
_TAG_MASK = 2**32 - 1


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
        data = data_of(context, builder, sets, values[0])
        bits = builder.load(address(builder, data, values[1], ir.IntType(LANES)), align=1)
        numbers = as_vector(context, builder, values[2], number, kind)
        return builder.select(builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES)), numbers, numbers.type(None))

    return kind(sets, types.int64, number), emit


@intrinsic
def toggle_chunk(typer: Any, sets: Any, byte: Any, other_byte: Any) -> Any:
    """Flip those bits of the chunk at `sets[byte]` that are set in the chunk at `sets[other_byte]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = data_of(context, builder, sets, values[0])
        chunk, other = (address(builder, data, at, ir.VectorType(_I64, SET_CHUNK_BITS // 64)) for at in values[1:])
        builder.store(builder.xor(builder.load(chunk, align=1), builder.load(other, align=1)), chunk, align=1)

    return types.void(sets, types.int64, types.int64), emit
