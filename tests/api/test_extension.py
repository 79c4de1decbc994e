import shutil

import numpy as np
import pandas as pd
import pytest
import xarray

import dsink
from dsink.cli import main
from dsink.solvers.evaluator import Evaluator
from tests.benchmarks.kills import attempt
from tests.problems import assert_promise
from tests.processes import assert_totals_match_records, chunks, records

pytestmark = pytest.mark.usefixtures("active_client")
LINE = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))
ROWS = np.random.default_rng(0).random((13, 6))


@pytest.mark.parametrize(
    ("job", "new_pairs"),
    [
        ({"cost": LINE}, 13 * 14 // 2 - 6 * 7 // 2),
        ({"cost": LINE + np.triu(LINE), "value": "divergence"}, 13**2 - 6**2),
        ({"cost": LINE, "y": ROWS[:5]}, 7 * 5),
    ],
    ids=["mirrored", "asymmetric", "against another"],
)
def test_only_the_new_pairs_are_solved(store, job, new_pairs, monkeypatch):
    first = dsink.pairwise(ROWS[:6], **job, tile=4, out=store)
    old, counts, solve = first.to_numpy(), [], Evaluator.start
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "start", lambda *given: counts.append(given[3].size) or solve(*given))
        dsink.extend(store, ROWS[6:7])
        matrix = dsink.extend(store, ROWS[7:]).to_numpy()
    assert sum(counts) == new_pairs
    for view in (matrix[: len(old), : old.shape[1]], first.to_numpy()):
        np.testing.assert_array_equal(view, old)
    np.testing.assert_array_equal(xarray.open_zarr(store, consolidated=False).distances, matrix)
    assert_promise(matrix, dsink.pairwise(ROWS, **job).to_numpy(), LINE)
    finished = records(store)
    dsink.pairwise(ROWS, **job, out=store)  # it is now the job of all the rows
    assert records(store) == finished and dsink.verify(store, sample=10).ok


def test_names_and_ids_carry_over_and_the_cost_is_frozen(store, tmp_path):
    table = pd.DataFrame(ROWS, [f"cell{row}" for row in range(13)], [*"abcdef"])
    table[9:][[*"fedcba"]].to_csv(tmp_path / "new.csv")
    first = dsink.pairwise(table[:9], cost=dsink.Features(), tile=4, out=store)
    assert main(["extend", str(store), str(tmp_path / "new.csv")]) == 0
    result = dsink.open(store)
    assert result.reg == first.reg and [*result.row_ids] == [*result.column_ids] == [*table.index]
    expected = dsink.pairwise(table[9:], table[:9], cost=dsink.Features(source="y"))
    np.testing.assert_allclose(result[9:, :9], expected, rtol=1e-3)
    assert main(["extend", str(store), str(tmp_path / "new.csv")]) == 0 and dsink.open(store).shape == (13, 13)


@pytest.mark.parametrize(
    ("new", "message"),
    [(ROWS[:2, :5], "share their bins"), (-ROWS[:2], "row 0 of new"), (ROWS[6:8], "give them ids")],
)
def test_bad_rows_leave_the_store_as_it_was(store, new, message):
    dsink.pairwise(ROWS[:3], cost=LINE, ids=[*"abc"], out=store)
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    with pytest.raises(dsink.InputError, match=message):
        dsink.extend(store, new)
    assert before == {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


def test_flags_survive_an_extension_and_are_retried_after_it(store):
    with pytest.warns(dsink.DsinkWarning):
        failed = dsink.pairwise(ROWS[:3], cost=LINE, max_iter=1, tile=4, out=store).failed_pairs()
    with pytest.warns(dsink.DsinkWarning):
        np.testing.assert_array_equal(dsink.extend(store, ROWS[3:6], max_iter=500).failed_pairs(), failed)
    assert np.isfinite(dsink.resume(store)).all()


@pytest.fixture(scope="module")
def before_and_after(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    old = dsink.pairwise(ROWS[:6], cost=LINE, ids=[*"abcdef"], tile=4, out=folder / "old", cluster=client)
    dsink.extend(shutil.copytree(old.path, folder / "new"), ROWS[6:9], ids=[*"ghi"], cluster=client)
    return old, chunks(folder / "new")


@pytest.mark.parametrize("sync", range(4, 124, 8))
def test_a_kill_leaves_the_old_values_and_a_store_that_resumes(before_and_after, store, sync):
    (old, expected), job = before_and_after, {"new": ROWS[6:9], "ids": [*"ghi"]}
    shutil.copytree(old.path, store)
    assert attempt(job | {"workers": 1}, store, False, sync)
    np.testing.assert_array_equal(dsink.open(store)[:6, :6], old)
    assert dsink.verify(store, sample=0).ok
    if len(dsink.resume(store)) == 6:
        assert xarray.open_zarr(store, consolidated=False).distances.shape == (6, 6)
        dsink.extend(store, **job)
    assert chunks(store) == expected
    assert_totals_match_records(store)
    assert xarray.open_zarr(store, consolidated=False).column.values.tolist() == [*"abcdefghi"]
