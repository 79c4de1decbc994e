"""The first bounds of a large collection, from a product that is far shorter than the number of bins.

Planes are smooth, so a few directions hold nearly all that they differ in. A plane's product with a query is exact in
those directions. What is left is at most the product of the two remainders' lengths, which is subtracted.
"""

from typing import NamedTuple

import numpy as np

from dsink.solvers.array.bounds import MAX_BOUND, DenseDualBounds, product_rounding

RANK = 93  # With the remainder and two constants, a factor has a multiple of 16 columns.
SAMPLED_ROWS = 2048
BLOCK_ROWS = 512
MAX_REMAINDER_SHARE = 0.1  # Of the bounds' spread. With larger remainders too few candidates would be ruled out.


class LowRankBounds(NamedTuple):
    """It bounds queries by the planes of some candidates."""

    mean_masses: np.ndarray
    mean_plane: np.ndarray
    scale: np.ndarray  # A plane is multiplied by this and a query is divided, so that rarely filled bins count little.
    basis: np.ndarray  # Bins x RANK, orthonormal.
    factors: np.ndarray  # It has a row for each candidate.

    @classmethod
    def of(cls, candidates: DenseDualBounds, offsets: np.ndarray) -> "LowRankBounds | None":
        """None if the planes are not smooth enough. Each candidate's offset is subtracted from its bounds."""
        count, bins = candidates.planes.shape
        sample = np.arange(0, count, -(-count // SAMPLED_ROWS))
        masses = candidates.rows[sample].toarray()
        planes = candidates.planes[sample].astype(np.float64)
        scale = np.sqrt(masses.mean(axis=0) + 0.1 / bins)
        centred = (planes - planes.mean(axis=0)) * scale
        basis = np.linalg.eigh(centred.T @ centred)[1][:, -RANK:]
        factors = np.empty((count, basis.shape[1] + 3), np.float32)
        bounds = cls(masses.mean(axis=0), planes.mean(axis=0), scale, basis, factors)

        left = bounds._split((masses - bounds.mean_masses) / scale)
        right = bounds._split(centred)
        spread = np.median((left[:BLOCK_ROWS, :-1] @ right[:, :-1].T).std(axis=1))
        if not np.median(left[:, -1]) * np.median(right[:, -1]) < MAX_REMAINDER_SHARE * spread:
            return None
        for start in range(0, count, BLOCK_ROWS):
            part = slice(start, start + BLOCK_ROWS)
            planes = candidates.planes[part].astype(np.float64)
            factors[part, :-2] = bounds._split((planes - bounds.mean_plane) * scale)
            factors[part, -2] = bounds._lowered(planes @ bounds.mean_masses - offsets[part])
        factors[:, -1] = 1
        return bounds

    def against(self, queries: DenseDualBounds, offsets: np.ndarray, columns: slice) -> np.ndarray:
        """Queries x some of the candidates, in float32. Each query's offset is subtracted from its bounds."""
        centred = queries.rows.toarray() - self.mean_masses
        left = np.empty((len(centred), self.factors.shape[1]), np.float32)
        left[:, :-2] = self._split(centred / self.scale)
        left[:, -3] *= -1
        left[:, -2] = 1
        left[:, -1] = self._lowered(centred @ self.mean_plane - offsets)
        return left @ self.factors[columns].T

    @property
    def _rounding(self) -> float:
        return product_rounding(self.factors.shape[1])

    def _split(self, vectors: np.ndarray) -> np.ndarray:
        """Each vector's coordinates, and then its remainder's length, raised by what rounding could hide."""
        coordinates = vectors @ self.basis
        squares = np.einsum("ij,ij->i", vectors, vectors)
        remainders = (1 + self._rounding) * squares - np.einsum("ij,ij->i", coordinates, coordinates)
        return np.column_stack([coordinates, np.sqrt(remainders)])

    def _lowered(self, constants: np.ndarray) -> np.ndarray:
        return np.maximum(constants - self._rounding * np.abs(constants), -MAX_BOUND)
