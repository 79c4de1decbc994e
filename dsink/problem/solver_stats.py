"""How much work each solver did. Solvers count it, and tile records keep it."""

from collections.abc import Iterable, Mapping

import msgspec


class SolverStats(msgspec.Struct, frozen=True, omit_defaults=True):
    """The work of one solver. The fields are keys in a store's records."""

    pairs: int = 0  # The pairs that it finished, with a value or a flag.
    iterations: int = 0  # The iterations that those pairs took in this solver.
    fallbacks: int = 0  # How many of those pairs a faster solver had tried first, and given up.
    seconds: float = 0.0  # All its time, including that spent on pairs that it gave up.


def total_stats(parts: Iterable[Mapping[str, SolverStats]]) -> dict[str, SolverStats]:
    """Add up several counts, each keyed by the solvers' names."""
    totals: dict[str, SolverStats] = {}
    for part in parts:
        for name, stats in part.items():
            before = totals.get(name, SolverStats())
            totals[name] = SolverStats(
                pairs=before.pairs + stats.pairs,
                iterations=before.iterations + stats.iterations,
                fallbacks=before.fallbacks + stats.fallbacks,
                seconds=before.seconds + stats.seconds,
            )
    return totals
