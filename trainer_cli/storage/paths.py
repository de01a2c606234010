"""A `Path` that can represent a URL."""

import re
from collections.abc import Iterator
from pathlib import Path, PosixPath
from typing import Any, NoReturn, Self

from trainer_cli.errors import InputError
from trainer_cli.storage.bucket import Bucket, check_url_has_no_credentials
from trainer_cli.utils.urls import is_url


class UrlPath(PosixPath):
    """A URL. It preserves the slashes after the protocol, queries the bucket, and never creates a local directory."""

    def __str__(self) -> str:
        return re.sub(
            r"^(file:)/*|^([^/]+:)/*",
            lambda match: f"{match[1]}///" if match[1] else f"{match[2]}//",
            super().__str__(),
        )

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_file(self, **options: Any) -> bool:
        bucket = Bucket(str(self))
        return bucket.call_with_retry(bucket.stat_file) is not None

    def is_dir(self, **options: Any) -> bool:
        return any(self.iterdir())

    def exists(self, **options: Any) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator[Self]:  # type: ignore[override]
        bucket = Bucket(str(self))
        file_names = bucket.call_with_retry(bucket.list_files)
        child_names = dict.fromkeys(file_name.partition("/")[0] for file_name in file_names)
        return (self / child_name for child_name in child_names)

    def mkdir(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(f"Cannot create a directory at the URL {self}. Use a path on a local or mounted disk.")


def to_path(location: str | Path) -> Path:
    """Return a `UrlPath` for a URL, and otherwise a `Path`. Raises `InputError` if the URL contains credentials."""
    if not is_url(location):
        return Path(location)
    check_url_has_no_credentials(str(location))
    return UrlPath(location)
