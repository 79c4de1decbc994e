"""From what a user gave as rows and as a cost to collections."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import sparse

from dsink import readers
from dsink.api.clouds import Clouds, collection_of
from dsink.arrays import dense_array
from dsink.costs.base import Cost
from dsink.costs.metrics import METRICS
from dsink.errors import InputError
from dsink.labels import are_missing, row_labels
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.settings import Negatives, UnknownBins, one_of
from dsink.readers import Hints, is_path
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection
from dsink.samples.histograms import CLOUDS_ADVICE, Histograms
from dsink.samples.loaded import LoadedRows


def read_inputs(
    x: Any, y: Any, cost: Any, ids: Any, y_ids: Any, negatives: Negatives, unknown_bins: UnknownBins
) -> tuple[Collection, Collection | None, Any]:
    """Both collections and their cost. The cost is read first, since whatever it names in a table is a bin."""
    if y is None and y_ids is not None:
        raise InputError("y_ids labels the rows of y, but there is no y; use ids")
    cost = cost if _holds_clouds(x) else read_cost(cost, "x")
    names = bin_names_of(cost)
    sources = collection(x, "x", ids, negatives, unknown_bins, names)
    if are_missing(names) and isinstance(sources, Histograms):
        names = sources.bin_names
    return sources, None if y is None else collection(y, "y", y_ids, negatives, unknown_bins, names), cost


def _holds_clouds(source: Any) -> bool:
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, Clouds) or (isinstance(first, CloudCollection | LoadedRows) and bool(first.place_shape))


def read_cost(given: Any, rows: str) -> Any:
    """The cost of the histograms `rows`: a path, a DataFrame or a DataArray as a table, and any other as it is."""
    if isinstance(given, str) and given in METRICS and not os.path.exists(given):
        raise InputError(
            f"only clouds take a metric's name as their cost, and {rows} was read as histograms; for those, give the "
            f"metric to Grid, Points or Features. {CLOUDS_ADVICE}"
        )
    has_names = is_path(given) or hasattr(given, "columns") or hasattr(given, "indexes")
    return readers.read(given, Hints(role="cost")) if has_names else given


def bin_names_of(cost: Any) -> Sequence[str] | None:
    if isinstance(cost, readers.Table):
        return cost.column_names if are_missing(cost.row_names) else cost.row_names
    return cost.names if isinstance(cost, Cost | LabeledCost) else None


def collection(
    source: Any,
    name: str,
    ids: Any = None,
    negatives: Negatives = "error",
    unknown_bins: UnknownBins = "error",
    bin_names: Sequence[str] | None = None,
) -> Collection:
    """Anything that `pairwise` takes as `x`, as a collection that messages call `name`. The job has `bin_names`."""
    clips_negatives = one_of(negatives, "negatives", Negatives) == "clip"
    ignores_unknown = one_of(unknown_bins, "unknown_bins", UnknownBins) == "ignore"
    if isinstance(source, Histograms | CloudCollection | LoadedRows):  # An estimator has read it already.
        return source
    if isinstance(source, list | tuple) and _holds_clouds(source):
        source = Clouds(source)
    if isinstance(source, Clouds):
        if clips_negatives:
            raise InputError("negatives applies only to histograms, since a coordinate may be negative; leave it out")
        if ignores_unknown:
            raise InputError("unknown_bins applies only to histograms, since clouds have no bins; leave it out")
        return collection_of(source, name, ids)
    table = readers.read(source, Hints(bin_names=bin_names))
    ids = table.row_names if ids is None else ids
    return Histograms.of(
        table.source, name, ids, table.column_names, table.if_negative, clips_negatives, ignores_unknown, table.origin
    )


def is_one_histogram(given: Any, bin_shape: tuple[int, ...]) -> bool:
    """Whether what stands for some rows is a single one: a dict, a flat array or list, or an image of `bin_shape`."""
    if isinstance(given, Mapping):
        return True
    shape = tuple(getattr(given, "shape", ()))
    if isinstance(given, list | tuple):
        with suppress(ValueError, TypeError):  # A ragged list is refused later.
            shape = np.shape(given)
    return len(shape) == 1 or (len(shape) > 1 and shape == bin_shape)


def one_histogram(given: Any, name: str) -> readers.Table:
    """A single histogram as a table of one row. The index of a Series, or the keys of a dict, name its bins."""
    if isinstance(given, Mapping):
        return readers.Table(dense_array([[*given.values()]], name), None, [*given])
    values = dense_array(given, name)
    if values.ndim == 0:
        raise InputError(f"{name} must be a histogram, not the single number {values}")
    bin_names = row_labels(given) if values.ndim == 1 else None
    # A row cut from a sparse matrix keeps its two axes, and is not an image of height 1.
    is_sparse_row = sparse.issparse(given) and values.ndim == 2 and len(values) == 1
    return readers.Table(values if is_sparse_row else values[None], None, bin_names)
