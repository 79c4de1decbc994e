"""A vector of floats for Numba, as wide as the CPU's registers.

Numba vectorises a sum only under fast-math, which reorders arithmetic as it likes, and never
vectorises exp or log. Explicit vectors give the speed with the order of operations fixed.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dsink.solvers.cpu.loops.jit import inlined

_CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# A vector of float32 fills one register of AVX-512 or of AVX2, and LLVM splits it among narrower ones.
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8
CACHE_LINE_BYTES = 64

Vector = Any  # This names a vector in the annotations of compiled functions.
Length = TypeVar("Length", int, np.ndarray)
_I32 = ir.IntType(32)


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"{dtype}x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: VectorType) -> Any:
    """A scalar takes the vector's precision, so that a Python literal never widens float32."""
    if isinstance(given, VectorType):
        return value
    empty = ir.Constant(context.get_value_type(wanted), ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, given, wanted.dtype), _I32(0))
    return shuffle(builder, first, empty, [0] * LANES)


def address(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    """The address of `pointer[index]`, for an item of this LLVM type."""
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


def data_of(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """A pointer to an array's first entry."""
    return context.make_array(kind)(context, builder, array).data


def call_named(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    """Call one of LLVM's own functions by its full name."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


@intrinsic
def load(typer: Any, array: Any, start: Any) -> Any:
    """`array.flat[start : start + LANES]`, of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = data_of(context, builder, array, values[0])
        return builder.load(address(builder, data, values[1], context.get_value_type(signature.return_type)), align=4)

    return VectorType(array.dtype)(array, types.intp), emit


@intrinsic
def store(typer: Any, array: Any, start: Any, vector: Any) -> Any:
    """`array.flat[start : start + LANES] = vector`, of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = as_vector(context, builder, values[2], vector, VectorType(array.dtype))
        builder.store(
            value, address(builder, data_of(context, builder, array, values[0]), values[1], value.type), align=4
        )

    return types.void(array, types.intp, vector), emit


@intrinsic
def entry(typer: Any, array: Any, index: Any) -> Any:
    """`array.flat[index]`, of a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.gep(data_of(context, builder, array, values[0]), [values[1]]))

    return array.dtype(array, types.intp), emit


@intrinsic
def prefetch(typer: Any, array: Any, start: Any, stop: Any) -> Any:
    """Begin to bring `array.flat[start:stop]` into the cache, without waiting for it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = data_of(context, builder, array, values[0])
        step = values[1].type(CACHE_LINE_BYTES * 8 // array.dtype.bitwidth)
        with cgutils.for_range_slice(builder, values[1], values[2], step) as (index, _):
            line = address(builder, data, index, cgutils.int8_t)
            # The numbers say that it is to be read, that it should be kept near, and that it is data.
            call_named(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(array, types.intp, types.intp), emit


@intrinsic
def splat(typer: Any, like: Any, number: Any) -> Any:
    """`number` in every lane, in the precision of the array `like`."""
    kind = VectorType(like.dtype)
    return kind(like, number), lambda context, builder, _, values: as_vector(context, builder, values[1], number, kind)


@intrinsic
def widen(typer: Any, vector: Any) -> Any:
    """The vector in float64."""
    kind = VectorType(types.float64)
    return kind(vector), lambda context, builder, _, values: builder.fpext(values[0], context.get_value_type(kind))


def call_llvm(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    return call_named(builder, f"llvm.{name}.v{LANES}{kind.element.intrinsic_name}", kind, *vectors)


def _lanewise(build: Callable[..., Any], *operands: Any) -> Any:
    """The signature and code of `build(builder, *vectors)`, for operands that may include scalars."""
    (kind,) = {operand for operand in operands if isinstance(operand, VectorType)}

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, operands, strict=True)
        return build(builder, *(as_vector(context, builder, value, given, kind) for value, given in pairs))

    return kind(*operands), emit


def _binary(build: Callable[..., Any]) -> Any:
    return intrinsic(lambda typer, left, right: _lanewise(build, left, right))


def _unary(build: Callable[..., Any]) -> Any:
    return intrinsic(lambda typer, vector: _lanewise(build, vector))


def _define_operator(symbol: Any, instruction: Callable[..., Any]) -> None:
    """Lower `symbol` straight to an instruction, which compiles far faster than an overload."""

    @type_callable(symbol)
    def _(context: Any) -> Any:
        return lambda left, right: next((side for side in (left, right) if isinstance(side, VectorType)), None)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(instruction, *signature.args)[1](context, builder, signature, values)

    for operands in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(symbol, *operands)(emit)


@intrinsic
def fma(typer: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`."""
    return _lanewise(lambda builder, *vectors: call_llvm(builder, "fmuladd", *vectors), left, right, addend)


def _larger(builder: Any, vector: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", vector, bound), bound, vector)


def _smaller(builder: Any, vector: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", vector, bound), bound, vector)


def _layout(vector: Any) -> tuple[Any, Callable[[float], Any], Callable[[int], Any]]:
    """The precision's `finfo`, and makers of constant vectors of its floats and of integers as wide."""
    info = np.finfo(np.float32 if isinstance(vector.type.element, ir.FloatType) else np.float64)
    integers = ir.VectorType(ir.IntType(info.bits), LANES)
    return (
        info,
        lambda number: ir.Constant(vector.type, [float(number)] * LANES),
        lambda number: ir.Constant(integers, [int(number)] * LANES),
    )


def _polynomial(builder: Any, vector: Any, coefficients: list[Any]) -> Any:
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = call_llvm(builder, "fmuladd", result, vector, coefficient)
    return result


def _exp(builder: Any, x: Any) -> Any:
    """exp(x) = 2^k exp(r) with |r| <= ln(2) / 2. What would be denormal is 0; x must not overflow."""
    info, real, whole = _layout(x)
    magic = real(1.5 * 2.0**info.nmant)  # Adding this rounds to a whole number, which is left in the low bits.
    shifted = call_llvm(builder, "fmuladd", x, real(1 / math.log(2)), magic)
    k = builder.fsub(shifted, magic)
    # ln 2 in two parts, of which the first has so few bits that its product with k is exact.
    r = call_llvm(builder, "fmuladd", k, real(-0.693359375), x)
    r = call_llvm(builder, "fmuladd", k, real(2.1219444005469058277e-4), r)
    series = _polynomial(builder, r, [real(1 / math.factorial(n)) for n in range(8 if info.bits == 32 else 14)])
    exponent = builder.add(builder.bitcast(shifted, whole(0).type), whole(info.maxexp - 1))
    result = builder.fmul(series, builder.bitcast(builder.shl(exponent, whole(info.nmant)), x.type))
    return builder.select(builder.fcmp_ordered("<", x, real(math.log(info.tiny) + 1)), real(0), result)


def _log(builder: Any, x: Any) -> Any:
    """log(x) = k ln(2) + 2 atanh((m - 1) / (m + 1)) with m near 1, for positive, normal x."""
    info, real, whole = _layout(x)
    bits = builder.bitcast(x, whole(0).type)
    root_half = np.array(math.sqrt(0.5), info.dtype).view(f"i{info.bits // 8}")
    k = builder.ashr(builder.sub(bits, whole(int(root_half))), whole(info.nmant))
    m = builder.bitcast(builder.sub(bits, builder.shl(k, whole(info.nmant))), x.type)
    z = builder.fdiv(builder.fsub(m, real(1)), builder.fadd(m, real(1)))
    terms = [real(2 / (2 * n + 1)) for n in range(4 if info.bits == 32 else 10)]
    series = builder.fmul(z, _polynomial(builder, builder.fmul(z, z), terms))
    k = builder.sitofp(builder.trunc(k, ir.VectorType(_I32, LANES)), x.type)
    return call_llvm(builder, "fmuladd", k, real(math.log(2)), series)


def _reduction(combine: Callable[..., Any]) -> Any:
    """The function that combines a vector's lanes into one float64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (vector,) = values
        for distance in (8, 4, 2, 1)[LANES < 16 :]:
            partners = shuffle(builder, vector, vector, [lane ^ distance for lane in range(LANES)])
            vector = combine(builder, vector, partners)
        return builder.fpext(builder.extract_element(vector, _I32(0)), ir.DoubleType())

    return intrinsic(lambda typer, vector: (types.float64(vector), emit))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
at_least = _binary(_larger)  # This and the next keep a NaN in their first operand.
at_most = _binary(_smaller)
absolute = _unary(lambda builder, vector: call_llvm(builder, "fabs", vector))
sqrt = _unary(lambda builder, vector: call_llvm(builder, "sqrt", vector))
exp = _unary(_exp)
log = _unary(_log)
total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(_larger)
smallest = _reduction(_smaller)


@inlined
def padded(length: Length) -> Length:
    """The length of the whole vectors that hold `length` entries."""
    return (length + LANES - 1) // LANES * LANES


def aligned(size: int, dtype: Any) -> np.ndarray:
    """Uninitialised memory in which no vector straddles two cache lines, which would take two loads."""
    memory = np.empty(size + 16, dtype)
    return memory[-memory.ctypes.data % CACHE_LINE_BYTES // memory.itemsize :][:size]


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    array = aligned(math.prod(shape), dtype).reshape(shape)
    array[...] = 0
    return array


def in_strips(matrix: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy as strips x rows x `LANES` columns, so that the vectors of a strip lie together. Its padding is 0."""
    height, width = matrix.shape
    strips = aligned_zeros((padded(width) // LANES, height, LANES), dtype)
    with np.errstate(over="ignore"):
        for number, strip in enumerate(strips):
            columns = matrix[:, number * LANES : (number + 1) * LANES]
            strip[:, : columns.shape[1]] = columns
    return strips
