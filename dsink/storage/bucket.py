"""Connecting to an S3 bucket, and understanding the service's refusals.

Each process finds the region, the endpoint and its own credentials as AWS's tools do.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from obstore.exceptions import BaseError
from obstore.store import S3Store

from dsink.errors import InputError

CREDENTIALS_LIFETIME = timedelta(minutes=10)  # botocore renews any that expire sooner.
# A request that hangs must be given up, and repeated, well before the lease expires.
SILENCE_SECONDS = 15.0
# The service is silent throughout an upload, so a large one gets the time that it needs at this rate.
SLOW_UPLOAD_BYTES_PER_SECOND = 2**17
MAX_REQUEST_SECONDS = 240.0

PASSING_STATUSES = {"408", "429", "500", "502", "503", "504"}
PASSING_CODES = {"InternalError", "RequestTimeout", "SlowDown"}
WRONG_REGION_CODES = {"AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect"}


class Bucket:
    """This process's connections to a prefix in a bucket."""

    def __init__(self, name: str, prefix: str) -> None:
        self._name = name
        self._prefix = prefix
        self._stores: dict[tuple[str, float, bool], S3Store] = {}
        with self._checking_configuration():
            self._session = botocore.session.get_session()
            if self._session.get_credentials() is None:
                raise InputError(
                    f"there are no credentials for s3://{name}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                    "or AWS_PROFILE, on every machine that uses the store"
                )
            self._client = self._client_in(os.environ.get("AWS_REGION") or None)  # botocore ignores this variable.

    def store(self, upload_bytes: float = 0, bulk_delete: bool = False) -> S3Store:
        """A connection that makes each request once, and waits long enough for an upload of that size."""
        seconds = SILENCE_SECONDS
        while seconds < min(upload_bytes / SLOW_UPLOAD_BYTES_PER_SECOND, MAX_REQUEST_SECONDS):
            seconds *= 2
        place = self._client.meta
        key = (place.region_name, seconds, bulk_delete)
        if key not in self._stores:
            self._stores[key] = self._new_store(place, seconds, bulk_delete)
        return self._stores[key]

    def move_to_its_region(self) -> bool:
        """Ask the service for the bucket's region, and connect there from now on. False if it names none."""
        try:
            answer = self._client.head_bucket(Bucket=self._name)
        except ClientError as refusal:  # Even a refusal names the region.
            answer = refusal.response
        except BotoCoreError:
            return False
        region = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
        if region:
            with self._checking_configuration():
                self._client = self._client_in(region)
        return bool(region)

    def _client_in(self, region: str | None) -> Any:
        once = Config(connect_timeout=SILENCE_SECONDS, read_timeout=SILENCE_SECONDS, retries={"total_max_attempts": 1})
        return self._session.create_client("s3", region_name=region, config=once)

    def _new_store(self, place: Any, silence_seconds: float, bulk_delete: bool) -> S3Store:
        options: Any = {
            "allow_http": place.endpoint_url.startswith("http://"),
            "read_timeout": timedelta(seconds=silence_seconds),
            "timeout": timedelta(seconds=MAX_REQUEST_SECONDS),
        }
        with self._checking_configuration():
            if bundle := self._session.get_config_variable("ca_bundle"):
                options["root_certificate"] = Path(bundle).read_bytes()
            return S3Store(
                self._name,
                prefix=self._prefix or None,
                endpoint=place.endpoint_url,
                region=place.region_name.replace("aws-global", "us-east-1"),
                disable_bulk_delete=not bulk_delete,
                client_options=options,
                retry_config={"max_retries": 0},  # Its own waits are silent, and Ctrl-C cannot end them.
                credential_provider=_credentials,
            )

    @contextmanager
    def _checking_configuration(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (BotoCoreError, ClientError, BaseError, OSError, ValueError) as error:
            raise InputError(f"the AWS configuration for s3://{self._name} is unusable: {error}") from None


def connect(name: str, prefix: str) -> Bucket:
    """The process's shared `Bucket`, or a new one if the environment has changed."""
    return _cached(name, prefix, frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache(16)
def _cached(name: str, prefix: str, environment: frozenset[tuple[str, str]]) -> Bucket:
    return Bucket(name, prefix)


def _credentials() -> Any:
    """The present keys. They are looked up afresh, so that a job of days follows keys that are rotated."""
    keys = botocore.session.get_session().get_credentials().get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + CREDENTIALS_LIFETIME,
    }


class Failure(NamedTuple):
    """Why a request failed."""

    cause: str
    may_pass: bool = False
    is_wrong_region: bool = False

    @classmethod
    def of(cls, text: str) -> "Failure":
        """Read obstore's message. That may quote the request, with its key and token, so little of it is kept."""
        status = re.search(r"status code: ((\d{3})[ A-Za-z]*)", text)
        codes = re.findall(r"<Code>(\w+)</Code>", text)[:1]
        if "redirect without LOCATION" in text or WRONG_REGION_CODES.intersection(codes):
            return cls("the bucket is in another region; set AWS_REGION to that", is_wrong_region=True)
        if status or codes:
            may_pass = bool(status and status[2] in PASSING_STATUSES) or not PASSING_CODES.isdisjoint(codes)
            return cls(", ".join([status[1].strip(), *codes] if status else codes), may_pass)
        if "InvalidCertificate" in text:
            return cls("the S3 endpoint's certificate is not trusted; set AWS_CA_BUNDLE to its authority's")
        if "TimedOut" in text:
            return cls("the S3 endpoint does not answer in time", may_pass=True)
        return cls("no usable answer from the S3 endpoint", may_pass=True)
