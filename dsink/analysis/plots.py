"""The heat map. It is drawn on a figure of its own, so it needs no display and leaves pyplot alone."""

import functools
import io
import os
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsink.analysis.matrices import StoredMatrix
from dsink.analysis.outputs import checked_path
from dsink.analysis.overview import Orders, Overview
from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import as_text, natural_order, shortened

PIXELS = 800  # The most blocks of pairs along a side. The axes are a little more than this many dots wide.
MAX_LABELLED_ROWS = 40
MAX_LABEL_CHARACTERS = 24
UNFINISHED = "#bdbdbd"  # Grey.
FLAGGED = "#e41a1c"  # Red.
# These stand out from the heat map and from the two above. The first are told apart under colour blindness too.
GROUP_COLOURS = (
    "#e69f00",
    "#56b4e9",
    "#cc79a7",
    "#000000",
    "#009e73",
    "#d55e00",
    "#0072b2",
    "#f0e442",
    "#8c564b",
    "#9467bd",
)
# The first two are shares of the heat map's side.
TREE_HEIGHT = 0.14
STRIP_WIDTH = 0.03
STRIP_PAD_POINTS = 16


class Groups(NamedTuple):
    """A label or a number for each row, and what they are called."""

    labels: np.ndarray
    name: str


def new_figure() -> Any:
    """An empty figure that a notebook can show, as it otherwise does only for those of pyplot."""
    figure = optional("matplotlib.figure", "plot").Figure((7.6, 6.6), dpi=160, layout="compressed")
    figure._repr_png_ = functools.partial(_as_png, figure)
    return figure


def _as_png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def draw(
    figure: Any,
    matrix: StoredMatrix,
    view: Overview,
    orders: Orders,
    clustered: bool,
    tree: np.ndarray | None,
    groups: Groups | None,
) -> None:
    """Draw the overview of a matrix whose rows and columns are in `orders`, below any tree and beside any groups."""
    axes = figure.subplots()
    rows, columns = matrix.shape
    placement = {"extent": (-0.5, columns - 0.5, rows - 0.5, -0.5), "aspect": "auto", "interpolation": "nearest"}
    low, high, clipped = _colour_range(view.means)
    image = axes.imshow(view.means, cmap="viridis", vmin=low, vmax=high, **placement)
    label = matrix.value if matrix.reg is None else f"{matrix.value}, reg = {matrix.reg:.3g}"
    figure.colorbar(image, label=label, extend="both" if clipped else "neither", shrink=0.8)

    legend = []
    if view.unfinished.any():
        legend.append(_overlay(axes, view.unfinished, UNFINISHED, "not solved yet", placement))
    if view.flagged.any():
        legend.append(_overlay(axes, view.flagged > 0, FLAGGED, "has a flagged pair", placement))
    if groups:
        legend += _draw_groups(figure, axes, groups, orders[0])
    if legend:
        title = groups.name if groups else None
        shown = figure.legend(
            handles=legend, loc="outside lower center", ncols=min(len(legend), 5), frameon=False, title=title
        )
        for text in (shown.get_title(), *shown.get_texts()):
            text.set_parse_math(False)

    axes.set_ylabel("rows in clustered order" if clustered else "row")
    axes.set_xlabel("columns in clustered order" if clustered else "column")
    _label_ticks(axes.yaxis, matrix.row_ids[orders[0]], rotation=0)
    _label_ticks(axes.xaxis, matrix.column_ids[orders[1]], rotation=90)
    reduced = "" if view.means.shape == matrix.shape else ", as the means of blocks"
    top = axes if tree is None else _draw_tree(axes, tree, orders[1])
    top.set_title(f"{rows:,} \N{MULTIPLICATION SIGN} {columns:,} distances{reduced}")


