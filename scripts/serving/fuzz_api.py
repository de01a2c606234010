"""Fuzz servers of several model types from their OpenAPI schemas, with Schemathesis, on loopback.

It fails on a 500, and on a status, a content type or a response that the schema does not declare.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.serving.harness import start_trainer, train_orders_model
from scripts.serving.load_test import STORED_RUNS

_STORED_RUN_NAMES = ("table_regression", "table_multimodal", "image_folder", "mlp", "gpt", "chat_full")
_CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def fuzz_model(run_directory: Path, example_count: int, working_directory: str) -> bool:
    """Return whether the server of `run_directory` passes. Its small limits keep generations short."""
    with start_trainer(run_directory, "--max-tokens=64", "--max-rows=8") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
        command += [f"--checks={_CHECKS}", f"--max-examples={example_count}", "--max-redirects=0", "--warnings=off"]
        has_passed = subprocess.run(command, cwd=working_directory).returncode == 0
        print(server.log_path.read_text())
    return has_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="By default, a table's and those in tests/format_2.")
    parser.add_argument("--examples", type=int, default=500, help="For each route.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        stored_runs = [STORED_RUNS / name / "run" for name in _STORED_RUN_NAMES]
        runs = options.runs or [train_orders_model(Path(directory)), *stored_runs]
        failed_runs = [str(run) for run in runs if not fuzz_model(run, options.examples, directory)]
    sys.exit(f"Failed: {', '.join(failed_runs)}" if failed_runs else 0)


if __name__ == "__main__":
    main()
