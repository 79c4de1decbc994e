"""A list of pairs gives the matrix's values at those places, and is a job like any other."""

import gzip
import pickle
import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr
from distributed import Client
from scipy.spatial.distance import cdist

import dsink
from dsink.api.new_jobs import list_kind
from dsink.cli import main
from dsink.runtime.estimation import forecast
from dsink.storage.claiming import claim
from dsink.storage.files import files_at
from tests.problems import assert_promise, new_job, true_cloud_matrix, true_matrix
from tests.processes import assert_totals_match_records, chunks, records

pytestmark = pytest.mark.usefixtures("active_client")

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(10, 2))
COST = cdist(POINTS, POINTS)
ROWS = RNG.poisson(0.9, (7, 10)) + np.eye(7, 10, dtype=int)
PAIRS = RNG.integers(7, size=(30, 2))
IDS = ["007", "=1+1", "é", "a,b", "NA", "x y", "z"]


def paired(*collections, **options):
    return dsink.paired(*collections or [ROWS], **{"pairs": PAIRS, "cost": COST, "reg": 0.5} | options)


def job_of(pairs, ids=IDS, y=None, y_ids=None, **options):
    return new_job(ROWS, y, list_kind, dsink.paired, pairs=pairs, cost=COST, ids=ids, y_ids=y_ids, **options)


def positions(*arguments, **options):
    return np.concatenate([*job_of(*arguments, **options).kind.pairs.blocks()]).tolist()


@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
def test_pairs_in_any_order_and_repeated(store, value, monkeypatch):
    monkeypatch.setattr("dsink.kinds.pairs.solve.BLOCK_ENTRIES", 21)
    monkeypatch.setattr("dsink.kinds.pairs.solve.PREPARED_ROWS", 2)
    found = paired(value=value, tile=8, out=store)
    assert_promise(found.values, true_matrix(ROWS, COST, 0.5, value)[*PAIRS.T], COST)
    np.testing.assert_array_equal(np.column_stack([found.rows, found.columns]), PAIRS)
    assert (len(found), found.shape, found.status().tiles_total, dsink.verify(store).ok) == (30, (7, 7), 4, True)
    assert_totals_match_records(store)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dsink.open(store))).values, found.values)

    group = zarr.open_group(store, mode="r")
    assert group.attrs["dsink"]["format"] == 3
    np.testing.assert_array_equal(group["distances"][:], found.values)
    np.testing.assert_array_equal(group["inputs/pairs"][:], PAIRS)
    assert xarray.open_zarr(store, consolidated=False).distances.dims == ("pair",)


def test_row_by_row_under_an_asymmetric_cost():
    cost = COST * np.triu(np.full((10, 10), 2.0)).clip(1)
    found = paired(ROWS[:3], ROWS[3:6], pairs=None, cost=cost)
    assert_promise(found.values, true_matrix(ROWS[:3], cost, 0.5, others=ROWS[3:6]).diagonal(), cost)


def test_a_cost_that_is_computed_in_blocks(monkeypatch):
    monkeypatch.setattr("dsink.solvers.geometry.WHOLE_BINS", 0)
    monkeypatch.setattr("dsink.solvers.evaluator.SOURCES_PER_BATCH", 2)
    found = paired(ROWS, ROWS[::-1], cost=dsink.Points(POINTS), value="divergence")
    assert_promise(found.values, true_matrix(ROWS, COST, 0.5, "divergence", ROWS[::-1])[*PAIRS.T], COST)


@pytest.mark.filterwarnings("ignore:.*flagged")
def test_independence_of_few_pairs_among_many_rows(monkeypatch):
    monkeypatch.setattr("dsink.solvers.exact.independence.MAX_WASTE", 0)
    cost = np.where(COST.max() == COST, np.inf, COST)
    a, b = (ROWS / ROWS.sum(axis=1, keepdims=True))[PAIRS.T]
    true = np.where(((a @ np.isinf(cost)) * b).any(axis=1), np.nan, (a @ COST * b).sum(axis=1))
    assert 0 < np.isnan(true).sum() < 30
    np.testing.assert_allclose(paired(cost=cost, value="independence", reg=None).values, true, rtol=1e-6)