def _draw_tree(axes: Any, tree: np.ndarray, order: np.ndarray) -> Any:
    """Draw a linkage above the columns, and return its axes. SciPy would recurse too deeply in a large one."""
    from matplotlib.collections import LineCollection

    places = [*np.argsort(order)]
    heights = [0.0] * len(order)
    lines = []
    for first, second, height, _ in tree:
        left, right = ((places[int(child)], heights[int(child)]) for child in (first, second))
        lines.append([left, (left[0], height), (right[0], height), right])
        places.append((left[0] + right[0]) / 2)
        heights.append(height)
    above = axes.inset_axes((0, 1.005, 1, TREE_HEIGHT), xlim=axes.get_xlim(), ylim=(0, 1.05 * max(heights) or 1))
    above.add_collection(LineCollection(lines, colors="0.25", linewidths=0.6))
    above.set_axis_off()
    return above


def _draw_groups(figure: Any, axes: Any, groups: Groups, order: np.ndarray) -> list[Any]:
    """Draw a strip of colours to the left of the rows, and return the entries for the legend."""
    from matplotlib import colormaps
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch

    labels = groups.labels[order]
    is_missing = np.array([label is None or str(label) in ("nan", "<NA>", "NaT") for label in labels])
    names = sorted({*as_text(labels[~is_missing])}, key=natural_order)
    strip = axes.inset_axes((-STRIP_WIDTH - 0.005, 0, STRIP_WIDTH, 1))
    strip.set_axis_off()
    axes.tick_params(axis="y", length=0, pad=STRIP_PAD_POINTS)
    drawing = {"aspect": "auto", "interpolation": "nearest"}
    if len(names) > len(GROUP_COLOURS) and all(isinstance(label, Real) for label in labels[~is_missing]):
        image = strip.imshow(np.where(is_missing, np.nan, labels).astype(float)[:, None], cmap="cividis", **drawing)
        figure.colorbar(image, ax=axes, location="bottom", shrink=0.4).set_label(groups.name, parse_math=False)
        return []
    many = colormaps["turbo"](np.linspace(0, 1, len(names)))
    colours = dict(zip(names, to_rgba_array(GROUP_COLOURS) if len(names) <= len(GROUP_COLOURS) else many, strict=False))
    strip.imshow([[colours.get(name, (1, 1, 1, 1))] for name in as_text(labels)], **drawing)
    named = names if len(names) <= MAX_LABELLED_ROWS else []
    return [Patch(color=colours[name], label=shortened(name, MAX_LABEL_CHARACTERS)) for name in named]


def _colour_range(means: np.ndarray) -> tuple[float, float, bool]:
    """The values at the two ends of the colour bar, and whether any lies beyond them."""
    known = means[np.isfinite(means)]
    if known.size == 0:
        return 0, 1, False
    if known.size <= MAX_LABELLED_ROWS**2:
        return known.min(), known.max(), False
    # In a large picture a few outliers, or a zero diagonal, would use up the colours.
    low, high = np.quantile(known, (0.005, 0.995))
    return low, high, bool(known.min() < low or known.max() > high)


def _overlay(axes: Any, opacity: np.ndarray, colour: str, label: str, placement: dict[str, Any]) -> Any:
    """Cover each block with one colour at its own opacity, and return the entry for the legend."""
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Patch

    pixels = np.full((*opacity.shape, 4), to_rgba(colour))
    pixels[..., 3] = opacity
    axes.imshow(pixels, **placement)
    return Patch(color=colour, label=label)


def _label_ticks(axis: Any, ids: np.ndarray, rotation: int) -> None:
    """Name each row or column, if they are few enough to read."""
    if len(ids) > MAX_LABELLED_ROWS:
        return
    labels = [shortened(str(label), MAX_LABEL_CHARACTERS) for label in ids]
    axis.set_ticks(range(len(ids)), labels, parse_math=False, fontsize=8, rotation=rotation)


def checked_picture(figure: Any, file: str | os.PathLike[str], overwrite: bool) -> Path:
    """As `checked_path`, for a name whose ending Matplotlib must be able to draw."""
    path = checked_path(file, overwrite)
    endings = set(figure.canvas.get_supported_filetypes()) - {"pgf"}  # That one needs LaTeX.
    if path.suffix.lower().lstrip(".") not in endings:
        raise InputError(f"dsink does not draw {path.name}; end the name with .png, .pdf or .svg")
    return path
