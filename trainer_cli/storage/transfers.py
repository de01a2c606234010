"""Downloading and uploading files and directories."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from trainer_cli.errors import InputError
from trainer_cli.storage.bucket import Bucket, RemoteFile
from trainer_cli.storage.hub import check_single_split, is_dataset_card
from trainer_cli.storage.scratch import create_scratch_directory
from trainer_cli.utils import cache
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.urls import is_url, record_origin_url

MAX_CONCURRENT_TRANSFERS = 8
MAX_IN_MEMORY_BYTES = 2**26  # A larger file is transferred from or to disk in parts.
_MIN_CACHED_BYTES = 2**18  # The cache is designed for few entries, and a directory may contain a million images.


class RemoteListing(NamedTuple):
    """The files that a URL refers to."""

    bucket: Bucket
    files: dict[str, RemoteFile]
    relative_pattern: str  # The rest of the URL after `bucket.url`: a file name, a glob or an empty string.


def find_remote_files(url: str) -> RemoteListing:
    """List the file, directory or glob at `url`. Raises `InputError` if it matches no file."""
    url = url.rstrip("/")
    if wildcard := re.search(r"[*?[]", url):
        directory_url = url[: wildcard.start()].rpartition("/")[0]
        bucket = Bucket(directory_url)
        relative_pattern = url[len(directory_url) + 1 :]
        files = bucket.call_with_retry(bucket.list_files, "", relative_pattern)
    else:
        bucket = Bucket(url)
        if file := bucket.call_with_retry(bucket.stat_file):
            directory_url, _, file_name = url.rpartition("/")
            return RemoteListing(Bucket(directory_url), {file_name: file}, file_name)
        relative_pattern = ""
        files = bucket.call_with_retry(bucket.list_files)
        check_single_split(url, files)
    files = {name: file for name, file in files.items() if not is_dataset_card(f"{bucket.url}/{name}")}
    if not files:
        raise InputError(f"There are no files at {url}.")
    return RemoteListing(bucket, files, relative_pattern)


def fetch_file(bucket: Bucket, name: str, file: RemoteFile, destination: Path, always_cache: bool = False) -> None:
    """Download `name` to `destination` atomically. Raises `InputError` if it no longer matches the metadata `file`.

    A large file, or any with `always_cache`, goes through the cache, so that a machine downloads it only once.
    """
    temporary_path = destination.with_name(f".partial-{destination.name}")
    changed_message = f"{bucket.url}/{name} has changed since this command started."

    def download_to(path: Path) -> None:
        bucket.call_with_retry(bucket.download_file, name, path)
        if file.size and path.stat().st_size != file.size:
            raise InputError(changed_message)

    def write_cache_entry(cache_file: BinaryIO) -> None:
        download_to(Path(cache_file.name))
        if bucket.call_with_retry(bucket.stat_file, name) not in (file, None):
            raise InputError(changed_message)

    def link_cache_entry(entry: Path) -> None:
        try:
            os.link(entry, temporary_path)
        except OSError:  # Some file systems do not support hard links.
            shutil.copy(entry, temporary_path)

    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        if file.version and (always_cache or file.size >= _MIN_CACHED_BYTES):
            key = digest_values("download", bucket.url, name, file)
            cache.load_or_create_entry(key, write_cache_entry, link_cache_entry)
        else:
            download_to(temporary_path)
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def download_if_remote(location: str | Path) -> Path:
    """Return a local path for the file, directory or glob `location`, downloading it if it is a URL."""
    if not is_url(location):
        return Path(location)
    bucket, files, relative_pattern = find_remote_files(str(location))
    directory = create_scratch_directory() / bucket.url.rpartition("/")[2]
    record_origin_url(directory, bucket.url)

    def download_file(name: str) -> None:
        try:
            fetch_file(bucket, name, files[name], directory / name)
        except FileNotFoundError:
            raise InputError(f"File {name!r} in {location} was removed during the download.") from None

    with ThreadPoolExecutor(MAX_CONCURRENT_TRANSFERS) as pool:
        list(pool.map(download_file, files))
    return directory / relative_pattern


def upload_path(local_path: Path, url: str) -> None:
    """Upload a file, or all files in a directory, to `url`."""
    bucket = Bucket(url)
    remote_names = {path: str(path.relative_to(local_path)) for path in local_path.rglob("*") if path.is_file()}
    remote_names = remote_names or {local_path: ""}
    upload_file = partial(bucket.call_with_retry, bucket.upload_file)
    try:
        with ThreadPoolExecutor(MAX_CONCURRENT_TRANSFERS) as pool:
            list(pool.map(upload_file, remote_names, remote_names.values()))
    except FileNotFoundError as error:
        raise InputError(f"Cannot write to {url}: {error}.") from None
