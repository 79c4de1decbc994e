"""dsink inside someone else's program, which has threads, forks, and runs for months."""

import gc
import os
import pickle
import sys
import threading

import joblib
import numpy as np
import psutil
import pytest
from distributed import Client

import dsink
from dsink.api.progress import showing_progress
from dsink.cli import main
from dsink.estimators import SinkhornNeighbors, SinkhornTransformer
from dsink.runtime.clusters import connect
from dsink.storage.files import files_at
from dsink.storage.lease import live_holder
from tests.processes import python, records, started
from tests.services import DaskProcesses, listening_hosts, no_driver_left, wait_until

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
ROWS = np.random.default_rng(0).random((6, 8))
COST = dsink.Grid(8)
PRELUDE = """
import multiprocessing, os, sys, threading, time
import numpy as np, dsink
rows = np.random.default_rng(0).random((6, 8))
def job(**options):
    return dsink.pairwise(rows, cost=dsink.Grid(8), progress=False, **options)
def in_a_child(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function).get(200)
"""


@pytest.fixture(scope="module")
def expected():
    return dsink.pairwise(ROWS, cost=COST).to_numpy()


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """The address of a scheduler and a worker in processes of their own."""
    with DaskProcesses(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.worker()
        with Client(cluster.address, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=120)
        yield cluster.address


@pytest.mark.parametrize("verb", ["run", "submit"])
def test_a_local_job_listens_nowhere(digits, store, tmp_path, verb):
    np.save(tmp_path / "x.npy", digits)
    with no_driver_left(store), started(verb, tmp_path / "x.npy", "-o", store, "--tile", 4, "--tol", 1e-9):
        wait_until(lambda: records(store))
        driver = live_holder(files_at(store)).pid
        assert not listening_hosts(driver) and not psutil.Process(driver).net_connections()


def test_jobs_in_threads_leave_the_process_as_they_found_it():
    python(
        PRELUDE
        + """
import copy, logging, signal, warnings, dask, distributed, threadpoolctl, zarr
from concurrent.futures import ThreadPoolExecutor
from tornado.iostream import SSLIOStream
def state():
    loggers = {name: logging.getLogger(name) for name in ("", "dsink", "distributed", "distributed.batched", "tornado")}
    return (
        copy.deepcopy([dask.config.config, zarr.config.to_dict(), dict(os.environ), np.geterr()]),
        {name: (logger.level, len(logger.handlers)) for name, logger in loggers.items()},
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        dict(vars(SSLIOStream)),
    )
def threads():
    return [library["num_threads"] for library in threadpoolctl.threadpool_info()]
before = state()
first = job().to_numpy()
threadpoolctl.threadpool_limits(2)
blas, filters = threads(), list(warnings.filters)
with ThreadPoolExecutor(4) as pool:
    assert all((found.to_numpy() == first).all() for found in pool.map(lambda _: job(), range(40)))
assert state() == before and threads() == blas and warnings.filters == filters
assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("dsink")]
"""
    )


def test_two_bars_that_end_in_any_order_leave_the_standard_streams_as_they_were(monkeypatch):
    for name, value in {"TERM": "xterm", "FORCE_COLOR": "1", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    status = dsink.pairwise(ROWS, cost=COST).status()
    out, err = sys.stdout, sys.stderr
    displays = [showing_progress(True), showing_progress(True)]
    for display in displays:
        display.__enter__()(status)
    assert sys.stdout is out and sys.stderr is not err
    for display in displays:
        display.__exit__(None, None, None)
    assert sys.stdout is out and sys.stderr is err


def test_nothing_is_kept_of_a_job_that_has_ended():
    def objects_after(jobs):
        for _ in range(jobs):
            dsink.pairwise(ROWS, cost=COST).to_numpy()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(5)
    assert objects_after(50) - before < 50 * 10  # A job makes tens of thousands.


@forks
def test_a_forked_child_runs_jobs_during_and_after_those_of_its_parent():
    python(
        PRELUDE
        + """
def matrix():
    return job().to_numpy()
first = matrix()
assert (in_a_child(matrix) == first).all()
stop = threading.Event()
def keep_busy():
    while not stop.is_set():
        dsink.pairwise(np.random.default_rng(1).random((400, 8)), cost=dsink.Grid(8), tol=1e-7, progress=False)
busy = threading.Thread(target=keep_busy, daemon=True)
busy.start()
time.sleep(0.3)
assert (in_a_child(matrix) == first).all()
stop.set()
busy.join()
"""
    )


@forks
def test_a_forked_child_repeats_any_call_of_its_parent(tmp_path):
    python(
        PRELUDE
        + f"""
import dask.array, pandas, zarr
os.chdir({str(tmp_path)!r})
pandas.DataFrame(rows).to_parquet("x.parquet")
zarr.create_array("x.zarr", data=rows)
cost = dsink.Grid(8)
index = dsink.Index.build(rows, cost=cost, out="index.zarr")
def calls():
    sources = (dask.array.from_array(rows, chunks=2) + 0, "x.parquet", "x.zarr")
    return [
        *(dsink.pairwise(source, cost=cost).to_numpy() for source in sources),
        *(each.query(rows, k=2).distances for each in (index, dsink.Index.open("index.zarr"))),
        dsink.distance(*rows[:2], cost=cost),
        dsink.submit(rows, cost=cost, out=f"{{os.getpid()}}.zarr").result(200).to_numpy(),
    ]
np.testing.assert_equal(calls(), in_a_child(calls))
"""
    )


@forks
def test_a_forked_child_does_not_wait_for_its_parents_client(remote, tmp_path):
    python(
        PRELUDE
        + f"""
from distributed import Client
client = Client({remote!r})
first = job().to_numpy()
client.submit(len, np.ones(10**7).tobytes()).result()  # A large message starts one of Dask's threads.
def unnamed():
    return job().to_numpy()
def by_address():
    return job(cluster={remote!r}).to_numpy()
def inherited():
    try:
        job(cluster=client)
    except dsink.InputError as error:
        return str(error)
assert (in_a_child(unnamed) == first).all() and (in_a_child(by_address) == first).all()
assert "made before this process was forked" in in_a_child(inherited)
"""
    )


@forks
def test_a_temporary_result_outlasts_a_child_and_serves_one_that_outlasts_it():
    folder = python(
        PRELUDE
        + """
result = job()
first = result.to_numpy()
if not os.fork():
    sys.exit(0)
os.wait()
assert (result.to_numpy() == first).all()
print(result.path, flush=True)
let_go = multiprocessing.Event()
def read(result):
    let_go.wait()
    assert (result.to_numpy() == first).all()
child = multiprocessing.get_context("fork").Process(target=read, args=[result])
child.start()
del result
let_go.set()
child.join()
assert child.exitcode == 0
"""
    )
    assert "dsink-" in folder and not os.path.exists(folder.strip())


@pytest.mark.parametrize(
    ("call", "options", "read"),
    [
        (dsink.pairwise, {}, lambda result: result.to_numpy()),
        (dsink.neighbors, {"k": 2}, lambda found: found.distances),
        (dsink.paired, {"pairs": [[0, 1], [2, 5]]}, lambda pairs: pairs.values),
    ],
)
def test_a_pickle_of_a_temporary_result_is_whole(call, options, read):
    result = call(ROWS, cost=COST, **options)
    values, path, pickled = read(result), result.path, pickle.dumps(result)
    del result
    gc.collect()
    assert not os.path.exists(path)
    copy = pickle.loads(pickled)
    np.testing.assert_array_equal(read(copy), values)
    path = copy.path
    del copy
    gc.collect()
    assert not os.path.exists(path)


def test_a_joblib_worker_returns_its_result(expected):
    (result,) = joblib.Parallel(2)([joblib.delayed(dsink.pairwise)(ROWS, cost=COST)])
    joblib.externals.loky.get_reusable_executor().shutdown()
    np.testing.assert_array_equal(result.to_numpy(), expected)


def test_a_lazy_array_keeps_its_temporary_result_and_does_not_carry_it(remote):
    rows = np.random.default_rng(0).random((300, 8))
    lazy = dsink.pairwise(rows, cost=COST).to_dask()
    gc.collect()
    assert len(pickle.dumps(lazy)) < lazy.nbytes / 10
    with Client(remote, set_as_default=False) as client:
        np.testing.assert_array_equal(lazy.compute(scheduler=client), lazy.compute(scheduler="synchronous"))


def test_a_job_inside_a_dask_task_does_not_wait_for_the_thread_that_it_holds(remote, expected):
    def task(rows):
        from distributed import get_client

        get_client()  # As joblib's Dask backend does.
        return dsink.pairwise(rows, cost=dsink.Grid(8)).to_numpy()

    with Client(remote, set_as_default=False) as client:
        np.testing.assert_array_equal(client.submit(task, ROWS).result(200), expected)


@pytest.mark.parametrize("estimator", [SinkhornTransformer(COST), SinkhornNeighbors(COST, n_neighbors=2)])
def test_estimators_work_under_a_client_of_an_address(remote, estimator, monkeypatch, recwarn):
    def fitted():
        found = estimator.fit_transform(ROWS)
        return found.toarray() if hasattr(found, "toarray") else found

    def tasks_run():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    here = fitted()
    with Client(remote) as client:
        before = tasks_run()
        np.testing.assert_array_equal(fitted(), here)
        assert tasks_run() > before and not [each for each in recwarn if each.category is dsink.DsinkWarning]

        can_write = connect.workers_can_write
        monkeypatch.setattr(connect, "workers_can_write", lambda client, folder: can_write(client, f"{folder}/absent"))
        with pytest.warns(dsink.DsinkWarning, match="the estimator solves here"):
            np.testing.assert_array_equal(fitted(), here)
        with pytest.raises(dsink.InputError, match="needs out="):
            dsink.pairwise(ROWS, cost=COST)


def test_any_object_that_dask_takes_for_a_cluster_is_one(remote, expected, store):
    class Gateway:
        scheduler_address = remote
        status = "running"

        def __await__(self):
            yield from ()

    np.testing.assert_array_equal(dsink.pairwise(ROWS, cost=COST, cluster=Gateway(), out=store).to_numpy(), expected)


def test_the_number_of_workers_has_a_limit_and_idle_ones_cost_nothing(expected, store, tmp_path, capsys, monkeypatch):
    np.save(tmp_path / "x.npy", ROWS)
    assert main(["run", str(tmp_path / "x.npy"), "--grid", "8", "-o", str(store), "--workers", "100000"]) == 2
    assert "the limit is 1,024" in capsys.readouterr().err and not store.exists()
    with pytest.raises(dsink.InputError, match="1024"):
        dsink.pairwise(ROWS, cost=COST, cluster={"workers": 1025})

    names = []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (names.append(thread.name), start(thread)))
    np.testing.assert_array_equal(dsink.pairwise(ROWS, cost=COST, workers=1024).to_numpy(), expected)
    assert [name for name in names if name.startswith("dsink-local")] == ["dsink-local-0"]
