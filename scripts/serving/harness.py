"""Starting a server on a free loopback port, a minimal HTTP client for it, and a table with common value formats."""

import asyncio
import csv
import datetime
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

import psutil

from scripts.bench.running import TRAINER, run_command

HOST = "127.0.0.1"
_START_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    start_seconds: float
    log_path: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def get_memory_mb(self) -> float:
        """Return the resident memory of the server with its worker processes."""
        return sum(process.memory_info().rss for process in (self.process, *self.process.children(True))) / 2**20


@contextmanager
def start_server(*arguments: object) -> Iterator[Server]:
    """Run Python with `arguments`, `--host` and `--port`, and yield once `/health` responds. Stop it afterwards."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if name != "TRAINER_API_KEY"}
    start_time = time.perf_counter()
    with tempfile.NamedTemporaryFile() as log_file:
        command = [sys.executable, *map(str, arguments), f"--host={HOST}", f"--port={port}"]
        process = psutil.Popen(command, env=environment, stdout=log_file, stderr=subprocess.STDOUT)
        try:
            while not _is_healthy(port):
                if process.poll() is not None or time.perf_counter() - start_time > _START_TIMEOUT_SECONDS:
                    sys.exit(f"{' '.join(command)} did not start:\n{Path(log_file.name).read_text()[-3000:]}")
                time.sleep(0.1)
            yield Server(port, process, time.perf_counter() - start_time, Path(log_file.name))
        finally:
            _stop_process(process)


def start_trainer(model_path: object, *flags: str) -> Any:
    return start_server(*TRAINER, "serve", f"--init-model-path={model_path}", *flags)


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection(HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _stop_process(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        processes = [process, *process.children(recursive=True)]
        process.terminate()
        for running_process in psutil.wait_procs(processes, timeout=10)[1]:
            running_process.kill()


class Connection:
    """A keep-alive connection. It shares the server's cores, and a full client needs more CPU than the server."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer

    @classmethod
    async def open(cls, server: Server) -> Self:
        return cls(*await asyncio.open_connection(HOST, server.port))

    def send_request(self, path: str, body: bytes, omitted_byte_count: int = 0) -> None:
        headers = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
        self.writer.write(f"{headers}Content-Length: {len(body) + omitted_byte_count}\r\n\r\n".encode() + body)

    async def post(self, path: str, body: bytes) -> tuple[int, bytes]:
        """Return the status and the content of a response that has a Content-Length."""
        self.send_request(path, body)
        headers = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        content_length = int(headers.partition(b"content-length:")[2].split()[0])
        return int(headers.split()[1]), await self.reader.readexactly(content_length)


def generate_orders(row_count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Return rows with currency, percentages, dates, nulls and categories, and the target `returned`."""
    rng = random.Random(seed)
    rows = []
    for _ in range(row_count):
        price = rng.lognormvariate(6, 1)
        discount = rng.uniform(0, 0.4)
        order_time = datetime.datetime(2023, 1, 1) + datetime.timedelta(minutes=rng.randrange(900_000))
        delivery_time = order_time + datetime.timedelta(days=rng.randint(1, 9))
        rows.append(
            {
                "price": f"${price:,.2f}",
                "discount": f"{discount:.1%}",
                "quantity": rng.randint(1, 9),
                "weight": None if rng.random() < 0.1 else round(rng.uniform(0, 20), 2),
                "ordered": order_time.strftime("%m/%d/%Y %I:%M %p"),
                "delivered": "N/A" if rng.random() < 0.1 else delivery_time.strftime("%b %d, %Y"),
                "city": f"city {rng.randrange(30)}",
                "plan": rng.choice(["gold", "basic", None]),
                "age": rng.randint(18, 80),
                "rating": rng.choice([1, 2, 3, 4, 5, "NA"]),
                "returned": "yes" if price / 800 + 2 * discount + rng.gauss(0, 0.3) > 1.1 else "no",
            }
        )
    return rows


def write_csv(path: Path, rows: list[dict[str, Any]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def train_orders_model(directory: Path) -> Path:
    """Train the model that `init` writes for `generate_orders`, for two epochs, and return its run."""
    table_path = write_csv(directory / "orders.csv", generate_orders(1500))
    run_command(*TRAINER, "init", table_path, "--target=returned", f"--output={directory}/orders.yaml")
    run_command(
        *TRAINER, "train", f"--config={directory}/orders.yaml", f"--save-dir={directory}/orders", "--num-passes=2"
    )
    return directory / "orders"
