"""Large blocks of a cost, and its median, from pieces."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dsink import Points
from dsink.solvers.geometry import Geometry


@pytest.mark.parametrize(("dimensions", "metric"), [(3, "cityblock"), (20, "euclidean")])
def test_pieces_make_the_block_and_the_median(dimensions, metric):
    coordinates = np.random.default_rng(0).standard_normal((1100, dimensions))
    cost, true, found = Points(coordinates, metric), cdist(coordinates, coordinates, metric), np.full((700, 1100), -1.0)
    for place, piece in cost.pieces(np.arange(400, 1100), np.arange(1100)):
        found[place] = piece
    np.testing.assert_allclose(found, true[400:], rtol=1e-12)
    assert cost.median() == pytest.approx(np.median(true), rel=1e-12)


def points_like(shape):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((1100, 40))
    points[1::100] = points[::100] * (1 + 1e-7)
    return {
        "spread": points,
        "far from the origin": points + 1e6,
        "in tight clusters": points[np.arange(1100) % 3] + 1e-4 * points,
        "huge": points * 1e25,
        "tiny": points * 1e-25,
    }[shape]


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("shape", ["spread", "far from the origin", "in tight clusters", "huge", "tiny"])
@pytest.mark.parametrize("step", [2, 7], ids=["from the kept triangle", "computed alone"])
def test_a_block_in_float32_is_off_by_only_a_few_roundings(metric, shape, step):
    cost = Points(points_like(shape), metric)
    geometry = Geometry(cost, cost.median())
    geometry.keeps_whole = False
    rows = np.arange(0, 1100, step)
    columns = np.pad(np.arange(1, 1100, 2), (0, 5), "edge")
    found = geometry.block_as(rows, columns, np.float32)
    np.testing.assert_allclose(found, geometry.block(rows, columns), rtol=3e-6, atol=0)
    assert bool(geometry._derived) == (step == 2)


def test_a_block_has_the_same_bits_whatever_was_asked_for_before():
    def fresh():
        geometry = Geometry(Points(points_like("spread")), 1.0)
        geometry.keeps_whole = False
        return geometry

    used = fresh()
    used.block_as(np.arange(1100), np.arange(300, 1100), np.float32)
    for bins in np.arange(0, 1100, 2), np.arange(0, 1100, 9):
        assert np.array_equal(used.block_as(bins, bins, np.float32), fresh().block_as(bins, bins, np.float32))


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_a_cosine_does_not_depend_on_the_points_lengths(scale):
    points = points_like("spread")[2:50]
    found = Points(points * scale, "cosine").block(np.arange(48), np.arange(48))
    np.testing.assert_allclose(found, cdist(points, points, "cosine"), atol=1e-14)
