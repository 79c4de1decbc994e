import os
import signal

import numpy as np
import pytest

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for subprocesses: the tests already fill the cores
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"  # The profiler can deadlock Python 3.11.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background job would ignore Ctrl-C.


@pytest.fixture(scope="session")
def digits():
    """Real 8 x 8 images."""
    from tests.processes import DIGITS

    return np.load(DIGITS)["images"]


@pytest.fixture
def store(tmp_path):
    """A path at which there is no store yet."""
    return tmp_path / "out.zarr"


@pytest.fixture(scope="session")
def client():
    """Real Dask workers on loopback, shared by the tests that are not about starting them."""
    from distributed import Client, LocalCluster

    from tests.processes import LOOPBACK

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=False, memory_limit=0, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def active_client(client):
    """Jobs that name no cluster run on the shared one."""
    with client.as_current():
        yield
