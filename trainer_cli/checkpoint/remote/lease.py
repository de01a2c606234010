"""A lease that allows one writer at a time for a run in a bucket, where no OS releases a dead process's lock.

Each writer creates the next numbered file in `.writers`, exclusively, and rewrites it as a heartbeat. The highest
number owns the run. A writer whose file does not change for `LEASE_TIMEOUT_SECONDS` is considered dead.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainer_cli.checkpoint.remote.mirror import LEASE_DIRECTORY
from trainer_cli.checkpoint.run_directory import create_run_in_use_error
from trainer_cli.errors import InputError, SaveError
from trainer_cli.storage.bucket import Bucket
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log

HEARTBEAT_INTERVAL_SECONDS = 2.0
LEASE_TIMEOUT_SECONDS = 20.0


class _LeaseFile(NamedTuple):
    number: int
    writer: dict[str, Any]


class Lease:
    """This process's exclusive write lease on the run in `bucket`."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._lease_number = 0
        self._identity = {"writer": uuid.uuid4().hex, "machine": _get_machine_id(), "pid": os.getpid()}
        self._expired_lease: _LeaseFile | None = None

    def wait_for_release(self) -> int:
        """Return the latest lease's number once it is released or expired. Raises `InputError` if it is renewed."""
        initial_lease = self._bucket.call_with_retry(self._read_latest_lease)
        if initial_lease == self._expired_lease or _has_writer_ended(initial_lease.writer):
            return initial_lease.number
        log.info(
            f"Waiting up to {LEASE_TIMEOUT_SECONDS:.0f} s for a heartbeat from the previous writer "
            f"of {self._bucket.url}."
        )
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_INTERVAL_SECONDS / 4)
            request_time = time.monotonic()
            current_lease = self._bucket.call_with_retry(self._read_latest_lease)
            deadline += time.monotonic() - request_time  # The writer cannot send a heartbeat during an outage.
            if _has_writer_ended(current_lease.writer):
                return current_lease.number
            if current_lease != initial_lease:
                raise create_run_in_use_error(self._bucket.url)
        self._expired_lease = initial_lease
        return initial_lease.number

    @contextmanager
    def acquire_lease(self) -> Iterator[None]:
        """Hold the lease during the block. Raises `InputError` if another writer has it or the bucket is missing."""
        bucket = self._bucket
        self._lease_number = self.wait_for_release() + 1
        content = json.dumps(self._identity).encode()
        try:
            with suppress(FileExistsError):  # A retried request may have created the file, so it is read back below.
                bucket.call_with_retry(bucket.create_file, _format_lease_name(self._lease_number), content)
        except FileNotFoundError as error:
            raise InputError(f"Cannot write to {bucket.url}: {error}. Check --save-dir.") from None
        if bucket.call_with_retry(self._read_latest_lease) != (self._lease_number, self._identity):
            raise create_run_in_use_error(bucket.url)
        stop_event = threading.Event()
        heartbeat_thread = threading.Thread(target=self._send_heartbeats, args=[stop_event], name="lease", daemon=True)
        heartbeat_thread.start()
        try:
            # Even a first writer sends this request, so a run that could not prune fails before it trains.
            bucket.call_with_retry(bucket.remove_files, [_format_lease_name(self._lease_number - 1)])
            yield
        finally:
            stop_event.set()
            heartbeat_thread.join(LEASE_TIMEOUT_SECONDS)

    def check_ownership(self) -> None:
        """Raise `SaveError` if the lease has expired and another writer has acquired it."""
        if self._find_latest_lease_number() > self._lease_number:
            raise SaveError(
                f"The write lease on {self._bucket.url} has expired and was taken over by another process. "
                "Stopping to avoid overwriting its checkpoints."
            )

    def _send_heartbeats(self, stop_event: threading.Event) -> None:
        has_ended = False
        heartbeat_count = 0
        while not has_ended:
            has_ended = stop_event.wait(HEARTBEAT_INTERVAL_SECONDS)
            heartbeat_count += 1
            writer = self._identity | {"beats": heartbeat_count, "has_ended": has_ended}
            with suppress(Exception):  # The uploader reports outages.
                self._bucket.write_bytes(_format_lease_name(self._lease_number), json.dumps(writer).encode())

    def _find_latest_lease_number(self) -> int:
        filenames = (name.rpartition("/")[2] for name in self._bucket.list_files(LEASE_DIRECTORY))
        return max((int(filename) for filename in filenames if filename.isdigit()), default=0)

    def _read_latest_lease(self) -> _LeaseFile:
        lease_number = self._find_latest_lease_number()
        if not lease_number:
            return _LeaseFile(0, {"has_ended": True})
        try:
            return _LeaseFile(lease_number, dict(json.loads(self._bucket.read_bytes(_format_lease_name(lease_number)))))
        except (FileNotFoundError, ValueError, TypeError):
            return _LeaseFile(lease_number, {})


def _format_lease_name(lease_number: int) -> str:
    return f"{LEASE_DIRECTORY}/{lease_number:08d}"


def _has_writer_ended(writer: dict[str, Any]) -> bool:
    if writer.get("has_ended"):
        return True
    is_local = writer.get("machine") == _get_machine_id() and isinstance(writer.get("pid"), int)
    return is_local and not _is_process_running(writer["pid"])


def _is_process_running(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)  # Signal 0 only checks that the process exists.
    except ProcessLookupError:
        return False
    except PermissionError:  # It belongs to another user.
        pass
    return True


def _get_machine_id() -> str:
    """Return an id that two processes share only if they are in the same PID namespace."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        pid_namespace = Path("/proc/self/ns/pid").readlink()
    except OSError:
        return digest_values(socket.gethostname(), uuid.getnode())
    return digest_values(socket.gethostname(), (boot_id, pid_namespace))
