"""Every value on a GPU, where host and device data must not meet, beside the same on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from dsink.devices import CPU
from tests.problems import assert_agree, draw, make_evaluator, solve_all

SETTINGS = [
    {"lam": 9},
    {"lam": 400},
    {"lam": 9, "value": "divergence"},
    {"lam": 9, "iterations": 3, "value": "objective"},
    {"value": "independence"},
    {"alpha": 0.2},
    {"lam": 9, "unbalanced": 1.0},
    {"lam": 2000, "unbalanced": 0.1, "value": "objective"},
    {"lam": 9, "unbalanced": 1.0, "value": "divergence"},
]


@pytest.mark.parametrize("forbidden", [False, True])
@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(map(str, settings.values())))
def test_array_operations_alone_agree_with_the_cpu(one_card, settings, forbidden):
    rng = np.random.default_rng(0)
    cost, rows = np.abs(np.subtract.outer(*[rng.random(9)] * 2)), rng.random((3, 9)) * (rng.random((3, 9)) < 0.8)
    cost[cost > 0.6] += np.inf if forbidden else 0
    expected, found = (
        solve_all(make_evaluator(cost, device=where, method=method, max_iter=200, **settings), rows)
        for where, method in ((CPU, "last_resort"), (replace(one_card, kernels={"arrays"}), "batched"))
    )
    assert_agree(found, expected, cost)


@pytest.mark.parametrize("method", ["block_per_pair", "batched"])
@pytest.mark.parametrize("seed", range(8))
def test_hard_problems_agree_with_the_cpu(card, seed, method):
    rows, cost, lam, value, _ = draw(900 + seed, lams=(1, 1000))
    expected, found = (
        solve_all(make_evaluator(cost, lam=lam, value=value, **options), rows)
        for options in ({"method": "last_resort"}, {"device": card, "method": method, "max_iter": 200})
    )
    assert_agree(found, expected, cost)
