"""Costs on a sphere and on a circle, and a DataArray's own coordinates."""

from itertools import product

import iris_sample_data
import numpy as np
import ot
import pandas as pd
import pytest
import xarray
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import haversine_distances

import dsink
from dsink.cli import main
from tests.problems import assert_promise, make_evaluator, solve_all, true_matrix

RNG = np.random.default_rng(0)
LATITUDES = np.array([60.0, 20, -10])
LONGITUDES = np.array([0.0, 90, 200, 350])
CELLS = np.array([*product(LATITUDES, LONGITUDES)])
IS_SEA = np.arange(12) % 5 > 0


def kilometres(first, second=None):
    return 6371 * haversine_distances(np.radians(first), None if second is None else np.radians(second))


def sea(**names):
    values = np.where(IS_SEA, RNG.random((4, 12)), np.nan).reshape(4, 3, 4)
    return xarray.DataArray(values, {"month": range(4), "lat": LATITUDES, "lon": LONGITUDES}, name="sst").rename(names)


def true_sea(array, cost=kilometres(CELLS[IS_SEA])):  # noqa: B008
    return true_matrix(array.values.reshape(4, -1)[:, IS_SEA], cost, np.median(cost) / 9), cost


def test_haversine_is_scikit_learns_for_points_and_for_clouds():
    places = np.vstack([RNG.uniform([-90, -180], [90, 360], (20, 2)), [[90, 0], [-90, 7], [0, 180], [0, -180]]])
    every = np.arange(24)
    np.testing.assert_allclose(dsink.Points(places, "haversine").block(every, every), kilometres(places), atol=1e-3)
    clouds = dsink.Clouds([places[:9], places[9:]])
    cost = kilometres(places[:9], places[9:])
    assert dsink.distance(clouds[0], clouds[1], cost="haversine", value="emd") == pytest.approx(ot.emd2([], [], cost))
    found = dsink.pairwise(clouds, cost="haversine", reg=900, workers=1)[0, 1]
    assert found == pytest.approx(ot.sinkhorn2(ot.unif(9), ot.unif(15), cost, 900), rel=1e-3)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([[0, 0, 0], [1, 1, 1]], "needs two coordinates"),
        ([[10, 20], [120, 30]], "point 1.* has a latitude"),
        (pd.DataFrame({"lng": [1.5, 7], "lat": [3.5, 2]}), "latitude first"),
    ],
)
def test_what_is_no_latitude_and_longitude_is_refused(places, message):
    with pytest.raises(dsink.InputError, match=message):
        dsink.Points(places, "haversine")
    with pytest.raises(dsink.InputError, match=message):
        dsink.pairwise(dsink.Clouds([places]), cost="haversine")


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock"])
@pytest.mark.parametrize("periodic", [True, [False, True]])
def test_a_periodic_grid_takes_the_nearest_copy_of_each_bin(metric, periodic, device):
    grid = dsink.Grid((4, 7), metric, (2, 0.5), periodic)
    points = np.indices((4, 7)).reshape(2, -1).T * [2, 0.5]
    copies = product([0] if periodic is not True else [-8, 0, 8], [-3.5, 0, 3.5])
    cost = np.min([cdist(points, points + copy, metric) for copy in copies], axis=0)
    assert (grid.median(), grid.ceiling()) == pytest.approx((np.median(cost), cost.max()))
    rows = RNG.random((3, 28)) ** 6
    for method in [None, "grid"][: 1 + (metric != "euclidean" and device.is_host)]:
        evaluator = make_evaluator(grid, device=device, method=method)
        assert_promise(solve_all(evaluator, rows)[0], true_matrix(rows, cost, evaluator.spec.reg), cost)


