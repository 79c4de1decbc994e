import gc
import re
import subprocess
import sys
from pathlib import Path

import dask.array
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse
from scipy.spatial.distance import cdist

import dsink
from tests.problems import assert_promise, true_matrix
from tests.processes import chunks, records

PIXELS = np.indices((8, 8)).reshape(2, -1).T
COST = cdist(PIXELS, PIXELS)
GRID = dsink.Grid((8, 8))


pytestmark = pytest.mark.usefixtures("active_client")


@pytest.fixture(scope="module")
def rows(digits):
    return digits[:7].reshape(7, 64)


@pytest.mark.parametrize("value", ["sinkhorn", "objective", "divergence"])
def test_a_collection_against_itself(digits, rows, value):
    result = dsink.pairwise(digits[:7], value=value, tile=3)
    matrix = result.to_numpy()
    assert result.reg == np.median(COST) / 9 and matrix.dtype == np.float32
    assert_promise(matrix, true_matrix(rows, COST, result.reg, value), COST)
    assert (matrix == matrix.T).all() and (matrix.diagonal() == 0).all() == (value == "divergence")


@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
def test_an_asymmetric_cost_is_not_mirrored(rows, value):
    cost = COST * np.where(np.triu(COST) > 0, 3, 1)
    for others in (None, rows[4:]):
        result = dsink.pairwise(rows[:4], others, cost=cost, reg=0.7, value=value, tile=2)
        assert_promise(result.to_numpy(), true_matrix(rows[:4], cost, 0.7, value, others), cost)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[1] / "cases").glob("*.npz")), ids=lambda path: path.stem
)
def test_a_hard_case_end_to_end(path):
    case = np.load(path)
    assert_promise(
        dsink.pairwise(case["histograms"], cost=case["cost"], reg=float(case["reg"])), case["expected"], case["cost"]
    )


def test_the_papers_mode_takes_the_lower_row_as_the_source(rows):
    matrix = dsink.pairwise(rows, cost=GRID, iterations=2, tile=3).to_numpy()
    forward, backward = (dsink.distance(rows[i], rows[j], cost=GRID, iterations=2) for i, j in ((1, 5), (5, 1)))
    assert matrix[1, 5] == matrix[5, 1] == pytest.approx(forward, rel=1e-6) != backward


def saved(folder, name, save):
    save(folder / name)
    return folder / name


