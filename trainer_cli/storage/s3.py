"""The S3 client. It retries each part of a multipart upload, and leaves all other retries to `Bucket`."""

import asyncio
import time
from typing import Any

import fsspec
from s3fs import S3FileSystem

from trainer_cli.storage.errors import get_outage_timeout, is_transient_error

_PART_TIMEOUT_SECONDS = 60
_MAX_RETRY_DELAY_SECONDS = 5


class PartRetryingS3FileSystem(S3FileSystem):
    """An S3 file system that retries each part of a multipart upload, so that one failure does not restart it."""

    retries = 1

    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        delay_seconds = 0.1
        timeout_seconds = min(_PART_TIMEOUT_SECONDS, get_outage_timeout())
        first_failure_time = None
        while True:
            try:
                return await super()._call_s3(method, *arguments, **options)
            except Exception as error:
                first_failure_time = first_failure_time or time.monotonic()
                has_timed_out = time.monotonic() - first_failure_time > timeout_seconds
                if not method.startswith("upload_part") or has_timed_out or not is_transient_error(error):
                    raise
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RETRY_DELAY_SECONDS)


def open_s3_filesystem(protocol: str) -> PartRetryingS3FileSystem:
    """Return a client with the user's fsspec settings. botocore's retries, which log nothing, are off by default."""
    user_config = fsspec.config.conf.get(protocol, {}).get("config_kwargs") or {}
    config = {"retries": {"total_max_attempts": 1}} | user_config
    return PartRetryingS3FileSystem(use_listings_cache=False, config_kwargs=config)
