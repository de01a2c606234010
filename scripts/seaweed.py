"""A real S3-compatible server on loopback: SeaweedFS, as `weed` on the PATH or in $WEED. conda-forge has it."""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import fsspec

BUCKET = "s3://trainer"
_SERVICES = ("s3", "master", "volume", "filer")


class SeaweedServer:
    def __init__(self, directory: str) -> None:
        self._executable = (
            os.environ.get("WEED") or shutil.which("weed") or sys.exit("Install SeaweedFS, or set $WEED.")
        )
        self._directory = directory
        self._first_port = _find_free_ports(len(_SERVICES))
        self.endpoint = f"http://127.0.0.1:{self._first_port}"
        # With these, no client queries a cloud's metadata service or reads the developer's AWS settings.
        os.environ.update(AWS_ENDPOINT_URL=self.endpoint, AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1")
        os.environ.update(AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret", AWS_DEFAULT_REGION="us-east-1")
        os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
        self.filesystem = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)

    def start(self) -> None:
        port_flags = [f"-{name}.port={self._first_port + offset}" for offset, name in enumerate(_SERVICES)]
        network_flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        volume_flags = ["-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.preStopSeconds=0"]
        command = [
            self._executable,
            "server",
            "-s3",
            f"-dir={self._directory}",
            *port_flags,
            *network_flags,
            *volume_flags,
        ]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(Exception):
                if not self.filesystem.exists(BUCKET):
                    self.filesystem.mkdir(BUCKET)
                self.filesystem.pipe_file(f"{BUCKET}/up", b"up" * 1000)
                return
            time.sleep(0.3)
        sys.exit(f"SeaweedFS exited, or did not accept a write at {self.endpoint} within 120 s.")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


@contextmanager
def run_server() -> Iterator[SeaweedServer]:
    """Start a server with an empty `BUCKET`, and point this process's AWS variables at it."""
    with tempfile.TemporaryDirectory() as directory:
        server = SeaweedServer(directory)
        server.start()
        try:
            server.wait_until_ready()
            yield server
        finally:
            server.stop()


def _find_free_ports(port_count: int) -> int:
    """Return the first of `port_count` consecutive free ports. SeaweedFS also binds each port plus 10,000."""
    while True:
        first_port = random.randrange(10_000, 20_000)
        with suppress(OSError):
            for port in range(first_port, first_port + port_count):
                socket.create_server(("127.0.0.1", port)).close()
                socket.create_server(("127.0.0.1", port + 10_000)).close()
            return first_port
