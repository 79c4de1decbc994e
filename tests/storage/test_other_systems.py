"""What Windows, macOS and the simpler file systems refuse, injected on Linux."""

import errno
import fcntl
import io
import itertools
import mmap
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import dsink
from dsink import __main__ as script
from dsink import arrays
from dsink.runtime.driver import detached, rate
from dsink.storage import disk
from dsink.storage import files as files_module
from dsink.storage.files import PARTIAL, files_at

COST = 1 - np.eye(3)
ROWS = np.random.default_rng(0).dirichlet(np.ones(3), 9)
O_BINARY = 1 << 30  # Linux has no such flag.
CTRL_Z = b"\x1a"


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


def assert_a_job_and_its_extension_work(store, client, rows=ROWS):
    dsink.pairwise(rows[:6], cost=COST, value="independence", tile=4, out=store, cluster=client)
    result = dsink.extend(store, rows[6:], cluster=client)
    np.testing.assert_allclose(result, ROWS @ COST @ ROWS.T, rtol=1e-6)
    assert dsink.verify(store, sample=2).ok


@pytest.fixture
def windows(monkeypatch):
    """No folder can be opened, only a file that is open for writing can be synced, and there is no `madvise`.

    A file that is opened for reading and writing in text mode loses a last byte of Ctrl-Z.
    """
    open_path = os.open
    fsync = os.fsync

    def open_as_on_windows(path, flags, *arguments, **options):
        if os.path.isdir(path) and flags & ~O_BINARY in (os.O_RDONLY, os.O_RDWR) and "dir_fd" not in options:
            raise PermissionError(errno.EACCES, "Permission denied")
        if flags == os.O_RDWR:
            Path(path).write_bytes(Path(path).read_bytes().removesuffix(CTRL_Z))
        return open_path(path, flags & ~O_BINARY, *arguments, **options)

    def fsync_if_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        fsync(descriptor)

    for module in (disk, arrays, detached):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(os, "O_BINARY", O_BINARY, raising=False)
    monkeypatch.setattr(os, "open", open_as_on_windows)
    monkeypatch.setattr(os, "fsync", fsync_if_writable)
    monkeypatch.delattr(mmap, "MADV_DONTNEED")


def test_a_job_runs_on_windows_from_a_mapped_file(windows, store, client, tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    assert_a_job_and_its_extension_work(store, client, np.load(tmp_path / "x.npy", mmap_mode="r"))


def test_on_windows_a_file_keeps_a_last_byte_of_ctrl_z(windows, store):
    files_at(store).write("key", b"checksum" + CTRL_Z)
    assert files_at(store).read("key") == b"checksum" + CTRL_Z


def test_on_windows_a_job_waits_for_files_that_others_have_open(windows, store, client, monkeypatch):
    def denied_at_first(call):
        tried = set()

        def denying(path, *arguments, **options):
            if str(path).startswith(str(store)) and path not in tried:
                tried.add(path)
                raise PermissionError(errno.EACCES, "The process cannot access the file")
            return call(path, *arguments, **options)

        return denying

    monkeypatch.setattr(os, "replace", denied_at_first(os.replace))
    monkeypatch.setattr(os, "unlink", denied_at_first(os.unlink))
    monkeypatch.setattr(files_module, "_contents", denied_at_first(files_module._contents))
    result = dsink.pairwise(ROWS, cost=COST, value="independence", tile=4, out=store, cluster=client)
    np.testing.assert_allclose(result, ROWS @ COST @ ROWS.T, rtol=1e-6)
    assert not list(store.glob("work/lease/*"))


def test_on_windows_a_file_that_stays_open_is_reported(windows, store, monkeypatch):
    monkeypatch.setattr(disk, "IN_USE_SECONDS", 0.02)
    monkeypatch.setattr(os, "replace", failing(errno.EACCES))
    with pytest.raises(dsink.StoreError, match="Permission denied"):
        files_at(store).write("key", b"")


@pytest.mark.parametrize("may_leave_the_job_object", [True, False])
def test_on_windows_a_driver_leaves_the_console(windows, monkeypatch, may_leave_the_job_object):
    flags = {"CREATE_NO_WINDOW": 1, "CREATE_NEW_PROCESS_GROUP": 2, "CREATE_BREAKAWAY_FROM_JOB": 4}
    for name, flag in flags.items():
        monkeypatch.setattr(subprocess, name, flag, raising=False)

    def start(command, creationflags):
        if creationflags & 4 and not may_leave_the_job_object:
            raise PermissionError(errno.EACCES, "Access is denied")
        return creationflags

    monkeypatch.setattr(subprocess, "Popen", start)
    assert detached._start_detached(["python"]) == (7 if may_leave_the_job_object else 3)


def test_a_rate_is_measured_within_one_tick_of_a_coarse_clock(monkeypatch):
    monkeypatch.setattr(rate, "time", SimpleNamespace(monotonic=lambda: 5.0, perf_counter=time.perf_counter))
    meter = rate.RateMeter()
    meter.start()
    meter.pairs = 3
    assert meter.recent() > 0 and meter.overall() > 0


@pytest.mark.parametrize(("system", "printed"), [("win32", "é 細".encode()), ("linux", b"\xe9 \\u7d30")])
def test_any_id_can_be_printed_where_the_code_page_lacks_it(monkeypatch, system, printed):
    output = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(script, "sys", SimpleNamespace(platform=system, stdout=output))
    script._print_any_text()
    output.write("é 細")
    assert output.buffer.getvalue() == printed


def test_a_file_url_may_name_a_drive():
    assert files_at("file:///C:/out.zarr").url == str(Path("C:/out.zarr").absolute())
    assert files_at("file:///data/out.zarr").url == "/data/out.zarr"


def test_on_macos_the_drive_is_flushed_once_before_files_are_named_and_once_after(store, monkeypatch):
    events = []
    replace = os.replace
    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: events.append(command))
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("fsync"))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    with files_at(store).batch() as batch:
        batch.write("c/0", b"0")
        batch.write("c/1", b"1")
    assert events == ["fsync", "fsync", 51, "rename", "rename", "fsync", "fsync", 51]

    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOTSUP))  # As on an SMB mount.
    files_at(store).write("key", b"kept")
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.EIO))
    with pytest.raises(dsink.StoreError, match="Input/output error"):
        files_at(store).write("key", b"lost")
    assert files_at(store).read("key") == b"kept"


