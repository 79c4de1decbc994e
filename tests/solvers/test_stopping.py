"""The stopping policy is written for Numba and for CUDA. Both are given one table of states, and must decide alike."""

import numpy as np
import pytest
from numba import njit

from dsink.solvers.cpu.loops.convergence import SLOT, judge, settle
from dsink.solvers.cuda.dense.launch import Build
from dsink.solvers.cuda.launch import options_for, rule_numbers, source_of
from dsink.solvers.newton.unbalanced_value import Penalty
from dsink.solvers.rule import Rule
from dsink.solvers.stopping import FAILED, PATIENCE, READY, RUNNING, SOLVED, Precision, StoppingRule

PRECISION = Precision.of("float32")

# With this state the tolerance is 3e-3 for the transport cost, and 4e-3 for the objective.
USUAL = {
    "dual": 3.0,
    "cost": 2.0,
    "ratio": 0.65,
    "error": 1e-5,
    "cost_range": 20.0,
    "underflow": 1e-30,
    "f_range": 5.0,
    "gap": np.inf,
    "relative_error": 1e-3,
    "correction": 0.0,
    "offset": 0.0,
    "plan_total": 1.0,
    "max_cost": 20.0,
    "source_total": 1.0,
    "target_total": 1.0,
    "best_error": np.inf,
    "stalled": 0,
    "can_go_back": 0,
}
OUTCOME = "judged", "status", "value", "ratio", "stalled", "best_error"

# A job, what differs from the usual state, the status after judging and after settling, and the value.
TABLE = [
    ("sinkhorn", {}, READY, SOLVED, 2.0),
    ("objective", {}, READY, SOLVED, 3.0),
    ("objective", {"error": 1e-2}, RUNNING, RUNNING, None),
    # The tolerance is that of the value less its offset.
    ("objective", {"error": 1e-4}, READY, SOLVED, 3.0),
    ("objective", {"error": 1e-4, "offset": 3.0}, RUNNING, RUNNING, None),
    # A far start widens an objective's error, even where the cost is flat.
    ("objective", {"error": 0.1, "cost_range": 1e-4, "f_range": 0.0}, READY, SOLVED, 3.0),
    ("objective", {"error": 0.1, "cost_range": 1e-4}, RUNNING, RUNNING, None),
    ("sinkhorn", {"error": 0.1, "cost_range": 1e-4}, READY, SOLVED, 2.0),
    # The second-order bound.
    ("objective", {"error": 1e-2, "gap": 3e-3, "correction": 0.1}, READY, SOLVED, 3.0),
    ("objective", {"error": 1e-2, "gap": 5e-3}, RUNNING, RUNNING, None),
    ("objective", {"error": 1e-2, "gap": np.nan}, RUNNING, RUNNING, None),
    ("objective", {"error": 1e-2, "gap": 3e-3, "underflow": 1e-9}, RUNNING, RUNNING, None),
    ("sinkhorn", {"error": 1e-2, "gap": 1e-5, "correction": 0.01}, READY, SOLVED, 2.01),
    ("sinkhorn", {"error": 1e-2, "gap": 1e-4, "correction": 0.01}, RUNNING, RUNNING, None),
    ("sinkhorn", {"error": 1e-2, "gap": 1e-5, "correction": 0.01, "relative_error": 2e-3}, RUNNING, RUNNING, None),
    ("sinkhorn", {"gap": 1e-5, "correction": 0.01}, READY, SOLVED, 2.0),
    ("objective with tol", {"error": 1e-2, "gap": 1e-5}, RUNNING, RUNNING, None),
    ("objective with tol", {}, READY, SOLVED, 3.0),
    # An estimate of the transport cost that is too high.
    ("sinkhorn", {"error": 1.2e-4, "cost": 0.5}, READY, RUNNING, None),
    ("sinkhorn", {"error": 1.2e-4, "cost": 0.5, "best_error": 2e-4, "stalled": PATIENCE}, READY, FAILED, None),
    ("sinkhorn", {"cost": np.nan}, READY, FAILED, None),
    # Stalling, and rounding.
    ("objective", {"error": 1e-2, "best_error": 1.5e-2, "stalled": PATIENCE - 2}, RUNNING, RUNNING, None),
    ("objective", {"error": 1e-2, "best_error": 1.5e-2, "stalled": PATIENCE - 1}, FAILED, FAILED, None),
    ("objective", {"error": 1e-2, "best_error": 3e-2, "stalled": PATIENCE - 1}, RUNNING, RUNNING, None),
    ("objective", {"error": 1e-7, "cost_range": 1e5}, FAILED, FAILED, None),
    ("objective", {"error": 1e-6, "cost_range": 1e5}, RUNNING, RUNNING, None),
    # Leaving the range of the precision.
    ("objective", {"underflow": 1e-2}, FAILED, FAILED, None),
    ("objective", {"underflow": 1e-2, "can_go_back": 1}, RUNNING, RUNNING, None),
    ("objective", {"error": np.nan, "can_go_back": 1, "stalled": PATIENCE}, FAILED, FAILED, None),
    ("sinkhorn", {"dual": np.nan}, FAILED, FAILED, None),
    ("objective", {"dual": np.inf}, FAILED, FAILED, None),
    # An unbalanced pair stalls by its gap.
    ("unbalanced sinkhorn", {"gap": 1e-9}, READY, SOLVED, 2 * np.exp(-3 / 21)),
    ("unbalanced sinkhorn", {"gap": 1e-3}, RUNNING, RUNNING, None),
    ("unbalanced sinkhorn", {"gap": 1e-9, "underflow": 1e-4}, FAILED, FAILED, None),
    ("unbalanced objective", {"gap": 0.1, "best_error": 0.15, "stalled": PATIENCE}, FAILED, FAILED, None),
    ("unbalanced objective", {"gap": 0.1, "best_error": 0.3, "stalled": PATIENCE}, RUNNING, RUNNING, None),
    ("unbalanced objective", {"gap": np.inf}, FAILED, FAILED, None),
]
JOBS = sorted({job for job, *_ in TABLE})

