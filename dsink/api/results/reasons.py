"""From a value in a store to its reason: the plan of a pair, and the places behind a divergence."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.core.config import NUMBA_NUM_THREADS
from scipy import sparse

from dsink.devices import require_memory
from dsink.devices.blas import one_blas_thread
from dsink.devices.cores import sharing_cores
from dsink.errors import ConvergenceError, InputError
from dsink.extras import optional
from dsink.labels import as_text, shortened
from dsink.problem.flags import Flag
from dsink.problem.spec import DistanceSpec
from dsink.samples.rows import Rows
from dsink.solvers.evaluator import Evaluator
from dsink.solvers.explanation import explain
from dsink.storage.store import Store

BYTES_PER_PLAN_ENTRY = 32  # A plan is held in full, and then as a sparse array.


class _Named(NamedTuple):
    """One row that the user named."""

    label: Any
    rows: Rows
    places: np.ndarray  # Where its masses lay among the bins, or the points, that the user gave.
    size: int  # The number of those.


class Reasons:
    """Solves a store's pairs again in this process, with the job's own cost and settings."""

    def __init__(self, store: Store) -> None:
        manifest = store.manifest
        self._inputs = store.inputs
        self._cost = store.inputs.labeled_cost()
        spec = DistanceSpec(self._cost.cost, manifest.median, manifest.settings)
        self._evaluator = Evaluator(spec, max_iter=manifest.max_iter, keeps_whole_cost=False)

    def plan(self, row: Any, column: Any) -> sparse.csr_array:
        sides = self._named("x", row, "i"), self._named("y", column, "j")
        if any(len(side) > 1 for side in sides):
            raise InputError("a plan is that of one pair; give one row as i, and one as j")
        (a,), (b,) = sides
        what = f"a plan between {len(a.places):,} and {len(b.places):,} places"
        require_memory(BYTES_PER_PLAN_ENTRY * len(a.places) * len(b.places), what, "use explain, which holds no plan")
        with sharing_cores(NUMBA_NUM_THREADS):
            on_supports, flag = self._evaluator.plan(a.rows, b.rows)
        if flag != Flag.OK:
            raise ConvergenceError(f"the pair has no plan ({flag.reason}): {flag.advice}")
        i, j = np.nonzero(on_supports)
        return sparse.csr_array((on_supports[i, j], (a.places[i], b.places[j])), (a.size, b.size))

    def explain(self, rows: Any, columns: Any) -> Any:
        pandas = optional("pandas", "formats")
        spec = self._evaluator.spec
        if not spec.formulation.is_converged_balanced:
            raise InputError(
                "explain shares out a balanced divergence at the job's reg, so it does not apply with alpha, "
                "unbalanced, iterations or a value that has no reg; run the job with value='divergence'"
            )
        sources = self._named("x", rows, "rows")
        targets = self._named("y", columns, "columns")
        with one_blas_thread(), sharing_cores(NUMBA_NUM_THREADS):
            found = explain(self._evaluator, [each.rows for each in sources], [each.rows for each in targets])

        named = [*sources, *targets]
        sizes = [len(each.places) for each in named]
        places = np.concatenate([each.places for each in named])
        names = self._cost.names
        shifts = np.concatenate([each.shifts for each in found])
        features = (names if spec.is_between_clouds else spec.cost.coordinate_names) or range(shifts.shape[1])
        table = pandas.DataFrame(shifts, columns=[f"shift_{feature}" for feature in features])
        first_columns = {
            "sample": np.repeat([each.label for each in named], sizes),
            "place": places if names is None or spec.is_between_clouds else np.array(names, object)[places],
            "mass": np.concatenate([each.rows.weights.data for each in named]),
            "share": np.concatenate([each.amounts for each in found]),
        }
        sides = np.repeat(["row"] * len(sources) + ["column"] * len(targets), sizes)
        return pandas.concat([pandas.DataFrame(first_columns), table], axis=1).assign(side=sides)

    def _named(self, side: str, which: Any, argument: str) -> list[_Named]:
        ids = self._inputs.ids(side)
        annotations = self._inputs.annotations(side)
        named = []
        for position in _positions(ids, which, argument):
            rows = self._inputs.rows(side, slice(position, position + 1))
            if annotations is None:
                bins = rows.weights.indices
                places = bins if self._cost.kept is None else self._cost.kept[bins]
                size = math.prod(self._cost.shape)
            elif (known := annotations[position].given_points(rows.weights.nnz, rows.totals[0])) is not None:
                places, size = known
            else:
                raise InputError(
                    f"{self._inputs.files.url} does not say which points of its samples were kept; repeat its original "
                    "run, which adds that and keeps the finished tiles"
                )
            named.append(_Named(ids[position], rows, places, size))
        return named


def _positions(ids: np.ndarray, which: Any, argument: str) -> list[int]:
    """The rows that the user named: text is an id, a whole number a position, and truth values a mask."""
    given = np.ravel(np.arange(len(ids))[which] if isinstance(which, slice) else np.asarray(which, object)).tolist()
    if len(given) == len(ids) and all(isinstance(each, bool | np.bool_) for each in given):
        given = np.flatnonzero(given).tolist()
    if not given:
        raise InputError(f"{argument} names no row; give at least one")
    labels = np.array(as_text(ids), object)
    positions = []
    for each in given:
        if isinstance(each, str):
            found = np.flatnonzero(labels == each)
            if len(found) != 1:
                fault = "several rows; give a position" if len(found) else "no row"
                raise InputError(f'{argument} has "{shortened(each)}", which is the id of {fault}')
            positions.append(int(found[0]))
        elif isinstance(each, int | np.integer) and not isinstance(each, bool) and -len(ids) <= each < len(ids):
            positions.append(int(each) % len(ids))
        else:
            raise InputError(
                f"{argument} has {each!r}; give ids, positions below {len(ids):,}, or a mask of that length"
            )
    return positions
