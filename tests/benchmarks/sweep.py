"""Solve seeded random problems on every path, and judge each value against the reference.

python -m tests.benchmarks.sweep [COUNT]
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy.optimize import linprog
from threadpoolctl import threadpool_limits

from dsink.problem.flags import Flag
from dsink.solvers.fused.abreast import solve_abreast
from tests import reference
from tests.problems import draw, make_solver, random_rows, solve_all, solve_by_rung, true_value

PATHS = ("fused", "abreast", "batched", "log")
WARM = "warm start"
COMPANY = 40


def unmovable_mass(a, b, cost):
    """The least mass that any plan must send by forbidden moves, by linear programming."""
    marginals = np.vstack([np.kron(np.eye(len(a)), np.ones(len(b))), np.kron(np.ones(len(a)), np.eye(len(b)))])
    options = {"primal_feasibility_tolerance": 1e-10, "presolve": False}
    return linprog(np.isinf(cost).ravel(), A_eq=marginals, b_eq=np.r_[a, b], options=options).fun


def among_others(solver, a, b, masses, seed):
    """The pair's value from the first rung of the abreast path, where other rows give it a start and a history."""
    others = random_rows(np.random.default_rng([seed, 1]), masses, COMPANY, len(a))
    return solve_by_rung(solver, solve_abreast, [*others[8:], a], [*others[:8], b], passes=300)[-1, -1]


def judge(seed):
    """For each path, the verdict and the error as a share of what the promise allows."""
    (a, b), cost, lam, value, kind = draw(seed)
    solvers = {path: make_solver(cost, lam=lam, value=value, solver={"path": path}) for path in PATHS}
    spec = solvers["log"].spec
    infeasible = np.isinf(cost).any() and unmovable_mass(*reference.normalise([a, b]), cost) > 1e-9
    try:
        with np.errstate(all="ignore"):
            true = None if infeasible else true_value(a, b, cost, spec.reg, value)
    except (RuntimeError, ValueError):
        return dict.fromkeys((*PATHS, WARM), ("beyond the reference", 0.0))
    results = {path: [array.item() for array in solve_all(solver, [a], [b])] for path, solver in solvers.items()}
    if value != "divergence" and not np.isnan(found := among_others(solvers["abreast"], a, b, kind[1], seed)):
        results[WARM] = found, Flag.OK
    verdicts = {WARM: ("left to another solver", 0.0)}
    for path, (found, flag) in results.items():
        if infeasible:
            verdicts[path] = "infeasible, flagged so" if flag == Flag.INFEASIBLE else "WRONG", 0.0
        elif flag:
            verdicts[path] = "flagged", 0.0
        else:
            share = abs(found - true) / (1e-3 * abs(true) + 1e-4 * spec.median)
            verdicts[path] = "right" if share <= 1 else "WRONG", share
    return verdicts


def main(count):
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        results = list(pool.map(judge, range(count), chunksize=10))
    for path in (*PATHS, WARM):
        verdicts, shares = zip(*(result[path] for result in results), strict=True)
        print(f"{path}: {dict(Counter(verdicts))}; largest error {max(shares):.2f} of the promise")
        print(
            "  seeds to look at:",
            [seed for seed, verdict in enumerate(verdicts) if verdict in ("WRONG", "flagged")],
        )
    return any(verdict == "WRONG" for result in results for verdict, _ in result.values())


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 5000))
