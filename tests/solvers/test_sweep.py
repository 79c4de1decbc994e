"""A few of the seeded problems of the sweeps in tests/benchmarks, and those that once went wrong."""

import pytest

from tests.benchmarks import sweep, sweep_jobs, sweep_second_order
from tests.benchmarks.sweep_variants import judge
from tests.device_fixtures import DEVICES

SOUND = {"right", "infeasible, flagged so"}


@pytest.mark.parametrize("seed", range(30))
def test_the_exact_distance_agrees_with_linear_programming(seed):
    assert judge("emd", seed)[0] in SOUND


@pytest.mark.parametrize("seed", [*range(12), 63, 135])
def test_alpha_agrees_with_the_reference(seed, device):
    assert judge("alpha", seed, device=device)[0] in SOUND


@pytest.mark.parametrize("seed", range(24))
def test_unbalanced_agrees_with_the_reference(seed, device):
    assert judge("unbalanced", seed, device=device)[0] == "right"


@pytest.mark.parametrize("seed", [seed for seed in range(14) if seed != 4])  # That one takes half a minute.
def test_a_whole_job_on_a_hundred_bins_or_more_has_no_wrong_value_and_no_flag(seed):
    verdict = sweep_jobs.judge(seed, bins=(100, 150), max_pairs=2)
    assert verdict.judged and verdict.error <= 1 and not verdict.flagged, verdict


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, on) for name in sweep_second_order.SOLVERS for on in DEVICES if (on == "cpu") == name.startswith("slab")],
    indirect=["device"],
)
def test_the_second_order_rule_decides_many_pairs_and_none_wrongly(name, device):
    verdicts = [sweep_second_order.judge(seed, name, 80, device) for seed in range(9)]
    assert max(verdict.error for verdict in verdicts) <= 1
    assert sum(verdict.sooner for verdict in verdicts) > sum(verdict.values for verdict in verdicts) / 8


def test_a_trace_of_mass_behind_a_gap_does_not_stall_newtons_method_on_the_other_bins():
    assert sweep.judge(1510)["last_resort"][0] == "right"
