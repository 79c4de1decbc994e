"""A ground cost with its settings resolved: all that decides the value of a pair."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dsink.costs import Cost, Matrix
from dsink.costs.line import Line, line_of
from dsink.costs.pooled import PooledPoints
from dsink.devices import require_memory
from dsink.errors import InputError
from dsink.problem.formulation import Balanced, Exact, Formulation, Independent, formulation_of
from dsink.problem.settings import DEFAULT_LAM, Settings

# How many orders of magnitude these settings may lie from the cost's median.
MAX_ORDERS_FROM_MEDIAN = {"reg": 12, "unbalanced": 9}
RHO_PER_REG = 3  # Under a reg much above `unbalanced`, mass moves as far as reg says, whatever the price.
BYTES_PER_BIN = 20  # However sparse the rows are, a solver has some arrays with an entry for every bin.


@dataclass(frozen=True)
class DistanceSpec:
    """`median` is that of the cost. `settings.reg` is set wherever `settings.has_reg`, even if `lam` was given."""

    cost: Cost
    median: float
    settings: Settings

    @classmethod
    def of(cls, cost: Cost, settings: Settings, median: float | None = None) -> "DistanceSpec":
        """Resolve `lam` into reg, and refuse a cost and settings whose values could not be found or stored."""
        require_memory(BYTES_PER_BIN * cost.bins, f"a cost on {cost.bins:,} bins", "use coarser bins", on_worker=True)
        is_fixed = median is not None
        median = median or cost.median()
        if median == 0:
            raise InputError("the cost has no entry that is positive and finite, so no move can be priced")
        if isinstance(cost, Matrix) and not is_fixed and (usual := cost.entry_far_below(median)):
            if settings.has_reg and settings.reg is None:
                raise InputError(
                    f"the cost's median is {median:g}, and its next entry is {usual:g}, so lam would blur every plan; "
                    "write inf for a move that is forbidden, or give reg (--reg) if these costs are real"
                )
            median = usual  # The accuracy is measured by the median, and would otherwise be as loose as it is large.
        if settings.has_reg and settings.reg is None:
            lam = settings.lam or DEFAULT_LAM
            if settings.lam is None and settings.unbalanced and settings.unbalanced / RHO_PER_REG < median / lam:
                settings = replace(settings, reg=settings.unbalanced / RHO_PER_REG)
            else:
                settings = replace(settings, reg=median / lam, lam=lam)
        for name, orders in MAX_ORDERS_FROM_MEDIAN.items():
            number = getattr(settings, name)
            if number is not None and not 10.0**-orders <= median / number <= 10.0**orders:
                raise InputError(
                    f"{name} is {number:g} and the cost's median is {median:g}; "
                    f"they must be within {orders} orders of magnitude of each other"
                )
        ceiling = cost.ceiling()
        limits = np.finfo(settings.dtype)
        if ceiling > float(limits.max) / 1e3 or median < float(limits.tiny) * 1e6:
            raise InputError(
                f"costs with a median of {median:g} and up to {ceiling:g} give values that {settings.dtype} "
                "cannot hold; rescale the cost, and mark forbidden moves with inf"
            )
        return cls(cost, median, settings)

    @cached_property
    def formulation(self) -> Formulation:
        return formulation_of(self.settings)

    @property
    def reg(self) -> float:
        """The unit in which solvers take costs and give values. It is reg, or about the median if there is none."""
        return self.formulation.unit(self.settings.reg, self.median)

    @cached_property
    def line(self) -> Line | None:
        """The line on which the bins lie, if the exact distance has a closed form."""
        return line_of(self.cost, self.median)

    @property
    def is_exact_on_line(self) -> bool:
        return isinstance(self.formulation, Exact) and self.line is not None

    @property
    def is_solved_by_axes(self) -> bool:
        """Whether the cost is a large separable grid, and the solvers can make use of that."""
        return self.cost.is_separable and isinstance(self.formulation, Balanced)

    @property
    def is_between_clouds(self) -> bool:
        return isinstance(self.cost, PooledPoints)

    @property
    def needs_whole_plan(self) -> bool:
        """Whether solving a pair takes an array with an entry for each source bin and target bin."""
        if isinstance(self.cost, PooledPoints) and self.cost.definition.compiled_as and self.formulation.has_fixed_reg:
            return False  # A large kernel is computed from the points a block at a time.
        return not (isinstance(self.formulation, Independent) or self.is_exact_on_line or self.is_solved_by_axes)

    @property
    def has_dual_bound(self) -> bool:
        """Whether duality bounds the value from below, which lets a search rule pairs out unsolved."""
        if self.is_between_clouds:
            return False  # The bound reads all of a pair's kernel, which takes about as long as solving the pair.
        return self.formulation.has_dual_bound

    @property
    def has_transport_bound(self) -> bool:
        """Whether the value of two histograms is at least their exact distance, and takes long enough to bound."""
        if self.is_between_clouds or self.is_exact_on_line:
            return False
        return self.formulation.is_above_exact

    @property
    def has_mean_bound(self) -> bool:
        """Whether the value of two clouds is at least the cost between their means.

        Any balanced plan costs that much if the metric is convex. A divergence under `sqeuclidean` is exactly that
        much more than the divergence of the centred clouds, which is not negative.
        """
        settings = self.settings
        if not isinstance(self.cost, PooledPoints) or self.formulation.keeps_totals or settings.iterations:
            return False
        norm_and_power = self.cost.definition.norm_and_power
        if self.formulation.is_debiased:
            return settings.value == "divergence" and norm_and_power == (2, 2)
        return norm_and_power is not None

    @property
    def relative_time(self) -> float:
        """Roughly how many times as long a pair takes as at the default settings. It sizes the tiles."""
        return self.formulation.relative_time(self.median / self.reg)
