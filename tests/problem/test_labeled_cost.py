import numpy as np
import pandas as pd
import pytest
import xarray
from scipy.spatial.distance import cdist

import dsink
from dsink.api.inputs import collection
from dsink.kinds import open_store
from dsink.storage.files import files_at
from tests.problems import new_job

NAMES = ["a", "b", "c", "d", "é"]
DRAW = np.random.default_rng(0)
TRAIN, TEST = (pd.DataFrame(DRAW.integers(1, 9, (count, 5)), columns=NAMES) for count in (6, 3))
POINTS = pd.DataFrame(DRAW.random((7, 2)), [*NAMES, "spare", "other"])
COST = pd.DataFrame(cdist(POINTS, POINTS) + np.triu(np.ones((7, 7)), 1), POINTS.index, POINTS.index)


def independence(x, y, cost):
    """a' M b as the job would have it, which shows where every mass was placed."""
    problem = new_job(x, y, cost=cost).problem
    first, second = (next(rows.blocks()).weights.toarray() for rows in (problem.x, problem.y or problem.x))
    every = np.arange(problem.spec.cost.bins)
    return first @ problem.spec.cost.block(every, every) @ second.T


def expected(x, y, matrix):
    return x.div(x.sum(axis=1), axis=0).to_numpy() @ matrix @ y.div(y.sum(axis=1), axis=0).to_numpy().T


@pytest.mark.parametrize("seed", range(8))
def test_the_order_of_named_bins_never_matters(seed):
    def shuffled(frame, axis, salt):
        return frame.sample(frac=1, axis=axis, random_state=10 * seed + salt)

    x, y = shuffled(TEST, 1, 0), shuffled(TRAIN, 1, 1).rename(columns={"é": "e\N{COMBINING ACUTE ACCENT}"})
    matrix, between = COST.loc[NAMES, NAMES].to_numpy(), cdist(POINTS[:5], POINTS[:5])
    np.testing.assert_allclose(independence(x, y, shuffled(shuffled(COST, 0, 2), 1, 3)), expected(TEST, TRAIN, matrix))
    np.testing.assert_allclose(independence(x, y, dsink.Points(shuffled(POINTS, 0, 4))), expected(TEST, TRAIN, between))
    np.testing.assert_allclose(independence(TEST, y, matrix), expected(TEST, TRAIN, matrix))


def test_pandas_default_names_are_positions():
    matrix = COST.loc[NAMES, NAMES].to_numpy()
    for x, cost in ((TRAIN, pd.DataFrame(matrix)), (pd.DataFrame(TRAIN.to_numpy()), matrix)):
        np.testing.assert_allclose(independence(x, None, cost), expected(TRAIN, TRAIN, matrix))


def test_a_missing_bin_is_empty_and_an_empty_unknown_one_is_dropped():
    found = independence(TRAIN, TEST.drop(columns="b").assign(new=0), 1 - np.eye(5))
    np.testing.assert_allclose(found, expected(TRAIN, TEST.assign(b=0), 1 - np.eye(5)))


@pytest.mark.parametrize(
    "x, y, cost, message",
    [
        (TRAIN.assign(new=1), None, COST, r'\("new"\); the cost has no bin of that name'),
        (TRAIN, TEST.assign(new=1), np.ones((5, 5)), r'of y has 1 in bin 5 \("new"\); x has no bin'),
        (TRAIN.rename(columns={"a": "A"}), None, COST, '"A" differs from "a" only in case'),
        (TRAIN.T.add_prefix("cell"), None, COST, "--transpose"),
        (TRAIN.rename(columns={"a": "b"}), None, COST, 'more than one bin named "b"'),
        (TRAIN, None, COST.rename(columns={"a": "z"}), 'row "a" but no such column'),
        (TRAIN[NAMES[::-1]], TEST.to_numpy(), COST.loc[NAMES, NAMES], "those of y have none"),
        (TRAIN, None, dsink.Features(source="y"), "there is none"),
    ],
)
def test_bins_that_cannot_be_matched_are_named(x, y, cost, message):
    with pytest.raises(dsink.InputError, match=message):
        independence(x, y, cost)


def test_repeated_names_are_fine_while_nothing_is_matched():
    twice = TRAIN.rename(columns={"a": "b"}, index=lambda _: "same")
    with pytest.warns(dsink.DsinkWarning, match='several rows of .: "same"'):
        np.testing.assert_allclose(independence(twice, twice, 1 - np.eye(5)), expected(TRAIN, TRAIN, 1 - np.eye(5)))


@pytest.mark.parametrize("cost", [dsink.Points(POINTS), dsink.Features(source="y")])
def test_test_by_train_agrees_with_train_by_train(client, cost):
    own = dsink.pairwise(TRAIN, cost=dsink.Features() if isinstance(cost, dsink.Features) else cost, cluster=client)
    across = dsink.pairwise(
        pd.concat([TRAIN[:2], TEST], ignore_index=True)[NAMES[::-1]], TRAIN, cost=cost, cluster=client
    )
    assert across.reg == own.reg
    np.testing.assert_allclose(across[:2], own[:2], rtol=2e-3, atol=1e-4)


