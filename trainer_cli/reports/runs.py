"""Reading the metrics and media of a run directory."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.checkpoint import lookup, reader
from trainer_cli.checkpoint.run_directory import METRICS_FILE, TIMING_FILE, RunDirectory, RunRecord
from trainer_cli.config.diff import flatten_tree
from trainer_cli.errors import InputError
from trainer_cli.hooks.media_files import list_media_files
from trainer_cli.reports.comparability import digest_split_fingerprints, digest_validation_rows

_READ_BLOCK_BYTES = 2**22
_NON_METRIC_KEYS = frozenset({"split", "step", "pass", "provisional"})


@dataclass
class RunData:
    """The metrics, curves and media of one run, as input to the report."""

    name: str
    path: Path
    record: RunRecord
    curves: dict[tuple[str, str], np.ndarray]
    """For each metric name and split, rows of a step and a value."""
    best_metrics: dict[str, dict[str, Any]]
    """The metrics and plot data of the best checkpoint, by split."""
    best_step: int | None
    media: dict[str, list[tuple[int, Path]]]
    """For each logged name, its steps and files."""
    row_digests: dict[str, str]
    """For each split in `best_metrics`, a digest of the rows that were evaluated."""

    @property
    def final_split(self) -> str:
        """`test` if the run has test metrics, and otherwise `val`."""
        return "test" if "test" in self.best_metrics else "val"

    @property
    def final_metrics(self) -> dict[str, Any]:
        """The best checkpoint's metrics on `final_split`."""
        return self.best_metrics.get(self.final_split, {})


def load_run_data(path: Path, name: str) -> RunData:
    """Read the local run directory `path`, which may still be training. Raise `InputError` if it is not a run."""
    record = RunDirectory(path).read_record()
    if record is None:
        raise InputError(f"{path} is not a run directory: it has no {reader.RUN_RECORD_FILE}.")
    best_checkpoint = lookup.find_best_checkpoint(path) if lookup.list_checkpoints(path)[0] else None
    metrics_by_split = {
        "val": best_checkpoint.read_metrics() if best_checkpoint else None,
        "test": record.ending.test if record.ending else None,
    }
    best_metrics = {split: metrics for split, metrics in metrics_by_split.items() if metrics}
    best_step = best_checkpoint.manifest.step if best_checkpoint and best_checkpoint.manifest.best else None
    media = defaultdict(list)
    for title, file, step in list_media_files(path):
        media[title].append((step, file))
    row_digests = {"test": digest_split_fingerprints(record.data, "test")}
    if best_checkpoint:
        row_digests["val"] = digest_validation_rows(best_checkpoint)
    return RunData(name, path, record, _read_curves(path), best_metrics, best_step, media, row_digests)


def find_differing_settings(runs: list[RunData]) -> dict[str, list[Any]]:
    """Return each run's value for the config keys in which `runs` differ."""
    return {key: values for key, values in list_settings(runs).items() if any(value != values[0] for value in values)}


def list_settings(runs: list[RunData]) -> dict[str, list[Any]]:
    """Return each run's value for every config key but the run's location and `tracking_uri`, which may be secret."""
    configs = [flatten_tree(run.record.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if not key.endswith(("save_dir", "tracking_uri")))
    return {key: [config.get(key) for config in configs] for key in keys}


def _read_curves(run_directory: Path) -> dict[tuple[str, str], np.ndarray]:
    points: dict[tuple[str, str], list[float]] = defaultdict(list)
    for path in filter(Path.exists, (run_directory / METRICS_FILE, run_directory / TIMING_FILE)):
        for row in _iterate_json_lines(path):
            split = row.get("split", "train")
            for name, value in row.items():
                if name not in _NON_METRIC_KEYS and split != "test":
                    points[name, split] += (row["step"], value)
    return {key: np.array(values, float).reshape(-1, 2) for key, values in points.items()}


def _iterate_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        while lines := file.readlines(_READ_BLOCK_BYTES):
            # The last line of a run that is still training may be incomplete.
            yield from json.loads(b"[%s]" % b",".join(line for line in lines if line.endswith(b"\n")))
