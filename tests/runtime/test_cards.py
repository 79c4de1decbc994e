"""Whole jobs on emulated cards, with real Dask workers and real stores."""

import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
from distributed import Client, LocalCluster

import dsink
from dsink.cli import main
from dsink.devices import gpu
from dsink.errors import DsinkWarning
from dsink.kinds.matrix.solve import MatrixSolver
from dsink.runtime.clusters import gpus
from dsink.runtime.clusters.gpus import local_layout
from dsink.solvers.checks import CHECKS
from dsink.solvers.selftest import SKIP
from tests.emulation.machine import Machine, environment, machine_of, needs_compiler
from tests.problems import assert_promise
from tests.processes import DIGITS, LOOPBACK, wait_until

pytestmark = needs_compiler

COST = dsink.Grid((8, 8)).block(np.arange(64), np.arange(64))
FEW_CHECKS = ",".join(
    CHECKS.keys() - {"dense/balanced/float32", "pair/matrix/balanced/float32"}
)  # The others are skipped.


def solved_by(store):
    """The devices and the paths that the store's records name."""
    from dsink.kinds import open_store
    from dsink.storage.files import files_at
    from dsink.tiling import Tile

    opened = open_store(files_at(store))
    records = [opened.tiles.record(Tile(*map(int, tile))) for tile in np.argwhere(opened.tiles.tiling.tiles_to_solve())]
    return {record.device for record in records}, {
        "+".join(sorted(name for name, work in record.solvers.items() if work.pairs)) for record in records
    }


@pytest.fixture(scope="module")
def on_cpu(digits):
    return dsink.pairwise(digits[:24], device="cpu", dtype="float64", tol=1e-8).to_numpy()


@pytest.fixture(autouse=True)
def no_job_is_small(monkeypatch):
    monkeypatch.setattr(gpus, "SMALL_JOB_SECONDS", 0)


@pytest.fixture
def no_cards():
    def load_cupy():
        raise gpu.NoGpuError("this machine has no NVIDIA driver; install one, and then dsink's cuda12 or cuda13 extra")

    gpu._find_cards.cache_clear()
    with mock.patch.object(gpu, "load_cupy", load_cupy):
        yield


def test_one_worker_takes_the_first_card_that_it_can_use_and_leaves_it_empty(digits, store, on_cpu):
    with machine_of(["full", "faulty", "sound", "sound"]).installed() as machine:
        assert local_layout(None, "gpu")[0] == 4
        with pytest.warns(DsinkWarning, match="gpu 0: emulated card is full|gpu 1: emulated card failed"):
            found = dsink.pairwise(digits[:24], out=store, tile=4, workers=1, device="gpu").to_numpy()
    assert_promise(found, on_cpu, COST)
    assert solved_by(store) == ({"gpu 2: emulated card"}, {"cuda.block_per_pair/float32"})
    wait_until(lambda: not any(card.used for card in machine.cards), 20)


def test_windows_starts_no_process_for_a_card(monkeypatch):
    monkeypatch.setattr(gpus, "sys", mock.Mock(platform="win32"))
    with machine_of(["sound", "sound"]).installed():
        assert gpus.local_cards(None, "auto") == gpus.local_cards(2, "gpu") == 1
        assert gpus.local_cards(None, "cpu") == 0


def test_a_list_of_pairs_on_a_card(digits, store, on_cpu):
    """The last row is empty, which no kernel may be shown."""
    pairs = np.random.default_rng(0).integers(25, size=(60, 2))
    rows = np.concatenate([digits[:24], 0 * digits[:1]])
    with Machine().installed(), pytest.warns(DsinkWarning, match="empty"):
        found = dsink.paired(rows, pairs=pairs, unknown_bins="ignore", out=store, tile=32, device="gpu").values
        corner = dsink.pairwise(rows[22:], unknown_bins="ignore", device="gpu").to_numpy()
    has_value = pairs.max(axis=1) < 24
    assert_promise(found[has_value], on_cpu[*pairs[has_value].T], COST)
    assert_promise(corner[:2, :2], on_cpu[22:, 22:], COST)
    assert np.isnan(found[~has_value]).all() and np.isnan(corner[2]).all()
    assert solved_by(store) == ({"gpu 0: emulated card"}, {"cuda.block_per_pair/float32"})


def test_auto_compiles_nothing_for_a_small_job_or_for_the_small_rest_of_one(digits, store, monkeypatch):
    monkeypatch.undo()
    compiled = []
    with Machine(edit=lambda code: compiled.append(code) or code).installed():
        dsink.pairwise(digits[:24], out=store, tile=8)
        dsink.estimate(digits[:24], lams=[])
        assert solved_by(store)[0] == {"cpu"} and not compiled

        monkeypatch.setattr(gpus, "SMALL_JOB_SECONDS", 1e-3)  # About 160 of these pairs.
        dsink.pairwise(digits[:24], out=store, tile=8, overwrite=True)
        assert solved_by(store)[0] == {"gpu 0: emulated card"} and compiled
        (store / "work/tiles/0.1").unlink()
        dsink.resume(store)
        assert solved_by(store)[0] == {"gpu 0: emulated card", "cpu"}


