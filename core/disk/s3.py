"""The objects under an s3:// prefix."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import Any

from kiln.core.errors import InputError

S3 = "s3://"


@dataclass(frozen=True)
class StoredObject:
    key: str
    name: str  # within the prefix
    size: int
    written_at: float
    etag: str


@dataclass(frozen=True)
class Prefix:
    client: Any  # boto3's
    bucket: str
    path: str

    def key(self, name: str) -> str:
        return f"{self.path.rstrip('/')}/{name}" if self.path else name

    def objects(self) -> Iterator[StoredObject]:
        """The prefix is one object or a folder, so that `logs` leaves out `logs-of-another/`."""
        folder = self.key("")
        for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.path):
            for entry in page.get("Contents", []):
                if (key := entry["Key"]) == self.path or key.startswith(folder):
                    name = key.removeprefix(folder) if key.startswith(folder) else PurePosixPath(key).name
                    yield StoredObject(key, name, entry["Size"], entry["LastModified"].timestamp(), entry["ETag"])


def check_address(address: str) -> None:
    if find_spec("boto3") is None:
        raise InputError('S3 needs boto3. Install Kiln with its extra: pip install "gaudi-kiln[stores]".')
    if "@" in address.removeprefix(S3).partition("/")[0]:
        raise InputError("The s3:// address holds a login. Set AWS_ACCESS_KEY_ID and its secret instead.")


@contextmanager
def open_prefix(address: str, verb: str = "read") -> Iterator[Prefix]:
    check_address(address)
    import boto3
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, path = address.removeprefix(S3).partition("/")
    try:
        yield Prefix(boto3.Session().client("s3"), bucket, path)
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise InputError(
            f"Cannot {verb} {address}: {type(error).__name__}. Check the bucket, AWS_ENDPOINT_URL and the AWS keys."
        ) from None
