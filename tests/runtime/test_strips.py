"""Which tiles are solved together, and how their work is then recorded."""

import numpy as np
import pytest

from dsink.kinds.matrix.strips import shares_of, strips_of
from dsink.outcomes import SolverStats, total_stats
from dsink.tiling import Tile


def test_only_fresh_neighbours_in_one_panel_are_joined():
    tiles = [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (0, 6), (0, 7), (1, 8), (1, 10)]
    strips = strips_of(((Tile(*tile), tile != (0, 5)) for tile in tiles), 4)
    assert [[tile.column for tile in strip.tiles] for strip in strips] == [[1, 2, 3], [4], [5], [6, 7], [8], [10]]


@pytest.mark.parametrize("seed", range(20))
def test_each_tile_gets_its_own_number_of_pairs_and_the_totals_are_kept(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 50, rng.integers(1, 5)).tolist()
    counts = [*rng.multinomial(sum(sizes), [0.8, 0.19, 0.01]).tolist(), 0]
    work = {str(name): SolverStats(pairs, 7 * pairs + pairs // 3, pairs // 2, 0.5) for name, pairs in enumerate(counts)}
    shares = shares_of(work, sizes)
    assert [sum(stats.pairs for stats in share.values()) for share in shares] == sizes
    for name, total in total_stats(shares).items():
        assert total == SolverStats(work[name].pairs, work[name].iterations, work[name].fallbacks, pytest.approx(0.5))
    assert total_stats(shares).keys() == work.keys()
