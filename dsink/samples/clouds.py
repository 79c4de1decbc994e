"""A collection of samples that each have their own points: checked, subsampled and handed on in blocks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dsink.access import PUBLIC, Access
from dsink.arrays import BLOCK_ENTRIES, kept_array
from dsink.errors import InputError
from dsink.labels import is_positional, key, listed, numbered
from dsink.samples.annotations import Annotation
from dsink.samples.base import InputStats, stats_of_blocks
from dsink.samples.rows import Rows

MAX_COORDINATE = 1e15  # The square of a larger distance is near the end of float32's range.


class Cloud(NamedTuple):
    """One sample: a (points x features) array, and each point's mass. Without masses, they share 1 evenly."""

    points: np.ndarray
    masses: np.ndarray | None = None
    is_kept: np.ndarray | None = None  # If these are a subsample, a mask of them among the points that were given.

    @classmethod
    def of(cls, points: np.ndarray, masses: Any, sample: str) -> "Cloud":
        """These points as floats, with a checked copy of the masses that the user gave. Messages call it `sample`."""
        if not len(points):
            raise InputError(f"{sample} has no points; drop it")
        if not points.shape[1]:
            raise InputError(f"{sample} has no features; give it at least one column of numbers")
        points = np.ascontiguousarray(points, np.float32 if points.dtype == np.float32 else np.float64)
        return cls(points, None if masses is None else _checked_masses(masses, len(points), sample))

    @property
    def weights(self) -> np.ndarray:
        """The mass of each point, whether or not any was given."""
        return np.full(len(self.points), 1 / len(self.points)) if self.masses is None else self.masses

    @property
    def total(self) -> float:
        return 1.0 if self.masses is None else float(self.masses.sum())

    @property
    def support(self) -> np.ndarray:
        """The positions of the points that have mass."""
        return np.flatnonzero(self.weights / self.total)

    @property
    def size(self) -> int:
        """How many points have mass."""
        return len(self.points if self.masses is None else self.support)

    @property
    def given_size(self) -> int:
        return len(self.points if self.is_kept is None else self.is_kept)

    @property
    def positions(self) -> np.ndarray:
        """Where the points were among those that were given."""
        return np.arange(len(self.points)) if self.is_kept is None else np.flatnonzero(self.is_kept)

    def annotated(self, annotation: Annotation) -> Annotation:
        """The sample's annotation, saying which of its points a store keeps."""
        is_whole = self.is_kept is None and (self.masses is None or len(self.support) == len(self.points))
        kept = None if is_whole else self.positions[self.support].tolist()
        return msgspec.structs.replace(annotation, size=self.given_size, kept=kept)

    def subsample(self, max_points: int | None, seed: int) -> "Cloud":
        """At most `max_points` of the points, in their order and with the same total mass.

        This is priority sampling (Duffield, Lund and Thorup, 2007). A heavy point is always kept, each point keeps its
        mass on average, and points of equal mass are drawn uniformly. NumPy never changes a bit generator's raw
        output, so a seed gives the same points in every version.
        """
        if max_points is None or len(self.points) <= max_points:
            return self
        uniform = ((np.random.PCG64(seed).random_raw(len(self.points)) >> 11) + 1) / 2**53
        shares = self.weights / self.total
        priorities = shares / uniform
        order = np.argpartition(-priorities, max_points)
        kept = np.sort(order[:max_points])
        is_kept = np.zeros(self.given_size, bool)
        is_kept[self.positions[kept]] = True
        if self.masses is None:
            return Cloud(self.points[kept], None, is_kept)
        masses = np.maximum(shares[kept], priorities[order[max_points]])
        return Cloud(self.points[kept], masses / masses.sum() * self.total, is_kept)

    def under_asinh(self, cofactor: float | None) -> "Cloud":
        return self if cofactor is None else self._replace(points=np.arcsinh(self.points.astype(np.float64) / cofactor))


def require_coordinates(
    points: np.ndarray, sample: str, features: Sequence[str] | None, lines: np.ndarray | None
) -> None:
    """Refuse the first coordinate that is not a number of a usable size."""
    bad = ~(np.abs(points) <= MAX_COORDINATE)
    if bad.any():
        point, feature = np.unravel_index(bad.argmax(), bad.shape)
        value = points[point, feature]
        fix = "drop such points or that feature, or fill the gaps"
        if np.isfinite(value):
            fix = f"rescale the features to below {MAX_COORDINATE:g}"
        line = "" if lines is None else f" (line {lines[point]})"
        name = numbered("feature", int(feature), features)
        raise InputError(f"point {point}{line} of {sample} has {value:g} in {name}; {fix}")


def _checked_masses(given: Any, count: int, sample: str) -> np.ndarray:
    masses = kept_array(given, f"the weights of {sample}")
    if masses.shape != (count,):
        raise InputError(f"{sample} has {count:,} points, and weights of shape {masses.shape}; give one weight a point")
    bad = ~np.isfinite(masses) | (masses < 0)
    if bad.any():
        raise InputError(
            f"point {bad.argmax()} of {sample} has the weight {masses[bad.argmax()]:g}; give a finite one, 0 or more"
        )
    if not masses.any():
        raise InputError(f"the weights of {sample} sum to zero; drop it")
    with np.errstate(over="ignore"):
        if np.isinf(masses.sum()):
            raise InputError(f"the weights of {sample} sum to more than float64 can hold; scale them down")
    return masses


