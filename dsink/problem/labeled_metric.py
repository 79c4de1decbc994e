"""The metric of a job on clouds, with the number and the names of its features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dsink.costs.metrics import METRICS, Metric
from dsink.costs.pooled import PooledPoints, pooled_positions
from dsink.errors import InputError
from dsink.labels import shortened
from dsink.problem.labeled_cost import LabeledCost
from dsink.problem.preparation import prepared_like, require_alike
from dsink.problem.settings import Value
from dsink.samples.annotations import Annotation
from dsink.samples.base import Collection
from dsink.samples.clouds import Cloud, CloudCollection, FeatureSet
from dsink.samples.loaded import LoadedRows

DEFAULT_METRIC = "sqeuclidean"  # Under it, `energy` would compare only the means, so that value has another.


@dataclass(frozen=True, eq=False)
class LabeledMetric(LabeledCost):
    """What a `LabeledCost` is to histograms. Its `shape` and its `names` are those of one point's features."""

    cost: PooledPoints
    annotations: Sequence[Annotation] = ()  # Those of the owner's samples.
    prepares: bool = False  # Whether the owner is a store or an index, which prepares later samples like its own.

    @classmethod
    def of_clouds(
        cls, x: CloudCollection, y: Collection | None, given: Any, value: Value, pools_both: bool = False
    ) -> "LabeledMetric":
        """The metric that the user named, with its median fixed by the points of `x`, or of both in either order."""
        metric = given if given is not None else "euclidean" if value == "energy" else DEFAULT_METRIC
        if not isinstance(metric, str) or metric not in METRICS:
            what = shortened(repr(given)) if isinstance(given, str) else f"a {type(given).__name__}"
            raise InputError(f"the cost between clouds is the name of a metric ({', '.join(METRICS)}), not {what}")
        _require_defined(x, METRICS[metric])
        labeled = cls(
            PooledPoints(_pooled(x.clouds), metric),
            x.place_shape,
            x.feature_names,
            owner=x.name,
            annotations=x.annotations,
        )
        if y is not None and pools_both:
            both = sorted([*x.clouds, *labeled._on_features(y).clouds], key=_rank)
            labeled = replace(labeled, cost=PooledPoints(_pooled(both), metric))
        elif y is not None and _is_one_place(labeled.cost):
            points = np.concatenate([labeled.cost.coordinates[:1], _pooled(labeled._on_features(y).clouds)])
            labeled = replace(labeled, cost=PooledPoints(points, metric))
        # Where every point is in one place, no move costs anything, and any unit serves.
        return replace(labeled, median=1.0) if _is_one_place(labeled.cost) else labeled

    def for_later_rows(self, owner: str, median: float) -> "LabeledMetric":
        return replace(self, owner=owner, median=median, prepares=True)

    def place(self, rows: Collection) -> Collection:
        """`rows` on these features: by name, or by position if neither side has names."""
        return rows if isinstance(rows, LoadedRows) else self._on_features(rows)

    def _on_features(self, rows: Collection) -> CloudCollection:
        if not isinstance(rows, CloudCollection):
            raise InputError(
                f"the samples of {self.owner} are clouds of points, and {rows.name} was read as histograms; give it as "
                "dsink.Clouds too (--by or --clouds)"
            )
        placed = rows.on(FeatureSet(self.shape[0], self.names, self.owner))
        if not self.prepares:
            require_alike(
                (each.preparation for each in [*self.annotations, *rows.annotations]), f"{self.owner} and {rows.name}"
            )
        else:
            placed = prepared_like(placed, self.annotations, self.owner)
            if _is_one_place(self.cost) and (_pooled(placed.clouds) != self.cost.coordinates[0]).any():
                raise InputError(
                    f"the points of {self.owner} all coincide, so it has no scale for others; begin with more"
                )
        _require_defined(placed, self.cost.definition)
        return placed


def _rank(cloud: Cloud) -> tuple[bytes, bytes]:
    """A key that puts two samples in the same order, whichever is given first and however its features are ordered."""
    return np.sort(cloud.points, axis=1).astype(np.float64).tobytes(), cloud.weights.tobytes()


def _pooled(clouds: Sequence[Cloud]) -> np.ndarray:
    sizes = [cloud.size for cloud in clouds]
    ends = np.cumsum(sizes)
    positions = pooled_positions(int(ends[-1]))
    owners = np.searchsorted(ends, positions, side="right")
    parts = []
    for owner in np.unique(owners):
        cloud = clouds[owner]
        within = positions[owners == owner] - (ends[owner] - sizes[owner])
        parts.append(cloud.points[cloud.support[within]])
    return np.concatenate(parts)


def _is_one_place(cost: PooledPoints) -> bool:
    points = cost.embedded
    return np.array_equal(points[0], points[-1]) and not np.ptp(points, axis=0).any()


def _require_defined(rows: CloudCollection, metric: Metric) -> None:
    metric.require_features(rows.place_shape[0], rows.feature_names)
    for row, cloud in enumerate(rows.clouds):
        # A point with no mass is left out, so a batch may be padded with zeros.
        support = slice(None) if cloud.masses is None else cloud.support
        if undefined := metric.first_undefined(cloud.points[support]):
            point, fault = undefined
            place = f"point {cloud.positions[support][point]} of {rows.describe_row(row)}"
            raise InputError(f"{place} {fault}; drop it, or use another metric")
