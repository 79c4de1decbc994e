"""Solve seeded random problems on every method, and judge each value against the reference.

python -m tests.benchmarks.sweep [COUNT]
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy.optimize import linprog
from threadpoolctl import threadpool_limits

from dsink.problem.flags import Flag
from dsink.solvers.cpu.slab import SlabSolver
from tests import reference
from tests.problems import draw, make_evaluator, random_rows, solve_all, solve_alone, true_value

METHODS = ("slab", "slab_x4", "batched", "last_resort")
WARM = "warm start"
OTHER_ROWS = 40


def unmovable_mass(a, b, cost):
    """The least mass that any plan must send by forbidden moves, by linear programming."""
    marginals = np.vstack([np.kron(np.eye(len(a)), np.ones(len(b))), np.kron(np.ones(len(a)), np.eye(len(b)))])
    options = {"primal_feasibility_tolerance": 1e-10, "presolve": False}
    return linprog(np.isinf(cost).ravel(), A_eq=marginals, b_eq=np.r_[a, b], options=options).fun


def among_others(evaluator, a, b, masses, seed):
    """The pair's value from the solver `slab_x4` alone, where other rows give it a start and a history."""
    others = random_rows(np.random.default_rng([seed, 1]), masses, OTHER_ROWS, len(a))
    return solve_alone(SlabSolver("float32", slots=4), evaluator, [*others[8:], a], [*others[:8], b], max_iter=300)[
        -1, -1
    ]


def judge(seed):
    """For each method, the verdict and the error as a share of what the promise allows."""
    (a, b), cost, lam, value, kind = draw(seed)
    evaluators = {method: make_evaluator(cost, lam=lam, value=value, method=method) for method in METHODS}
    spec = evaluators["last_resort"].spec
    infeasible = np.isinf(cost).any() and unmovable_mass(*reference.normalise([a, b]), cost) > 1e-9
    try:
        with np.errstate(all="ignore"):
            true = None if infeasible else true_value(a, b, cost, spec.reg, value)
    except (RuntimeError, ValueError):
        return dict.fromkeys((*METHODS, WARM), ("beyond the reference", 0.0))
    results = {
        method: [array.item() for array in solve_all(evaluator, [a], [b])] for method, evaluator in evaluators.items()
    }
    if value != "divergence" and not np.isnan(found := among_others(evaluators["slab_x4"], a, b, kind[1], seed)):
        results[WARM] = found, Flag.OK
    verdicts = {WARM: ("left to another solver", 0.0)}
    for method, (found, flag) in results.items():
        if infeasible:
            verdicts[method] = "infeasible, flagged so" if flag == Flag.INFEASIBLE else "WRONG", 0.0
        elif flag:
            verdicts[method] = "flagged", 0.0
        else:
            share = abs(found - true) / (1e-3 * abs(true) + 1e-4 * spec.median)
            verdicts[method] = "right" if share <= 1 else "WRONG", share
    return verdicts


def main(count):
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        results = list(pool.map(judge, range(count), chunksize=10))
    for method in (*METHODS, WARM):
        verdicts, shares = zip(*(result[method] for result in results), strict=True)
        print(f"{method}: {dict(Counter(verdicts))}; largest error {max(shares):.2f} of the promise")
        print(
            "  seeds to look at:",
            [seed for seed, verdict in enumerate(verdicts) if verdict in ("WRONG", "flagged")],
        )
    return any(verdict == "WRONG" for result in results for verdict, _ in result.values())


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 5000))
