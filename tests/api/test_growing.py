"""A store and an index gain only the rows that are new, prepared as their own were."""

import numpy as np
import pandas as pd
import pytest

import dsink
from dsink import Clouds

pytestmark = [pytest.mark.usefixtures("active_client"), pytest.mark.filterwarnings("ignore:these rows are already")]

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.poisson(5, (6, 4)) + 1, [*"abcdef"], ["robin", "wren", "crow", "owl"])
POINTS = RNG.lognormal(6, 1, (60, 2))


class Growing:
    """A matrix, an index in memory or an index in a store, behind one interface."""

    def __init__(self, kind, store, rows, **options):
        self.store = store
        self.index = None
        if kind == "matrix":
            dsink.pairwise(rows, value="emd", out=store, **options)
        else:
            self.index = dsink.Index.build(rows, value="emd", out=store if kind == "stored" else None, **options)

    def add(self, rows):
        self.index.add(rows) if self.index else dsink.extend(self.store, rows)

    @property
    def ids(self):
        if self.index is None:
            assert dsink.verify(self.store, sample=0).ok
            return dsink.open(self.store).row_ids.tolist()
        return (dsink.Index.open(self.store) if self.index.path else self.index).ids.tolist()

    def from_first(self, first):
        return self.index.distances(first)[0] if self.index else dsink.open(self.store)[0]


@pytest.fixture(params=["matrix", "memory", "stored"])
def growing(request, store):
    return lambda rows, **options: Growing(request.param, store, rows, **options)


def test_the_grown_table_adds_only_its_new_rows(growing):
    grown = growing(ROWS[:3], cost=dsink.Grid(4))
    for rows in ROWS[:5], ROWS[:5], ROWS[::-1]:
        grown.add(rows)
    assert grown.ids == [*"abcdef"]
    expected = dsink.pairwise(ROWS, cost=dsink.Grid(4), value="emd")[0]
    np.testing.assert_allclose(grown.from_first(ROWS[:1]), expected, rtol=1e-6)


def test_an_id_with_other_content_is_refused(growing):
    grown = growing(ROWS[:3], cost=dsink.Grid(4))
    with pytest.raises(dsink.InputError, match='ids "c"'):
        grown.add(ROWS[2:] + 1)
    assert grown.ids == [*"abc"]


def test_a_grown_array_adds_only_its_new_rows_and_later_ids_are_kept(growing):
    grown = growing(ROWS.to_numpy()[:2], cost=dsink.Grid(4))
    grown.add(ROWS.to_numpy()[:4])
    assert grown.ids == [0, 1, 2, 3]
    grown.add(ROWS[4:].set_axis(range(4), axis=1))
    assert grown.ids == [*"0123ef"]


def test_files_that_pandas_numbered_are_numbered_on(store, tmp_path):
    for name, rows in ("old", ROWS[:3]), ("new", ROWS[3:]):
        rows.reset_index(drop=True).to_csv(tmp_path / f"{name}.csv")
    dsink.pairwise(tmp_path / "old.csv", cost=dsink.Grid(4), out=store)
    for _ in range(2):
        assert dsink.extend(store, tmp_path / "new.csv").row_ids.tolist() == [*"012345"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_an_index_keeps_an_observation_that_equals_an_earlier_one(store, is_stored):
    index = dsink.Index.build([[1, 0, 0]], cost=dsink.Grid(3), out=store if is_stored else None)
    for row in [0, 1, 0], [0, 1, 0], [0, 0, 1]:
        index.add(row)
    assert index.query([0, 0, 1], k=1).indices.tolist() == [[3]]


def test_a_matrix_asks_about_such_an_observation(store):
    dsink.pairwise([[1, 0, 0]], cost=dsink.Grid(3), out=store)
    dsink.extend(store, [[0, 1, 0]])
    with pytest.raises(dsink.InputError, match=r"already.*give it an id"):
        dsink.extend(store, [[0, 1, 0]])
    assert dsink.extend(store, [[0, 1, 0]], ids=["again"]).shape == (3, 3)


def test_a_store_that_skipped_rows_and_gained_ids_can_be_restored(store):
    plain = ROWS.set_axis(range(4), axis=1)
    dsink.pairwise(plain.to_numpy()[:2], cost=dsink.Grid(4), out=store)
    dsink.extend(store, plain.to_numpy()[:4])
    expected = dsink.extend(store, plain[4:]).to_pandas()
    (store / "inputs/x/weights/c/0").unlink()
    with pytest.raises(dsink.DamagedStoreError, match="number 1 of 2"):
        dsink.pairwise(plain.to_numpy()[:2], cost=dsink.Grid(4), out=store)
    with pytest.raises(dsink.DamagedStoreError, match="number 2 of 2"):
        dsink.extend(store, plain.to_numpy()[:4])
    pd.testing.assert_frame_equal(dsink.extend(store, plain[4:]).to_pandas(), expected)
    assert dsink.verify(store).ok


def samples(names, **options):
    tables = [
        pd.DataFrame(POINTS * len(name), columns=["u", "v"]).assign(sample=name, mass=POINTS[:, 0] % 3)
        for name in names
    ]
    return Clouds.from_table(pd.concat(tables), by="sample", columns="u,v", **options)


@pytest.mark.parametrize("preparation", [{"asinh": 150}, {"max_points": 20, "seed": 3}, {"asinh": 5, "max_points": 9}])
def test_new_samples_are_prepared_as_the_old_ones_were(growing, preparation):
    grown = growing(samples(["a", "bbb"], **preparation))
    grown.add(samples(["c"]))
    grown.add(samples(["a", "d"], **preparation))
    found = grown.from_first(samples(["a"]))
    assert grown.ids == ["a", "bbb", "c", "d"] and found[1] > 0
    np.testing.assert_allclose(found[[0, 2, 3]], 0, atol=1e-9)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ({"asinh": 150}, {"asinh": 5}, "asinh"),
        ({}, {"asinh": 5}, "asinh"),
        ({"max_points": 20}, {"max_points": 30}, "max_points=20"),
        ({"max_points": 20}, {"max_points": 20, "seed": 1}, "seed=0"),
        ({"weights": "mass"}, {}, "--weights"),
    ],
)
def test_samples_that_were_prepared_otherwise_are_refused(growing, old, new, message):
    grown = growing(samples(["a", "bbb"], **old))
    with pytest.raises(dsink.InputError, match=message):
        grown.add(samples(["c"], **new))
    assert grown.ids == ["a", "bbb"]


def test_clouds_on_two_scales_are_not_joined():
    with pytest.raises(dsink.InputError, match="asinh"):
        Clouds([samples(["a"], asinh=5), samples(["b"])])
