"""The serving benchmarks: one table row through Python, a table model over HTTP, and chat over HTTP."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from scripts.bench import language
from scripts.bench.running import (
    TRAINER,
    Result,
    build_measurement,
    measure_interleaved,
    print_speedup,
    run_command,
    write_result,
)
from scripts.serving.harness import Connection, Server, generate_orders, start_server, train_orders_model
from trainer_cli import Model

ONE_ROW_GOAL_MS = 2
THROUGHPUT_GOAL = 2
TABLE_CLIENT_COUNT = 32
TABLE_SECONDS = 5
CHAT_CLIENT_COUNT = 8
CHAT_REQUESTS_PER_CLIENT = 2
CHAT_MAX_TOKENS = 32
TABLE_PEERS = {
    "LitServe, batching": ["litserve"],
    "LitServe, batching and fast_queue": ["litserve-tuned"],
    "FastAPI": ["fastapi"],
}
CHAT_PEERS = {
    "transformers serve": [],
    "transformers serve, continuous batching": [
        "--continuous-batching",
        "--cb-num-blocks=64",
        "--cb-max-batch-tokens=512",
    ],
}


def _time_one_row(run_directory: str) -> None:
    model = Model.load(run_directory)
    durations = []
    for row in generate_orders(1000, seed=1):
        start_time = time.perf_counter()
        model.predict_raw([row])
        durations.append(time.perf_counter() - start_time)
    write_result(**_summarize_latencies(durations))


def _summarize_latencies(durations: list[float]) -> Result:
    percentiles = statistics.quantiles(durations, n=100, method="inclusive")
    return {"p50": 1000 * percentiles[49], "p99": 1000 * percentiles[98]}


def measure_one_row(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        measurement = build_measurement("-m", __name__, train_orders_model(Path(directory)))
        result = measure_interleaved({"trainer": measurement}, repeat_count)["trainer"]
    goal_status = "reaches" if result["p50"] <= ONE_ROW_GOAL_MS else "MISSES"
    print("\npredict_raw on one row of 10 columns, with currency, percentages, dates and nulls")
    print(f"  median {result['p50']:.2f} ms, p99 {result['p99']:.2f} ms: {goal_status} {ONE_ROW_GOAL_MS} ms")


async def _run_clients(
    server: Server, path: str, client_bodies: list[list[bytes]], seconds: float, count_units: Callable[[Any], int]
) -> Result:
    """Run a client for each list of bodies, which it sends once and then repeats until `seconds` have passed."""
    durations = []
    responses = []

    async def run_client(bodies: list[bytes]) -> None:
        connection = await Connection.open(server)
        index = 0
        while index < len(bodies) or time.perf_counter() - start_time < seconds:
            request_time = time.perf_counter()
            responses.append(await connection.post(path, bodies[index % len(bodies)]))
            durations.append(time.perf_counter() - request_time)
            index += 1
        connection.writer.close()

    start_time = time.perf_counter()
    await asyncio.gather(*map(run_client, client_bodies))
    elapsed_seconds = time.perf_counter() - start_time
    for status, content in responses:
        if status != 200:
            sys.exit(f"A request failed with {status}: {content!r}\n{server.log_path.read_text()[-3000:]}")
    unit_count = sum(count_units(json.loads(content)) for _, content in responses)
    return {"rate": unit_count / elapsed_seconds} | _summarize_latencies(durations)


def _measure_server(
    arguments: list[object], path: str, bodies: list[Any], client_count: int, seconds: float, count_units: Any
) -> Result:
    """Measure a server after a warm-up with the first two of `bodies`. The clients share the others."""
    contents = [json.dumps(body).encode() for body in bodies]
    client_bodies = [contents[2 + index :: client_count] for index in range(client_count)]
    with start_server(*arguments) as server:
        asyncio.run(_run_clients(server, path, [contents[:1], contents[1:2]], seconds / 5, count_units))
        result = asyncio.run(_run_clients(server, path, client_bodies, seconds, count_units))
        return result | {"wall": server.start_seconds, "mb": server.get_memory_mb()}


def _print_throughput(title: str, unit: str, results: dict[str, Result]) -> None:
    print(f"\n{title:44}{unit:>11}   p50 ms   p99 ms  start s      MB")
    for name, result in results.items():
        latencies = f"{result['p50']:9.1f}{result['p99']:9.1f}"
        print(f"  {name:42}{result['rate']:11.1f}{latencies}{result['wall']:9.1f}{result['mb']:8.0f}")
    for name, result in results.items():
        if name != "trainer":
            print_speedup(results["trainer"]["rate"] / result["rate"], THROUGHPUT_GOAL, name)


def measure_table_serving(repeat_count: int) -> None:
    """The peers call the same `Model`, so they include its fast parsing."""
    bodies = [{"inputs": [row]} for row in generate_orders(2 + 10 * TABLE_CLIENT_COUNT, seed=1)]
    with tempfile.TemporaryDirectory() as directory:
        run_directory = train_orders_model(Path(directory))
        commands = {"trainer": [*TRAINER, "serve", f"--init-model-path={run_directory}"]}
        for name, arguments in TABLE_PEERS.items():
            commands[name] = ["-m", "scripts.bench.serving_peers", *arguments, str(run_directory)]
        load_arguments = (
            "/predict",
            bodies,
            TABLE_CLIENT_COUNT,
            TABLE_SECONDS,
            lambda response: len(response["predictions"]),
        )
        measurements = {name: partial(_measure_server, command, *load_arguments) for name, command in commands.items()}
        results = measure_interleaved(measurements, repeat_count)
    _print_throughput(f"a table model, {TABLE_CLIENT_COUNT} clients, one row a request", "requests/s", results)


def measure_chat_serving(repeat_count: int) -> None:
    """The peer has the same fp32 model with the adapters merged in."""
    pairs = language.sample_pairs("e2e", 2 + CHAT_REQUESTS_PER_CLIENT * CHAT_CLIENT_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        run_directory = f"{directory}/run"
        merged_directory = f"{directory}/merged"
        run_command(*language.prepare_lora_run("e2e", directory), f"--save-dir={run_directory}", "train.max_steps=1")
        run_command(*TRAINER, "export", f"--save-dir={run_directory}", "--format=huggingface", f"-o{merged_directory}")
        options = {"model": merged_directory, "max_tokens": CHAT_MAX_TOKENS, "temperature": 0}
        bodies = [{"messages": [{"role": "user", "content": prompt}], **options} for prompt, _ in pairs]
        commands = {"trainer": [*TRAINER, "serve", f"--init-model-path={run_directory}"]}
        for name, flags in CHAT_PEERS.items():
            commands[name] = [str(Path(sys.executable).with_name("transformers")), "serve", merged_directory, *flags]
        load_arguments = (
            "/v1/chat/completions",
            bodies,
            CHAT_CLIENT_COUNT,
            0,
            lambda response: response["usage"]["completion_tokens"],
        )
        measurements = {name: partial(_measure_server, command, *load_arguments) for name, command in commands.items()}
        results = measure_interleaved(measurements, repeat_count)
    _print_throughput(f"chat, {CHAT_CLIENT_COUNT} clients, up to {CHAT_MAX_TOKENS} new tokens", "tokens/s", results)


ROWS = {"one-row-formats": measure_one_row, "serve-table": measure_table_serving, "serve-chat": measure_chat_serving}

if __name__ == "__main__":
    _time_one_row(sys.argv[1])
