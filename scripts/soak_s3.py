"""Kill a run whose data and checkpoints are on S3. Each kill loses the local disk, and some also stop the server."""

import argparse
import io
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from scripts.seaweed import BUCKET, SeaweedServer, run_server
from scripts.soak import count_start_steps, wait_for_exit
from trainer_cli.checkpoint.lookup import open_saved_model

CONFIG = f"""
data:
  train: {{type: shards, path: "{BUCKET}/shards", target: label, mix: 3}}
  val_fraction: 0.1
  batch_size: 32
model: {{type: mlp, hidden: [64], dropout: 0.1}}
optimizer: {{schedule: cosine}}
hooks: {{checkpoint: {{every_steps: 3, keep_last: 2}}, logger: {{every_steps: 4}}, ema: {{}}}}
"""


def write_shards(server: SeaweedServer) -> None:
    rng = np.random.default_rng(0)
    for index, row_count in enumerate(rng.integers(50, 600, 10)):
        lines = io.StringIO()
        for x, y, noise in rng.normal(size=(row_count, 3)):
            print(json.dumps({"x": x, "y": y, "label": "in" if x * y + noise / 3 > 0 else "out"}), file=lines)
        server.filesystem.pipe_file(f"{BUCKET}/shards/{index}.jsonl", lines.getvalue().encode())


def start_training(run_name: str, epoch_count: int, local_directory: str) -> subprocess.Popen[str]:
    """Start as on a new machine: the empty `local_directory` is the working, cache and temporary directory."""
    Path(local_directory, "trainer.yaml").write_text(CONFIG)
    command = [sys.executable, "-m", "trainer_cli", "train", "--config=trainer.yaml"]
    command += [f"--save-dir={BUCKET}/{run_name}", f"--num-passes={epoch_count}"]
    environment = os.environ | {"TRAINER_CACHE_DIR": f"{local_directory}/cache", "TMPDIR": local_directory}
    return subprocess.Popen(
        command, cwd=local_directory, env=environment, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def wait_for_training(process: subprocess.Popen[str]) -> None:
    """Return once training starts. Exit if the process first logs an error or a corrupt checkpoint."""
    assert process.stderr
    for line in process.stderr:
        if line.startswith("Training"):
            return
        if line.startswith(("Error", "Traceback")) or "corrupt" in line.lower():
            sys.exit(f"The trainer failed before the first step: {line}{process.stderr.read()}")


def read_results(server: SeaweedServer, run_name: str) -> list[bytes]:
    """Return the last weights, the best weights and the metrics."""
    run_url = f"{BUCKET}/{run_name}"
    weights = [open_saved_model(f"{run_url}/{link}").read_file("model.safetensors") for link in ("last", "best")]
    return [*weights, server.filesystem.cat_file(f"{run_url}/metrics.jsonl")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    epoch_count = options.kills + 2
    outage_count = 0
    with run_server() as server:
        write_shards(server)
        for kill_index in range(options.kills):
            has_outage = kill_index % 8 == 3
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as local_directory:
                process = start_training("killed", epoch_count, local_directory)
                wait_for_training(process)
                time.sleep(rng.uniform(0.1, 1.0))
                if has_outage:
                    server.stop()
                    time.sleep(rng.uniform(0, 1.5))
                process.kill()
                wait_for_exit(process, -signal.SIGKILL)
            if has_outage:
                server.start()
                server.wait_until_ready()
                outage_count += 1
        for run_name in ("killed", "uninterrupted"):
            with tempfile.TemporaryDirectory() as local_directory:
                wait_for_exit(start_training(run_name, epoch_count, local_directory), 0)
        if read_results(server, "killed") != read_results(server, "uninterrupted"):
            sys.exit(f"The weights or the metrics differ from the uninterrupted run's (--seed={options.seed}).")
        step_count = count_start_steps(server.filesystem.cat_file(f"{BUCKET}/killed/run.json"))
    print(f"{options.kills} kills, {outage_count} with the server down, resumed from {step_count} different steps.")
    print("No resume failed. Weights and metrics are identical to the uninterrupted run's.")


if __name__ == "__main__":
    main()
