"""Judge alpha, unbalanced transport and the exact distance on seeded random problems.

python -m tests.benchmarks.sweep_variants [COUNT] [KIND...]
"""

import sys
from collections import Counter

import numpy as np

from dsink.problem.flags import Flag
from tests import reference, reference_variants
from tests.benchmarks.sweep import unmovable_mass
from tests.problems import draw, make_evaluator, solve_all

KINDS = ("emd", "alpha", "unbalanced")


def problem(kind, seed):
    """The two rows, the cost and the settings."""
    rows, cost, lam, value, _ = draw(seed)
    rng = np.random.default_rng([seed, 1])
    rows = reference.normalise(rows)
    if kind == "emd":
        return rows, cost, {"value": "emd"}
    if kind == "alpha":
        return rows, cost, {"alpha": 10 ** rng.uniform(*((-5, -1) if seed % 4 == 0 else (-1, 0.7)))}
    rows *= 10 ** (rng.uniform(-4, 4) * (seed % 2) + rng.uniform(-1, 1, (2, 1)) * (seed % 3))
    rho = np.median(cost[np.isfinite(cost)]) * 10 ** rng.uniform(-3, 4)
    return rows, cost, {"value": value, "lam": lam, "unbalanced": rho}


def truth(kind, a, b, cost, settings):
    """Infinite if the pair has no plan."""
    if kind == "unbalanced":
        return reference_variants.unbalanced_value(a, b, cost, settings.reg, settings.unbalanced, settings.value)
    if np.isinf(cost).any() and unmovable_mass(a, b, cost) > 1e-9:
        return np.inf
    if kind == "emd":
        return reference_variants.exact(a, b, cost)
    return reference_variants.bounded(a, b, cost, settings.alpha)


def judge(kind, seed, **options):
    """The verdict, and the error as a share of what the promise allows."""
    (a, b), cost, settings = problem(kind, seed)
    evaluator = make_evaluator(cost, **settings, **options)
    found, flag = (array.item() for array in solve_all(evaluator, [a], [b]))
    try:
        with np.errstate(all="ignore"):
            true = truth(kind, a, b, cost, evaluator.spec.settings)
    except (RuntimeError, ValueError):
        return "beyond the reference", 0.0
    if np.isinf(true):
        return "infeasible, flagged so" if flag == Flag.INFEASIBLE else "WRONG", 0.0
    if flag:
        return "WRONG" if flag == Flag.INFEASIBLE else "flagged", 0.0
    share = abs(found - true) / (1e-3 * abs(true) + 1e-4 * evaluator.spec.median * (a.sum() + b.sum()) / 2)
    return "right" if share <= 1 else "WRONG", share


def main(count, kinds):
    wrong = False
    for kind in kinds:
        verdicts, shares = zip(*(judge(kind, seed) for seed in range(count)), strict=True)
        print(f"{kind}: {dict(Counter(verdicts))}; largest error {max(shares):.2f} of the promise")
        print("  seeds to look at:", [seed for seed, verdict in enumerate(verdicts) if verdict in ("WRONG", "flagged")])
        wrong |= "WRONG" in verdicts
    return wrong


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 300, sys.argv[2:] or KINDS))
