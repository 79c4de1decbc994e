"""Arrays in, values out. Each pair climbs a ladder of solvers until one can vouch for its value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from dsink.devices import CPU, Device
from dsink.problem.flags import Flag
from dsink.problem.settings import DEFAULT_MAX_ITER
from dsink.problem.spec import DistanceSpec
from dsink.solvers.batched import solve_batched
from dsink.solvers.choice import Path, fastest_path
from dsink.solvers.cuda.pairs import solve_on_chip, suits_the_chip
from dsink.solvers.fused import solve_fused
from dsink.solvers.fused.abreast import solve_abreast
from dsink.solvers.fused.axes import solve_by_axes
from dsink.solvers.geometry import Geometry
from dsink.solvers.goal import Goal, Pairs, Precision
from dsink.solvers.logdomain import solve_log_domain
from dsink.solvers.variants import is_variant, solve_variant

# The promise: a value is within RELATIVE * |true| + ABSOLUTE * median(M) of the true one.
RELATIVE, ABSOLUTE = 1e-3, 1e-4
OWN_SHARE = 0.25  # of the absolute tolerance, for the two self terms of a divergence
PATIENCE = 2_000  # passes after which a scaling solver hands a pair on
BLOCKED_ERROR = 1e-9  # under infinite costs, a larger marginal error could hide an infeasible pair


class Solved(NamedTuple):
    values: np.ndarray  # float64, in the cost's units; NaN where flagged
    flags: np.ndarray
    path: str


@dataclass(frozen=True)
class Solver:
    """Solves pairs of rows as `Measure.rows` gives them. It holds no state of theirs, so threads may share it."""

    spec: DistanceSpec
    device: Device = CPU
    max_iter: int = DEFAULT_MAX_ITER
    path: Path | None = None  # the first rung; chosen from the supports if None
    geometry: Geometry = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "geometry", Geometry(self.spec.cost, self.spec.reg))

    @property
    def needs_own(self) -> bool:
        return self.spec.settings.value == "divergence"

    def own(self, rows: sparse.csr_array, pause: Callable[[], None] = lambda: None) -> Solved:
        """Each row's objective against itself, for the divergence. If unbalanced, less reg times its total squared."""
        each = np.arange(rows.shape[0])
        goal = self._goal()
        goal = goal._replace(relative=0.0, absolute=OWN_SHARE * goal.absolute)
        return self._climb(Pairs(rows, rows, each, each, np.zeros(len(each))), goal, pause)

    def solve(
        self,
        sources: sparse.csr_array,
        targets: sparse.csr_array,
        wanted: np.ndarray,
        pause: Callable[[], None] = lambda: None,
        own: tuple[Solved, Solved] | None = None,
    ) -> Solved:
        """The value and the flag of each pair in the mask `wanted`, in the order of `np.nonzero`.

        `pause` is called often, and may raise to abandon the work. `own` saves solving the self terms again.
        """
        source, target = (np.ascontiguousarray(index) for index in np.nonzero(wanted))
        pairs, goal = Pairs(sources, targets, source, target, np.zeros(len(source))), self._goal()
        if not self.needs_own:
            return self._climb(pairs, goal, pause)

        first, second = own or (self.own(sources, pause), self.own(targets, pause))
        flags = np.maximum(first.flags[source], second.flags[target])
        offset = (first.values[source] + second.values[target]) / 2
        known, values = flags == Flag.OK, np.full(pairs.size, np.nan)
        pairs = pairs._replace(offset=offset / self.spec.reg).take(known)
        goal = goal._replace(absolute=(1 - OWN_SHARE) * goal.absolute)
        values[known], flags[known], path = self._climb(pairs, goal, pause)
        values -= offset
        # A divergence can be truly negative. Only what the self terms' own error can explain becomes 0.
        noise = min(OWN_SHARE * ABSOLUTE, self.spec.settings.tol or np.inf) * self.spec.median
        noise = noise * self.spec.mass(sources, targets)[source, target]
        values[(values < 0) & (values > -noise)] = 0
        alike = sources.data[sources.indptr[source]] == targets.data[targets.indptr[target]]  # in their first bins
        alike = np.flatnonzero(alike & (flags == Flag.OK))
        values[alike[_are_same(sources, source[alike], targets, target[alike])]] = 0
        return Solved(values, flags, path)

    def _goal(self) -> Goal:
        cost, settings, reg = self.spec.cost, self.spec.settings, self.spec.reg
        return Goal(
            transport=settings.value == "sinkhorn",
            relative=RELATIVE,
            absolute=ABSOLUTE * self.spec.median / reg,
            marginal=min(settings.tol or np.inf, BLOCKED_ERROR if cost.has_infinite else np.inf),
            widest=cost.ceiling() * cost.bins / reg if cost.has_infinite else np.inf,  # the longest detour
            passes=self.max_iter,
            fixed=settings.iterations or 0,
        )

    def _climb(self, pairs: Pairs, goal: Goal, pause: Callable[[], None]) -> Solved:
        return self.device.run(partial(self._climb_once, pairs, goal, pause))

    def _climb_once(self, pairs: Pairs, goal: Goal, pause: Callable[[], None]) -> Solved:
        if is_variant(self.spec.settings):
            return Solved(*solve_variant(self.spec, pairs, self.geometry, goal, pause, self.device))
        values, flags = np.full(pairs.size, np.nan), np.zeros(pairs.size, np.uint8)
        left = np.arange(pairs.size)
        path = self.path or self._choose_path(pairs)
        hurried = goal._replace(passes=min(goal.passes, PATIENCE))
        with np.errstate(all="ignore"):  # every solver checks its own results
            for rung in self._rungs(path, goal):
                if len(left):
                    values[left] = rung(pairs.take(left), self.geometry, hurried, pause=pause)
                    left = left[np.isnan(values[left])]
            if len(left):
                values[left], flags[left] = solve_log_domain(pairs.take(left), self.geometry, goal, pause, self.device)
        if not goal.fixed:
            values = np.maximum(values, 0)  # the dual approaches from below, and no objective is negative
        return Solved(values * self.spec.reg, flags, path)

    def _rungs(self, path: Path, goal: Goal) -> Iterator[Callable[..., np.ndarray]]:
        """The solvers to try before the log domain, fastest first."""
        if path == "log":
            return
        single = self.spec.settings.dtype == "float32" and goal.marginal > 2 * Precision.of("float32").rounding
        for dtype in (np.float32, np.float64) if single else (np.float64,):
            if path == "fused" and self.device.is_host:
                yield partial(solve_fused, dtype=dtype)
            elif path == "abreast" and not goal.fixed:
                yield partial(solve_abreast, dtype=dtype)
            elif path == "separable" and not goal.fixed:
                yield partial(solve_by_axes, dtype=dtype)
            else:
                yield partial(solve_on_chip if path == "fused" else solve_batched, dtype=dtype, device=self.device)
        if self.device.is_host and not goal.fixed:
            yield partial(solve_fused, dtype=np.float64, stepped=True)

    def _choose_path(self, pairs: Pairs) -> Path:
        if not self.device.is_host:
            return "fused" if suits_the_chip(pairs, self.device, self.spec.settings.dtype) else "batched"
        return fastest_path(pairs, self.spec.cost)


def _are_same(
    sources: sparse.csr_array, source: np.ndarray, targets: sparse.csr_array, target: np.ndarray
) -> np.ndarray:
    """For each pair, whether its two rows are equal."""
    seen: dict[tuple[bytes, bytes], int] = {}

    def labels(rows: sparse.csr_array, which: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(which, return_inverse=True)
        entries = map(slice, rows.indptr[distinct], rows.indptr[distinct + 1])
        keys = ((rows.indices[part].astype(np.int64).tobytes(), rows.data[part].tobytes()) for part in entries)
        return np.array([seen.setdefault(key, len(seen)) for key in keys], int)[places]

    return labels(sources, source) == labels(targets, target)