PROBE = f"""
struct Given {{ double {", ".join(USUAL)}; }};
extern "C" __global__ void apply_policy(const real* given_rule, const double* states, double* outcomes) {{
    const Rule& rule = *reinterpret_cast<const Rule*>(given_rule);
    const Given& given = reinterpret_cast<const Given*>(states)[blockIdx.x];
    Iterate found = {{}};
    {" ".join(f"found.{name} = given.{name};" for name in "dual error underflow gap plan_total f_range relative_error correction".split())}
    const PairInfo pair = {{0, 0, real(given.cost_range), real(given.max_cost)}};
    const PairTerms terms = {{real(given.offset), &given.source_total, &given.target_total}};
    Policy policy = {{real(given.ratio), real(given.best_error), int(given.stalled)}};
    double value = not_a_number();
    const int judged = policy.judge(found, given.can_go_back, pair, terms, rule);
    const int status = judged == READY ? policy.settle(found, given.cost, pair, terms, rule, value) : judged;
    const double outcome[] = {{1.0 * judged, 1.0 * status, value, policy.ratio, 1.0 * policy.stalled, policy.best_error}};
    for (int k = 0; k < 6; ++k) outcomes[6 * blockIdx.x + k] = outcome[k];
}}
"""  # noqa: E501, SIM905


def rule_of(job):
    stop = StoppingRule("sinkhorn" in job, 1e-3, 1e-3, 1e-3 if "tol" in job else np.inf, np.inf, 99, 0)
    is_unbalanced = "unbalanced" in job
    penalty = Penalty(10.0 if is_unbalanced else np.inf, is_unbalanced)
    return Rule(stop, PRECISION, PATIENCE, 20.0, is_unbalanced, penalty, 1.0, PRECISION)


@njit
def apply_policy(slots, can_go_back, rule):
    judged = np.zeros(len(slots))
    for k, slot in enumerate(slots):
        judge(slot, can_go_back[k], rule)
        judged[k] = slot.status
        if slot.status == READY:
            settle(slot, rule)
    return judged


def by_numba(states, job):
    slots = np.zeros(len(states), SLOT)
    slots["value"] = np.nan
    for name in USUAL.keys() - {"can_go_back"}:
        slots[name] = [state[name] for state in states]
    judged = apply_policy(slots, np.array([state["can_go_back"] > 0 for state in states]), rule_of(job))
    return np.column_stack([judged, *(slots[name] for name in OUTCOME[1:])])


def by_cuda(states, job, card):
    options = options_for(np.dtype("float32"), **Build("float32", "unbalanced" in job).constants())
    rule = card.upload(rule_numbers(rule_of(job), "float32").astype("float32"))
    given = card.upload(np.array([[state[name] for name in USUAL] for state in states], float))
    outcomes = card.xp.empty((len(states), len(OUTCOME)))
    card.card.kernel(source_of("dense") + PROBE, options, "apply_policy")(
        (len(states),), (32,), (rule, given, outcomes)
    )
    return card.download(outcomes)


@pytest.mark.parametrize("job", JOBS)
def test_the_policy_decides_as_the_table_says(device, job):
    rows = [row for row in TABLE if row[0] == job]
    states = [USUAL | changes for _, changes, *_ in rows]
    found = by_numba(states, job) if device.is_host else device.run(lambda: by_cuda(states, job, device))
    for (_, changes, *expected), outcome in zip(rows, found, strict=True):
        np.testing.assert_allclose(outcome[:3], np.array(expected, float), rtol=1e-6, err_msg=str(changes))


@pytest.mark.parametrize("job", JOBS)
def test_both_policies_agree_on_random_states(one_card, job):
    rng = np.random.default_rng(0)
    spans = {
        "error": (-7, -1),
        "gap": (-10, 0),
        "relative_error": (-5, -1),
        "correction": (-4, -2),
        "underflow": (-30, -2),
        "cost_range": (-2, 4),
        "f_range": (-1, 3),
        "cost": (-1, 0.5),
        "best_error": (-7, 0),
    }
    states = [
        USUAL
        | {name: float(np.float32(10 ** rng.uniform(*span))) for name, span in spans.items()}
        | {"stalled": rng.choice([0, PATIENCE - 2, PATIENCE]), "can_go_back": rng.integers(2), "offset": rng.choice(4)}
        for _ in range(1000)
    ]
    on_host = by_numba(states, job)
    np.testing.assert_allclose(one_card.run(lambda: by_cuda(states, job, one_card)), on_host, rtol=1e-5)
    assert min(np.count_nonzero(on_host[:, 1] == status) for status in (RUNNING, FAILED, SOLVED)) > 50
