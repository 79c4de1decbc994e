"""Costs between the points of two samples, a block of `LANES` target points at a time.

Points are centred, scaled so that their costs are in units of reg, and stored in *panels*. A panel holds `LANES`
points, as one vector for each term of the cost's form, which `point_forms.py` defines.
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dsink.costs import Points
from dsink.solvers.cpu.loops.arguments import RowArrays, entries_of
from dsink.solvers.cpu.loops.blocks import Writer
from dsink.solvers.cpu.loops.jit import compiled, inlined
from dsink.solvers.cpu.loops.simd import LANES, call_llvm, fma, load, padded, splat, store
from dsink.solvers.point_forms import ABSOLUTES, PRODUCTS, ROOT_OF_SQUARES, SQUARES, form_of, scale_for, term_count

# A loop takes this many source panels, and as many target points as keep half of the registers for their sums. It then
# loads fewer numbers than it multiplies.
SOURCE_PANELS = 2


class Space(NamedTuple):
    """Some points, and how the costs between them are computed."""

    points: np.ndarray  # In float64, with a row for each bin.
    factor: float  # This scales the points.
    form: int
    width: int  # The number of vectors in a panel.
    centre: np.ndarray  # The mean of the source that is in place.

    @classmethod
    def of(cls, cost: Points, reg: float, points: np.ndarray) -> "Space":
        """`points` are like `cost.embedded`."""
        points = np.require(points, np.float64, ["C", "W"])
        return cls(points, scale_for(cost, reg), form_of(cost), term_count(cost), np.zeros(points.shape[1]))


class Panels(NamedTuple):
    """The points of the pair that is being solved."""

    space: Space
    source: np.ndarray
    target: np.ndarray


@inlined
def place_masses(rows: RowArrays, row: int, out: np.ndarray) -> None:
    masses = rows.masses[entries_of(rows, row)]
    store(out, padded(len(masses)) - LANES, 0.0)
    for i in range(len(masses)):
        out[i] = masses[i]


@compiled
def set_centre(space: Space, rows: RowArrays, row: int) -> None:
    """Move the centre to a row's mean."""
    for k in range(len(space.centre)):
        space.centre[k] = 0.0
    for index in range(rows.indptr[row], rows.indptr[row + 1]):
        point = space.points[rows.bins[index]]
        for k in range(len(point)):
            space.centre[k] += rows.masses[index] * point[k]


@compiled
def fill_panels(space: Space, rows: RowArrays, row: int, panels: np.ndarray, is_source: bool) -> int:
    """Put a row's points in panels, and return their padded number. The padding repeats the first point."""
    bins = rows.bins[entries_of(rows, row)]
    features = len(space.centre)
    for first in range(0, len(bins), LANES):
        panel = panels[first * space.width :]
        for lane in range(LANES):
            point = space.points[bins[first + lane if first + lane < len(bins) else 0]]
            for k in range(features):
                panel[k * LANES + lane] = (point[k] - space.centre[k]) * space.factor
        if space.form == PRODUCTS:
            squared_lengths = splat(panel, 0.0)
            for k in range(features):
                coordinates = load(panel, k * LANES)
                squared_lengths = fma(coordinates, coordinates, squared_lengths)
                store(panel, k * LANES, coordinates * (-2.0 if is_source else 1.0))
            store(panel, (features + is_source) * LANES, squared_lengths)
            store(panel, (features + 1 - is_source) * LANES, 1.0)
    return padded(len(bins))


@inlined
def compute_costs(panels: Panels, n: int, j: int, out: np.ndarray) -> None:
    """Write `LANES` rows of `n` costs to `out`: from the source's points to the target's, from number `j` on."""
    _block_costs(panels.space.form, panels.space.width, panels.source, n, panels.target, j, out)


@intrinsic
def _block_costs(typer: Any, form: Any, width: Any, sources: Any, n: Any, targets: Any, j: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given_form, width, source_panels, n, target_panels, j, rows = values
        write = Writer(context, builder, out)
        target_panel = write.pointer(targets, target_panels, builder.mul(j, width))
        group = LANES * 32 // out.dtype.bitwidth // SOURCE_PANELS
        sums = [[cgutils.alloca_once(builder, write.zero.type) for _ in range(SOURCE_PANELS)] for _ in range(group)]
        last = builder.sub(n, n.type(LANES))

        def added(form: int, x: Any, y: Any, total: Any) -> Any:
            if form == PRODUCTS:
                return write.fma(x, y, total)
            difference = builder.fsub(x, y)
            if form == ABSOLUTES:
                return builder.fadd(call_llvm(builder, "fabs", difference), total)
            return write.fma(difference, difference, total)

        def write_costs(form: int, first: Any, first_row: Any) -> None:
            wanted = [builder.add(first, n.type(number * LANES)) for number in range(SOURCE_PANELS)]
            starts = [builder.select(builder.icmp_signed("<", i, n), i, last) for i in wanted]  # The last may repeat.
            panels = [write.pointer(sources, source_panels, builder.mul(i, width)) for i in starts]
            for place in chain(*sums):
                builder.store(write.zero, place)
            with write.each_vector(builder.mul(width, width.type(LANES))) as k:
                xs = [write.load(panel, k) for panel in panels]
                ys = builder.gep(target_panel, [builder.add(k, first_row)])
                for row, places in enumerate(sums):
                    y = write.splat(ys, row)
                    for x, place in zip(xs, places, strict=True):
                        builder.store(added(form, x, y, builder.load(place)), place)
            for row, places in enumerate(sums):
                row_start = write.pointer(out, rows, builder.mul(builder.add(first_row, n.type(row)), n))
                for i, place in zip(starts, places, strict=True):
                    costs = builder.load(place)
                    write.store(row_start, i, call_llvm(builder, "sqrt", costs) if form == ROOT_OF_SQUARES else costs)

        for form in SQUARES, ROOT_OF_SQUARES, ABSOLUTES, PRODUCTS:
            with (
                builder.if_then(builder.icmp_signed("==", given_form, given_form.type(form))),
                cgutils.for_range_slice(builder, n.type(0), n, n.type(SOURCE_PANELS * LANES)) as (first, _),
                cgutils.for_range_slice(builder, n.type(0), n.type(LANES), n.type(group)) as (first_row, _),
            ):
                write_costs(form, first, first_row)

    return types.void(types.intp, types.intp, sources, types.intp, targets, types.intp, out), emit