def test_a_kernel_that_is_set_aside_is_reported_once_and_the_values_are_right(digits, store, on_cpu):
    machine = Machine(edit=lambda code: code.replace("column_total.total * v[j]", "column_total.total * v[j] * 1.01f"))
    with (
        machine.installed(),
        pytest.warns(DsinkWarning, match="failed the self-test 'pair/matrix/balanced/float32'") as caught,
    ):
        found = dsink.pairwise(digits[:24], out=store, tile=12, workers=1, device="gpu").to_numpy()
    assert sum(warning.category is DsinkWarning for warning in caught) == 1
    assert_promise(found, on_cpu, COST)
    assert solved_by(store)[1] == {"cuda.dense/float32"}


def test_a_card_that_fails_is_left_loudly_or_refused(digits, store, capsys):
    machine = Machine()
    machine.cupy.asnumpy = lambda array: np.zeros(array.shape)
    with machine.installed():
        with pytest.warns(DsinkWarning, match="solving on the CPU, because gpu 0: emulated card failed"):
            dsink.pairwise(digits[:4], out=store, workers=1)
        assert solved_by(store)[0] == {"cpu"}
        with pytest.raises(dsink.DsinkError, match="device is 'gpu', but gpu 0: emulated card failed"):
            dsink.pairwise(digits[:4], workers=1, device="gpu")
        assert main(["doctor"]) == 1
        assert re.search("card +FAILED", capsys.readouterr().out)
        assert main(["doctor", "--device", "gpu"]) == 2


def test_a_job_goes_on_on_the_cpu_when_the_cards_context_is_lost(digits, store, on_cpu, monkeypatch):
    machine = Machine()
    finish = MatrixSolver._finish

    def lose_context(*given):
        found = [*finish(*given)]
        machine.sticky_error = "cudaErrorIllegalAddress"
        return found

    monkeypatch.setattr(MatrixSolver, "_finish", lose_context)
    with machine.installed(), pytest.warns(DsinkWarning, match="solving on the CPU, because .* refuses every call"):
        found = dsink.pairwise(digits[:24], out=store, tile=4, workers=1).to_numpy()
    assert_promise(found, on_cpu, COST)
    assert "cpu" in solved_by(store)[0]


def test_the_exact_distance_says_that_it_stays_on_the_cpu(digits, store):
    with Machine().installed(), pytest.warns(DsinkWarning, match="emd is solved on the CPU"):
        dsink.pairwise(digits[:4], value="emd", out=store, workers=1, device="gpu")
    assert solved_by(store)[0] == {"cpu"}


def test_without_a_gpu_asking_for_one_exits_2_before_any_work(no_cards, store, capsys):
    assert main(["run", f"{DIGITS}:images", "-o", str(store), "--device", "gpu", "--workers", "1"]) == 2
    assert "cuda12 or cuda13" in capsys.readouterr().err and not store.exists()
    assert main(["doctor"]) == 0
    assert "gpu: none, because this machine has no NVIDIA driver" in capsys.readouterr().out


@contextmanager
def worker_process(address, env):
    options = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard", "--no-nanny", "--nthreads=1"]
    command = [sys.executable, "-m", "distributed.cli.dask_worker", address, *options]
    with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_cluster_may_mix_devices_and_its_client_needs_no_gpu(no_cards, digits, store, on_cpu, capsys):
    """The GPU worker sees several cards and must take only the first, as those of dask-cuda do."""
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(1, 1, processes=False, memory_limit=0, **LOOPBACK))
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.enter_context(worker_process(cluster.scheduler_address, environment(2) | {SKIP: FEW_CHECKS}))
        client.wait_for_workers(2, 120)

        assert main(["doctor", "--cluster", cluster.scheduler_address]) == 0
        report = capsys.readouterr().out
        assert (
            len(re.findall("dense/balanced/float32 +ok", report)) == report.count("gpu: none") == 1
            and "gpu 1" not in report
        )

        assert_promise(dsink.pairwise(digits[:24], out=store, tile=2, cluster=client).to_numpy(), on_cpu, COST)
        assert solved_by(store)[0] == {"cpu", "gpu 0: emulated card"}
        dsink.pairwise(digits[:8], out=store, tile=2, cluster=client, device="gpu", overwrite=True)
        assert solved_by(store)[0] == {"gpu 0: emulated card"}