def test_features_says_which_collection_it_measured(client, store):
    with pytest.raises(dsink.InputError, match="--features-from against"):
        dsink.pairwise(TEST, TRAIN, cost=dsink.Features(), out=store, cluster=client)
    dsink.pairwise(TEST, TRAIN, cost=dsink.Features(source="x"), out=store, cluster=client)
    with pytest.raises(dsink.InputError, match="source=y"):
        dsink.pairwise(TEST, TRAIN, cost=dsink.Features(source="y"), out=store, cluster=client)


def test_a_store_places_new_rows_on_its_bins(client, store):
    dsink.pairwise(TRAIN.assign(b=0), cost=dsink.Features(), out=store, cluster=client)
    labeled_cost = open_store(files_at(store)).inputs.labeled_cost()
    block = next(labeled_cost.place(collection(TEST.assign(b=0)[NAMES[::-1]], "new")).blocks())
    np.testing.assert_allclose(block.weights.toarray() * block.totals[:, None], TEST.drop(columns="b"))
    with pytest.raises(dsink.InputError, match=r'\("b"\); that bin has no cost'):
        next(labeled_cost.place(collection(TEST[NAMES[::-1]], "new")).blocks())


def test_a_single_pair_is_matched_too():
    found = dsink.distance(TRAIN.iloc[0][::-1], TEST.iloc[0], cost=COST, value="independence")
    assert found == pytest.approx(expected(TRAIN, TEST, COST.loc[NAMES, NAMES].to_numpy())[0, 0])


@pytest.mark.parametrize(
    "x, y, cost, owner",
    [
        (TRAIN.to_numpy(), None, dsink.Points(POINTS[:5]), "the cost"),
        (pd.DataFrame(TRAIN.to_numpy()), None, COST.loc[NAMES, NAMES], "the cost"),
        (TRAIN, TEST.to_numpy(), 1 - np.eye(5), "x"),
        (TRAIN.to_numpy(), TEST, 1 - np.eye(5), "y"),
    ],
)
def test_names_that_cannot_be_used_are_refused(x, y, cost, owner):
    with pytest.raises(dsink.InputError, match=f'the bins of {owner} have names \\("a", .* by position'):
        independence(x, y, cost)


@pytest.mark.filterwarnings("error::dsink.DsinkWarning")
def test_names_that_only_count_or_are_not_needed_are_not_reported():
    counted = pd.DataFrame(1 - np.eye(5), range(1, 6), range(1, 6))
    for x, cost in (TRAIN.to_numpy(), counted), (TRAIN, counted.to_numpy()):
        np.testing.assert_allclose(independence(x, None, cost), expected(TRAIN, TRAIN, 1 - np.eye(5)))


def numbered(frame, names):
    return frame.set_axis(names, axis=1)


@pytest.mark.parametrize(
    "x, y, cost",
    [
        (numbered(TRAIN, range(5)), numbered(TEST, range(1, 6)), dsink.Grid(5)),
        (numbered(TRAIN, range(1, 6)), numbered(TEST, range(5)), dsink.Grid(5)),
        (numbered(TRAIN, range(5)), None, dsink.Points(pd.Series(range(5), range(1, 6)))),
        (numbered(TRAIN, range(1, 6)), None, pd.DataFrame(1 - np.eye(5))),
    ],
)
def test_numbers_that_are_shifted_are_refused(x, y, cost):
    with pytest.raises(dsink.InputError, match="by name or by position"):
        independence(x, y, cost)


def test_numbers_among_the_others_are_matched_by_name():
    found = independence(numbered(TRAIN, range(5)), numbered(TEST, range(5)).drop(columns=1), 1 - np.eye(5))
    np.testing.assert_allclose(found, expected(TRAIN, TEST.assign(b=0), 1 - np.eye(5)))


@pytest.mark.parametrize(
    "names",
    [
        [1, 10, 11, 2, 3],
        [3, 1, 2, 5, 4],
        ["t1", "t10", "t2", "t3", "t4"],
        ["0-9", "10-19", "100-109", "20-29", "30-39"],
    ],
)
def test_bins_out_of_order_do_not_go_on_a_grid_unless_they_are_chosen(names):
    with pytest.raises(dsink.InputError, match="--columns"):
        independence(numbered(TRAIN, names), None, dsink.Grid(5))
    found = independence(dsink.read(numbered(TRAIN, names), columns=":"), None, dsink.Grid(5))
    np.testing.assert_allclose(found, expected(TRAIN, TRAIN, abs(np.arange(5)[:, None] - np.arange(5))))


@pytest.mark.parametrize("names", [[4, 2, 1, 0.5, 0.25], [-2, -1, 0, 1, 2], ["t8", "t9", "t10", "t11", "t12"], NAMES])
def test_bins_in_order_go_on_a_grid(names):
    assert independence(numbered(TRAIN, names), None, dsink.Grid(5)).shape == (6, 6)


@pytest.mark.parametrize("coordinates", [{"lat": [0, 1, 2], "lon": [0, 1, 2, 3]}, {"y": [0, 1, 5], "x": [0, 1, 2, 3]}])
def test_a_data_arrays_coordinates_are_ignored_only_under_a_given_cost(coordinates):
    maps = xarray.DataArray(np.ones((2, 3, 4)), {"month": ["May", "June"], **coordinates})
    plain = maps.drop_vars(coordinates)
    assert (independence(maps, None, None) > independence(plain, None, None)).all()
    np.testing.assert_array_equal(independence(maps, None, dsink.Grid((3, 4))), independence(plain, None, None))
