"""Load a table, an image and a chat model with valid, malformed and abandoned requests, on loopback.

It fails on a response that differs from `trainer predict`'s, on any 500, on a request that stays in flight, and on
memory that grows after the first half.
"""

import argparse
import asyncio
import base64
import json
import math
import random
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.bench.running import TRAINER, run_command
from scripts.serving.harness import Connection, Server, generate_orders, start_trainer, train_orders_model, write_csv

STORED_RUNS = Path(__file__).resolve().parents[2] / "tests/format_2"
_CLIENTS_PER_SERVER = 8
_MAX_GROWTH_MB = 5
_MALFORMED_BODIES = (b"", b'{"inputs": [', b"\xff\xfe", b"[" * 1000, b'{"inputs": [null]}', b'{"inputs": 1, "x": 2}')


@dataclass
class Target:
    """A server, its valid items with their expected rows, and items that it must reject."""

    name: str
    server: Server
    cases: list[tuple[Any, dict[str, Any]]]
    invalid_items: list[Any]
    options: dict[str, Any] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    memory_samples: list[float] = field(default_factory=list)

    def encode_body(self, items: list[Any]) -> bytes:
        return json.dumps({"inputs": items, **self.options}).encode()


def read_expected_rows(run_directory: Path, input_path: Path, directory: Path, *flags: str) -> list[dict[str, Any]]:
    output_path = directory / "expected.jsonl"
    run_command(
        *TRAINER, "predict", f"--init-model-path={run_directory}", f"-i{input_path}", f"-o{output_path}", *flags
    )
    return [json.loads(line) for line in output_path.read_text().splitlines()]


def start_targets(directory: Path, stack: ExitStack) -> list[Target]:
    orders_run = train_orders_model(directory)
    orders = generate_orders(200, seed=1)
    order_rows = read_expected_rows(orders_run, write_csv(directory / "new.csv", orders), directory)
    invalid_orders = [orders[0] | {"price": "cheap"}, orders[0] | {"ordered": "13/13/2023"}, {"price": 1}]

    photo_directory = STORED_RUNS / "image_folder/photos"
    photo_rows = read_expected_rows(STORED_RUNS / "image_folder/run", photo_directory, directory)
    photos = [base64.b64encode((photo_directory / row["id"]).read_bytes()).decode() for row in photo_rows]

    prompts = [f"{'so ' * index}what colour is {noun}?" for index in range(8) for noun in ("sky", "coal", "a rose")]
    (directory / "prompts.txt").write_text("\n".join(prompts))
    chat_run = STORED_RUNS / "chat_full/run"
    chat_rows = read_expected_rows(chat_run, directory / "prompts.txt", directory, "--max-new-tokens=12")

    def start_target(
        name: str, run_directory: Path, items: list[Any], rows: list[Any], *target_arguments: Any
    ) -> Target:
        server = stack.enter_context(start_trainer(run_directory, "train.threads=1"))
        return Target(name, server, list(zip(items, rows, strict=True)), *target_arguments)

    return [
        start_target("table", orders_run, orders, order_rows, invalid_orders),
        start_target("image", STORED_RUNS / "image_folder/run", photos, photo_rows, [photos[0][:80], "photo.png"]),
        start_target("chat", chat_run, prompts, chat_rows, [[{"role": "x"}], 5], {"max_new_tokens": 12}),
    ]


def is_same_row(row: dict[str, Any], expected_row: dict[str, Any]) -> bool:
    return row.keys() == expected_row.keys() and all(
        math.isclose(row[name], value, abs_tol=1e-4) if isinstance(value, float) else row[name] == value
        for name, value in expected_row.items()
        if name != "id"
    )


async def send_random_request(target: Target, connection: Connection, rng: random.Random) -> str:
    """Send one request, and return the name of its outcome. That of a failure starts with `WRONG`."""
    cases = rng.choices(target.cases, k=rng.choice([1, 1, 1, 3]))
    items = [item for item, _ in cases]
    random_value = rng.random()
    if random_value < 0.1:
        await abandon_request(target, items, rng)
        return "abandoned"
    if random_value < 0.25:
        has_invalid_item = random_value < 0.2
        invalid_body = target.encode_body([*items, rng.choice(target.invalid_items)])
        status, content = await connection.post(
            "/predict", invalid_body if has_invalid_item else rng.choice(_MALFORMED_BODIES)
        )
        has_error_location = not has_invalid_item or f'"param":"inputs[{len(items)}]' in content.decode()
        return "rejected" if status == 400 and has_error_location else f"WRONG: {status} for an invalid request"
    status, content = await connection.post("/predict", target.encode_body(items))
    rows = json.loads(content).get("predictions", [])
    is_correct = len(rows) == len(cases) and all(map(is_same_row, rows, (row for _, row in cases)))
    return "correct" if is_correct else f"WRONG: {status} for a valid request"


async def abandon_request(target: Target, items: list[Any], rng: random.Random) -> None:
    """Disconnect during the body, or while the request is queued, running or streaming."""
    connection = await Connection.open(target.server)
    if target.options and rng.random() < 0.5:
        body = {"messages": [{"role": "user", "content": items[0]}], "stream": True, "temperature": 2, "n": 2}
        connection.send_request("/v1/chat/completions", json.dumps(body).encode())
    else:
        connection.send_request("/predict", target.encode_body(items), omitted_byte_count=rng.choice([0, 0, 9]))
    await asyncio.sleep(rng.choice([0, 0.002, 0.05]))
    connection.writer.transport.abort()


async def run_client(target: Target, seed: int, deadline: float) -> None:
    rng = random.Random(seed)
    connection = await Connection.open(target.server)
    while time.monotonic() < deadline:
        outcome = await asyncio.wait_for(send_random_request(target, connection, rng), 60)
        target.counts[outcome] += 1
    connection.writer.close()


async def run_load(targets: list[Target], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    async with asyncio.TaskGroup() as group:
        for target in targets:
            for seed in range(_CLIENTS_PER_SERVER):
                group.create_task(run_client(target, seed, deadline))
        while time.monotonic() < deadline:
            await asyncio.sleep(seconds / 100)
            for target in targets:
                target.memory_samples.append(target.server.get_memory_mb())
    await asyncio.sleep(1)


def report_target(target: Target) -> bool:
    """Print the results of `target`, and return whether it passed."""
    quarter_size = len(target.memory_samples) // 4
    quarters = [statistics.median(target.memory_samples[index * quarter_size :][:quarter_size]) for index in range(4)]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{target.server.url}/metrics") as response:
        metrics = response.read().decode()
    log_lines = target.server.log_path.read_text().partition("Serving ")[2].splitlines()[1:]
    failures = {
        "wrong responses": any(outcome.startswith("WRONG") for outcome in target.counts),
        "a 500": 'status="500"' in metrics,
        "requests in flight": not re.search(r"^trainer_requests_in_flight 0", metrics, re.MULTILINE),
        "growing memory": quarters[3] - quarters[1] > _MAX_GROWTH_MB,
        f"log output: {log_lines[:20]}": log_lines,
    }
    failure_names = [name for name, has_failed in failures.items() if has_failed]
    memory = ", ".join(f"{megabytes:.1f}" for megabytes in quarters)
    print(f"{target.name}: {dict(target.counts)}; MB in each quarter: {memory}; {failure_names or 'passed'}")
    return not failure_names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        targets = start_targets(Path(directory), stack)
        asyncio.run(run_load(targets, seconds))
        results = list(map(report_target, targets))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
