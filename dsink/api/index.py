"""A collection that is prepared once, and then compared with new rows in the calling process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba.core.config import NUMBA_NUM_THREADS

from dsink.api.inputs import collection, is_one_histogram, one_histogram, read_inputs
from dsink.api.new_jobs import search_kind
from dsink.api.options import Place
from dsink.api.results.neighbors import HeldNeighbors, Ids, Neighbors
from dsink.devices import require_memory
from dsink.devices.cores import sharing_cores
from dsink.errors import StoreError, warn
from dsink.kinds import TILES
from dsink.problem.flags import Flag, describe_flags
from dsink.problem.limits import require_solvable
from dsink.problem.problem import Problem
from dsink.problem.settings import Dtype, Negatives, Settings, UnknownBins, Value, checked_max_iter
from dsink.problem.sizing import row_sizes, tile_for
from dsink.samples.additions import new_rows
from dsink.samples.inputs import HeldInputs
from dsink.samples.loaded import LoadedRows
from dsink.samples.rows import Rows
from dsink.search.held import HeldSearch, without_planes
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.held_matrix import solve_matrix
from dsink.storage.files import files_at
from dsink.storage.index import OWNER, IndexContents, Prepared, append_to_index, read_index, write_index
from dsink.storage.lease import lease
from dsink.storage.store import Store


class _Saved(NamedTuple):
    """An index's store, as it was last seen."""

    store: Store
    is_sound: bool = True  # False if what it has prepared is damaged, and had to be computed again.


