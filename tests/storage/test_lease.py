import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
import psutil
import pytest

import dsink
from dsink.storage import lease as leases
from dsink.storage.files import files_at


def leave_holder(files, **fields):
    holder = msgspec.structs.replace(leases.Holder.this_process(), **fields)
    files.write(f"{leases.FOLDER}/7", msgspec.json.encode(holder))
    return holder.token


def test_a_remote_holder_is_respected_until_its_heartbeat_expires(store):
    files = files_at(store)
    leave_holder(files, host="node7")
    with pytest.raises(dsink.BusyError, match="node7"), leases.lease(files):
        pass
    old = leave_holder(files, host="node7", heartbeat=time.time() - leases.EXPIRY_SECONDS - 1)
    with leases.lease(files) as token:
        assert leases.holds(files, token) and not leases.holds(files, old)


def test_a_later_process_with_a_dead_holders_id_holds_nothing(store):
    leave_holder(files_at(store), started=-100.0)
    assert leases.live_holder(files_at(store)) is None


def test_the_heartbeat_is_renewed(store, monkeypatch):
    from tests.processes import wait_until

    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.01)
    files = files_at(store)
    with leases.lease(files):
        first = leases.live_holder(files).heartbeat
        assert wait_until(lambda: leases.live_holder(files).heartbeat > first)
    assert leases.live_holder(files) is None


@pytest.mark.parametrize("round", range(5))
def test_of_runs_that_race_for_a_dead_lease_one_wins(store, round):
    files = files_at(store)
    leave_holder(files, started=-100.0)
    with ExitStack() as held, ThreadPoolExecutor(6) as pool:

        def contend(_):
            with suppress(dsink.BusyError):
                return held.enter_context(leases.lease(files))

        (winner,) = filter(None, pool.map(contend, range(6)))
        assert leases.holds(files, winner)


@pytest.mark.parametrize("names_namespaces", [True, False], ids=["linux", "others"])
def test_a_run_on_another_machine_of_the_same_name_is_judged_by_its_heartbeat(store, monkeypatch, names_namespaces):
    files = files_at(store)
    if not names_namespaces:
        monkeypatch.setattr(leases, "_namespace", lambda: "")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(Path, "read_text", lambda path: "the id of another boot")
        elsewhere.setattr(psutil, "boot_time", lambda: 1000.0)
        token = leave_holder(files, started=-100.0)  # No process here began then.
    assert leases.live_holder(files).token == token
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0)
    assert leases.live_holder(files) is None


@pytest.mark.skipif(os.name != "posix", reason="hidepid is an option of /proc")
@pytest.mark.parametrize("error", [psutil.NoSuchProcess, psutil.AccessDenied], ids=["hidepid=2", "hidepid=1"])
def test_another_users_hidden_run_is_judged_by_its_heartbeat(store, monkeypatch, error):
    files = files_at(store)
    token = leave_holder(files, pid=os.getpid() + 1)
    process = psutil.Process

    def only_ours(pid=None):
        if pid is not None:
            raise error(pid)
        return process()

    def refuse(pid, signal):
        raise PermissionError

    monkeypatch.setattr(psutil, "Process", only_ours)
    monkeypatch.setattr(os, "kill", refuse)
    assert leases.live_holder(files).token == token
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 0)
    assert leases.live_holder(files) is None
