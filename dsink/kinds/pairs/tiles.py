"""The tiles of a list of pairs. Its values are a matrix of one column, which Zarr sees as an array with one axis."""

from types import MappingProxyType

from dsink.kinds.matrix.tiles import MatrixTiles
from dsink.outcomes import PlacedValues
from dsink.storage.manifest import Manifest
from dsink.tiling import Tile, Tiling

PAIRS = "pairs"  # The name of the list among the inputs, and of its length among the manifest's options.


class PairTiles(MatrixTiles):
    """Reads and writes runs of consecutive pairs of the list."""

    dimensions = ("pair",)
    extra_inputs = MappingProxyType({PAIRS: [PAIRS]})

    @staticmethod
    def tiling_of(manifest: Manifest) -> Tiling:
        return Tiling((manifest.option(PAIRS, int), 1), manifest.tile, mirrored=False)

    @property
    def subject(self) -> str:
        return f"the list of {self.tiling.pair_count:,} pairs"

    def describe(self, tile: Tile) -> str:
        places, _ = self.tiling.extent(tile)
        return f"pairs {places.start}:{places.stop}"

    def relative_work(self) -> None:
        """Any tile may name any samples, so all count as equal."""

    def pairs(self, tile: Tile, flagged: bool) -> PlacedValues:
        by_place = super().pairs(tile, flagged)
        places, _ = self.tiling.extent(tile)
        rows, columns = self.inputs.integers(PAIRS, places)[by_place.rows - places.start].T
        return by_place._replace(rows=rows, columns=columns)
