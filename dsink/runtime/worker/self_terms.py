"""A *self term* is a row's objective against itself, which a divergence subtracts. A process solves each one once."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

from dsink.runtime.worker.shared import SharedResults
from dsink.samples.clouds import Rows
from dsink.solvers.values import Evaluator, PairValues


class SelfTermCache:
    """The self terms of the blocks of rows that a worker's threads have asked for."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._shared: SharedResults[PairValues] = SharedResults()

    def get(self, blocks: Sequence[tuple[Hashable, Rows]], check_cancelled: Callable[[], None]) -> list[PairValues]:
        """The self terms of some blocks, each given as a key and its rows. Only new ones report any work."""
        jobs = [(key, partial(self._evaluator.self_terms, rows, check_cancelled)) for key, rows in blocks]
        return [terms if is_new else terms._replace(solvers={}) for terms, is_new in self._shared.get(jobs)]