class Index:
    """Rows with their cost and settings, ready to be compared with new rows. `build` and `open` return one.

    It holds its rows in memory and answers in the calling process, on the CPU. A query starts no cluster and writes
    nothing. Threads may query it together, but not while one of them adds to it.

    Examples
    --------
    >>> import dsink
    >>> rows = [[1, 0, 0, 0], [0, 0, 0, 1]]
    >>> _ = dsink.Index.build(rows, cost=dsink.Grid(4), ids=["left", "right"], out="ends.zarr")
    >>> index = dsink.Index.open("ends.zarr")
    >>> found = index.query([0, 0, 1, 0], k=1)
    >>> index.ids[found.indices].tolist()
    [['right']]
    """

    def __init__(self, contents: IndexContents, prepared: Prepared | None = None) -> None:
        self._contents = contents
        self._saved: _Saved | None = None
        if prepared is not None:
            self._prepared = prepared

    @classmethod
    def build(
        cls,
        x: Any,
        *,
        cost: Any = None,
        ids: Sequence[Any] | None = None,
        negatives: Negatives = "error",
        unknown_bins: UnknownBins = "error",
        out: Place | None = None,
        value: Value = "divergence",
        reg: float | None = None,
        lam: float | None = None,
        alpha: float | None = None,
        unbalanced: float | None = None,
        extra_mass: float | None = None,
        tol: float | None = None,
        iterations: int | None = None,
        dtype: Dtype = "float32",
        overwrite: bool = False,
        max_iter: int | None = None,
    ) -> "Index":
        """Check and copy the rows, fix the cost, its bins and reg, and prepare each row for searches.

        Parameters
        ----------
        x, cost, ids
            The rows, histograms or `Clouds`, with their cost and their labels, as for `pairwise`.
        negatives, unknown_bins
            As for `pairwise`. They also apply to the rows that are given later, unless that call says otherwise.
        out
            A path or an s3:// URL at which to `save` the index. Without it, the index is only in memory.
        value
            As for `pairwise`, but `"divergence"` unless given, since it puts each row nearest to itself.
        reg, lam, alpha, unbalanced, extra_mass, tol, iterations, dtype, max_iter
            What is computed, as for `pairwise`.
        overwrite
            Replace any dsink store at `out`. Without it, only one that holds this very index is accepted.

        Returns
        -------
        Index
            The index of the rows of x.

        Raises
        ------
        InputError
            An input or an argument cannot be used, or `out` holds something else.
        StoreError
            The store cannot be written. It is a `BusyError` if another process is writing it.

        Examples
        --------
        >>> import dsink
        >>> len(dsink.Index.build([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3)))
        2
        """
        settings = Settings.among(locals())
        files = None if out is None else files_at(out)
        index = cls(contents_of(x, ids, cost, settings, max_iter, negatives, unknown_bins))
        if files:
            index.save(files.url, overwrite=overwrite)
        _ = index._search  # The first query is then as quick as the rest.
        return index

    @classmethod
    def open(cls, store: Place) -> "Index":
        """Load an index that this or any earlier dsink saved. All of it is checked against its hashes.

        Parameters
        ----------
        store
            The store's path or URL.

        Returns
        -------
        Index
            The index as it is now. It sees rows that another process adds only when it is opened again, or adds too.

        Raises
        ------
        InputError
            There is no index at `store`, or it needs a later dsink.
        DamagedStoreError
            The store's rows or its cost are missing or altered.

        Examples
        --------
        >>> import dsink
        >>> _ = dsink.Index.build([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3), reg=0.5, out="opened.zarr")
        >>> dsink.Index.open("opened.zarr").reg
        0.5
        """
        opened = Store.open(files_at(store), TILES)
        contents, prepared = read_index(opened)
        index = cls(contents, prepared)
        index._saved = _Saved(opened, is_sound=prepared is not None)
        return index

    def __len__(self) -> int:
        return len(self._contents.rows)

    def __repr__(self) -> str:
        place = "in memory" if self.path is None else f"at {self.path}"
        return f"<dsink.Index: {len(self):,} rows by {self.value}, {place}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_contents", "_saved", "_prepared") if name in vars(self)}

    @property
    def path(self) -> str | None:
        """The store's absolute path or its URL, or None if the index is only in memory."""
        return self._saved.store.files.url if self._saved else None

    @property
    def value(self) -> str:
        """What is computed for each pair, such as `divergence`."""
        return self._contents.spec.settings.value

    @property
    def reg(self) -> float | None:
        """The regularisation in the cost's units, even if it was given as `lam`. None if there is no single one."""
        return self._contents.spec.settings.reg

    @cached_property
    def ids(self) -> np.ndarray:
        """The rows' labels, or their positions if none were given."""
        return _labels(self._contents.rows)

    def query(
        self,
        rows: Any,
        k: int | None = None,
        radius: float | None = None,
        candidates: Any = None,
        *,
        negatives: Negatives | None = None,
        unknown_bins: UnknownBins | None = None,
    ) -> Neighbors:
        """Find the rows of the index that are nearest to each new row. The answer is the one that `distances` gives.

        Parameters
        ----------
        rows
            New rows, in any form that `pairwise` takes. Or one histogram: an array, a Series, or a dict from the
            bins' names to their masses. Bins with names are matched by name.
        k
            How many neighbours each row gets. With a radius, it is the most.
        radius
            The largest value at which a row counts as a neighbour.
        candidates
            Rank only these rows of the index, as in `dsink.neighbors`: positions with a row for each new row and -1 for
            none, or a sparse graph. One new row may have a flat list. Without k and `radius`, all of them are listed.
        negatives, unknown_bins
            As for `pairwise`. Without them, those with which the index was built.

        Returns
        -------
        Neighbors
            For each new row, its neighbours' positions in the index and their distances, nearest first.

        Raises
        ------
        InputError
            The rows do not fit the index, neither k nor radius is given, or the index has fewer than k rows.

        Examples
        --------
        >>> import dsink
        >>> index = dsink.Index.build([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]], cost=dsink.Grid(4))
        >>> index.query([[0, 1, 0, 0], [0, 0, 0, 1]], radius=1.5).indices.tolist()
        [[1, 0], [2, -1]]
        """
        queries = self._read(rows, "rows", None, negatives, unknown_bins)
        is_flat = isinstance(candidates, list | tuple | np.ndarray) and len(candidates) and np.isscalar(candidates[0])
        candidates = [candidates] if is_flat and len(queries) == 1 else candidates
        search = search_kind({"k": k, "radius": radius, "candidates": candidates}, queries, self._contents.rows)
        with sharing_cores(NUMBA_NUM_THREADS):
            nearest = self._search.nearest(queries.block, search.wanted, search.candidates)
        _warn_of_flags(nearest.failures.flags)
        samples = Ids(_labels(queries), self.ids)
        return HeldNeighbors.of(nearest, self._contents.spec.settings, samples, path=self.path or "")

    def distances(
        self, rows: Any, *, negatives: Negatives | None = None, unknown_bins: UnknownBins | None = None
    ) -> np.ndarray:
        """The value from each new row to each row of the index. For many rows, `pairwise` can use GPUs and clusters.

        Parameters
        ----------
        rows, negatives, unknown_bins
            As for `query`.

        Returns
        -------
        numpy.ndarray
            A row for each new row, and a column for each row of the index. A flagged pair is NaN.

        Raises
        ------
        InputError
            The rows do not fit the index, or the matrix would not fit in memory.

        Warns
        -----
        DsinkWarning
            Some pairs are flagged.

        Examples
        --------
        >>> import dsink
        >>> dsink.Index.build([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3)).distances([0, 0, 1]).round(2)
        array([[2., 0.]], dtype=float32)
        """
        queries = self._read(rows, "rows", None, negatives, unknown_bins)
        spec = self._contents.spec
        needed = len(queries) * len(self) * (np.dtype(spec.settings.dtype).itemsize + 1)
        require_memory(needed, f"a {len(queries):,} x {len(self):,} matrix", "give fewer rows, or use pairwise")
        sizes = row_sizes(self._contents.rows)
        with sharing_cores(NUMBA_NUM_THREADS):
            found = solve_matrix(self._evaluator, HeldInputs(queries.block, self._rows), tile_for(spec, sizes, sizes))
        _warn_of_flags(found.flags[found.flags > 0])
        return found.values

    def add(
        self,
        rows: Any,
        ids: Sequence[Any] | None = None,
        *,
        negatives: Negatives | None = None,
        unknown_bins: UnknownBins | None = None,
    ) -> None:
        """Put new rows after the others, and in the store too if there is one. The cost and reg stay as they are.

        After a kill at any moment, the store has either all of the new rows or none. With ids, the call can then be
        repeated: a row whose id and content are there is skipped. Rows without ids are always new, unless they begin
        with all the rows of the index. Samples of points are subsampled and transformed as the index's were.

        Parameters
        ----------
        rows, negatives, unknown_bins
            As for `query`.
        ids
            A label for each new row. Without it, the rows' own names.

        Raises
        ------
        InputError
            The rows do not fit the index, they need ids, or one has the id of another row.
        StoreError
            The store cannot be written. It is a `BusyError` if another process is writing it.

        Examples
        --------
        >>> import dsink
        >>> index = dsink.Index.build([[1, 0, 0]], cost=dsink.Grid(3), ids=["a"], out="growing.zarr")
        >>> index.add([[0, 1, 0], [0, 0, 1]], ids=["b", "c"])
        >>> dsink.Index.open("growing.zarr").ids.tolist()
        ['a', 'b', 'c']
        """
        new = self._read(rows, "rows", ids, negatives, unknown_bins)
        if self._saved is None:
            self._append(new)
            return
        files = self._saved.store.files
        Store.open(files, TILES)  # This refuses a store that has gone, before the lease is written in its place.
        with lease(files):
            self._catch_up()
            self._append(new)

    def save(self, out: Place, *, overwrite: bool = False) -> None:
        """Write the index to a store, which every later dsink opens. From then on, `add` writes to that store too.

        Parameters
        ----------
        out
            The store's path, or an s3:// URL.
        overwrite
            Replace any dsink store at `out`. Without it, only one that holds this very index is accepted.

        Raises
        ------
        InputError
            `out` holds something else, or has too little room.
        StoreError
            The store cannot be written. It is a `BusyError` if another process is writing it.

        Examples
        --------
        >>> import dsink
        >>> dsink.Index.build([[1, 0, 0], [0, 0, 1]], cost=dsink.Grid(3)).save("saved.zarr")
        >>> len(dsink.Index.open("saved.zarr"))
        2
        """
        self._saved = _Saved(write_index(files_at(out), TILES, self._contents, lambda: self._prepared, overwrite))

    def _snapshot(self) -> "Index":
        """The index as it is now, in memory only, which no later `add` to this one affects."""
        return Index(self._contents, self._prepared)

    # These are made when they are first needed, so that fitting an estimator solves nothing.

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self._contents.spec, max_iter=self._contents.max_iter)

    @cached_property
    def _rows(self) -> Rows:
        """The rows as `distances` takes them, which needs no planes."""
        known = replace(self._contents.rows.block, prepared=vars(self).get("_prepared", {}))
        with sharing_cores(NUMBA_NUM_THREADS):
            return self._evaluator.prepare(without_planes(known))

    @cached_property
    def _prepared(self) -> Prepared:
        return self._prepare(self._rows).prepared

    @cached_property
    def _search(self) -> HeldSearch:
        search = HeldSearch(self._evaluator)
        search.add(replace(self._rows, prepared={**self._prepared, **self._rows.prepared}))
        return search

    def _prepare(self, rows: Rows) -> Rows:
        with sharing_cores(NUMBA_NUM_THREADS):
            return HeldSearch(self._evaluator).prepare(rows)

    def _read(
        self, given: Any, name: str, ids: Any, negatives: Negatives | None, unknown_bins: UnknownBins | None
    ) -> LoadedRows:
        """What the user gave, checked and on the index's bins."""
        contents = self._contents
        if not contents.spec.is_between_clouds and is_one_histogram(given, contents.labeled_cost.shape):
            given = one_histogram(given, name)
        leniency = negatives or contents.negatives, unknown_bins or contents.unknown_bins
        rows = collection(given, name, ids, *leniency, contents.labeled_cost.names)
        loaded = LoadedRows.of(contents.labeled_cost.place(rows))
        require_solvable(contents.spec, loaded, contents.rows)
        return loaded

    def _catch_up(self) -> None:
        """Load any rows that another process has added. Needs the lease."""
        assert self._saved is not None
        known, is_sound = self._saved
        store = Store.open(known.files, TILES)
        if store.manifest.job_id != known.manifest.job_id:
            raise StoreError(f"{known.files.url} was overwritten after this index was opened; open it again")
        if store.manifest.shape != known.manifest.shape:
            contents, prepared = read_index(store)
            self._become(contents, prepared)
            is_sound = prepared is not None
        self._saved = _Saved(store, is_sound)

    def _append(self, given: LoadedRows) -> None:
        """Nothing in memory changes unless the store has taken the rows. Needs the lease of any store."""
        old = self._contents.rows
        lacking = new_rows(given, len(old), old.ids, old.blocks, OWNER)
        if lacking is None:
            warn("these rows are already in the index, and are not added again")
            return
        new = LoadedRows.of(lacking)
        added = self._prepare(new.block)
        names = sorted(added.prepared.keys() & self._prepared.keys())
        prepared = {name: np.concatenate([self._prepared[name], added.prepared[name]]) for name in names}
        if self._saved:
            self._saved = _Saved(append_to_index(self._saved.store, new, prepared, self._saved.is_sound))
        search = vars(self).get("_search") if len(names) == len(added.prepared) else None
        self._become(self._contents._replace(rows=old.followed_by(new)), prepared)
        if search:  # The bounds of the old rows are kept, since they take long to make.
            search.add(added)
            self._search = search

    def _become(self, contents: IndexContents, prepared: Prepared | None) -> None:
        self._contents = contents
        for name in ("ids", "_rows", "_prepared", "_search"):
            vars(self).pop(name, None)
        if prepared is not None:
            self._prepared = prepared