class FeatureSet(NamedTuple):
    """The features of some points, and what messages call the owner of those points."""

    size: int
    names: Sequence[str] | None
    owner: str

    @classmethod
    def of(cls, size: int, names: Sequence[str] | None, owner: str) -> "FeatureSet":
        """The numbers with which pandas heads columns that have no names are not names."""
        return cls(size, None if names is None or is_positional(names) else [*names], owner)

    def order_for(self, wanted: "FeatureSet") -> list[int] | None:
        """Where each of the `wanted` features is among these. None if they are to be taken in the order given."""
        if self.names is None or wanted.names is None:
            if self.size != wanted.size:
                raise InputError(
                    f"{self.owner} has {self.size:,} features, and {wanted.owner} has {wanted.size:,}; "
                    "give every sample the same features, with one point a row"
                )
            if self.size > 1 and (self.names or wanted.names):
                named, unnamed = (self, wanted) if self.names else (wanted, self)
                raise InputError(
                    f"the features of {named.owner} have names ({listed(named.names or ())}), but those of "
                    f"{unnamed.owner} have none, so their order is unknown; name them too, or to match them by "
                    "position, give plain arrays for all"
                )
            return None
        keys = [key(name) for name in self.names]
        targets = [key(name) for name in wanted.names]
        if keys == targets:
            return None
        missing = [name for name in wanted.names if key(name) not in keys]
        extra = [name for name in self.names if key(name) not in targets]
        if missing or extra:
            faults = [f"{verb} {listed(names)}" for verb, names in (("lacks", missing), ("also has", extra)) if names]
            raise InputError(
                f"the features of {self.owner} differ from those of {wanted.owner}: it {' and '.join(faults)}; "
                "name them alike, or choose the shared ones with columns= (--columns)"
            )
        if repeated := [*(Counter(keys) + Counter(targets) - Counter(2 * [*{*keys}]))]:
            raise InputError(
                f"more than one feature is named {listed(repeated)}, so those of {self.owner} cannot be matched with "
                f"those of {wanted.owner}; make the names unique"
            )
        return [keys.index(name) for name in targets]


def on_common_features(
    clouds: Sequence[Cloud], features: Sequence[FeatureSet]
) -> tuple[list[Cloud], Sequence[str] | None]:
    """The clouds with their features in one order, which is that of the first to name them, and those names."""
    common = next((each for each in features if each.names), features[0])
    orders = [each.order_for(common) for each in features]
    return [_reordered(cloud, order) for cloud, order in zip(clouds, orders, strict=True)], common.names


def _reordered(cloud: Cloud, order: list[int] | None) -> Cloud:
    return cloud if order is None else cloud._replace(points=cloud.points[:, order])


@dataclass(frozen=True, eq=False)
class CloudCollection:
    """Checked clouds on the same features. A point with no mass is kept here, and is left out of the blocks."""

    clouds: Sequence[Cloud]
    feature_names: Sequence[str] | None
    annotations: Sequence[Annotation]
    ids: Sequence[str] | None = None
    name: str = "x"
    access: Access = PUBLIC

    def __post_init__(self) -> None:
        both = zip(self.clouds, self.annotations, strict=True)
        object.__setattr__(
            self, "annotations", [known if known.size else cloud.annotated(known) for cloud, known in both]
        )

    def __len__(self) -> int:
        return len(self.clouds)

    @property
    def place_shape(self) -> tuple[int, ...]:
        return self.clouds[0].points.shape[1:]

    @property
    def features(self) -> FeatureSet:
        return FeatureSet(self.place_shape[0], self.feature_names, self.name)

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many points with mass each sample has."""
        return np.array([cloud.size for cloud in self.clouds])

    def describe_row(self, row: int) -> str:
        return f"{numbered('sample', row, self.ids)} of {self.name}"

    def take(self, which: Sequence[int]) -> "CloudCollection":
        ids = None if self.ids is None else [self.ids[at] for at in which]
        annotations = [self.annotations[at] for at in which]
        return replace(self, clouds=[self.clouds[at] for at in which], annotations=annotations, ids=ids)

    def on(self, features: FeatureSet) -> "CloudCollection":
        """These clouds with their features in the order of `features`."""
        order = self.features.order_for(features)
        if order is None:
            return self
        return replace(self, clouds=[_reordered(cloud, order) for cloud in self.clouds], feature_names=features.names)

    def blocks(self) -> Iterator[Rows]:
        block_of_sample = np.cumsum(self.sizes) * self.place_shape[0] // BLOCK_ENTRIES
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(block_of_sample)) + 1, len(self)]):
            clouds = self.clouds[start:stop]
            points = np.concatenate([cloud.points for cloud in clouds], dtype=np.float64)
            weights = np.concatenate([cloud.weights / cloud.total for cloud in clouds])
            ends = np.cumsum([0, *self.sizes[start:stop]])
            totals = np.array([cloud.total for cloud in clouds])
            yield Rows.of_clouds(points[weights > 0], weights[weights > 0], ends, totals)

    @cached_property
    def stats(self) -> InputStats:
        return stats_of_blocks(self.blocks())
