"""Samples that each have their own points."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, Unpack

import numpy as np

from dsink.access import Access
from dsink.errors import InputError
from dsink.labels import as_text, counted, listed, shortened
from dsink.problem.preparation import require_alike
from dsink.problem.settings import checked_seed, positive_count, positive_number
from dsink.readers import Hints, is_path
from dsink.readers.clouds.samples import from_files, from_samples, from_table
from dsink.readers.hints import Selection
from dsink.samples.annotations import Preparation
from dsink.samples.base import checked_ids
from dsink.samples.clouds import CloudCollection, on_common_features


class Reading(TypedDict, total=False):
    """The options with which any table of points is read."""

    drop_columns: Selection | None
    rows: Selection | None
    drop_rows: Selection | None
    header: int | str | None
    separator: str | None
    decimal: str | None
    encoding: str | None


class Clouds:
    """Samples that each have their own points, such as patients with their cells, or shapes.

    Give it wherever a collection of histograms goes. The `cost` is then the name of a metric between two points, and
    is `"sqeuclidean"` unless given. Index it with positions, ids, a slice or a mask to get some of the samples.

    Parameters
    ----------
    samples
        A sequence or a dict of (points x features) arrays or DataFrames, of any lengths. A dict's keys are the ids.
        The columns of DataFrames are matched by name. A sequence of `Clouds` joins them.
    weights
        For each sample, the mass of each of its points, as a sequence or as a dict by id. They are scaled to sum 1,
        unless the job is `unbalanced`. Without them, a sample's points share a mass of 1 evenly.
    ids
        A label for each sample.
    columns, annotations, **reading
        For DataFrames, as for `from_table`.
    max_points
        Keep at most this many points of each sample, drawn at random. The time of a pair grows with the product of
        its two sizes. This is an approximation, and the store records it.
    seed
        Fixes that draw, which does not depend on the other samples.

    Raises
    ------
    InputError
        A sample is empty, has a coordinate that is not finite, has other features than the rest, or has a column
        that may be no feature. The message names it.

    Examples
    --------
    The second sample is the first, moved by 3.

    >>> import dsink
    >>> shapes = dsink.Clouds({"a": [[0, 0], [0, 1]], "b": [[3, 0], [3, 1]], "c": [[0, 0], [1, 0], [2, 0]]})
    >>> shapes
    <dsink.Clouds: 3 samples ("a", "b", "c") of 2 to 3 points, with 2 features>
    >>> round(dsink.distance(shapes["a"], shapes["b"], value="divergence"), 1)
    9.0
    """

    def __init__(
        self,
        samples: Any,
        *,
        weights: Any = None,
        ids: Sequence[Any] | None = None,
        columns: Selection | None = None,
        annotations: Selection | None = None,
        max_points: int | None = None,
        seed: int = 0,
        **reading: Unpack[Reading],
    ) -> None:
        preparation = checked_preparation(max_points, seed)
        hints = _hints(reading, columns=columns, annotations=annotations)
        given = _as_list(samples)
        if any(isinstance(sample, Clouds) for sample in given):
            if reading or any(option is not None for option in (weights, max_points, columns, annotations)):
                raise InputError(
                    "weights, max_points and columns do not apply to Clouds that are joined; give them to each part"
                )
            self._rows = _with_ids(_joined(given), ids)
            return
        keys = [*samples] if isinstance(samples, Mapping) else None
        ids = keys if ids is None else ids
        labels = None if ids is None else checked_ids(ids, len(given), "the Clouds")
        self._rows = from_samples(given, _weights_of(weights, keys or labels, len(given)), labels, hints, preparation)

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        by: str | Sequence[str],
        rep: str | None = None,
        columns: Selection | None = None,
        annotations: Selection | None = None,
        weights: str | None = None,
        asinh: float | None = None,
        max_points: int | None = None,
        seed: int = 0,
        **reading: Unpack[Reading],
    ) -> "Clouds":
        """The samples in a table that has one point a row, in the order in which they first appear.

        Parameters
        ----------
        table
            An AnnData, a DataFrame, or the path of an .h5ad, .zarr, .parquet, .xlsx or text file.
        by
            The column that names each row's sample. In an AnnData it is a column of `obs`. With a list of columns, such
            as a patient and a visit, each combination is a sample, and the columns are carried along.
        rep
            Where an AnnData has the coordinates: a key of `obsm`, such as `"X_pca"`, or a layer. Without it, `X`.
        columns
            The features: names, numbers from 1, ranges such as `"1:30"`, and patterns such as `"CD*"`. Without it,
            every column of numbers but those that are ids, or are constant within every sample. A column that
            may be no feature, such as a time or a cluster, is then refused.
        annotations
            The columns to carry along, for an export to .h5ad. They must be constant within every sample. Without it,
            all such columns are carried, except any that `columns` or `drop_columns` leave out.
        weights
            The column that holds each point's mass.
        asinh
            A cofactor: each coordinate x becomes `asinh(x / cofactor)`. It is usually 5 in mass cytometry, and 150 in
            flow cytometry.
        max_points, seed
            As for `Clouds`.
        **reading
            `drop_columns`, `rows`, `drop_rows`, `header`, `separator`, `decimal` and `encoding`, as for `dsink.read`.

        Returns
        -------
        Clouds
            Its ids are the values of `by`. Those of several columns are joined by "_".

        Raises
        ------
        InputError
            A column is missing or may be no feature, a row has no sample, or a sample cannot be used.

        Examples
        --------
        >>> import dsink, pandas
        >>> cells = pandas.DataFrame({"patient": ["p1", "p2", "p1"], "CD4": [0.1, 2.5, 0.3], "CD8": [1.5, 0.2, 1.1]})
        >>> dsink.Clouds.from_table(cells, by="patient")
        <dsink.Clouds: 2 samples ("p1", "p2") of 1 to 2 points, with 2 features ("CD4", "CD8")>
        """
        keys = [_heading(name, "by") for name in (by if isinstance(by, list | tuple) and by else [by])]
        hints = _hints(reading, columns=columns, annotations=annotations, by=keys, weights=weights)
        return wrapped(from_table(table, rep, hints, checked_preparation(max_points, seed, asinh, hints.weights)))

    @classmethod
    def from_files(
        cls,
        folder_or_paths: Any,
        *,
        columns: Selection | None = None,
        annotations: Selection | None = None,
        weights: str | None = None,
        asinh: float | None = None,
        compensate: bool = True,
        max_points: int | None = None,
        seed: int = 0,
        **reading: Unpack[Reading],
    ) -> "Clouds":
        """One sample for each file. Only one file at a time is held in full.

        Parameters
        ----------
        folder_or_paths
            A folder, which is searched to any depth, or some paths. The files are .fcs, .parquet, .npy or text
            tables. FCS needs the `fcs` extra.
        columns
            The features, as for `from_table`. An FCS channel goes by its marker, or by its detector if it has no
            marker or is chosen by that name. Without `columns`, every channel but clocks and counters is used.
        annotations, weights, asinh, max_points, seed, **reading
            As for `from_table`.
        compensate
            Apply each FCS file's own spillover matrix.

        Returns
        -------
        Clouds
            Its ids are the files' names without their endings.

        Raises
        ------
        InputError
            A file cannot be read or cannot be used as a sample.

        Examples
        --------
        >>> import dsink, numpy
        >>> numpy.save("left.npy", [[0, 0], [0, 1]])
        >>> numpy.save("right.npy", [[3, 0], [3, 1], [3, 2]])
        >>> dsink.Clouds.from_files(["left.npy", "right.npy"])
        <dsink.Clouds: 2 samples ("left", "right") of 2 to 3 points, with 2 features>
        """
        hints = _hints(reading, columns=columns, annotations=annotations, weights=weights, compensate=compensate)
        return wrapped(from_files(folder_or_paths, hints, checked_preparation(max_points, seed, asinh, hints.weights)))

    @property
    def ids(self) -> list[str] | None:
        """The samples' labels, or None if they have none."""
        return None if self._rows.ids is None else [*self._rows.ids]

    @property
    def features(self) -> list[str] | None:
        """The features' names, or None if they have none."""
        return None if self._rows.feature_names is None else [*self._rows.feature_names]

    @property
    def points(self) -> list[np.ndarray]:
        """Each sample's (points x features) array, after any subsampling. The arrays are read-only."""
        return [_read_only(cloud.points) for cloud in self._rows.clouds]

    @property
    def weights(self) -> list[np.ndarray]:
        """The mass of each of `points`, before it is scaled."""
        return [_read_only(cloud.weights) for cloud in self._rows.clouds]

    @property
    def shape(self) -> tuple[int]:
        """The number of samples, by which scikit-learn splits them into folds."""
        return (len(self),)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator["Clouds"]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, which: Any) -> "Clouds":
        """Some of the samples.

        Parameters
        ----------
        which
            A position or an id, a sequence of either, a slice or a mask.

        Returns
        -------
        Clouds
            Those samples, even if there is only one.
        """
        if not isinstance(which, slice | tuple) and np.asarray(which).dtype.kind in "UOT":
            labels = as_text(np.ravel(which))
            places = {label: at for at, label in reversed([*enumerate(self._rows.ids or ())])}
            if unknown := [label for label in labels if label not in places]:
                raise KeyError(f"no sample has the id {listed(unknown)}")
            which = [places[label] for label in labels]
        positions = np.ravel(np.arange(len(self))[which]).tolist()
        if not positions:
            raise InputError("no sample is chosen; choose at least one")
        return wrapped(self._rows.take(positions))

    def __repr__(self) -> str:
        return f"<dsink.Clouds: {summary(self)}>"


