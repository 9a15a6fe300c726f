"""A prefix in an S3 bucket. It needs s3:GetObject and s3:PutObject there, and nothing more."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError, SSOError, TokenRetrievalError

from pyrofed.errors import StudyError
from pyrofed.study.storage.base import Stored
from pyrofed.support.logs import log

#: S3's codes for what no waiting mends.
REFUSALS = {
    "AccessDenied": "These credentials need s3:GetObject and s3:PutObject there",
    "ExpiredToken": "The credentials have expired. Renew them",
    "TokenRefreshRequired": "The credentials have expired. Renew them",
    "InvalidToken": "Check the credentials",
    "InvalidAccessKeyId": "Check the credentials",
    "SignatureDoesNotMatch": "Check the credentials",
    "RequestTimeTooSkewed": "Set this machine's clock",
    "NoSuchBucket": "Check the bucket's name",
}


class S3Storage:
    def __init__(self, address: str, patience: float) -> None:
        self._address = address
        self._bucket, _, prefix = address.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        # The study's own looks are the retries, and they say what went wrong.
        config = Config(
            connect_timeout=patience, read_timeout=patience, retries={"total_max_attempts": 1}
        )
        self._client = botocore.session.get_session().create_client("s3", config=config)
        self._denied: set[str] = set()

    def read(self, name: str, most: int) -> Stored | None:
        # The answer to a HEAD has no body, and so would not say why it failed.
        with self._explained():
            try:
                answer = self._client.get_object(**self._at(name), Range=f"bytes=0-{most - 1}")
            except ClientError as error:
                return self._unread(name, error)
        with closing(answer["Body"]) as body:
            content = body.read(most) if answer["ContentLength"] > most else body.read()
        size = answer.get("ContentRange", "").rpartition("/")[2] or answer["ContentLength"]
        return Stored(content, int(size), answer.get("ETag"))

    def _unread(self, name: str, error: ClientError) -> Stored | None:
        code = _code(error)
        if code == "InvalidRange":  # an empty object has no first byte
            return Stored(b"", 0, None)
        if code not in ("NoSuchKey", "AccessDenied"):
            raise error
        if code == "AccessDenied" and name not in self._denied:
            self._denied.add(name)
            log.info("S3 denies %s, as it does a missing file without s3:ListBucket.", name)
        return None

    def write(self, name: str, content: bytes) -> None:
        with self._explained():
            self._client.put_object(**self._at(name), Body=content)
            if content:  # it is there now, so a denial means just that
                self._client.get_object(**self._at(name), Range="bytes=0-0")["Body"].read()

    def close(self) -> None:
        self._client.close()

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + name}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (NoCredentialsError, SSOError, TokenRetrievalError) as error:
            raise StudyError(f"No AWS credentials work for {self._address}: {error}") from error
        except ClientError as error:
            if (code := _code(error)) not in REFUSALS:
                raise
            raise StudyError(
                f"S3 refuses {self._address} ({code}). {REFUSALS[code]}. The same command then "
                "takes the study up again."
            ) from error


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")
