"""The metric of a job on clouds, with the number and the names of its features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dsink.costs.base import METRICS
from dsink.costs.points import undefined_points
from dsink.costs.pooled import PooledPoints, pooled_positions
from dsink.errors import InputError, warn
from dsink.labels import shortened
from dsink.problem.labeled_cost import LabeledCost
from dsink.samples.base import Collection
from dsink.samples.clouds import CloudCollection, FeatureSet
from dsink.samples.loaded import LoadedRows

DEFAULT_METRIC = "sqeuclidean"


@dataclass(frozen=True, eq=False)
class LabeledMetric(LabeledCost):
    """What a `LabeledCost` is to histograms. Its `shape` and its `names` are those of one point's features."""

    cost: PooledPoints
    asinh: float | None = None  # The cofactor with which the owner's first sample was read.

    @classmethod
    def of_clouds(cls, x: CloudCollection, y: Collection | None, given: Any) -> "LabeledMetric":
        """The metric that the user named, with its median fixed by the points of `x`."""
        metric = DEFAULT_METRIC if given is None else given
        if not isinstance(metric, str) or metric not in METRICS:
            what = shortened(repr(given)) if isinstance(given, str) else f"a {type(given).__name__}"
            raise InputError(f"the cost between clouds is the name of a metric ({', '.join(METRICS)}), not {what}")
        _require_defined(x, metric)
        asinh = x.annotations[0].preparation.asinh
        labeled = cls(PooledPoints(_pooled(x), metric), x.place_shape, x.feature_names, owner=x.name, asinh=asinh)
        if _is_one_place(labeled.cost) and y is not None:
            both = np.concatenate([labeled.cost.coordinates[:1], _pooled(labeled._on_features(y))])
            labeled = cls(PooledPoints(both, metric), x.place_shape, x.feature_names, owner=x.name, asinh=asinh)
        if _is_one_place(labeled.cost):
            raise InputError(f"the {metric} distance between any two of the points is 0, so no move can be priced")
        return labeled

    def place(self, rows: Collection) -> Collection:
        """`rows` on these features: by name where both have names, and otherwise by position."""
        return rows if isinstance(rows, LoadedRows) else self._on_features(rows)

    def _on_features(self, rows: Collection) -> CloudCollection:
        if not isinstance(rows, CloudCollection):
            raise InputError(
                f"the samples of {self.owner} are clouds of points, and {rows.name} was read as histograms; give it as "
                "dsink.Clouds too (--by or --clouds)"
            )
        placed = rows.on(FeatureSet(self.shape[0], self.names, self.owner))
        _require_defined(placed, self.cost.metric)
        for asinh in {annotation.preparation.asinh for annotation in rows.annotations} - {self.asinh}:
            warn(
                f"samples of {rows.name} were read with asinh={asinh}, and the first of {self.owner} with "
                f"asinh={self.asinh}, so their scales may differ; give the same asinh (--asinh) for all"
            )
        return placed


def _pooled(rows: CloudCollection) -> np.ndarray:
    ends = np.cumsum(rows.sizes)
    positions = pooled_positions(int(ends[-1]))
    owners = np.searchsorted(ends, positions, side="right")
    parts = []
    for owner in np.unique(owners):
        cloud = rows.clouds[owner]
        within = positions[owners == owner] - (ends[owner] - rows.sizes[owner])
        parts.append(cloud.points[cloud.support[within]])
    return np.concatenate(parts)


def _is_one_place(cost: PooledPoints) -> bool:
    return not np.ptp(cost.embedded, axis=0).any()


def _require_defined(rows: CloudCollection, metric: str) -> None:
    for row, cloud in enumerate(rows.clouds):
        if undefined := undefined_points(cloud.points, metric):
            point, fault = undefined
            raise InputError(f"point {point} of {rows.describe_row(row)} {fault}; drop it, or use another metric")
