"""The stages of `make test-gpu`, as far as they go without a card. `--rehearse` runs them all, more slowly."""

import pytest

from tests.benchmarks import gpu_rates
from tests.benchmarks.gpu import StageError, Trial
from tests.emulation.machine import Machine, needs_compiler


@needs_compiler
def test_a_job_on_a_card_is_killed_and_resumed(tmp_path):
    assert Trial(None, True, tmp_path).kill_and_resume()[0] == "pass"


@needs_compiler
@pytest.mark.parametrize(
    ("name", "workload"),
    [("dsink", "digits"), ("dsink", "flow"), ("pot", "digits"), ("peak", "digits"), ("divergence", "digits")]
    + [(methods[0], workload) for workload, methods in gpu_rates.METHODS.items()],
)
def test_a_rate_is_measured_at_the_required_accuracy(name, workload):
    with Machine().installed():
        assert gpu_rates.MEASURES[name](gpu_rates.case_of(workload, rehearse=True))[0] > 0


def test_pot_is_given_no_more_plans_than_a_card_holds(monkeypatch):
    case = gpu_rates.case_of("cells", rehearse=True)
    a = case.sources[0]
    targets = case.targets()
    monkeypatch.setattr(gpu_rates, "MAX_POT_ENTRIES", (a > 0).sum() * targets.any(axis=0).sum())
    assert len(targets) == 2 and len(gpu_rates.pot_batched(case, a, targets)[0]()) == 1


def test_each_workload_is_compared_with_its_own_fastest_peer(tmp_path):
    trial = Trial(None, False, tmp_path)
    trial.rates = {("dsink", "digits"): 8e6, ("pot", "digits"): 1e6, ("ott", "digits"): 2e6, ("pot", "text"): 4e6}
    trial.rates |= {("dsink", "text"): 2e6, ("dsink", "cells"): 1e6}
    assert [row.result for row in trial.comparisons()] == ["4.0x", "0.5x", "53%"]


def test_a_stage_that_hangs_is_ended(tmp_path):
    with pytest.raises(StageError, match="not finished after"):
        Trial(None, False, tmp_path).output(0.2, "timeit", "import time; time.sleep(60)")
