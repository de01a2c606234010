"""Classify and describe the errors of storage clients."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from trainer_cli.errors import TrainerError

Operation = Literal["read", "list", "write", "delete"]

_PERMANENT_ERROR_TYPES = (TrainerError, FileNotFoundError, FileExistsError, IsADirectoryError)
_PERMANENT_ERRNOS = (errno.EINVAL, errno.ENOSPC, errno.EROFS, errno.ENOSYS)
_S3_PERMISSIONS = {
    "read": "s3:GetObject",
    "list": "s3:ListBucket",
    "write": "s3:PutObject",
    "delete": "s3:DeleteObject",
}
_GCS_PERMISSIONS = {
    "read": "storage.objects.get",
    "list": "storage.objects.list",
    "write": "storage.objects.create",
    "delete": "storage.objects.delete",
}
_PERMISSIONS_BY_PROTOCOL = {
    "s3": _S3_PERMISSIONS,
    "s3a": _S3_PERMISSIONS,
    "gs": _GCS_PERMISSIONS,
    "gcs": _GCS_PERMISSIONS,
}


def get_outage_timeout() -> float:
    """Return `TRAINER_OUTAGE_SECONDS`: for how many seconds a failing request is retried."""
    return float(os.environ.get("TRAINER_OUTAGE_SECONDS", 300))


def get_http_status(error: BaseException) -> int | None:
    """Return the status of the response behind an error of s3fs, gcsfs, adlfs, aiohttp or the hub, or None."""
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status_sources = (error, getattr(error, "response", None))
    statuses = (getattr(source, name, None) for source in status_sources for name in ("status_code", "status", "code"))
    return next((status for status in statuses if isinstance(status, int)), None)


def is_permission_error(error: Exception) -> bool:
    """Return whether the server denied the request. For a 403, gcsfs raises a generic `OSError`."""
    is_gcs_denial = isinstance(error, OSError) and str(error).startswith("Forbidden")
    return isinstance(error, PermissionError) or is_gcs_denial or get_http_status(error) in (401, 403)


def is_transient_error(error: Exception) -> bool:
    """Return whether a retry may succeed. Clients have many transient error types, so the permanent ones are listed."""
    type_name = type(error).__name__
    if isinstance(error, _PERMANENT_ERROR_TYPES) or "Credential" in type_name or type_name.startswith("ParamValid"):
        return False
    return not is_permission_error(error) and getattr(error, "errno", None) not in _PERMANENT_ERRNOS


def format_error_cause(error: Exception) -> str:
    """Return the first line of the error's message, or its type name if the message is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


@contextmanager
def translate_permission_errors(operation: Operation, url: str) -> Iterator[None]:
    """Convert a denied request to a `PermissionError` that names the permission which `operation` on `url` needs."""
    try:
        yield
    except Exception as error:
        if getattr(error, "filename", None) or not is_permission_error(error):  # A file name means a local error.
            raise
        permission = _PERMISSIONS_BY_PROTOCOL.get(url.partition("://")[0], {}).get(operation, operation)
        reason = " ".join(str(error).split()).rstrip(".")
        raise PermissionError(f"{reason}. The credentials need the {permission} permission for {url}") from error
