"""A few of the seeded problems of tests/benchmarks/sweep_variants.py, and those that once went wrong."""

import pytest

from tests.benchmarks.sweep_variants import judge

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
