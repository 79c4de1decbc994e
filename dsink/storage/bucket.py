"""Making requests of an S3 bucket, and understanding the service's refusals.

botocore finds the region, the endpoint and this process's credentials as AWS's tools do, and renews those that expire.
It has no thread of its own, so it also works in a forked child.
"""

import os
import threading
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from http.client import responses
from typing import Any

import botocore.session
from botocore import exceptions, handlers
from botocore.config import Config
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from dsink.errors import InputError

# A request that hangs must be given up, and repeated, well before the lease expires.
SILENCE_SECONDS = 15.0
# The service is silent throughout an upload, so a large one gets the time that it needs at this rate.
SLOW_UPLOAD_BYTES_PER_SECOND = 2**17
MAX_SILENCE_SECONDS = 240.0
CONNECTIONS = 64

PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
PASSING_CODES = {"ConditionalRequestConflict", "InternalError", "RequestTimeout", "SlowDown"}
WRONG_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect"}
EXPIRED_CODES = {"ExpiredToken", "TokenRefreshRequired"}
WRONG_KEY_CODES = {"InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch"}
LOG_IN_AGAIN = "log in again, as with `aws sso login`, or renew the keys"
BOTOCORE_ERRORS = (exceptions.BotoCoreError, exceptions.ClientError)


class RequestError(Exception):
    """Why a request failed. It holds nothing else of the answer, which may quote a key or a token."""

    def __init__(self, cause: str, may_pass: bool = False, status: int = 0) -> None:
        super().__init__(cause)
        self.may_pass = may_pass
        self.status = status


class Bucket:
    """This process's connections to a bucket."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._region = os.environ.get("AWS_REGION") or None  # botocore ignores this variable.
        try:
            self._login = _Login(self._region)
        except (exceptions.NoCredentialsError, exceptions.CredentialRetrievalError) as error:
            fix = (
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, on every machine that uses the store"
            )
            if isinstance(error, exceptions.CredentialRetrievalError):
                fix = f"their provider failed, so {LOG_IN_AGAIN}"
            raise InputError(f"there are no credentials for s3://{name}; {fix}") from None
        except (*BOTOCORE_ERRORS, OSError, ValueError) as error:
            raise InputError(f"the AWS configuration for s3://{name} is unusable: {error}") from None

    def request(self, operation: str, **arguments: Any) -> dict[str, Any]:
        """Make one of botocore's requests, once. An answer's `Body` is bytes. Raises `RequestError`."""
        if self._login.process != os.getpid():  # The connections are those of the process that forked this one.
            self._log_in_again()
        login = self._login
        if (keys := login.keys()) is None:
            self._log_in_again()
            raise RequestError(f"the AWS login has lapsed, and gives no keys; {LOG_IN_AGAIN}", may_pass=True)
        try:
            client = login.client(len(arguments.get("Body", b"")))
            answer = getattr(client, operation)(Bucket=self._name, **arguments)
            return answer | ({"Body": answer["Body"].read()} if "Body" in answer else {})
        except exceptions.ClientError as refusal:
            failure = self._refused(refusal.response, keys)
        except (exceptions.ReadTimeoutError, exceptions.ConnectTimeoutError):
            failure = RequestError("the S3 endpoint does not answer in time", may_pass=True)
        except (exceptions.BotoCoreError, ResponseParserError, HTTPError, OSError) as error:
            failure = RequestError("no usable answer from the S3 endpoint", may_pass=True)
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                failure = RequestError(
                    "the S3 endpoint's certificate is not trusted; set AWS_CA_BUNDLE to its authority's"
                )
        raise failure  # Here it has no chain of causes, which would be logged and sent on with it.

    def _refused(self, answer: Any, keys: Any) -> RequestError:
        """What the service's refusal of a request with these keys means. Other keys or another region may be tried."""
        status = answer["ResponseMetadata"]["HTTPStatusCode"]
        code = answer.get("Error", {}).get("Code") or ""
        if code in WRONG_REGION_CODES or status == HTTPStatus.MOVED_PERMANENTLY:
            region = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
            if region:
                self._region = region
                self._log_in_again()
            return RequestError("the bucket is in another region; set AWS_REGION to that", may_pass=bool(region))
        may_pass = status in PASSING_STATUSES or code in PASSING_CODES | EXPIRED_CODES
        if code in EXPIRED_CODES | WRONG_KEY_CODES:
            self._log_in_again()  # Keys in a file have no expiry, so botocore does not see that they were replaced.
            may_pass |= self._login.keys() != keys
        cause = f"{status} {responses.get(status, '')}".strip() + (f", {code}" if code.isalpha() else "")
        if code in EXPIRED_CODES:
            cause = f"the AWS keys have expired ({cause}); {LOG_IN_AGAIN}"
        return RequestError(cause, may_pass, status)

    def _log_in_again(self) -> None:
        try:
            self._login = _Login(self._region)
        except (*BOTOCORE_ERRORS, OSError, ValueError):
            self._login.forget_connections()


class _Login:
    """One look-up of the credentials, and the clients that sign with them."""

    def __init__(self, region: str | None) -> None:
        self._region = region
        self._session = botocore.session.get_session()
        # To ask leave before each upload would cost a round trip.
        self._session.unregister("before-call.s3", handlers.add_expect_header)
        self._credentials = self._session.get_credentials()
        if self._credentials is None:
            raise exceptions.NoCredentialsError
        self.forget_connections()
        self.client(0)

    def forget_connections(self) -> None:
        self.process = os.getpid()
        self._lock = threading.Lock()
        self._clients: dict[float, Any] = {}

    def keys(self) -> Any:
        """The present keys, or None if they have expired and cannot be renewed."""
        with suppress(*BOTOCORE_ERRORS, RuntimeError, OSError, ValueError):
            return self._credentials.get_frozen_credentials()
        return None

    def client(self, upload_bytes: int) -> Any:
        """A client that makes each request once, and waits long enough for an upload of that size."""
        seconds = SILENCE_SECONDS
        while seconds < min(upload_bytes / SLOW_UPLOAD_BYTES_PER_SECOND, MAX_SILENCE_SECONDS):
            seconds *= 2
        with self._lock:
            if seconds not in self._clients:
                config = Config(
                    connect_timeout=SILENCE_SECONDS,
                    read_timeout=seconds,
                    retries={"total_max_attempts": 1},  # Its own waits are silent, and do not look at the lease.
                    max_pool_connections=CONNECTIONS,
                    # Many services refuse these checksums, and a store's files have their own.
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                )
                self._clients[seconds] = self._session.create_client("s3", region_name=self._region, config=config)
            return self._clients[seconds]


def connect(name: str) -> Bucket:
    """The process's shared `Bucket`, or a new one if the environment has changed."""
    return _cached(name, frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache(16)
def _cached(name: str, environment: frozenset[tuple[str, str]]) -> Bucket:
    return Bucket(name)
