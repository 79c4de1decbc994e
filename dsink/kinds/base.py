"""What each kind of job must answer. `status` and the scheduler import a kind, so only its `solve.py` uses a solver."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from dsink.outcomes import SolverStats
from dsink.problem.problem import Problem
from dsink.samples.base import Collection
from dsink.samples.inputs import JobInputs
from dsink.storage.copying import ExtraInput
from dsink.storage.manifest import Manifest
from dsink.storage.store import Store
from dsink.storage.tiles import Tiles
from dsink.tiling import MAX_TILE, Tile, Tiling

if TYPE_CHECKING:
    from dsink.solvers.evaluator import Evaluator

# A tile, its contents as its `Tiles` writes them, and the work that each solver did.
SolvedTile = tuple[Tile, Any, dict[str, SolverStats]]


class TileSolver(ABC):
    """What a process keeps between the tiles of a job, such as the rows that it read last. Its threads share one."""

    row_bytes = 0.0  # The memory that it keeps for each row of y.

    def __init__(self, inputs: JobInputs, evaluator: "Evaluator", tiles: Tiles[Any], memory_bytes: int) -> None:
        self.inputs = inputs
        self.evaluator = evaluator
        self.tiles = tiles
        self.memory_bytes = memory_bytes
        self.set_up()

    @abstractmethod
    def set_up(self) -> None:
        """Make what the threads will share, such as a `RowCache`."""

    @abstractmethod
    def solve(self, tiles: dict[Tile, bool], check_cancelled: Callable[[], None]) -> Generator[SolvedTile, None, None]:
        """Yield each tile once. `tiles` says of each whether it is a retry of pairs that did not converge.

        It may solve several tiles in one launch, and have the next running when it yields. The caller may close it
        early. What it yields is written by another thread, so it must not change that afterwards.
        """


class Sample(NamedTuple):
    """A small job like a larger one, on the rows at these positions of x, and of any y. The positions ascend."""

    kind: "JobKind"
    x: np.ndarray
    y: np.ndarray | None


class JobKind(ABC):
    """Which pairs a job solves, and what it keeps of them.

    An instance describes a new job. A stored job is described by its manifest, so it needs only the class.
    """

    name: ClassVar[str]
    tiles: ClassVar[type[Tiles[Any]]]
    solver: ClassVar[str]  # Its `TileSolver`, as "module:class", since that is imported only once tiles are solved.
    max_tile: ClassVar[int] = MAX_TILE
    bytes_per_listed_pair: ClassVar[int] = 0  # What the store needs for each pair besides its value.
    prunes: ClassVar[bool] = False  # Whether it solves an ever smaller share of its pairs as the collections grow.

    def least_tiling(self, shape: tuple[int, int], against_itself: bool, tile: int) -> Tiling:
        """Its fewest tiles and stored values, as far as they are known before any row is read."""
        return Tiling(shape, tile, mirrored=against_itself)

    @abstractmethod
    def manifest_fields(self, problem: Problem, tile: int | None) -> dict[str, Any]:
        """The manifest's `tile`, which may be given, and any `mirrored` and `options`. This may refuse the problem."""

    def pair_seconds(self, problem: Problem) -> float:
        """Roughly how long one core takes for one of the job's pairs."""
        return problem.pair_seconds

    def extra_inputs(self) -> list[ExtraInput]:
        """What the store must copy besides the rows and the cost."""
        return []

    def sample(self, problem: Problem, side: int) -> Sample:
        """A job of at most about `side` squared pairs, which is timed for an estimate."""
        generator = np.random.default_rng(side)
        x, y = (np.sort(generator.choice(count, min(side, count), replace=False)) for count in problem.shape)
        return Sample(self, x, None if problem.y is None else y)

    @classmethod
    def tile_solver(cls) -> type[TileSolver]:
        return pkgutil.resolve_name(cls.solver)

    @staticmethod
    def why_not_extensible(store: Store) -> str | None:
        """Why no rows can be added to the store, in words that follow its URL."""
        return None

    @staticmethod
    def extended(store: Store, grown: Manifest, rows: Collection) -> Manifest:
        """The manifest of a finished store that gains `rows`. A kind may change the tile, and stage it anew."""
        return grown

    @staticmethod
    def stage(store: Store, tile: int) -> None:
        """Copy the tiles to the staging folder at the size that `extended` chose."""
        raise NotImplementedError
