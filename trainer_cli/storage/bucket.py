"""Access to the files under a URL, with retries during outages."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trainer_cli.errors import InputError, RunError, TrainerError
from trainer_cli.storage.errors import (
    Operation,
    format_error_cause,
    get_http_status,
    get_outage_timeout,
    is_transient_error,
    translate_permission_errors,
)
from trainer_cli.utils.log import log

T = TypeVar("T")

_FIRST_RESPONSE_TIMEOUT_SECONDS = 15  # Before a server's first response, a bad address is more likely than an outage.
_WARNING_DELAY_SECONDS = 2
_MAX_RETRY_DELAY_SECONDS = 5
_WRITE_SETTLE_SECONDS = 1
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "mtime", "created")
_responsive_servers: set[str] = set()


class RemoteFile(NamedTuple):
    """The metadata of a file in a bucket."""

    size: int
    version: str  # An ETag or timestamp, which changes with the content.


def check_url_has_no_credentials(url: str) -> None:
    """Raise `InputError` if `url` contains a password or a query, because URLs are saved with the run and its models.

    The message omits the URL, so that the secret does not reach a log.
    """
    if re.search(r"^[^/]*//[^/]*:[^/]*@|\?.*=", url):
        raise InputError(
            "A URL must not contain a password or a signature (value redacted). Set credentials in the environment."
        )


class Bucket:
    """The files under `url`, addressed by relative names.

    Each method makes one attempt. Pass it to `call_with_retry` to retry it during an outage.
    """

    def __init__(self, url: str) -> None:
        import fsspec

        check_url_has_no_credentials(url)
        self.url = url.rstrip("/")
        self._server = "/".join(url.split("/")[:3])
        protocol = url.partition("://")[0]
        if protocol not in fsspec.available_protocols():
            raise InputError(f"The URL {url} has the unknown protocol '{protocol}'.")
        try:
            if protocol in ("s3", "s3a"):
                fsspec.get_filesystem_class(protocol)  # Its ImportError names the package to install.
                from trainer_cli.storage.s3 import open_s3_filesystem

                self._filesystem = open_s3_filesystem(protocol)
                root = self.url.partition("://")[2]
            else:
                self._filesystem, root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        except ImportError as error:
            raise InputError(f"The URL {url} requires a package that is not installed. {error}") from None
        self._root = root.rstrip("/")

    def call_with_retry(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(*arguments)`, retrying transient errors with backoff.

        Raises `RunError` after the outage timeout, and `InputError` for a permanent error. `FileNotFoundError` and
        `FileExistsError` propagate unchanged.
        """
        start_time = time.monotonic()
        has_warned = False
        while True:
            try:
                result = function(*arguments)
            except (TrainerError, FileNotFoundError, FileExistsError):
                raise
            except Exception as error:
                elapsed_seconds = time.monotonic() - start_time
                if not is_transient_error(error):
                    raise InputError(f"Cannot access {self.url}: {format_error_cause(error)}.") from None
                if elapsed_seconds > self._get_retry_timeout():
                    raise RunError(f"Cannot reach {self.url}: {format_error_cause(error)}.") from None
                if elapsed_seconds > _WARNING_DELAY_SECONDS and not has_warned:
                    log.warning(f"Cannot reach {self.url}, retrying: {format_error_cause(error)}.")
                    has_warned = True
                time.sleep(min(_MAX_RETRY_DELAY_SECONDS, 0.1 + elapsed_seconds / 4))
            else:
                _responsive_servers.add(self._server)
                return result

    def _get_retry_timeout(self) -> float:
        if self._server in _responsive_servers:
            return get_outage_timeout()
        return min(_FIRST_RESPONSE_TIMEOUT_SECONDS, get_outage_timeout())

    def _get_full_path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _translate_permission_errors(self, operation: Operation, name: str) -> AbstractContextManager[None]:
        return translate_permission_errors(operation, f"{self.url}/{name}".rstrip("/"))

    def stat_file(self, name: str = "") -> RemoteFile | None:
        """Return the metadata of `name`, or None if it is not a file."""
        try:
            with self._translate_permission_errors("read", name):
                details = self._filesystem.info(self._get_full_path(name))
        except FileNotFoundError:
            return None
        except PermissionError:
            if name or not self.list_files():  # A policy for `directory/*` does not cover the directory's own key.
                raise
            return None
        return _to_remote_file(details) if details["type"] == "file" else None

    def list_files(self, prefix: str = "", pattern: str | None = None) -> dict[str, RemoteFile]:
        """Return the files that match the glob `pattern`, or else those under `prefix`, sorted by relative name."""
        details_by_path: dict[str, Any] = {}
        with suppress(FileNotFoundError), self._translate_permission_errors("list", prefix):
            if pattern:
                details_by_path = self._filesystem.glob(self._get_full_path(pattern), detail=True)
            else:
                details_by_path = self._find_files(prefix)
        files = {}
        for path, details in details_by_path.items():
            name = path.removeprefix(f"{self._root}/")
            # The name becomes a local path, so it must not escape its directory.
            is_safe_name = not {"", ".."} & set(name.split("/"))
            if path != self._root and details["type"] == "file" and is_safe_name:
                files[name] = _to_remote_file(details)
        return dict(sorted(files.items()))

    def _find_files(self, prefix: str) -> dict[str, Any]:
        try:
            return self._filesystem.find(self._get_full_path(prefix), detail=True)
        except PermissionError as error:
            # After an empty listing, s3fs tests whether the directory's own key is a file.
            if getattr(error.__cause__, "operation_name", None) == "HeadObject":
                return {}
            raise

    def read_bytes(self, name: str) -> bytes:
        """Return the contents of the file `name`."""
        with self._translate_permission_errors("read", name):
            return self._filesystem.cat_file(self._get_full_path(name))

    def download_file(self, name: str, destination: Path) -> None:
        """Copy the file `name` to the local path `destination`."""
        with self._translate_permission_errors("read", name):
            self._filesystem.get_file(self._get_full_path(name), str(destination))

    def write_bytes(self, name: str, content: bytes) -> None:
        """Write the file `name`."""
        self._create_parent_directory(name)
        with self._translate_permission_errors("write", name):
            self._filesystem.pipe_file(self._get_full_path(name), content)

    def create_file(self, name: str, content: bytes) -> None:
        """Write the file `name`, or raise `FileExistsError` if it exists.

        On a server without conditional writes, two callers may both succeed. The last write wins, and this method
        sleeps until concurrent writes have completed, so the caller must read the file back.
        """
        self._create_parent_directory(name)
        try:
            with self._translate_permission_errors("write", name):
                self._filesystem.pipe_file(self._get_full_path(name), content, mode="create")
        except OSError as error:
            status = get_http_status(error)
            if status not in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.NOT_IMPLEMENTED):
                raise
            if status == HTTPStatus.PRECONDITION_FAILED or self.stat_file(name):
                raise FileExistsError(name) from None
            self.write_bytes(name, content)
            time.sleep(_WRITE_SETTLE_SECONDS)

    def upload_file(self, local_path: Path, name: str) -> None:
        """Copy `local_path` to the file `name`."""
        self._create_parent_directory(name)
        with self._translate_permission_errors("write", name):
            self._filesystem.put_file(str(local_path), self._get_full_path(name))

    def copy_file(self, name: str, new_name: str) -> None:
        """Copy a file within the bucket."""
        self._create_parent_directory(new_name)
        with self._translate_permission_errors("write", new_name):
            self._filesystem.cp_file(self._get_full_path(name), self._get_full_path(new_name))

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete those of the files `names` that exist."""
        for name in names:
            with suppress(FileNotFoundError), self._translate_permission_errors("delete", name):
                self._filesystem.rm_file(self._get_full_path(name))

    def _create_parent_directory(self, name: str) -> None:
        # Object stores have no directories, and there `makedirs` would create a bucket with a misspelled name.
        if not self._filesystem.async_impl:
            self._filesystem.makedirs(self._get_full_path(name).rpartition("/")[0], exist_ok=True)


def _to_remote_file(details: dict[str, Any]) -> RemoteFile:
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return RemoteFile(details["size"] or 0, str(version))
