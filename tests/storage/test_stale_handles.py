"""A shared file system that fails for a moment, as NFS does when another machine has just replaced a file."""

import builtins
import errno
import io
import os
from contextlib import contextmanager

import numpy as np
import pytest

import dsink
from dsink.storage import retries


@contextmanager
def failing_once(store, number=errno.ESTALE):
    """The first call of each kind on each of the store's files fails. Yields the calls that did."""
    failed = set()

    def failing(function, place):
        def call(*arguments, **options):
            path = str(arguments[place])
            is_temporary = "partial" in path.removeprefix(str(store))
            if path.startswith(str(store)) and not is_temporary and (function, path) not in failed:
                failed.add((function, path))
                raise OSError(number, os.strerror(number))
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name, place in ((builtins, "open", 0), (io, "open", 0), (os, "listdir", 0), (os, "replace", 1)):
            patch.setattr(module, name, failing(getattr(module, name), place))
        yield failed


def test_a_job_and_its_watcher_go_on_after_stale_handles(client, digits, store):
    expected = dsink.pairwise(digits[:8], cluster=client).to_numpy()
    with failing_once(store) as failed:
        values = dsink.pairwise(digits[:8], out=store, workers=1).to_numpy()
    assert {"distances/c/0/0", "work/summary"} <= {os.path.relpath(path, store) for _, path in failed}
    np.testing.assert_array_equal(values, expected)
    job = dsink.Job(store)
    with failing_once(store) as failed:
        assert job.wait(0).state == "complete"
    assert failed


def test_only_a_fault_that_may_pass_is_repeated(client, digits, store, monkeypatch):
    job = dsink.Job(dsink.pairwise(digits[:2], out=store, cluster=client).path)
    with failing_once(store, errno.EIO), pytest.raises(dsink.StoreError, match=os.strerror(errno.EIO)):
        job.wait()
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0)
    with failing_once(store), pytest.raises(dsink.StoreError, match=os.strerror(errno.ESTALE)):
        job.wait()
