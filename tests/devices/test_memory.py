"""Work is checked against the limit that binds this process, and that may not be the machine's."""

import resource
import tracemalloc
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import dsink
from dsink.cli import main
from dsink.costs import grid
from dsink.devices import memory
from dsink.devices.memory import memory_limit, require_memory, workers_elsewhere
from dsink.samples.histograms import Histograms

LIMIT = 4_500_000_000


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lay out this process's cgroups, and their files."""

    def lay_out(own, files):
        for name, text in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    return lay_out


@pytest.fixture
def container(cgroups):
    cgroups("0::/", {"memory.max": LIMIT})


@contextmanager
def ulimit(kind, size):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def tiny_rows(bins, filled=3):
    places = np.random.default_rng(0).choice(bins, 4 * filled, replace=False)
    return sparse.csr_array((np.ones(4 * filled), places, np.arange(5) * filled), (4, bins))


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/", {"memory.max": LIMIT, "memory.low": 1000}),
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": LIMIT, "slurm/job_7/step_0/memory.max": "max"}),
        ("0::/user.slice", {"user.slice/memory.max": 2 * LIMIT, "user.slice/memory.high": LIMIT}),
        ("5:cpu:/\n4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": LIMIT}),
        (
            "4:memory,hugetlb:/slurm/job_7\n0::/",
            {"memory/slurm/job_7/memory.limit_in_bytes": LIMIT, "memory/memory.limit_in_bytes": 2**63 - 4096},
        ),
    ],
    ids=["v2 container", "v2 parent", "v2 high", "v1 container", "v1 job"],
)
def test_a_cgroup_limits_memory(cgroups, own, files):
    cgroups(own, files)
    assert str(memory_limit()) == "this container (cgroup) has 4.5 GB"


def test_a_slurm_job_limits_memory_on_its_own_node(cgroups, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)
    assert memory_limit().size == psutil.virtual_memory().total
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    assert memory_limit()[:2] == ("this Slurm job has", 3000 * 2**20)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    assert memory_limit().size == 2000 * 2**20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")  # This means the whole node.
    assert memory_limit().size == psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("kind", "flag", "field"), [(resource.RLIMIT_AS, "-v", "vms"), (resource.RLIMIT_DATA, "-d", "data")]
)
def test_ulimit_counts_what_the_process_holds_already(kind, flag, field):
    with ulimit(kind, getattr(psutil.Process().memory_info(), field) + 10**9):
        require_memory(0.5e9, "this", "do less")
        with pytest.raises(
            dsink.InputError, match=f"this needs 1.1 GB of memory, and `ulimit {flag}` allows .* in use"
        ):
            require_memory(1.1e9, "this", "do less")


def test_a_small_login_shell_does_not_limit_workers_elsewhere(container):
    with workers_elsewhere(True):
        require_memory(LIMIT, "a pair", "do less", on_worker=True)
        with pytest.raises(dsink.InputError, match="container"):
            require_memory(LIMIT, "a cost", "do less")
    with pytest.raises(dsink.InputError, match="container"):
        require_memory(LIMIT, "a pair", "do less", on_worker=True)


def test_what_a_container_cannot_hold_is_refused_before_work_starts(container, store, monkeypatch):
    monkeypatch.setattr(dsink.Grid, "median", lambda self: 1e4)  # The real one takes seconds.
    cube = dsink.Grid((512,) * 3, "sqeuclidean")
    with pytest.raises(dsink.InputError, match=r"Features on 20,000 bins needs 6\.4 GB of memory, .* has 4\.5 GB"):
        dsink.pairwise(np.ones((4, 20_000)), cost=dsink.Features(), out=store)
    with pytest.raises(dsink.InputError, match="of 4 x 1,073,741,824, needs"):
        dsink.pairwise(tiny_rows(1024**3), cost=dsink.Grid((1024,) * 3), out=store)
    monkeypatch.setattr("dsink.problem.spec.BYTES_PER_BIN", 0)  # The tests' own process may hold gigabytes.
    with pytest.raises(dsink.InputError, match="a pair on the whole grid of 134,217,728 bins needs"):
        dsink.pairwise(tiny_rows(512**3, 6000), cost=cube, out=store)
    monkeypatch.setattr("dsink.problem.limits.GRIDS_PER_PAIR", 0)
    with pytest.raises(dsink.InputError, match="bounding 4 rows on a grid of 134,217,728 bins needs"):
        dsink.neighbors(tiny_rows(512**3, 130_000), k=1, cost=cube, value="divergence", tile=4, out=store)
    assert not store.exists()


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cityblock"])
def test_a_large_grid_has_its_exact_median_and_blocks_without_its_coordinates(monkeypatch, metric):
    monkeypatch.setattr(grid, "HELD_BINS", 50)
    monkeypatch.setattr(grid, "MEDIAN_SAMPLE", 400)
    cost = dsink.Grid((7, 4, 9), metric, (1, 0.3, 2))
    points = np.indices((7, 4, 9)).reshape(3, -1).T * [1, 0.3, 2]
    true = cdist(points, points, metric)
    assert cost.median() == pytest.approx(np.median(true), rel=1e-12)
    np.testing.assert_array_equal(cost.block(np.array([3, 251]), np.arange(252)), true[[3, 251]])
    assert "coordinates" not in vars(cost)


def test_tiny_rows_on_a_large_grid_take_no_more_than_was_checked(client, monkeypatch):
    monkeypatch.setattr(grid, "HELD_BINS", 2**15)
    monkeypatch.setattr(grid, "MEDIAN_SAMPLE", 2**14)
    cost = dsink.Grid((100,) * 3)
    rows = tiny_rows(cost.bins, filled=1)
    points = np.stack(np.unravel_index(rows.indices, cost.shape), axis=1)
    dsink.pairwise(tiny_rows(64, filled=1), cost=dsink.Grid((4,) * 3), cluster=client)  # This loads the solver.
    found, peak = peak_bytes(lambda: dsink.pairwise(rows, cost=cost, cluster=client).to_numpy())
    np.testing.assert_allclose(found, cdist(points, points), rtol=1e-3, atol=1e-2)
    assert peak < dsink.problem.spec.BYTES_PER_BIN * cost.bins


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_features_takes_no_more_than_was_checked(metric):
    rows = np.random.default_rng(0).random((5, 2000))
    (cost, _), peak = peak_bytes(lambda: dsink.Features(metric).measure(Histograms.of(rows, "x")))
    true = cdist(rows.T, rows.T, metric)
    np.testing.assert_allclose(cost.values[::7], true[::7] / true.max(), atol=1e-7)
    assert peak < 1.02 * 16 * 2000**2


def test_an_allocation_that_no_check_foresaw_names_the_limit(container, monkeypatch, capsys, store):
    def exhaust(*arguments, **options):
        return np.empty(2**60, np.uint8)

    monkeypatch.setattr(dsink.Grid, "median", exhaust)
    with pytest.raises(dsink.JobError, match=r"memory ran out \(Unable to allocate.*has 4\.5 GB"):
        dsink.pairwise(np.ones((2, 3)), cost=dsink.Grid(3))
    monkeypatch.setattr("dsink.runtime.doctor.diagnose", exhaust)
    assert main(["doctor"]) == 1
    assert "dsink: error: memory ran out" in capsys.readouterr().err
