"""A store on S3, or on a service that speaks its protocol. Only its URL is ever passed to another process."""

import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from typing import IO, Any

from dsink.errors import InputError, StoreError
from dsink.storage.bucket import Bucket, RequestError, connect
from dsink.storage.disk import contents
from dsink.storage.files import Batch, Files
from dsink.storage.retries import OutageError, retried, retrying_for

PAGE_KEYS = 1000  # In one listing, or in one deletion.
BATCH_REQUESTS = 8  # In flight at once.
LOG_UPLOAD_SECONDS = 5.0
URL = re.compile(r"s3://([A-Za-z0-9][\w.-]*)((?:/[^/?#]+)*)/?")


class S3Files(Files):
    """A store under a prefix in a bucket."""

    is_remote = True

    def __init__(self, url: str) -> None:
        match = URL.fullmatch(url)
        if not match or {".", ".."} & {*match[2].split("/")}:
            # The URL is not repeated, because a malformed one often holds a secret key.
            raise InputError(
                "an S3 store is given as s3://BUCKET/PATH and nothing more; the keys and the endpoint go in "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL, or in an AWS profile"
            )
        self.url = url.removesuffix("/")
        self._bucket_name = match[1]
        self._prefix = f"{match[2]}/".removeprefix("/")

    def __reduce__(self) -> Any:
        return S3Files, (self.url,)

    @cached_property
    def _bucket(self) -> Bucket:
        return connect(self._bucket_name)

    def _request(self, operation: str, unless: int | None = None, **arguments: Any) -> dict[str, Any] | None:
        """The answer to one request, or None if it is refused with the status `unless`."""
        try:
            return self._bucket.request(operation, **arguments)
        except RequestError as error:
            if error.status == unless:
                return None
            action = "read" if operation.startswith(("get", "list")) else "write to"
            raise (OutageError if error.may_pass else StoreError)(f"cannot {action} {self.url}: {error}") from None

    @retried
    def read(self, key: str) -> bytes | None:
        answer = self._request("get_object", HTTPStatus.NOT_FOUND, Key=self._prefix + key)
        return answer["Body"] if answer else None

    @retried
    def write(self, key: str, data: bytes) -> None:
        # A kill would leave the parts of a multipart upload behind, unseen and billed.
        self._request("put_object", Key=self._prefix + key, Body=data)

    @contextmanager
    def batch(self) -> Iterator[Batch]:
        pool = ThreadPoolExecutor(BATCH_REQUESTS, "dsink-s3")
        try:
            batch = _S3Batch(self, pool)
            yield batch
            batch.wait(leaving=0)
        finally:
            pool.shutdown(wait=False)  # Or Ctrl-C would wait for the end of an outage.

    @retried
    def create(self, key: str, data: bytes) -> bool:
        taken = HTTPStatus.PRECONDITION_FAILED
        return self._request("put_object", taken, Key=self._prefix + key, Body=data, IfNoneMatch="*") is not None

    @contextmanager
    def appending(self, key: str) -> Iterator[IO[bytes]]:
        """S3 cannot append, so this is a local file that is uploaded again whenever it has grown."""
        closed = threading.Event()

        def upload_until_closed(file: IO[bytes]) -> None:
            uploaded_bytes = 0
            is_last = False
            while not is_last:
                is_last = closed.wait(LOG_UPLOAD_SECONDS)
                size = os.fstat(file.fileno()).st_size
                if size > uploaded_bytes:
                    # A log is no reason to stop a job or to hold it up, and the next upload may succeed.
                    with suppress(StoreError), retrying_for(LOG_UPLOAD_SECONDS):
                        self.write(key, contents(file))
                        uploaded_bytes = size

        self.write(key, b"")
        with tempfile.TemporaryFile(buffering=0) as file:
            uploader = threading.Thread(target=upload_until_closed, args=[file], name="dsink-log", daemon=True)
            uploader.start()
            try:
                yield file
            finally:
                closed.set()
                uploader.join()

    @retried
    def delete(self, key: str) -> None:
        self._request("delete_object", HTTPStatus.NOT_FOUND, Key=self._prefix + key)

    def delete_folder(self, folder: str) -> None:
        for page in self._pages(folder):
            with suppress(StoreError):  # Some services have no bulk delete. Any other fault will recur below.
                objects = [{"Key": self._prefix + key} for key in page]
                answer = self._request("delete_objects", Delete={"Objects": objects, "Quiet": True})
                if answer and not answer.get("Errors"):
                    continue
            with self.batch() as batch:
                for key in page:
                    batch.delete(key)

    def _pages(self, folder: str) -> Iterator[dict[str, int]]:
        """The size of each object below `folder`, by its key."""
        wanted = {"Prefix": self._prefix + (folder and f"{folder}/"), "MaxKeys": PAGE_KEYS}
        while answer := self.retries.call(lambda: self._request("list_objects_v2", None, **wanted)):
            if page := {entry["Key"].removeprefix(self._prefix): entry["Size"] for entry in answer.get("Contents", ())}:
                yield page
            if not answer.get("IsTruncated"):
                return
            wanted["ContinuationToken"] = answer["NextContinuationToken"]

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        for page in self._pages(folder):
            for path, size in page.items():
                # A web console marks a folder with an empty object of the folder's own name.
                if key := path.removeprefix(folder).strip("/"):
                    yield key, size

    def names(self, folder: str) -> list[str]:
        return [*dict.fromkeys(key.partition("/")[0] for key, _ in self.sizes(folder))]

    def is_blank(self) -> bool:
        try:
            return next(self.sizes(""), None) is None
        except StoreError as error:
            raise InputError(f"{error}; check the bucket's name, the region, the endpoint and the keys") from None

    def sync(self) -> None:
        """An object is durable once its upload is acknowledged."""

    def room(self, replacing: bool) -> float:
        return float("inf")


class _S3Batch(Batch):
    """Several requests are in flight at once, because each spends most of its time waiting."""

    def __init__(self, files: S3Files, pool: ThreadPoolExecutor) -> None:
        self._files = files
        self._pool = pool
        self._requests: deque[Future[None]] = deque()

    def write(self, key: str, *parts: bytes | memoryview) -> None:
        self.wait(leaving=BATCH_REQUESTS - 1)
        self._requests.append(self._pool.submit(self._files.write, key, b"".join(parts)))

    def delete(self, key: str) -> None:
        self.wait(leaving=BATCH_REQUESTS - 1)
        self._requests.append(self._pool.submit(self._files.delete, key))

    def wait(self, leaving: int) -> None:
        """Wait for all but the latest `leaving` requests, and raise the first error."""
        while len(self._requests) > leaving:
            self._requests.popleft().result()
