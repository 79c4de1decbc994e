"""Tiles that lie side by side are solved together, since a tile is sized for a CPU's core and a GPU needs far more."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dsink.outcomes import SolverStats
from dsink.tiling import Tile, Tiling


class Strip(NamedTuple):
    """Neighbouring tiles of one row of the grid."""

    tiles: list[Tile]
    is_fresh: bool  # Whether nothing is known of them yet. Any other strip has only one tile.

    def extent(self, tiling: Tiling) -> tuple[slice, slice]:
        rows, first = tiling.extent(self.tiles[0])
        return rows, slice(first.start, tiling.extent(self.tiles[-1])[1].stop)


def strips_of(tiles: Iterable[tuple[Tile, bool]], tiles_per_block: int) -> Iterator[Strip]:
    """Join each fresh tile to the one before it, if that is its fresh neighbour within the same block of rows."""
    strip = None
    for tile, is_fresh in tiles:
        follows = strip and strip.is_fresh and strip.tiles[-1] == (tile.row, tile.column - 1)
        if strip and follows and is_fresh and tile.column % tiles_per_block:
            strip.tiles.append(tile)
            continue
        if strip:
            yield strip
        strip = Strip([tile], is_fresh)
    if strip:
        yield strip


def shares_of(work: Mapping[str, SolverStats], sizes: list[int]) -> list[dict[str, SolverStats]]:
    """Divide a strip's work among its tiles, which have these numbers of pairs. Each count keeps its total."""
    shares: list[dict[str, SolverStats]] = [{} for _ in sizes]
    room = list(sizes)
    for name, left in sorted(work.items(), key=lambda item: -item[1].pairs):
        for index, share in enumerate(shares):
            pairs = min(room[index], left.pairs)
            if left.pairs and not pairs:
                continue
            is_last = pairs == left.pairs
            fraction = 1 if is_last else pairs / left.pairs
            taken = SolverStats(
                pairs, int(left.iterations * fraction), int(left.fallbacks * fraction), left.seconds * fraction
            )
            share[name] = taken
            room[index] -= pairs
            if is_last:
                break
            left = SolverStats(
                left.pairs - pairs,
                left.iterations - taken.iterations,
                left.fallbacks - taken.fallbacks,
                left.seconds - taken.seconds,
            )
    return shares