FORMS = {
    "list": lambda rows, _: rows.tolist(),
    "float16, Fortran order": lambda rows, _: np.asfortranarray(rows, np.float16),
    "big-endian, strided": lambda rows, _: np.repeat(rows, 2, axis=1).astype(">i4")[:, ::2],
    "CSC": lambda rows, _: sparse.csc_matrix(rows),
    "COO with repeats": lambda rows, _: sparse.coo_array(
        (np.tile(rows.ravel() / 2, 2), np.tile(np.indices(rows.shape).reshape(2, -1), 2))
    ),
    "DataFrame": lambda rows, _: pd.DataFrame(rows),
    "Dask": lambda rows, _: dask.array.from_array(rows, chunks=(3, 20)),
    "Zarr": lambda rows, folder: zarr.create_array(folder / "x", data=rows),
    "npy file": lambda rows, folder: saved(folder, "x.npy", lambda path: np.save(path, rows)),
    "named in npz": lambda rows, folder: f"{saved(folder, 'x.npz', lambda path: np.savez(path, a=rows, b=[1]))}:a",
    "sparse npz": lambda rows, folder: saved(
        folder, "x.npz", lambda path: sparse.save_npz(path, sparse.csr_array(rows))
    ),
    "Zarr folder": lambda rows, folder: saved(folder, "x.zarr", lambda path: zarr.create_array(path, data=rows)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_an_input_is_the_same_job(rows, store, tmp_path, form):
    dsink.pairwise(rows, cost=GRID, out=store)
    finished = records(store)
    dsink.pairwise(FORMS[form](rows, tmp_path), cost=GRID, out=store)  # would be refused if one bit differed
    assert records(store) == finished


def test_the_tile_size_changes_nothing_beyond_the_promise_and_workers_nothing_at_all(digits):
    one, three = (dsink.pairwise(digits[:40], lam=50, tile=8, workers=count).to_numpy() for count in (1, 3))
    np.testing.assert_array_equal(one, three)
    for tile in (13, 64):
        assert_promise(dsink.pairwise(digits[:40], lam=50, tile=tile).to_numpy(), one, COST)


def test_features_leaves_out_empty_bins_and_refuses_later_mass_in_them(rows):
    used = rows.any(axis=0)
    cost = cdist(rows.T[used], rows.T[used], "cosine").clip(0)
    cost /= cost.max()
    result = dsink.pairwise(rows, rows[:2], cost=dsink.Features(source="x"), reg=0.1)
    assert_promise(result.to_numpy(), true_matrix(rows[:, used], cost, 0.1, others=rows[:2, used]), cost)
    with pytest.raises(dsink.InputError, match="row 0 of y has 1 in bin 0"):
        dsink.pairwise(rows, np.ones((1, 64)), cost=dsink.Features(source="x"))


def with_entry(rows, number):
    changed = rows.astype(float)
    changed[3, 5 if number else slice(None)] = number
    return changed


REFUSALS = [
    (lambda rows: {"x": with_entry(rows, -1)}, "row 3 of x has -1 in bin 5"),
    (lambda rows: {"x": sparse.csr_array(with_entry(rows, np.nan))}, "row 3 of x has nan in bin 5"),
    (lambda rows: {"y": with_entry(rows, np.inf)}, "row 3 of y has inf"),
    (lambda rows: {"x": with_entry(rows, 0), "ids": [*"abcdefg"]}, 'row 3 ("d") of x sums to zero'),
    (lambda rows: {"x": rows[0]}, "one histogram a row"),
    (lambda rows: {"x": rows[:0]}, "x is empty"),
    (lambda rows: {"x": rows * 1j}, "real numbers"),
    (lambda rows: {"x": [[1, 2], [3]]}, "rectangular"),
    (lambda rows: {"x": np.ma.masked_equal(rows, 0)}, "masked"),
    (lambda rows: {"x": "nowhere.npy"}, "nowhere.npy does not exist"),
    (lambda rows: {"x": rows.reshape(7, 4, 16)}, "the grid has shape (8, 8)"),
    (lambda rows: {"x": rows.reshape(7, 4, 4, 4), "cost": None}, "Grid(shape)"),
    (lambda rows: {"y": rows[:, :60]}, "must share their bins"),
    (lambda rows: {"cost": None}, "Features()"),
    (lambda rows: {"cost": COST[:60, :60]}, "the cost is for 60 bins"),
    (lambda rows: {"cost": COST[:60]}, "must be square"),
    (lambda rows: {"cost": -COST}, "cost[0, 63] is -9.89"),
    (lambda rows: {"cost": COST * np.nan}, "cost[0, 0] is nan"),
    (lambda rows: {"cost": COST * 0}, "no entry that is positive"),
    (lambda rows: {"cost": COST * 1e40}, "float32 cannot hold"),
    (lambda rows: {"reg": 0}, "reg must be a positive"),
    (lambda rows: {"lam": np.nan}, "lam must be a positive"),
    (lambda rows: {"reg": 1, "lam": 1}, "give only one"),
    (lambda rows: {"tol": 1e-9, "iterations": 3}, "give only one"),
    (lambda rows: {"iterations": 2.5}, "iterations must be a whole number"),
    (lambda rows: {"value": "wasserstein"}, "value must be one of sinkhorn"),
    (lambda rows: {"dtype": np.float16}, "dtype must be one of"),
    (lambda rows: {"tile": 5000}, "tile must be a whole number from 1 to 4,096"),
    (lambda rows: {"workers": 0}, "workers must be"),
    (lambda rows: {"device": "tpu"}, "device must be one of"),
    (lambda rows: {"ids": ["a"]}, "7 rows but 1 ids"),
    (lambda rows: {"y_ids": ["a"]}, "there is no y"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_bad_input_is_refused_before_anything_is_written(rows, store, change, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        dsink.pairwise(**{"x": rows, "cost": GRID, "out": store} | change(rows))
    assert isinstance(caught.value, dsink.DsinkError) and not store.exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda rows: {"x": rows[::-1]}, "the input"),
        (lambda rows: {"y": rows}, "the second input"),
        (lambda rows: {"cost": COST + 1, "lam": None, "reg": np.median(COST) / 9}, "the cost's numbers"),
        (lambda rows: {"cost": GRID}, "kind=matrix there, kind=grid"),
        (lambda rows: {"lam": 10}, "lam (9.0 there, 10.0 here)"),
        (lambda rows: {"value": "objective"}, "value (sinkhorn there, objective here)"),
        (lambda rows: {"tile": 2}, "tile (4 there, 2 here)"),
        (lambda rows: {"ids": [*"abcdefg"]}, "the ids"),
    ],
)
def test_another_job_on_a_store_is_refused_by_what_differs(rows, store, change, named):
    job = {"x": rows, "cost": COST, "out": store, "tile": 4}
    dsink.pairwise(**job)
    before = chunks(store)
    with pytest.raises(dsink.InputError, match=re.escape(named)):
        dsink.pairwise(**job | change(rows))
    assert chunks(store) == before


def test_overwrite_replaces_a_store_and_nothing_else(rows, store, tmp_path):
    old = dsink.pairwise(rows, cost=GRID, tile=2, out=store)
    (store / "notes.txt").write_text("mine")
    with pytest.raises(dsink.InputError):
        dsink.pairwise(-1.0 * rows, cost=GRID, out=store, overwrite=True)
    assert np.isfinite(old).all()
    assert dsink.pairwise(rows[:2], cost=GRID, out=store, overwrite=True).shape == (2, 2)
    assert len(chunks(store)) == 1 and (store / "notes.txt").read_text() == "mine"
    with pytest.raises(dsink.StoreError, match="overwritten"):
        old.to_numpy()

    zarr.create_group(tmp_path / "theirs.zarr")
    before = [*tmp_path.rglob("*")]
    for place in (tmp_path, tmp_path / "theirs.zarr", store / "notes.txt"):
        with pytest.raises(dsink.InputError, match="not a dsink store"):
            dsink.pairwise(rows, cost=GRID, out=place, overwrite=True)
    assert [*tmp_path.rglob("*")] == before


def test_a_larger_max_iter_retries_only_the_flagged_pairs(store):
    rows = np.vstack([np.eye(64)[:5], np.random.default_rng(0).random((3, 64))])  # one-bin rows need one iteration
    with pytest.warns(dsink.DsinkWarning, match="not converged") as caught:
        result = dsink.pairwise(rows, cost=GRID, lam=30, max_iter=2, tile=3, out=store)
    before, failed, finished = result.to_numpy(), result.failed_pairs(), records(store)
    assert len(caught) == 1 and set(failed["reason"]) == {"not converged"}
    assert np.argwhere(np.triu(np.isnan(before))).tolist() == [[row, column] for row, column, _ in failed]
    assert (result.status().state, result.status().pairs_failed) == ("complete", len(failed))
    with pytest.warns(dsink.DsinkWarning):
        dsink.resume(store)
    assert records(store) == finished

    after = dsink.resume(store, max_iter=1000)
    assert not after.status().pairs_failed and not len(after.failed_pairs())
    assert_promise(after.to_numpy(), true_matrix(rows, COST, after.reg), COST)
    np.testing.assert_array_equal(after.to_numpy()[~np.isnan(before)], before[~np.isnan(before)])
    redone = {name for name, _ in records(store).items() - finished.items()}
    assert redone == {f"{row // 3}.{column // 3}" for row, column, _ in failed} and not list(store.glob("flags/c/*/*"))


def test_a_temporary_store_lives_as_long_as_something_reads_it(rows):
    result = dsink.pairwise(rows, cost=GRID)
    path, matrix, lazy = Path(result.path), result.to_numpy(), result.to_dask()
    del result
    gc.collect()
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), matrix)
    del lazy
    gc.collect()
    assert not path.exists()


def test_distance_gives_one_pair_or_raises(digits, rows):
    true = true_matrix(rows[:1], COST, 0.3, others=rows[1:2]).item()
    assert_promise(dsink.distance(digits[0], digits[1], reg=0.3), true, COST)
    assert_promise(dsink.distance(*(sparse.csr_array(rows)[[i]] for i in (0, 1)), cost=COST, reg=0.3), true, COST)
    with pytest.raises(dsink.ConvergenceError, match="max_iter"):
        dsink.distance(digits[0], digits[1], max_iter=1)


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text("import dsink\nprint(dsink.pairwise([[[1, 0]], [[0, 1]]])[0, 1])")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert float(done.stdout) == pytest.approx(1) and done.returncode == 0