def test_fixed_iterations_give_the_matrix_in_either_direction():
    matrix = dsink.pairwise(ROWS, cost=COST, reg=0.5, iterations=2).to_numpy()
    np.testing.assert_allclose(paired(iterations=2).values, matrix[*PAIRS.T], rtol=1e-5)


def test_clouds(monkeypatch):
    samples = [RNG.normal(at % 3, 1, (size, 2)) for at, size in enumerate([5, 9, 1, 7, 4, 6, 3])]
    masses = [RNG.random(len(sample)) + 0.1 for sample in samples]
    options = {"x": dsink.Clouds(samples, weights=masses), "pairs": PAIRS, "reg": 1, "value": "divergence", "tile": 16}
    true = true_cloud_matrix(samples, masses, 1, "divergence")
    assert_promise(dsink.paired(**options).values, true[*PAIRS.T], np.ones((1, 1)))
    assert dsink.estimate(**options, lams=[]).pairs == 30


def test_the_bits_do_not_depend_on_the_workers(tmp_path):
    for workers in (1, 3):
        paired(value="divergence", tile=4, workers=workers, out=tmp_path / str(workers))
    assert len(chunks(tmp_path / "1")) == 8 and chunks(tmp_path / "1") == chunks(tmp_path / "3")


def test_flagged_pairs_are_listed_and_retried(store):
    with pytest.warns(dsink.DsinkWarning, match="not converged"):
        found = paired(max_iter=1, tile=8, out=store)
    failed = np.isnan(found.values)
    errors = found.marginal_errors()
    assert errors[["row", "column"]].tolist() == sorted(map(tuple, PAIRS[failed].tolist()))
    assert failed.any() and (errors["marginal_error"] > 0).all()
    assert_promise(dsink.resume(store, max_iter=1000).values, true_matrix(ROWS, COST, 0.5)[*PAIRS.T], COST)
    assert_totals_match_records(store, retried_pairs=failed.sum())


def test_damage_is_found_and_repaired(store):
    expected = paired(tile=8, out=store).values
    (store / "distances/c/1").write_bytes((store / "distances/c/0").read_bytes())
    with pytest.raises(dsink.DamagedStoreError):
        _ = dsink.open(store).values
    assert [*dsink.verify(store).damaged] == [(1, 0)]
    with pytest.raises(dsink.IncompleteError, match="pairs 8:16"):
        _ = dsink.open(store).values
    assert np.isnan(dsink.open(store, partial=True).values).nonzero()[0].tolist() == [*range(8, 16)]
    assert dsink.cancel(store).state == "cancelled"
    kept = records(store)
    np.testing.assert_array_equal(dsink.resume(store).values, expected)
    assert kept.items() < records(store).items()

    (store / "inputs/pairs/c/0/0").unlink()
    with pytest.raises(dsink.DamagedStoreError, match="copy of the pairs"):
        dsink.verify(store)
    np.testing.assert_array_equal(paired(tile=8, out=store).rows, PAIRS[:, 0])
    with pytest.raises(dsink.InputError, match="differs in the pairs"):
        paired(pairs=PAIRS[::-1], out=store)
    with pytest.raises(dsink.InputError, match="cannot be extended"):
        dsink.extend(store, ROWS)


def test_a_task_names_only_its_tiles(monkeypatch):
    sizes = []

    def measured(self, *arguments, submit=Client.submit, **options):
        sizes.append(len(pickle.dumps((arguments, options))))
        return submit(self, *arguments, **options)

    monkeypatch.setattr(Client, "submit", measured)
    assert len(paired(pairs=np.tile(PAIRS, (1000, 1)), value="independence", reg=None)) == 30_000
    assert max(sizes) < 2000


def test_a_long_list_is_copied_in_little_memory(store, monkeypatch):
    monkeypatch.setattr("dsink.readers.pairs.BLOCK_PAIRS", 2**14)
    monkeypatch.setattr("dsink.storage.copying.CHUNK_ENTRIES", 2**14)
    pairs = np.broadcast_to([3, 5], (2**19, 2))
    tracemalloc.start()
    job = job_of(pairs)
    with claim(job.store_at(files_at(store)), job.inputs, False):
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < pairs.nbytes / 2 and dsink.status(store).pairs_total == 2**19


