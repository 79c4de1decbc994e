"""Operations on a block of a matrix's rows, unrolled so that their sums stay in registers.

A block's shape depends on `LANES` and on the number of slots, so these functions write their LLVM code with Python
loops. A matrix is flat, and `row_starts[j:]` says where each row of the block begins. `slots` is a tuple with an item
for each slot, and `states` has a row for each slot, in which the field that is used begins at `field`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dsink.solvers.cpu.loops.jit import inlined
from dsink.solvers.cpu.loops.simd import LANES, VectorType, address, as_vector, call_llvm, data_of, shuffle

# A tuple's length is part of its type, so with one of these the compiler knows the number of slots.
ONE_SLOT = (0,)
FOUR_SLOTS = (0, 1, 2, 3)

MAX_ROWS = 8  # The addresses of more rows than this would not stay in registers.
MIN_ADDED_ROWS = 4  # With fewer rows, storing a sum would take longer than adding to it.


@inlined
def added_rows(n_slots: int) -> int:
    """The number of rows that `add_rows` takes."""
    return max(LANES // n_slots, MIN_ADDED_ROWS)


class Writer:
    """Writes the instructions that the blocks are made of."""

    def __init__(self, context: Any, builder: Any, matrix: Any) -> None:
        self.context = context
        self.builder = builder
        self.kind = VectorType(matrix.dtype)
        self.zero = ir.Constant(context.get_value_type(self.kind), None)

    def pointer(self, kind: Any, array: Any, start: Any) -> Any:
        return self.builder.gep(data_of(self.context, self.builder, kind, array), [start])

    def number(self, pointer: Any, index: int) -> Any:
        return self.builder.load(cgutils.gep(self.builder, pointer, index))

    def splat(self, pointer: Any, index: int) -> Any:
        return as_vector(self.context, self.builder, self.number(pointer, index), self.kind.dtype, self.kind)

    def rows(self, kinds: Any, values: Any, count: int) -> list[Any]:
        """Pointers to the block's rows, from the arguments `matrix`, `row_starts` and `j`."""
        starts = self.pointer(kinds[1], values[1], values[2])
        return [self.pointer(kinds[0], values[0], self.number(starts, row)) for row in range(count)]

    def fields(self, kind: Any, states: Any, field: Any, count: int) -> list[Any]:
        """Pointers to one field of each slot's state."""
        width = self.builder.extract_value(
            self.context.make_array(kind)(self.context, self.builder, states).shape, kind.ndim - 1
        )
        starts = [self.builder.add(field, self.builder.mul(width, width.type(slot))) for slot in range(count)]
        return [self.pointer(kind, states, start) for start in starts]

    def load(self, pointer: Any, i: Any) -> Any:
        return self.builder.load(address(self.builder, pointer, i, self.zero.type), align=4)

    def store(self, pointer: Any, i: Any, vector: Any) -> None:
        self.builder.store(vector, address(self.builder, pointer, i, self.zero.type), align=4)

    def fma(self, left: Any, right: Any, addend: Any) -> Any:
        return call_llvm(self.builder, "fmuladd", left, right, addend)

    @contextmanager
    def each_vector(self, n: Any) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, n.type(0), n, n.type(LANES)) as (i, _):
            yield i

    def totals(self, vectors: list[Any]) -> Any:
        """From `LANES` vectors, the vector of their sums. Each round halves the number of vectors."""
        while len(vectors) > 1:
            vectors = [
                self.builder.fadd(*(shuffle(self.builder, first, second, lanes) for lanes in _partners(len(vectors))))
                for first, second in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]


def _groups(count: int, size: int) -> list[range]:
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def _partners(count: int) -> list[list[int]]:
    """The lanes of two vectors that are added when `count` vectors are left.

    The first two rounds stay within groups of four lanes, where a shuffle is cheapest.
    """
    if count > LANES // 4:
        first = [group + lane for group in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        return [first, [lane + 1 for lane in first]]
    first = [group + lane for group in range(0, 2 * LANES, 8) for lane in range(4)]
    return [first, [lane + 4 for lane in first]]


@intrinsic
def row_products(typer: Any, matrix: Any, row_starts: Any, j: Any, states: Any, field: Any, n: Any, slots: Any) -> Any:
    """The products of `LANES // len(slots)` rows with each slot's field. The slots of one row are adjacent lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        write = Writer(context, builder, matrix)
        rows = write.rows(signature.args, values, LANES // len(slots))
        fields = write.fields(states, values[3], values[4], len(slots))
        sums = [cgutils.alloca_once_value(builder, write.zero) for _ in range(LANES)]
        for first in range(0, len(rows), MAX_ROWS):
            with write.each_vector(values[5]) as i:
                row_vectors = [write.load(row, i) for row in rows[first : first + MAX_ROWS]]
                field_vectors = [write.load(pointer, i) for pointer in fields]
                for lane, factors in enumerate(product(row_vectors, field_vectors), start=first * len(slots)):
                    builder.store(write.fma(*factors, builder.load(sums[lane])), sums[lane])
        return write.totals([builder.load(place) for place in sums])

    return VectorType(matrix.dtype)(matrix, row_starts, types.intp, states, types.intp, types.intp, slots), emit


@intrinsic
def add_rows(
    typer: Any, matrix: Any, row_starts: Any, j: Any, states: Any, field: Any, n: Any, slots: Any, weights: Any
) -> Any:
    """Add a block of rows to each slot's field. `weights` has a number for each row and slot."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        write = Writer(context, builder, matrix)
        rows = write.rows(signature.args, values, added_rows(len(slots)))
        fields = write.fields(states, values[3], values[4], len(slots))
        first_weight = write.pointer(weights, values[7], builder.mul(values[2], values[2].type(len(slots))))
        # Each loop takes so few rows and slots that their weights stay in registers.
        row_groups = _groups(len(rows), MAX_ROWS)
        for some_rows, some_slots in product(row_groups, _groups(len(slots), LANES // len(row_groups[0]))):
            weight = {
                (row, slot): write.splat(first_weight, row * len(slots) + slot)
                for row, slot in product(some_rows, some_slots)
            }
            with write.each_vector(values[5]) as i:
                row_vectors = {row: write.load(rows[row], i) for row in some_rows}
                for slot in some_slots:
                    vector = write.load(fields[slot], i)
                    for row in some_rows:
                        vector = write.fma(row_vectors[row], weight[row, slot], vector)
                    write.store(fields[slot], i, vector)

    return types.void(matrix, row_starts, types.intp, states, types.intp, types.intp, slots, weights), emit


@intrinsic
def transpose(typer: Any, matrix: Any, row_starts: Any, j: Any, out: Any, at: Any, stride: Any) -> Any:
    """Store the first vector of `LANES` rows, transposed, at `at` in `out` and then every `stride` entries."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        write = Writer(context, builder, matrix)
        stride = values[5]
        parts = [write.load(row, stride.type(0)) for row in write.rows(signature.args, values, LANES)]
        bit = 1
        while bit < LANES:  # Each round exchanges one bit of the vector's number with that bit of the lane's.
            low = [lane + (LANES - bit if lane & bit else 0) for lane in range(LANES)]
            picks = low, [lane + bit for lane in low]
            parts = [shuffle(builder, parts[k & ~bit], parts[k | bit], picks[k & bit > 0]) for k in range(LANES)]
            bit *= 2
        first = write.pointer(out, values[3], values[4])
        for row, part in enumerate(parts):
            write.store(first, builder.mul(stride, stride.type(row)), part)

    return types.void(matrix, row_starts, types.intp, out, types.intp, types.intp), emit
