"""A ground cost with its settings resolved."""

from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec

import numpy as np
from scipy import sparse

from dsink.costs import Cost
from dsink.costs.line import Line, line_of
from dsink.errors import InputError
from dsink.problem.settings import DEFAULT_LAM, Settings
from dsink.samples.histograms import Block, Histograms


@dataclass(frozen=True)
class DistanceSpec:
    """All that decides the value of a pair. `settings.reg` is set wherever `settings.has_reg`."""

    cost: Cost
    median: float
    settings: Settings

    @property
    def reg(self) -> float:
        """The unit in which solvers take costs: reg, or the median for a value that has no reg."""
        return self.settings.reg or self.median

    @cached_property
    def line(self) -> Line | None:
        """The bins' line, if the exact distance has a closed form."""
        return line_of(self.cost, self.median)

    @property
    def has_closed_form(self) -> bool:
        """Whether a value is found without ever holding a plan."""
        value = self.settings.value
        return value == "independence" or self.settings.alpha == 0 or (value == "emd" and self.line is not None)

    @property
    def effort(self) -> float:
        """Roughly how many times as long a pair takes as at the default settings. It sizes the tiles."""
        settings = self.settings
        if not settings.has_reg:
            return {"independence": 0.01, "emd": 100.0}.get(settings.value, 1000.0)
        if settings.iterations:
            return settings.iterations / 8
        return min(max(self.median / self.reg / DEFAULT_LAM, 1), 1000) ** 0.8 * (10 if settings.unbalanced else 1)

    @classmethod
    def of(cls, cost: Cost, settings: Settings) -> "DistanceSpec":
        median, ceiling, limits = cost.median(), cost.ceiling(), np.finfo(settings.dtype)
        if median == 0:
            raise InputError("the cost has no entry that is positive and finite, so no move can be priced")
        if settings.has_reg and settings.reg is None:
            lam = settings.lam or DEFAULT_LAM
            settings = replace(settings, reg=median / lam, lam=lam)
        spec = cls(cost, median, settings)
        for name, number, orders in ("reg", settings.reg, 12), ("unbalanced", settings.unbalanced, 9):
            if number is not None and not 10.0**-orders <= median / number <= 10.0**orders:
                raise InputError(
                    f"{name} is {number:g} and the cost's median is {median:g}; "
                    f"they must be within {orders} orders of magnitude of each other"
                )
        if ceiling > float(limits.max) / 1e3 or median < float(limits.tiny) * 1e6:
            raise InputError(
                f"costs with a median of {median:g} and up to {ceiling:g} give values that {settings.dtype} "
                "cannot hold; rescale the cost, and mark forbidden moves with inf"
            )
        spec.require_packages()
        return spec

    def require_packages(self) -> None:
        if self.settings.value == "emd" and self.line is None and find_spec("ot") is None:
            raise InputError(
                "value 'emd' needs POT unless the bins lie on a line; install dsink's `exact` extra, "
                "or `pip install pot`, wherever dsink and its workers run"
            )

    def require_totals(self, *collections: Histograms | None) -> None:
        """Refuse a row whose mass would give unbalanced values that the store cannot hold."""
        if self.settings.unbalanced is None:
            return
        limits, rate = np.finfo(self.settings.dtype), max(self.cost.ceiling(), self.reg, self.settings.unbalanced, 1)
        # A plan's mass lies between a row's and its square.
        least, most = float(limits.tiny) * 1e6 / min(self.median, 1), (float(limits.max) / 1e3 / rate) ** 0.5
        for rows in (rows for rows in collections if rows is not None):
            totals = np.concatenate([block.totals for block in rows.blocks()])
            if len(bad := np.flatnonzero((totals < least) | (totals > most))):
                raise InputError(
                    f"{rows.describe_row(int(bad[0]))} sums to {totals[bad[0]]:g}, which gives unbalanced values that "
                    f"{self.settings.dtype} cannot hold; divide every row by one number, such as the mean total"
                )

    def rows(self, block: Block) -> sparse.csr_array:
        """A block as solvers take it: its rows sum to 1, unless the problem is unbalanced."""
        if self.settings.unbalanced is None:
            return block.weights
        rows = block.weights.copy()
        rows.data *= np.repeat(block.totals, np.diff(rows.indptr))
        return rows

    def mass(self, sources: sparse.csr_array, targets: sparse.csr_array) -> np.ndarray:
        """For each pair of `rows`, what the promise's second term is multiplied by: their mean total."""
        if self.settings.unbalanced is None:
            return np.broadcast_to(1.0, (sources.shape[0], targets.shape[0]))
        return np.add.outer(sources.sum(axis=1), targets.sum(axis=1)) / 2