@pytest.mark.parametrize(
    "pairs",
    [
        [(0, 1), (0, 2), (1, 2)],
        combinations(range(3), 2),
        np.array([[0.0, 1], [0, 2], [1, 2]]),
        np.array([[0, 1], [0, 2], [1, 2]], np.uint8),
        [*combinations(IDS[:3], 2)],
        pd.DataFrame(combinations(IDS[:3], 2)),
        pd.DataFrame({"distance": 0.5, "column": [1, 2, 2], "row": [0, 0, 1]}),
        np.rec.fromarrays([[0, 0, 1], [1, 2, 2]], names="first,second"),
    ],
)
def test_lists_in_memory(pairs):
    assert positions(pairs) == [[0, 1], [0, 2], [1, 2]]


def test_lists_as_users_save_them(tmp_path):
    by_id = pd.DataFrame(np.array(IDS)[PAIRS])
    by_position = pd.DataFrame(PAIRS, columns=["first", "second"])
    savers = {
        "pandas.csv": by_id.to_csv,
        "no-index.csv": lambda path: by_id.set_axis(["sample_1", "sample_2"], axis=1).to_csv(path, index=False),
        "title.csv": lambda path: path.write_text("Pairs to compare\n\n" + by_position.to_csv(index=False)),
        "sheet.xlsx": lambda path: by_position.to_excel(path, index=False),
        "from-r.txt": lambda path: by_position.to_csv(path, sep=" ", index_label=False),
        "bare.tsv.gz": lambda path: by_id.to_csv(path, sep="\t", index=False, header=False),
        "excel.csv": lambda path: by_position.to_csv(path, sep=";", index=False, encoding="utf-8-sig"),
        "savetxt.txt": lambda path: np.savetxt(path, PAIRS, header="first second"),
        "positions.npy": lambda path: np.save(path, PAIRS),
        "ids.npy": lambda path: np.save(path, np.array(IDS)[PAIRS]),
        "ids.parquet": by_id.rename(columns=str).to_parquet,
        "shuffled.parquet": by_position.set_axis(RNG.permutation(30)).to_parquet,
    }
    for name, save in savers.items():
        save(tmp_path / name)
        assert positions(tmp_path / name) == PAIRS.tolist(), name


def test_numbers_that_may_be_ids(tmp_path):
    assert positions([(101, 107)], range(101, 108)) == [[0, 6]]
    (tmp_path / "pairs.csv").write_text("1,2\n3,1\n")
    for pairs in [(1, 2), (3, 1)], tmp_path / "pairs.csv":
        with pytest.raises(dsink.InputError, match="--pairs-are"):
            positions(pairs, range(1, 8))
        assert positions(pairs, range(1, 8), pairs_are="positions") == [[1, 2], [3, 1]]
        assert positions(pairs, range(1, 8), pairs_are="ids") == [[0, 1], [2, 0]]
    assert positions([(1, 2)] * 3000 + [(7, 1)], range(1, 8))[0] == [0, 1]


def test_a_first_line_that_may_be_a_header(tmp_path):
    pd.DataFrame([(2, 3), (4, 5)]).to_csv(tmp_path / "pairs.csv", index=False)
    with pytest.raises(dsink.InputError, match="--pairs-header"):
        positions(tmp_path / "pairs.csv")
    assert positions(tmp_path / "pairs.csv", pairs_header=1) == [[2, 3], [4, 5]]
    assert positions(tmp_path / "pairs.csv", pairs_header="none") == [[0, 1], [2, 3], [4, 5]]


def test_without_a_list_rows_meet_by_id_unless_they_share_none():
    assert positions(None, y=ROWS, y_ids=IDS[::-1]) == [[at, 6 - at] for at in range(7)]
    for y_ids in None, IDS, [*"abcdefg"]:
        assert positions(None, y=ROWS, y_ids=y_ids) == [[at, at] for at in range(7)]


