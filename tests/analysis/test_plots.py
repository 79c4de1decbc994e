import numpy as np
import pytest
from matplotlib.colors import to_rgb
from PIL import Image
from scipy.spatial.distance import cdist

import dsink
from dsink.analysis import overview, plots
from dsink.cli import main
from dsink.tiling import Tiling


@pytest.mark.parametrize("seed", range(10))
def test_blocks_are_the_means_of_the_reordered_matrix(seed):
    draw, mirrored = np.random.default_rng(seed), seed % 2 == 0
    shape = (35, 35) if mirrored else (35, 21)
    matrix = np.where(draw.random(shape) < 0.02, np.nan, draw.random(shape))
    matrix = matrix + matrix.T if mirrored else matrix
    tiling = Tiling(shape, int(draw.integers(2, 20)), mirrored)
    done = tiling.tiles_to_solve() & (draw.random(tiling.grid) < 0.8)
    solved = np.kron(done | done.T if mirrored else done, np.ones((tiling.size,) * 2, bool))[: shape[0], : shape[1]]
    orders = draw.permutation(shape[0]), draw.permutation(shape[1])
    view = overview.overview(lambda tile: matrix[tiling.extent(tile)], tiling, done, orders, 7)

    def blocks(values):
        return values[np.ix_(*orders)].reshape(7, 5, 7, -1).mean(axis=(1, 3))

    known = solved & ~np.isnan(matrix)
    np.testing.assert_allclose(np.nan_to_num(view.means) * blocks(known), blocks(np.where(known, matrix, 0)))
    np.testing.assert_allclose(view.unfinished, blocks(~solved), atol=1e-12)
    np.testing.assert_allclose(view.flagged, blocks(solved & ~known))


@pytest.mark.parametrize("limit, against_itself", [(4096, True), (40, True), (40, False)])
def test_clustered_order_keeps_each_cluster_together(monkeypatch, limit, against_itself):
    monkeypatch.setattr(overview, "MAX_CLUSTERED_ROWS", limit)
    draw = np.random.default_rng(0)
    labels = draw.integers(3, size=150)
    points = 30 * np.eye(3)[labels] + draw.normal(size=(150, 3))
    for order in overview.clustered_orders(cdist(points, points), against_itself)[0]:
        assert sorted(order) == [*range(150)]
        assert np.count_nonzero(np.diff(labels[order])) == 2


def test_unfinished_tiles_are_grey(digits, client, store, tmp_path):
    def grey_share(name):
        assert main(["plot", str(store), str(tmp_path / name), "--clustered"]) == 0
        pixels = np.asarray(Image.open(tmp_path / name).convert("RGB")) / 255
        return np.isclose(pixels, to_rgb(plots.UNFINISHED)).all(axis=2).mean()

    dsink.pairwise(digits[:32], ids=[f"$x^{at}^$" for at in range(32)], tile=16, out=store, cluster=client)
    assert grey_share("whole.png") < 0.01
    (store / "work/tiles/0.1").unlink()
    assert 0.2 < grey_share("half.png") < 0.5
    assert main(["plot", str(store), str(tmp_path / "half.png")]) == 2
    assert main(["plot", str(store), str(tmp_path / "picture.doc")]) == 2