def test_a_folder_that_finder_or_explorer_has_shown_is_still_empty(store):
    store.mkdir()
    for name in (".DS_Store", "._work", "desktop.ini"):
        (store / name).touch()
    assert files_at(store).is_blank()
    (store / "notes.txt").touch()
    assert not files_at(store).is_blank()


def test_a_job_runs_without_hard_links_syncs_of_folders_or_sizes(store, client, monkeypatch):
    fsync = os.fsync
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "fsync", lambda fd: (failing(errno.EINVAL) if os.path.isdir(fd) else fsync)(fd))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=0, used=0, free=0))
    assert_a_job_and_its_extension_work(store, client)


def test_without_hard_links_one_of_two_rivals_creates_a_file_in_any_order_of_their_steps(tmp_path, monkeypatch):
    rival = threading.local()
    turns = threading.Condition()

    def in_turn(call):
        def step(*arguments):
            with turns:
                assert turns.wait_for(lambda: not order or order[0] == rival.name, timeout=30)
                del order[:1]
                turns.notify_all()
                return call(*arguments)

        return step

    def create(name):
        rival.name = name
        try:
            return files.create("lease", name.encode())
        finally:
            with turns:
                order[:] = [other for other in order if other != name]
                turns.notify_all()

    steps = {"dsink.storage.files.open": open, "os.listdir": os.listdir, "os.unlink": os.unlink}
    steps |= {"os.path.lexists": os.path.lexists, "os.rename": os.rename}
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(os, "link", failing(errno.EPERM))
        patch.setattr(os, "fsync", lambda descriptor: None)
        patch.setattr("dsink.storage.files.random", SimpleNamespace(uniform=lambda low, high: time.time() % 0.002))
        for name, call in steps.items():
            patch.setattr(name, in_turn(call), raising=False)
        for number, turns_of_a in enumerate(itertools.combinations(range(10), 5)):
            order = ["a" if turn in turns_of_a else "b" for turn in range(10)]
            files = files_at(tmp_path / str(number))
            winners = [name for name, won in zip("ab", pool.map(create, "ab"), strict=True) if won]
            assert winners == [(files.root / "lease").read_text()], turns_of_a


def test_without_hard_links_a_killed_rival_blocks_nobody(store, monkeypatch):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    files = files_at(store)
    with monkeypatch.context() as killed, pytest.raises(SystemExit):
        killed.setattr(os, "rename", lambda *paths: sys.exit())
        killed.setattr(os, "unlink", lambda path: None)
        files.create("lease", b"killed")
    assert files.names(PARTIAL) and files.read("lease") is None
    assert (files.create("lease", b"1"), files.create("lease", b"2"), files.read("lease")) == (True, False, b"1")
    assert not files.names(PARTIAL)