@pytest.mark.filterwarnings("ignore:some ids name several")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": None}, "needs a list of pairs"),
        ({"pairs": None, "y": ROWS[:3]}, "row by row"),
        ({"pairs": []}, "holds no pair"),
        ({"pairs": [[0, 1, 2], [3, 4, 5]]}, "column_stack"),
        ({"pairs": [(0, 1), (2, 7)]}, 'pair 1 of pairs has "7", which is not a row of x; give a position from 0 to 6'),
        ({"pairs": [(0, -1)]}, '"-1", which is not a row'),
        ({"pairs": [(0.5, 1)]}, '"0.5", which is not a row'),
        ({"pairs": np.ones((3, 2), bool)}, '"True", which is not a row'),
        ({"pairs": [("a", "b")]}, "since x has no ids"),
        ({"pairs": [("z", "q")], "ids": IDS}, '"q", which is not the id of a row'),
        ({"pairs": [("a", "b")], "ids": [*"abbcdef"]}, "the id of several rows"),
        ({"pairs": pd.DataFrame({"a": [0], "b": [1], "label": [1]})}, "must have two columns"),
        ({"pairs": "doc9,doc8\ndoc1,doc2\n", "ids": [f"doc{at}" for at in range(7)]}, '"doc9".*--pairs-header'),
        ({"pairs": "doc9,doc1\ndoc1,doc2\n", "ids": [f"doc{at}" for at in range(7)]}, 'pair 0 of .* "doc9"'),
        ({"pairs": "1\n2,3\n4,5\n"}, "--pairs-header"),
        ({"pairs": None, "y": ROWS, "ids": IDS, "y_ids": [*IDS[:6], "other"]}, 'only one has "z", "other"'),
        ({"pairs": None, "y": ROWS, "ids": [*"aabcdef"], "y_ids": [*"abcdeff"]}, "repeat"),
        ({"pairs": None, "y": ROWS, "y_ids": range(6, -1, -1)}, "by id or by position"),
        ({"pairs": "0,2\n2,3\n4\n1,1\n1,1\n"}, 'pair 2 of .* has ""'),
    ],
)
def test_a_bad_list_is_refused_before_a_store_is_made(store, tmp_path, options, message):
    if isinstance(options["pairs"], str):
        (tmp_path / "pairs.csv").write_text(options["pairs"])
        options = options | {"pairs": tmp_path / "pairs.csv"}
    with pytest.raises(dsink.InputError, match=message):
        paired(out=store, **options)
    assert not store.exists()


def test_exports_can_be_read_as_lists_again(tmp_path):
    found = paired(ids=IDS)
    for name in ("values.npy", "list.csv", "list.tsv.gz", "list.parquet"):
        found.export(tmp_path / name)
    np.testing.assert_array_equal(np.load(tmp_path / "values.npy"), found.values)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "list.parquet"), found.to_pandas())
    np.testing.assert_array_equal(pd.read_csv(tmp_path / "list.csv")["distance"].astype("f4"), found.values)
    assert '"\'=1+1"\t' in gzip.decompress((tmp_path / "list.tsv.gz").read_bytes()).decode()
    for name in ("list.csv", "list.tsv.gz", "list.parquet"):
        assert positions(tmp_path / name) == PAIRS.tolist()


def test_a_job_file_and_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forecast, "JOB_SECONDS", 0.05)
    np.savez("data.npz", rows=ROWS, cost=COST, pairs=PAIRS)
    keys = {"input": "data.npz:rows", "cost": "data.npz:cost", "pairs": "data.npz:pairs", "reg": 0.5, "out": "p.zarr"}
    (tmp_path / "job.toml").write_text("".join(f"{key} = {setting!r}\n" for key, setting in keys.items()))
    assert main(["run", "job.toml"]) == 2
    assert main(["estimate", "job.toml", "--lams", "none"]) == 0
    assert capsys.readouterr().out.startswith("pairs   30 in 1 tiles")
    assert main(["paired", "job.toml", "--detach"]) == main(["status", "job.toml", "--watch"]) == 0
    assert main(["paired", "job.toml"]) == main(["verify", "job.toml"]) == main(["export", "p.zarr", "p.npy"]) == 0
    assert "7 x 7, 30 pairs, none flagged" in capsys.readouterr().out
    assert_promise(np.load("p.npy"), true_matrix(ROWS, COST, 0.5)[*PAIRS.T], COST)
    assert main(["plot", "p.zarr", "p.png"]) == main(["export", "p.zarr", "p.h5ad"]) == 2
