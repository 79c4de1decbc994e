"""An S3 service that misbehaves: a real server, behind a proxy on loopback whose faults are scripted."""

import _thread
import http.client
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import numpy as np
import pytest

import dsink
from dsink.runtime import task
from dsink.storage import bucket, retries, s3
from dsink.storage import lease as leases
from dsink.storage.files import files_at
from tests.processes import python
from tests.services import aws_environment, s3_server, wait_until


class Request(BaseHTTPRequestHandler):
    """The server's `fault` is given each request, and returns an answer, or None to pass the request on."""

    def handle_any(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, body = self.server.fault(self) or self.forward()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_any

    def forward(self):
        with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            answer = connection.getresponse()
            return answer.status, dict(answer.getheaders()), answer.read()

    def is_for(self, command, part):
        return self.command == command and part in self.path


def refusal(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code></Error>".encode()


SLOW_DOWN = refusal(503, "SlowDown")


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as address:
        yield address.removeprefix("http://")


@pytest.fixture(autouse=True)
def proxy(upstream, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.upstream = upstream
        server.fault = lambda request: None
        server.handle_error = lambda *_: None  # A client that has given up has closed its connection.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in aws_environment(f"http://127.0.0.1:{server.server_port}").items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(retries, "MAX_PAUSE_SECONDS", 0.1)
        monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.3)
        yield server
        server.fault = lambda request: None
        wait_until(lambda: not any(thread.name == "dsink-heartbeat" for thread in threading.enumerate()), 30)
        server.shutdown()


@pytest.fixture
def url():
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def images(digits):
    return digits[:16]


@pytest.fixture(scope="module")
def expected(images, client):
    return dsink.pairwise(images, tile=8, cluster=client).to_numpy()


def outage_from(command, part, seconds):
    """A fault that refuses every request for so long, from the first that matches."""
    began = []

    def fault(request):
        if not began and request.is_for(command, part):
            began.append(time.monotonic())
        return SLOW_DOWN if began and time.monotonic() < began[0] + seconds else None

    return fault


def test_a_job_survives_one_failure_of_every_request(proxy, client, images, expected, url):
    seen = set()

    def fail_once(request):
        if (request.command, request.path) in seen:
            return None
        seen.add((request.command, request.path))
        request.forward()  # It is applied, and only its answer is lost.
        return refusal(500, "InternalError")

    proxy.fault = fail_once
    np.testing.assert_array_equal(dsink.pairwise(images, tile=8, out=url, cluster=client).to_numpy(), expected)
    assert any(command == "PUT" and path.endswith("work/lease/1") for command, path in seen)
    assert dsink.status(url).state == "complete" and not files_at(url).names(leases.FOLDER)


def test_a_job_waits_out_an_outage_that_outlasts_its_tasks_and_says_so(proxy, images, expected, url, monkeypatch):
    monkeypatch.setattr(task, "STORE_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.1)
    monkeypatch.setattr(retries, "QUIET_SECONDS", 0.3)
    proxy.fault = outage_from("PUT", "distances/c/", 2)
    with pytest.warns(dsink.DsinkWarning, match=f"waiting for the store.*{url}: 503 Service Unavailable, SlowDown"):
        result = dsink.pairwise(images, tile=8, out=url, workers=1)
    np.testing.assert_array_equal(result.to_numpy(), expected)


def test_after_an_outage_that_lasts_the_same_process_resumes(proxy, client, images, expected, url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(retries, "OUTAGE_SECONDS", 0.3)
        patch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.3)
        patch.setattr(leases, "HEARTBEAT_SECONDS", 3)
        proxy.fault = outage_from("PUT", "distances/c/", 600)
        with pytest.raises(dsink.StoreError, match=r"SlowDown.*dsink resume"):
            dsink.pairwise(images, tile=8, out=url, cluster=client)
    proxy.fault = lambda request: SLOW_DOWN if request.is_for("DELETE", "lease") else None
    assert files_at(url).names(leases.FOLDER) == ["1"] and dsink.status(url).state == "incomplete"
    proxy.fault = lambda request: None
    np.testing.assert_array_equal(dsink.resume(url, cluster=client).to_numpy(), expected)


def test_a_lease_that_could_not_be_deleted_is_deleted_later(proxy, url):
    files = files_at(url)
    with pytest.raises(ZeroDivisionError), leases.lease(files):
        proxy.fault = lambda request: SLOW_DOWN
        raise ZeroDivisionError
    proxy.fault = lambda request: None
    wait_until(lambda: not files.names(leases.FOLDER), 30)


def test_ctrl_c_ends_a_run_during_an_outage(proxy, images, url):
    outage = outage_from("PUT", "distances/c/", 600)
    refused = []

    def fault(request):
        if answer := outage(request):
            refused.append(request)
            if len(refused) == 20:
                _thread.interrupt_main()
        return answer

    proxy.fault = fault
    with pytest.raises(KeyboardInterrupt):
        dsink.pairwise(images, tile=8, out=url, workers=1)
    wait_until(lambda: not any(thread.name.startswith("dsink-writer") for thread in threading.enumerate()), 20)


def test_a_write_is_not_repeated_once_another_run_has_the_store(proxy, url):
    files = files_at(url)

    def take_over(request):
        if request.is_for("PUT", "late"):
            proxy.fault = lambda request: None
            files_at(url).write(f"{leases.FOLDER}/9", msgspec.json.encode(leases.Holder.this_process()))
            return SLOW_DOWN

    with leases.lease(files), pytest.raises(dsink.BusyError, match="took over"):
        proxy.fault = take_over
        files.write("late", b"old values")
    assert files.read("late") is None


class Clock:
    """Stands for the `time` module. Sleeping moves it on at once, by a minute."""

    def __init__(self):
        self.now = time.time()
        self.time = self.monotonic = lambda: self.now

    def sleep(self, seconds):
        self.now += 60


@pytest.mark.filterwarnings("ignore:waiting for the store")
def test_ten_minutes_of_outage_are_not_taken_for_the_drivers_death(proxy, client, images, url, monkeypatch):
    job = dsink.Job(dsink.pairwise(images[:2], out=url, cluster=client).path)
    clock = Clock()
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(leases, "time", clock)
    far = leases.Holder("token", "another-host", "", 1, 0.0, heartbeat=clock.now)
    files_at(url).write(f"{leases.FOLDER}/7", msgspec.json.encode(far))
    proxy.fault = lambda request: SLOW_DOWN if clock.now < far.heartbeat + 590 else None
    assert job.status().state == "running"
    clock.now += leases.EXPIRY_SECONDS + 1
    assert job.status().state == "complete"  # The heartbeat has not come back with the store.

    proxy.fault = lambda request: SLOW_DOWN
    with pytest.raises(dsink.StoreError, match="SlowDown, for 600 s"):
        job.wait()
    with pytest.raises(TimeoutError, match="SlowDown, for 60 s"):
        job.wait(0)


def test_a_request_that_hangs_is_given_up_and_repeated(proxy, url, monkeypatch):
    assert 2 * bucket.SILENCE_SECONDS < leases.EXPIRY_SECONDS and bucket.MAX_SILENCE_SECONDS < retries.OUTAGE_SECONDS
    monkeypatch.setattr(bucket, "SILENCE_SECONDS", 0.5)
    is_written = threading.Event()

    def hang_once(request):
        proxy.fault = lambda request: None
        is_written.wait(120)
        return SLOW_DOWN

    proxy.fault = hang_once
    with ThreadPoolExecutor() as pool:
        pool.submit(files_at(url).write, "key", b"data").result(60)
        is_written.set()
    assert files_at(url).read("key") == b"data"


def test_a_large_upload_is_given_longer(proxy, url, monkeypatch):
    monkeypatch.setattr(bucket, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0)
    proxy.fault = lambda request: time.sleep(0.5)
    files_at(url).write("large", bytes(2**21))
    with pytest.raises(dsink.StoreError, match="does not answer in time"):
        files_at(url).write("small", b"")


def test_a_listing_goes_on_from_where_it_failed(proxy, url, monkeypatch):
    files = files_at(url)
    names = [*"abcde"]
    for name in names:
        files.write(f"folder/{name}", b"")
    continuations = []

    def fail_the_second_page(request):
        if "continuation-token" in request.path:
            continuations.append(request)
            return SLOW_DOWN if len(continuations) == 1 else None

    proxy.fault = fail_the_second_page
    monkeypatch.setattr(s3, "PAGE_KEYS", 2)
    assert [name for name, _ in files.sizes("folder")] == names
    assert len(continuations) == 3  # The second page twice, and the third.


def test_a_store_that_has_never_answered_is_not_waited_for_long(proxy, url, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.2)
    proxy.fault = lambda request: SLOW_DOWN
    with pytest.raises(dsink.StoreError, match="503"):
        dsink.status(url)


@pytest.mark.parametrize("answer", [refusal(403, "AccessDenied"), refusal(501, "NotImplemented")])
def test_a_refusal_that_will_not_pass_is_not_repeated(proxy, url, answer):
    requests = []
    proxy.fault = lambda request: requests.append(request) or answer
    with pytest.raises(dsink.StoreError, match=str(answer[0])):
        files_at(url).write("key", b"")
    assert len(requests) == 1


def test_a_service_that_ignores_conditional_writes_is_noticed(proxy, url, monkeypatch, recwarn):
    monkeypatch.setattr(leases, "RIVAL_WRITE_SECONDS", 0)
    with leases.lease(files_at(url)):
        assert not recwarn.list
    proxy.fault = lambda request: request.headers.__delitem__("If-None-Match")
    with pytest.warns(dsink.DsinkWarning, match="ignores If-None-Match"), leases.lease(files_at(url)):
        pass


def test_a_service_with_no_bulk_delete_holds_a_store(proxy, client, images, expected, url):
    proxy.fault = lambda request: refusal(501, "NotImplemented") if request.is_for("POST", "delete") else None
    files = files_at(url)
    dsink.pairwise(images[:2], out=url, cluster=client)
    files.write("work/tiles/5.5", b"")
    result = dsink.pairwise(images, tile=8, out=url, overwrite=True, cluster=client)
    np.testing.assert_array_equal(result.to_numpy(), expected)
    assert "5.5" not in files.names("work/tiles") and not files.names(leases.FOLDER)


def region_of(request):
    return request.headers["Authorization"].split("/")[2]


def test_aws_region_comes_before_the_default_region(proxy, url, monkeypatch):
    regions = set()
    proxy.fault = lambda request: regions.add(region_of(request))
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    files_at(url).write("key", b"")
    assert regions == {"eu-north-1"}


@pytest.mark.parametrize(("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
def test_a_bucket_in_another_region_is_followed_there(proxy, url, status, code):
    """The redirect names a region and no host, so every request still goes to the proxy."""
    region = {"x-amz-bucket-region": "eu-north-1"}

    def redirect(request):
        if region_of(request) != "eu-north-1":
            return refusal(status, code, **region)
        return (200, region, b"") if request.command == "HEAD" else None

    proxy.fault = redirect
    files_at(url).write("key", b"data")
    assert files_at(url).read("key") == b"data"


def test_a_redirect_that_names_no_region_says_what_to_set(proxy, url):
    proxy.fault = lambda request: refusal(403, "") if request.command == "HEAD" else refusal(301, "PermanentRedirect")
    with pytest.raises(dsink.StoreError, match="another region; set AWS_REGION"):
        dsink.status(url)


def key_of(request):
    return request.headers["Authorization"].partition("Credential=")[2].partition("/")[0]


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """The file of the only AWS profile, whose dummy keys are not in the environment."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


@pytest.mark.parametrize("answer", [refusal(400, "ExpiredToken"), refusal(403, "InvalidAccessKeyId")])
def test_keys_that_are_replaced_in_their_file_are_followed(proxy, url, profile, answer):
    profile.write_text("[default]\naws_access_key_id = OLD\naws_secret_access_key = dummy\n")
    files = files_at(url)
    files.write("key", b"data")
    profile.write_text("[default]\naws_access_key_id = NEW\naws_secret_access_key = dummy\n")
    proxy.fault = lambda request: answer if key_of(request) == "OLD" else None
    assert files.read("key") == b"data"


@pytest.mark.skipif(os.name != "posix", reason="needs cat")
def test_keys_are_renewed_by_their_expiry_and_a_lapsed_login_is_named(proxy, url, profile, tmp_path, monkeypatch):
    def issue(key, seconds):
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": expiry}
        (tmp_path / "keys").write_bytes(msgspec.json.encode(keys))

    used = []
    proxy.fault = lambda request: used.append(key_of(request))
    profile.write_text(f"[default]\ncredential_process = cat {tmp_path / 'keys'}\n")
    files = files_at(url)
    for key in ("FIRST", "SECOND"):
        issue(key, 300)
        files.write("key", b"data")
    assert used == ["FIRST", "SECOND"]

    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0.2)
    for lapse in (lambda: issue("THIRD", -60), (tmp_path / "keys").unlink):
        lapse()
        with pytest.raises(dsink.StoreError, match=r"login has lapsed.*log in again"):
            files.read("key")
    issue("FOURTH", 3600)
    assert files.read("key") == b"data"

    proxy.fault = lambda request: refusal(400, "ExpiredToken")
    with pytest.raises(dsink.StoreError, match=r"keys have expired.*log in again"):
        files.read("key")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_and_their_parent_use_s3_at_once(images, url):
    dsink.pairwise(images, tile=4, out=url)
    python(f"""
import multiprocessing, dsink
result = dsink.open({url!r})
first = result.to_numpy()
def is_same(_):
    return (result.to_numpy() == first).all() and dsink.status({url!r}).state == "complete"
with multiprocessing.get_context("fork").Pool(2) as pool:
    answers = pool.map_async(is_same, range(2))
    assert is_same(0) and all(answers.get(120))
""")