def contents_of(
    x: Any,
    ids: Sequence[Any] | None,
    cost: Any,
    settings: Settings,
    max_iter: int | None,
    negatives: Negatives,
    unknown_bins: UnknownBins,
    owner: str = OWNER,
) -> IndexContents:
    """Check and copy an index's rows, and fix their cost. Later messages call the rows `owner`."""
    max_iter = checked_max_iter(max_iter)
    rows, _, cost = read_inputs(x, None, cost, ids, None, negatives, unknown_bins)
    problem = Problem.of(rows, None, cost, settings, loads=True)
    loaded = replace(LoadedRows.of(problem.x), name=owner)
    labeled_cost = problem.labeled_cost.for_later_rows(owner, problem.spec.median)
    return IndexContents(loaded, labeled_cost, problem.spec, max_iter, negatives, unknown_bins)


def _labels(rows: LoadedRows) -> np.ndarray:
    return np.arange(len(rows)) if rows.ids is None else np.array(rows.ids, object)


def _warn_of_flags(flags: np.ndarray) -> None:
    """An empty row was reported when it was read."""
    counts = np.bincount(flags, minlength=len(Flag))
    if described := describe_flags({flag: counts[flag] for flag in Flag if flag != Flag.EMPTY_ROW}):
        warn(f"some pairs are flagged, with no value: {described}")
