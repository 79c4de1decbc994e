import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from dsink import Features, Grid, InputError, Points
from dsink.costs import Matrix, points, restore_cost
from dsink.costs.median import streamed_median
from dsink.costs.metrics import METRICS
from dsink.samples.histograms import Histograms

SCIPY_METRICS = [name for name in METRICS if name != "haversine"]


def assert_is(cost, matrix):
    everything = np.arange(len(matrix))
    np.testing.assert_allclose(cost.block(everything[::-2], everything), matrix[::-2], rtol=1e-9, atol=1e-13)
    assert cost.median() == pytest.approx(np.median(matrix), rel=1e-9)
    assert cost.ceiling() >= matrix.max() * (1 - 1e-12)
    assert restore_cost(cost.description(), cost.arrays()).digest() == cost.digest()


@pytest.mark.parametrize("metric", [*METRICS][:3])
@pytest.mark.parametrize(("shape", "spacing"), [((2,), 1), ((5, 8), 0.5), ((3, 1, 4), (1, 2, 3))])
def test_a_grid_is_scipys_distance_between_its_cells(shape, spacing, metric):
    cells = np.argwhere(np.ones(shape)) * np.array(spacing)
    assert_is(Grid(shape, metric, spacing), cdist(cells, cells, metric))


@pytest.mark.parametrize("metric", SCIPY_METRICS)
@pytest.mark.parametrize("dimensions", [3, 40])
def test_points_are_scipys_distance_even_when_they_nearly_coincide(dimensions, metric):
    coordinates = np.random.default_rng(0).standard_normal((301, dimensions)) + 50
    coordinates[-1] = coordinates[0] + 1e-7
    assert_is(Points(coordinates, metric), cdist(coordinates, coordinates, metric))


def test_the_median_of_many_points_is_that_of_evenly_spaced_ones(monkeypatch):
    monkeypatch.setattr(points, "EXACT_MEDIAN_POINTS", 50)
    coordinates = np.random.default_rng(0).random((150, 2))
    assert Points(coordinates).median() == pytest.approx(np.median(cdist(coordinates[::3], coordinates[::3])))


@pytest.mark.parametrize("metric", SCIPY_METRICS)
def test_features_is_the_distance_between_raw_columns(metric):
    counts = np.random.default_rng(0).poisson(1.0, (30, 12)) * (np.arange(12) != 4)
    columns = np.delete(counts, 4, axis=1).T
    expected = cdist(columns, columns, metric)
    (cost, kept), (same, _) = (
        Features(metric).measure(Histograms.of(x, "x")) for x in (counts, sparse.csr_array(counts))
    )
    assert_is(cost, expected / expected.max())
    assert 4 not in kept and cost.digest() == same.digest()


def test_the_median_skips_infinities_and_then_zeros():
    assert Matrix([[0, 1, np.inf], [5, 0, np.inf], [7, np.inf, 9]]).median() == 3
    assert Matrix([[0, 0, 2], [0, 0, 0], [6, 0, 0]]).median() == 4


def test_a_misleading_sample_does_not_change_the_median():
    values = np.random.default_rng(0).random(5000)
    assert streamed_median(
        [lambda: [(values[:99], 1)], lambda: [(values[99:], 1)]], np.sort(values)[:2000]
    ) == np.median(values)


def test_rounding_is_not_asymmetry():
    matrix = 1 - np.eye(3)
    assert Matrix(matrix + 1e-15 * np.triu(matrix)).symmetric and not Matrix(matrix + 1e-4 * np.triu(matrix)).symmetric


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Grid((2.5, 2)), "whole numbers"),
        (lambda: Grid((2, 2), spacing=(1, 2, 3)), "spacing"),
        (lambda: Grid((2, 2), "cosine"), "choose from"),
        (lambda: Points([[1, 2], [np.nan, 0]]), "point 1"),
        (lambda: Points([[1, 2], [0, 0]], "cosine"), "point 1 is all zeros"),
        (lambda: Points([[1, 1], [0, 2]], "correlation"), "point 0 is constant"),
        (lambda: Features("correlation").measure(Histograms.of([[1, 2], [3, 2]], "x")), "bin 1 is the same"),
        (lambda: Matrix(sparse.eye_array(3)), "dense array"),
    ],
)
def test_a_cost_with_no_meaning_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_points_copy_a_read_only_view_but_not_what_a_store_gave_them():
    given = np.arange(6.0).reshape(3, 2).copy()
    view = np.broadcast_to(given, given.shape)
    assert not np.shares_memory(Points(view).coordinates, given)
    assert restore_cost({"kind": "points", "metric": "euclidean"}, {"coordinates": given}).coordinates is given


def test_points_find_their_median_once_and_ignore_later_changes_to_the_array(monkeypatch):
    coordinates = np.random.default_rng(0).random((6, 2))
    points = Points(coordinates)
    expected = np.median(cdist(coordinates, coordinates)), cdist(coordinates, coordinates)
    points.median()
    coordinates *= 2
    monkeypatch.setattr("dsink.costs.points.streamed_median", None)
    assert points.median() == pytest.approx(expected[0])
    np.testing.assert_allclose(points.block(np.arange(6), np.arange(6)), expected[1])