def test_a_circle_is_no_line_and_its_store_remembers_that(tmp_path, store):
    rows = RNG.random((2, 12)) ** 8
    np.save(tmp_path / "hours.npy", rows)
    assert (
        main(["run", str(tmp_path / "hours.npy"), "--grid", "12", "--periodic", "--value", "emd", "-o", str(store)])
        == 0
    )
    true = 12 * ot.binary_search_circle(np.arange(12) / 12, np.arange(12) / 12, *(rows / rows.sum(1, keepdims=True)))
    assert dsink.extend(store, rows[1:] * 2, workers=1)[0, 1:] == pytest.approx(true.item(), rel=1e-4)
    for periodic in (1, "yes", [True] * 3):
        with pytest.raises(dsink.InputError, match="periodic must be"):
            dsink.Grid((2, 2), periodic=periodic)


def test_latitude_and_longitude_give_kilometres_and_land_is_no_bin(tmp_path):
    array = sea()
    by_units = array.rename(lat="y", lon="x")
    by_units.y.attrs["units"], by_units.x.attrs["units"] = "degrees_north", "degree_E"
    curved = array.rename(lat="j", lon="i").drop_vars(["j", "i"])
    curved = curved.assign_coords(
        {f"nav_{name}": (("j", "i"), CELLS[:, at].reshape(3, 4)) for at, name in enumerate(["lat", "lon"])}
    )
    dataset = array.to_dataset().assign(bounds=(("month", "side"), np.ones((4, 2))), crs=0)
    dataset.month.attrs["bounds"] = "bounds"
    for engine in ("h5netcdf", "scipy"):
        dataset.to_netcdf(tmp_path / f"{engine}.nc", engine=engine)
    files = tmp_path / "h5netcdf.nc", tmp_path / "scipy.nc"
    for given in (array, by_units, curved, array.transpose("month", "lon", "lat"), dataset, *files):
        assert_promise(dsink.pairwise(given, workers=1).to_numpy(), *true_sea(array))


def test_a_real_netcdf_file_goes_in_by_its_path_as_its_data_array_does():
    path = f"{iris_sample_data.path}/ostia_monthly.nc"
    job = {"pairs": [(0, 6)], "value": "independence", "workers": 1}
    with xarray.open_dataset(path) as dataset:
        expected = dsink.paired(dataset["surface_temperature"], **job).values
    assert 9000 < expected[0] < 11_000  # Two points of the equator are a quarter of it apart on average.
    for source in (path, f"{path}:surface_temperature"):
        np.testing.assert_array_equal(dsink.paired(source, **job).values, expected)


def test_other_numbers_are_positions():
    array = sea(lat="north", lon="east")
    assert_promise(dsink.pairwise(array, workers=1).to_numpy(), *true_sea(array, cdist(*[CELLS[IS_SEA]] * 2)))
    plain = array.drop_vars(["north", "east"])
    cells = np.indices((3, 4)).reshape(2, -1).T[IS_SEA]
    assert_promise(dsink.pairwise(plain, workers=1).to_numpy(), *true_sea(array, cdist(cells, cells)))


def test_later_rows_must_be_on_the_same_cells_and_an_explanation_names_the_axes(store):
    array = sea()
    dsink.pairwise(array[:3], out=store, workers=1)
    with pytest.raises(dsink.InputError, match="are not those of the store"):
        dsink.extend(store, array[3:].sortby("lat").fillna(0))
    result = dsink.extend(store, array[3:], workers=1)
    assert_promise(result.to_numpy(), *true_sea(array))
    found = result.explain(0, 3).query("side == 'row'")
    assert found["place"].tolist() == np.flatnonzero(IS_SEA).tolist() and found["shift_lon"].abs().max() < 180


def test_what_the_coordinates_do_not_settle_is_refused():
    gap = sea()
    gap[1, 1, 2] = np.nan
    mixed = sea(lat="depth", lon="delay")
    mixed.depth.attrs["units"], mixed.delay.attrs["units"] = "m", "s"
    unclear = sea(lon="depth"), sea().transpose("lat", "lon", "month"), mixed
    for given, message in ((gap, "row 1 .* has nan in bin 6"), *((array, "has the coordinates") for array in unclear)):
        with pytest.raises(dsink.InputError, match=message):
            dsink.pairwise(given)