def wrapped(rows: CloudCollection) -> Clouds:
    clouds = Clouds.__new__(Clouds)
    clouds._rows = rows
    return clouds


def collection_of(clouds: Clouds, name: str, ids: Sequence[Any] | None) -> CloudCollection:
    """The samples as a collection that messages call `name`. Any `ids` replace their own."""
    return _with_ids(replace(clouds._rows, name=name), ids)


def summary(clouds: Clouds) -> str:
    """Such as `2 samples ("a", "b") of 10 to 20 points, with 3 features`."""

    def named(count: int, noun: str, names: Sequence[str] | None) -> str:
        return counted(count, noun) + (f" ({listed(names)})" if names else "")

    sizes = [len(points) for points in clouds.points]
    points = counted(max(sizes), "point")
    if min(sizes) < max(sizes):
        points = f"{min(sizes):,} to {points}"
    features = named(clouds.points[0].shape[1], "feature", clouds.features)
    return f"{named(len(clouds), 'sample', clouds.ids)} of {points}, with {features}"


def checked_preparation(max_points: Any, seed: Any, asinh: Any = None, weights: str | None = None) -> Preparation:
    return Preparation(
        positive_count(max_points, "max_points"), checked_seed(seed), positive_number(asinh, "asinh"), weights, None
    )


