"""The heat map. It is drawn on a figure of its own, so it needs no display and leaves pyplot alone."""

import functools
import io
from pathlib import Path
from typing import Any

import numpy as np

from dsink.analysis.matrices import StoredMatrix
from dsink.analysis.outputs import staged
from dsink.analysis.overview import Orders, Overview
from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import shortened

PIXELS = 800  # The most blocks of pairs along a side. The axes are a little more than this many dots wide.
MAX_LABELLED_ROWS = 40
MAX_LABEL_CHARACTERS = 24
UNFINISHED = "#bdbdbd"  # Grey.
FLAGGED = "#e41a1c"  # Red.


def new_figure() -> Any:
    """An empty figure that a notebook can show, as it otherwise does only for those of pyplot."""
    figure = optional("matplotlib.figure", "plot").Figure((7.6, 6.6), dpi=160, layout="compressed")
    figure._repr_png_ = functools.partial(_as_png, figure)
    return figure


def _as_png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def draw(figure: Any, matrix: StoredMatrix, view: Overview, orders: Orders, clustered: bool) -> None:
    """Draw the overview of a matrix whose rows and columns are in `orders`."""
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
    if legend:
        figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)

    axes.set_ylabel("rows in clustered order" if clustered else "row")
    axes.set_xlabel("columns in clustered order" if clustered else "column")
    _label_ticks(axes.yaxis, matrix.row_ids[orders[0]], rotation=0)
    _label_ticks(axes.xaxis, matrix.column_ids[orders[1]], rotation=90)
    reduced = "" if view.means.shape == matrix.shape else ", as the means of blocks"
    axes.set_title(f"{rows:,} \N{MULTIPLICATION SIGN} {columns:,} distances{reduced}")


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


def require_format(figure: Any, path: Path) -> None:
    """Refuse a file name whose ending Matplotlib cannot draw."""
    endings = set(figure.canvas.get_supported_filetypes()) - {"pgf"}  # That one needs LaTeX.
    if path.suffix.lower().lstrip(".") not in endings:
        raise InputError(f"dsink does not draw {path.name}; end the name with .png, .pdf or .svg")


def save(figure: Any, path: Path) -> None:
    with staged(path) as temporary:
        figure.savefig(temporary)
