"""Stores on a real S3 server, on loopback and with dummy keys."""

import os
import pickle
import threading
import traceback
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import zarr

import dsink
from dsink.storage.files import files_at
from dsink.storage.zarr_store import ZarrStore
from tests.services import KEYS, DaskProcesses, aws_environment, no_driver_left, s3_server, wait_until


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as address:
        yield address


@pytest.fixture(autouse=True)
def environment(endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(endpoint).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def url():
    return f"s3://bucket/{uuid.uuid4().hex}/my matrix é.zarr"


@pytest.fixture(scope="module")
def expected(digits):
    return dsink.pairwise(digits[:32], tile=8, workers=1).to_numpy()


def has_no_secret(data):
    return not any(secret.encode() in data for secret in KEYS.values())


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_files_behave_alike_on_disk_and_on_s3(kind, url, tmp_path):
    place = url if kind == "s3" else str(tmp_path / "store")
    files, sibling = files_at(place), files_at(f"{place}2")
    sibling.write("a/b", b"other")
    assert files.is_blank()
    assert (files.read("a/b"), files.names("a")) == (None, [])
    for key in ("a/b", "a/c/d", "ab/e"):
        files.write(key, key.encode())
    assert (files.read("a/b"), sorted(files.names("a")), files.is_blank()) == (b"a/b", ["b", "c"], False)
    assert (dict(files.sizes("a")), dict(files.sizes("none"))) == ({"b": 3, "c/d": 5}, {})
    assert (files.create("new", b"1"), files.create("new", b"2"), files.read("new")) == (True, False, b"1")
    files.delete("new")
    files.delete("new")
    files.delete_folder("a")
    assert (files.names("a"), files.read("new"), files.read("ab/e")) == ([], None, b"ab/e")
    assert sibling.read("a/b") == b"other"


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_a_log_can_be_read_while_it_is_written(kind, url, tmp_path, monkeypatch):
    monkeypatch.setattr("dsink.storage.s3.LOG_UPLOAD_SECONDS", 0.05)
    files = files_at(url if kind == "s3" else tmp_path)
    with files.appending("work/logs/a.log") as log:
        os.write(log.fileno(), b"first\n")
        wait_until(lambda: files.read("work/logs/a.log") == b"first\n")
        os.write(log.fileno(), b"last\n")
    assert files.read("work/logs/a.log") == b"first\nlast\n"


def test_a_matrix_is_stored_repaired_and_overwritten(client, digits, expected, url):
    result = dsink.pairwise(digits[:32], tile=8, out=url, cluster=client)
    np.testing.assert_array_equal(result.to_numpy(), expected)
    files = files_at(url)
    np.testing.assert_array_equal(zarr.open_group(ZarrStore(files), mode="r")["distances"][...], expected)
    assert has_no_secret(pickle.dumps(result))
    assert pickle.loads(pickle.dumps(result))[3, 20] == expected[3, 20]

    files.write("distances/c/0/1", b"damaged")
    assert [*dsink.verify(url, sample=5).damaged] == [(0, 1)]
    assert dsink.status(url).state == "incomplete"
    np.testing.assert_array_equal(dsink.resume(url, cluster=client).to_numpy(), expected)

    with pytest.raises(dsink.InputError, match="holds another job"):
        dsink.pairwise(digits[:8], tile=8, out=url, cluster=client)
    dsink.pairwise(digits[:8], tile=8, out=url, overwrite=True, cluster=client)
    assert files.names("work/tiles") == ["0.0"]
    with pytest.raises(dsink.InputError, match="not a dsink store"):
        dsink.pairwise(digits[:8], out=url.rpartition("/")[0], overwrite=True, cluster=client)


def test_each_process_of_a_submitted_job_uses_its_own_credentials(digits, expected, url, tmp_path):
    with no_driver_left(url), DaskProcesses(tmp_path) as cluster:
        job = dsink.submit(digits[:32], tile=8, out=url, cluster=cluster.address)
        cluster.worker(env={name: value for name, value in os.environ.items() if name not in KEYS})
        wait_until(lambda: "no credentials" in (job.status().error or ""))
        cluster.worker()
        np.testing.assert_array_equal(job.result(240).to_numpy(), expected)
    files = files_at(url)
    log = files.read(job.status().log.removeprefix(f"{url}/")).decode()
    assert "no credentials" in log and "the job is complete" in log
    assert all(has_no_secret(files.read(key)) for key, _ in files.sizes(""))
    assert all(has_no_secret(log.read_bytes()) for log in tmp_path.glob("*.log"))


def test_a_profile_gives_the_keys(url, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[lab]\naws_access_key_id = DUMMY\naws_secret_access_key = dummy\n")
    for name in KEYS:
        monkeypatch.delenv(name)
    with pytest.raises(dsink.InputError, match="no credentials"):
        dsink.status(url)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert files_at(url).create("key", b"")


def test_a_refusal_that_quotes_the_keys_is_not_repeated(url, monkeypatch):
    class Refuser(BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"<Error><Code>SignatureDoesNotMatch</Code><Request>{self.headers}</Request></Error>".encode()
            self.send_response(403)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Refuser) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(dsink.StoreError, match="403 Forbidden, SignatureDoesNotMatch") as refusal:
            dsink.status(url)
        server.shutdown()
    chain = traceback.format_exception(refusal.value) + traceback.format_exception(refusal.value.__context__)
    assert has_no_secret("".join(chain).encode())


@pytest.mark.parametrize("place", ["s3://KEY:hunter2@bucket/a", "s3://bucket/a?secret=hunter2", "ftp://u:hunter2@h/a"])
def test_a_url_with_a_secret_is_refused_and_not_echoed(place):
    with pytest.raises(dsink.InputError) as refusal:
        dsink.status(place)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_bucket_is_named(digits):
    with pytest.raises(dsink.InputError, match="NoSuchBucket"):
        dsink.pairwise(digits[:8], out="s3://absent/out.zarr", workers=1)