def _hints(reading: Reading, weights: Any = None, **options: Any) -> Hints:
    if unknown := [*reading.keys() - Reading.__optional_keys__]:
        raise TypeError(f"Clouds got an unexpected keyword argument {unknown[0]!r}")
    return Hints(role="clouds", weights=None if weights is None else _heading(weights, "weights"), **reading, **options)


def _heading(name: Any, option: str) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise InputError(f"{option} must be the name of one column, not {shortened(repr(name))}")
    return as_text([name])[0]


def _as_list(samples: Any) -> list[Any]:
    """The samples one by one, unless what was given is a path or a single table."""
    if is_path(samples) or (isinstance(samples, Sequence) and any(map(is_path, samples))):
        raise InputError("Clouds takes arrays; for files, use Clouds.from_files or Clouds.from_table")
    if hasattr(samples, "columns") or hasattr(samples, "obs") or getattr(samples, "ndim", None) == 2:
        raise InputError(
            "Clouds takes a sequence of samples, and this is one table; give [table] if it is one sample, or use "
            "Clouds.from_table(table, by=...) if a column names each row's sample"
        )
    if not isinstance(samples, Iterable):
        raise InputError(f"Clouds takes a sequence or a dict of samples, not {samples!r}")
    given = [*samples.values()] if isinstance(samples, Mapping) else [*samples]
    if not given:
        raise InputError("Clouds has no samples; give at least one")
    return given


def _weights_of(weights: Any, keys: Sequence[Any] | None, count: int) -> list[Any]:
    """What was given as the weights of each sample."""
    if weights is None:
        return [None] * count
    if isinstance(weights, Mapping):
        by_id = dict(zip(as_text(weights), weights.values(), strict=True))
        labels = as_text(range(count) if keys is None else keys)
        if missing := [label for label in labels if label not in by_id]:
            raise InputError(f"weights has nothing for the sample {listed(missing)}; give weights for every sample")
        return [by_id[label] for label in labels]
    given = [*weights] if isinstance(weights, Iterable) and not isinstance(weights, str) else []
    if len(given) != count:
        raise InputError(f"weights must be a sequence or a dict with an array for each of the {count:,} samples")
    return given


def _joined(parts: Sequence[Any]) -> CloudCollection:
    if not all(isinstance(part, Clouds) for part in parts):
        raise InputError("some of the samples are Clouds and some are not; give them all in one form")
    collections = [collection_of(part, f"part {at}", None) for at, part in enumerate(parts)]
    clouds, names = on_common_features(
        [cloud for rows in collections for cloud in rows.clouds],
        [rows.features for rows in collections for _ in rows.clouds],
    )
    ids = [label for rows in collections for label in rows.ids or ()]
    annotations = [annotation for rows in collections for annotation in rows.annotations]
    require_alike((annotation.preparation for annotation in annotations), "the parts")
    access = Access.shared(rows.access for rows in collections)
    return CloudCollection(clouds, names, annotations, ids if len(ids) == len(clouds) else None, access=access)


def _with_ids(rows: CloudCollection, ids: Sequence[Any] | None) -> CloudCollection:
    return rows if ids is None else replace(rows, ids=checked_ids(ids, len(rows), rows.name))


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
