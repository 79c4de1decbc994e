"""Which columns of some tables of points are features, and which describe their samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from dsink import doubts
from dsink.access import Access
from dsink.errors import InputError
from dsink.headings import is_id_heading, is_only_axis
from dsink.labels import listed
from dsink.readers.clouds.table import PointTable
from dsink.readers.raw import plain
from dsink.samples.annotations import Annotation, Preparation
from dsink.samples.clouds import Cloud, CloudCollection, FeatureSet, on_common_features, require_coordinates

FIRST_ROWS = 1000  # Most columns show within so many rows that they are neither constant nor whole numbers.


@dataclass
class TableSamples:
    """What is kept of one table: its samples, subsampled, and what all their rows showed of each column.

    Attributes
    ----------
    table
        The table without its rows.
    constant
        For each column that is constant within every sample, its value in each.
    ids
        The positions among the points' columns of those that are plainly ids.
    counting
        The positions in the file of the columns that count the rows.
    """

    table: PointTable
    clouds: list[Cloud]
    descriptions: Sequence[str]
    constant: dict[str, list[Any]]
    ids: set[int]
    counting: set[int]

    @classmethod
    def of(
        cls,
        table: PointTable,
        members: Sequence[np.ndarray],
        masses: Sequence[Any],
        descriptions: Sequence[str],
        preparation: Preparation,
    ) -> "TableSamples":
        """`members` has the rows of each sample, and `descriptions` what messages call it."""
        first_rows = np.array([rows[0] for rows in members])
        first_of_row = np.empty(len(table.points), np.intp)
        first_of_row[np.concatenate(members)] = np.repeat(first_rows, [*map(len, members)])
        constant = {
            name: labels.at(first_rows)
            for name, labels in table.labels.items()
            if _is_constant(labels.codes, first_of_row)
        }
        ids = set()
        counting = set()
        names = table.names
        for at, cells in enumerate(table.points.T if table.judged_by == "values" else ()):
            if names and _is_constant(cells, first_of_row):
                constant[names[at]] = [*map(plain, cells[first_rows])]
            elif not (cells[:FIRST_ROWS] % 1).any():
                if names and is_id_heading(names[at]) and all(len({*cells[rows]}) == len(rows) for rows in members):
                    ids.add(at)
                elif doubts.counts_rows(cells) or all(doubts.counts_rows(cells[rows]) for rows in members):
                    counting.add(table.places[at])

        # A gap in a constant column is refused later, if that column turns out to be a feature.
        varying = [at for at in range(table.points.shape[1]) if not names or names[at] not in constant]
        clouds = []
        for rows, weights, sample in zip(members, masses, descriptions, strict=True):
            cloud = Cloud.of(table.points[rows], weights, sample)
            checked = cloud.points if len(varying) == table.points.shape[1] else cloud.points[:, varying]
            lines = None if table.lines is None else table.lines[rows]
            require_coordinates(checked, sample, names and [names[at] for at in varying], lines)
            clouds.append(cloud.subsample(preparation.max_points, preparation.seed))
        return cls(table.take(np.arange(0)), clouds, descriptions, constant, ids, counting)


def _is_constant(cells: np.ndarray, first_of_row: np.ndarray) -> bool:
    """Whether each row has the value of the first row of its sample."""
    stops = (FIRST_ROWS, len(cells))
    return all(np.array_equal(cells[:stop], cells[first_of_row[:stop]], equal_nan=True) for stop in stops)


def collection_of(
    parts: Sequence[TableSamples], ids: Sequence[str] | None, preparation: Preparation, access: Access
) -> CloudCollection:
    """The samples on their features. A column that may be no feature is refused."""
    varying = {
        name for part in parts for name in [*(part.table.names or ()), *part.table.labels] if name not in part.constant
    }
    described = [
        name for name in dict.fromkeys(name for part in parts for name in part.constant) if name not in varying
    ]
    for part in parts:
        if part.table.axis.hints.annotations is not None and (loose := [*varying.intersection(part.table.carried)]):
            raise InputError(
                f"{listed(loose)} of {part.table.axis.origin} varies within a sample; leave it out of annotations"
            )
    places = [_feature_places(part, described) for part in parts]
    # Once the user names the annotations, a constant column that is left out of the features is carried no further.
    is_named = parts[0].table.axis.hints.annotations is not None
    wanted = {name for part in parts for name in (part.table.carried if is_named else part.constant)}
    clouds = []
    features = []
    annotations = []
    for part, kept in zip(parts, places, strict=True):
        names = part.table.names and [part.table.names[at] for at in kept]
        carried = [name for name in described if name in wanted and name not in (names or ())]
        for number, (cloud, sample) in enumerate(zip(part.clouds, part.descriptions, strict=True)):
            if len(kept) < cloud.points.shape[1]:
                cloud = cloud._replace(points=cloud.points.take(kept, axis=1))
            if part.constant:
                require_coordinates(cloud.points, sample, names, None)
            clouds.append(cloud)
            features.append(FeatureSet.of(len(kept), names, sample))
            columns = {name: part.constant[name][number] if name in part.constant else None for name in carried}
            annotations.append(
                Annotation(msgspec.structs.replace(preparation, compensated=part.table.compensated), columns)
            )
    for part, kept in zip(parts, places, strict=True):
        _refuse_doubts(
            part, kept, {at: why for at, why in part.table.faults.items() if part.table.axis.name(at) not in described}
        )
    clouds, common = on_common_features(clouds, features)
    _judge_features(parts, places, clouds, common)
    clouds = [cloud.under_asinh(preparation.asinh) for cloud in clouds]
    return CloudCollection(clouds, common, annotations, ids, access=access)


def _feature_places(part: TableSamples, described: Sequence[str]) -> list[int]:
    """The columns of points less the ids and those that describe whole samples, unless nothing else is left."""
    table = part.table
    everything = [*range(table.points.shape[1])]
    if table.judged_by != "values" or not table.names:
        return everything
    numbers = [at for at in everything if at not in part.ids] or everything
    return [at for at in numbers if table.names[at] not in described or is_only_axis(table.names[at])] or numbers


def _judge_features(
    parts: Sequence[TableSamples], places: Sequence[list[int]], clouds: Sequence[Cloud], names: Sequence[str] | None
) -> None:
    """Apply the rules to all the samples together. They are in the order of the first table's features."""
    first = parts[0]
    if first.table.judged_by == "values":
        counting = set.intersection(*(part.counting for part in parts))
        counted = [number for number, at in enumerate(places[0]) if first.table.places[at] in counting]
        found = doubts.doubtful_features(names, [cloud.points for cloud in clouds], counted)
    elif first.table.judged_by == "headings" and names:
        found = doubts.headed_as_annotations(names, among_features=True)
    else:
        return
    _refuse_doubts(first, places[0], {first.table.places[places[0][at]]: why for at, why in found.items()})


def _refuse_doubts(part: TableSamples, kept: Sequence[int], found: doubts.Doubts) -> None:
    if found:
        raise part.table.axis.refusal(found, [part.table.places[at] for at in kept])
