"""Costs between the points of two samples, a block of `LANES` target points at a time.

Points are centred, scaled so that their costs are in units of reg, and stored in *panels*. A panel holds `LANES`
points, as one vector for each feature.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dsink.costs import Points
from dsink.costs.on_device import PRODUCT_DIMENSIONS
from dsink.solvers.cpu.loops.arguments import Rows
from dsink.solvers.cpu.loops.blocks import Writer
from dsink.solvers.cpu.loops.jit import compiled
from dsink.solvers.cpu.loops.simd import LANES, call_llvm, fma, load, padded, splat, store

# The forms of a cost: what is summed over the features.
SQUARES = 0  # Squared differences.
ROOT_OF_SQUARES = 1
ABSOLUTES = 2
PRODUCTS = 3  # |x|^2 + |y|^2 - 2 x.y, in half the instructions. The squared lengths are two more features.

SUMMED_BYTES = 32  # A loop has sums of this many bytes a lane under way: enough to hide latency, and few enough to fit.


class Space(NamedTuple):
    """Some points, and how the costs between them are computed."""

    points: np.ndarray  # In float64, with a row for each bin.
    factor: float  # This scales the points.
    form: int
    width: int  # The number of vectors in a panel.
    centre: np.ndarray  # Of the source that is in place. Rounding is then in proportion to the pair's own costs.

    @classmethod
    def of(cls, cost: Points, reg: float, points: np.ndarray) -> "Space":
        """`points` are like `cost.embedded`."""
        features = points.shape[1]
        form = {"euclidean": ROOT_OF_SQUARES, "cityblock": ABSOLUTES}.get(cost.metric, SQUARES)
        if form == SQUARES and features >= PRODUCT_DIMENSIONS:  # A root would magnify the rounding of a product near 0.
            form = PRODUCTS
        width = features + 2 * (form == PRODUCTS)
        return cls(np.require(points, np.float64, ["C", "W"]), cost.scale_for(reg), form, width, np.zeros(features))


@compiled
def set_centre(space: Space, rows: Rows, row: int) -> None:
    """Move the centre to a row's mean."""
    for k in range(len(space.centre)):
        space.centre[k] = 0.0
    for index in range(rows.indptr[row], rows.indptr[row + 1]):
        point = space.points[rows.bins[index]]
        for k in range(len(point)):
            space.centre[k] += rows.masses[index] * point[k]


@compiled
def spread(space: Space, rows: Rows, row: int) -> float:
    """About the mean cost from a row's points to the centre, or more."""
    total = 0.0
    for index in range(rows.indptr[row], rows.indptr[row + 1]):
        point = space.points[rows.bins[index]]
        for k in range(len(point)):
            total += rows.masses[index] * ((point[k] - space.centre[k]) * space.factor) ** 2
    return total if space.form in (SQUARES, PRODUCTS) else np.sqrt(total * len(space.centre))


@compiled
def fill_panels(space: Space, rows: Rows, row: int, panels: np.ndarray, is_source: bool) -> int:
    """Put a row's points in panels, and return their padded number. The padding repeats the first point."""
    bins = rows.bins[rows.indptr[row] : rows.indptr[row + 1]]
    features = len(space.centre)
    for first in range(0, len(bins), LANES):
        panel = panels[first * space.width :]
        for lane in range(LANES):
            point = space.points[bins[first + lane if first + lane < len(bins) else 0]]
            for k in range(features):
                panel[np.uintp(k * LANES + lane)] = (point[k] - space.centre[k]) * space.factor
        if space.form == PRODUCTS:
            squared_lengths = splat(panel, 0.0)
            for k in range(features):
                coordinates = load(panel, k * LANES)
                squared_lengths = fma(coordinates, coordinates, squared_lengths)
                store(panel, k * LANES, coordinates * (-2.0 if is_source else 1.0))
            store(panel, (features + is_source) * LANES, squared_lengths)
            store(panel, (features + 1 - is_source) * LANES, 1.0)
    return padded(len(bins))


@intrinsic
def block_costs(typer: Any, form: Any, width: Any, sources: Any, n: Any, targets: Any, j: Any, out: Any) -> Any:
    """Write `LANES` rows of `n` costs to `out`: from the points of `sources` to the panel of `targets` that has `j`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given_form, width, source_panels, n, target_panels, j, rows = values
        write = Writer(context, builder, out)
        target_panel = write.pointer(targets, target_panels, builder.mul(j, width))
        group = SUMMED_BYTES * 8 // out.dtype.bitwidth
        sums = [cgutils.alloca_once(builder, write.zero.type) for _ in range(group)]

        def added(form: int, x: Any, y: Any, total: Any) -> Any:
            if form == PRODUCTS:
                return write.fma(x, y, total)
            difference = builder.fsub(x, y)
            if form == ABSOLUTES:
                return builder.fadd(call_llvm(builder, "fabs", difference), total)
            return write.fma(difference, difference, total)

        def write_costs(form: int, i: Any, first_row: Any) -> None:
            source_panel = write.pointer(sources, source_panels, builder.mul(i, width))
            for place in sums:
                builder.store(write.zero, place)
            with write.each_vector(builder.mul(width, width.type(LANES))) as k:
                x = write.load(source_panel, k)
                ys = builder.gep(target_panel, [builder.add(k, first_row)])
                for row, place in enumerate(sums):
                    builder.store(added(form, x, write.splat(ys, row), builder.load(place)), place)
            for row, place in enumerate(sums):
                costs = builder.load(place)
                if form == ROOT_OF_SQUARES:
                    costs = call_llvm(builder, "sqrt", costs)
                write.store(write.pointer(out, rows, builder.mul(builder.add(first_row, n.type(row)), n)), i, costs)

        for form in SQUARES, ROOT_OF_SQUARES, ABSOLUTES, PRODUCTS:
            with (
                builder.if_then(builder.icmp_signed("==", given_form, given_form.type(form))),
                write.each_vector(n) as i,
                cgutils.for_range_slice(builder, n.type(0), n.type(LANES), n.type(group)) as (first_row, _),
            ):
                write_costs(form, i, first_row)

    return types.void(types.intp, types.intp, sources, types.intp, targets, types.intp, out), emit
