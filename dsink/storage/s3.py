"""A store on S3, or on a service that speaks its protocol. Only its URL is ever passed to another process."""

import math
import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import IO, Any

from obstore.exceptions import AlreadyExistsError, BaseError
from zarr.storage import ObjectStore

from dsink.errors import InputError, StoreError
from dsink.storage.bucket import Bucket, Failure, connect
from dsink.storage.disk import contents
from dsink.storage.files import Batch, Files
from dsink.storage.retries import OutageError, RetriedStore, retried, retrying_for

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
        self._prefix = match[2].removeprefix("/")

    def __reduce__(self) -> Any:
        return S3Files, (self.url,)

    @cached_property
    def _bucket(self) -> Bucket:
        return connect(self._bucket_name, self._prefix)

    @retried
    def read(self, key: str) -> bytes | None:
        with self.reporting("read"), suppress(FileNotFoundError):
            return bytes(self._bucket.store().get(key).bytes())
        return None

    @retried
    def write(self, key: str, data: bytes) -> None:
        with self.reporting("write to"):
            # A kill would leave the parts of a multipart upload behind, unseen and billed.
            self._bucket.store(len(data)).put(key, data, use_multipart=False)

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
        with self.reporting("write to"), suppress(AlreadyExistsError):
            self._bucket.store().put(key, data, mode="create")
            return True
        return False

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
        with self.reporting("write to"), suppress(FileNotFoundError):
            self._bucket.store().delete(key)

    def delete_folder(self, folder: str) -> None:
        for page in self._pages(folder):
            with suppress(BaseError, OSError):  # Some services have no bulk delete. Any other fault will recur below.
                self._bucket.store(bulk_delete=True).delete([*page])
                continue
            with self.batch() as batch:
                for key in page:
                    batch.delete(key)

    def _pages(self, folder: str) -> Iterator[dict[str, int]]:
        """The size of each object below `folder`, by its key. A listing that fails goes on from its last key."""
        listing: Any = None
        last_key = None

        def next_page() -> dict[str, int]:
            nonlocal listing
            pages = listing or self._bucket.store().list(folder or None, offset=last_key, chunk_size=PAGE_KEYS)
            listing = None
            with self.reporting("read"):
                page = {entry["path"]: entry["size"] for entry in next(pages, [])}
            listing = pages
            return page

        while page := self.retries.call(next_page):
            yield page
            last_key = [*page][-1]

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        for page in self._pages(folder):
            for path, size in page.items():
                # A web console marks a folder with an empty object of the folder's own name.
                if key := path.removeprefix(folder).lstrip("/"):
                    yield key, size

    def names(self, folder: str) -> list[str]:
        return [*dict.fromkeys(key.partition("/")[0] for key, _ in self.sizes(folder))]

    def is_blank(self) -> bool:
        try:
            return next(self.sizes(""), None) is None
        except StoreError as error:
            raise InputError(f"{error}; check the bucket's name, the region, the endpoint and the keys") from None

    def zarr_store(self, read_only: bool) -> Any:
        connection = self._bucket.store(upload_bytes=0 if read_only else math.inf)
        return RetriedStore(ObjectStore(connection, read_only=read_only), self)

    def sync(self) -> None:
        """An object is durable once its upload is acknowledged."""

    def room(self, replacing: bool) -> float:
        return float("inf")

    @contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            failure = Failure.of(str(error))
            error.args = ()  # Errors are logged, stored and sent on with their whole chain, and this may hold a key.
            may_pass = self._bucket.move_to_its_region() if failure.is_wrong_region else failure.may_pass
            error_type = OutageError if may_pass else StoreError
            raise error_type(f"cannot {action} {self.url}: {failure.cause}") from None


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
