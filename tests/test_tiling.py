import numpy as np
import pytest

from dsink.problem.sizing import default_tile
from dsink.tiling import Tile, Tiling


@pytest.mark.parametrize("seed", range(20))
def test_the_tiles_cover_each_pair_once(seed):
    rows, columns, size = np.random.default_rng(seed).integers(1, 30, 3).tolist()
    mirrored = seed % 2 == 0
    tiling = Tiling((rows, rows if mirrored else columns), size, mirrored)
    covered, tiles = np.zeros(tiling.shape), [Tile(*place) for place in np.argwhere(tiling.tiles_to_solve())]
    for tile in tiles:
        covered[tiling.extent(tile)] += tiling.pairs(tile)
        assert tiling.pairs_in(tile) == tiling.pairs(tile).sum()
    np.testing.assert_array_equal(covered, np.triu(np.ones(tiling.shape)) if mirrored else 1)
    assert tiling.pair_count == tiling.count_pairs(tiling.tiles_to_solve()) == covered.sum()
    assert tiling.tile_count == len(tiles)


@pytest.mark.parametrize(
    ("rows", "work", "has_slabs", "size"),
    [
        (3, 1e4, True, 16),
        (206, 4e5, True, 69),  # three equal tiles across
        (160, 1e6, False, 32),
        (1200, 2e4, True, 240),
        (10_000, 2e4, True, 512),  # some seconds of work
        (100_000, 1e3, True, 1024),
        (10_000, 1e12, True, 32),  # not too many files
        (1_000_000, 2e4, True, 2864),
    ],
)
def test_the_default_tile(rows, work, has_slabs, size):
    assert default_tile((rows, rows), work, has_slabs) == size
