"""A store on S3, or on a service that speaks its protocol.

Each process finds the endpoint and its own credentials as AWS's tools do. Only the URL is ever passed on.
"""

import os
import re
import tempfile
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

import botocore.session
from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store
from zarr.storage import ObjectStore

from dsink.errors import InputError, StoreError
from dsink.storage.files import Batch, Files

PAGE_KEYS = 1000  # In one listing, or in one deletion.
BATCH_REQUESTS = 8  # In flight at once.
LOG_UPLOAD_SECONDS = 5.0
CREDENTIALS_LIFETIME = timedelta(minutes=10)  # botocore renews any that expire sooner.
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
        self._bucket = match[1]
        self._prefix = match[2].removeprefix("/")

    def __reduce__(self) -> Any:
        return S3Files, (self.url,)

    @cached_property
    def _store(self) -> S3Store:
        environment = frozenset((name, value) for name, value in os.environ.items() if name.startswith("AWS_"))
        return _connect(self._bucket, self._prefix, environment)

    def read(self, key: str) -> bytes | None:
        with self.reporting("read"), suppress(FileNotFoundError):
            return bytes(self._store.get(key).bytes())
        return None

    def write(self, key: str, data: bytes) -> None:
        with self.reporting("write to"):
            # A kill would leave the parts of a multipart upload behind, unseen and billed.
            self._store.put(key, data, use_multipart=False)

    @contextmanager
    def batch(self) -> Iterator[Batch]:
        with ThreadPoolExecutor(BATCH_REQUESTS, "dsink-s3") as pool:
            batch = _S3Batch(self, pool)
            yield batch
            batch.wait(leaving=0)

    def create(self, key: str, data: bytes) -> bool:
        with self.reporting("write to"), suppress(AlreadyExistsError):
            self._store.put(key, data, mode="create")
            return True
        return False

    @contextmanager
    def appending(self, key: str) -> Iterator[IO[bytes]]:
        """S3 cannot append, so this is a local file that is uploaded again whenever it has grown."""
        closed = threading.Event()

        def upload_until_closed(descriptor: int) -> None:
            uploaded_bytes = 0
            is_last = False
            while not is_last:
                is_last = closed.wait(LOG_UPLOAD_SECONDS)
                size = os.fstat(descriptor).st_size
                if size > uploaded_bytes:
                    with suppress(StoreError):  # A log is no reason to stop a job, and the next upload may succeed.
                        self.write(key, os.pread(descriptor, size, 0))
                        uploaded_bytes = size

        self.write(key, b"")
        with tempfile.TemporaryFile(buffering=0) as file:
            uploader = threading.Thread(target=upload_until_closed, args=[file.fileno()], name="dsink-log", daemon=True)
            uploader.start()
            try:
                yield file
            finally:
                closed.set()
                uploader.join()

    def delete(self, key: str) -> None:
        with self.reporting("write to"), suppress(FileNotFoundError):
            self._store.delete(key)

    def delete_folder(self, folder: str) -> None:
        with self.reporting("write to"):
            for page in self._store.list(folder, chunk_size=PAGE_KEYS):
                self._store.delete([entry["path"] for entry in page])

    def sizes(self, folder: str) -> Iterator[tuple[str, int]]:
        with self.reporting("read"):
            for page in self._store.list(folder or None, chunk_size=PAGE_KEYS):
                for entry in page:
                    # A web console marks a folder with an empty object of the folder's own name.
                    if key := entry["path"].removeprefix(folder).lstrip("/"):
                        yield key, entry["size"]

    def names(self, folder: str) -> list[str]:
        return [*dict.fromkeys(key.partition("/")[0] for key, _ in self.sizes(folder))]

    def is_blank(self) -> bool:
        try:
            return next(self.sizes(""), None) is None
        except StoreError as error:
            raise InputError(f"{error}; check the bucket's name, the region, the endpoint and the keys") from None

    def zarr_store(self, read_only: bool) -> Any:
        return ObjectStore(self._store, read_only=read_only)

    def sync(self) -> None:
        """An object is durable once its upload is acknowledged."""

    def room(self, replacing: bool) -> float:
        return float("inf")

    @contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            # A refusal's text may quote the request, with its key and token. Errors are logged, stored and
            # sent between processes with their whole chain, so only the status and the code are kept.
            answer = re.findall(r"status code: (\d{3}[ A-Za-z]*)|<Code>(\w+)</Code>", str(error))
            cause = ", ".join("".join(parts).strip() for parts in answer) or "no usable answer from the S3 endpoint"
            error.args = ()
            raise StoreError(f"cannot {action} {self.url}: {cause}") from None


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


@lru_cache(16)
def _connect(bucket: str, prefix: str, environment: frozenset[tuple[str, str]]) -> S3Store:
    """A connection to a bucket. `environment` is only part of the cache's key, so that a change to it reconnects."""
    try:
        session = botocore.session.get_session()
        if session.get_credentials() is None:
            raise InputError(
                f"there are no credentials for s3://{bucket}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE, on every machine that uses the store"
            )
        found = session.create_client("s3").meta
        options: Any = {"allow_http": found.endpoint_url.startswith("http://"), "timeout": timedelta(minutes=5)}
        if bundle := session.get_config_variable("ca_bundle"):
            options["root_certificate"] = Path(bundle).read_bytes()
        return S3Store(
            bucket,
            prefix=prefix or None,
            endpoint=found.endpoint_url,
            region=found.region_name.replace("aws-global", "us-east-1"),
            client_options=options,
            credential_provider=_credentials,
        )
    except InputError:
        raise
    except (BotoCoreError, ClientError, BaseError, OSError, ValueError) as error:
        raise InputError(f"the AWS configuration for s3://{bucket} is unusable: {error}") from None


def _credentials() -> Any:
    """The present keys. They are looked up afresh, so that a job of days follows keys that are rotated."""
    keys = botocore.session.get_session().get_credentials().get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + CREDENTIALS_LIFETIME,
    }
