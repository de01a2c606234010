"""Training an embedding model with in-batch negatives, compared with sentence-transformers on the same batches."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from torch.utils.data import SequentialSampler

from scripts.bench.language import print_step_times
from scripts.bench.running import (
    TRAINER,
    build_measurement,
    exclude_slow_peers,
    measure_interleaved,
    run_command,
    write_result,
)
from trainer_cli import Hook, Runner

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32
STEP_COUNT = 5
GOAL = 2
_MAX_PARAGRAPHS_PER_PASSAGE = 6
# The optimizer and the batches of the config that `init` writes, without warm-up.
_PEER_OPTIONS = {"num_train_epochs": 1, "per_device_train_batch_size": BATCH_SIZE, "learning_rate": 5e-5}
PEER_VARIANTS = ("sentence-transformers", "sentence-transformers, cached loss")


def sample_pairs() -> list[tuple[str, str]]:
    """Return passages of Python's manual, each after a query that is the start of the preceding paragraph."""
    rng = random.Random(0)
    pairs = {}
    for page in topics.values():
        paragraphs = [" ".join(text.split()) for text in page.split("\n\n") if len(text.split()) >= 8]
        while len(paragraphs) > 1:
            end = 1 + rng.randint(1, _MAX_PARAGRAPHS_PER_PASSAGE)
            pairs[" ".join(paragraphs[0].split()[: rng.randint(6, 14)])] = " ".join(paragraphs[1:end])
            paragraphs = paragraphs[end:]
    return rng.sample(sorted(pairs.items()), STEP_COUNT * BATCH_SIZE)


def write_records(rows: Sequence[Mapping[str, str]], path: Path) -> None:
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")


def build_peer_trainer(
    pairs: Sequence[tuple[str, str]], directory: str, options: Mapping[str, Any], is_cached: bool = False
) -> Any:
    """Return sentence-transformers' trainer, with its in-batch loss or with the gradient-cached variant of that."""
    import datasets
    from sentence_transformers import (
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer import losses

    model = SentenceTransformer(MODEL_NAME)
    loss_class = losses.CachedMultipleNegativesRankingLoss if is_cached else losses.MultipleNegativesRankingLoss
    return SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(directory, report_to=[], **options),
        train_dataset=datasets.Dataset.from_list(
            [{"anchor": anchor, "positive": positive} for anchor, positive in pairs]
        ),
        loss=loss_class(model),
    )


def _write_step_time(start_time: float, loss: float) -> None:
    write_result(seconds=(time.perf_counter() - start_time) / STEP_COUNT, loss=loss)


class TimerHook(Hook):
    """Times all steps, and the checkpoint."""

    observes_only = True

    def before_train_epoch(self, runner: Runner) -> None:
        self.start_time = time.perf_counter()

    def after_train(self, runner: Runner) -> None:
        _write_step_time(self.start_time, runner.metrics["train/loss"])


def build_sequential_sampler(dataset: Any, batch_size: int, drop_last: bool, **_: Any) -> Any:
    from sentence_transformers import DefaultBatchSampler

    return DefaultBatchSampler(SequentialSampler(dataset), batch_size, drop_last)


def _time_peer(variant: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        options = _PEER_OPTIONS | {"batch_sampler": build_sequential_sampler, "use_cpu": True}
        peer = build_peer_trainer(sample_pairs(), directory, options, is_cached=variant != PEER_VARIANTS[0])
        start_time = time.perf_counter()
        loss = peer.train().training_loss
        _write_step_time(start_time, loss)


def measure_training(repeat_count: int) -> None:
    settings = [
        "train={num_passes: 1, device: cpu}",
        "data={val_fraction: null, shuffle: false}",
        "optimizer.schedule.warmup_steps=0",
        "hooks.checkpoint.monitor=train/loss",
        f"hooks.timer={__name__}.TimerHook",
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "pairs.jsonl")
        write_records([{"anchor": anchor, "positive": positive} for anchor, positive in sample_pairs()], path)
        run_command(*TRAINER, "init", path, f"--model={MODEL_NAME}", f"--output={directory}/t.yaml")
        train_command = [*TRAINER, "train", f"--config={directory}/t.yaml", "--save-dir={temporary}/run", *settings]
        measurements = {
            "trainer": build_measurement(*train_command),
            **{variant: build_measurement("-m", __name__, variant) for variant in PEER_VARIANTS},
        }
        results = measure_interleaved(measurements, repeat_count, partial(exclude_slow_peers, PEER_VARIANTS, "seconds"))
    print_step_times("training an embedding model", results, GOAL, PEER_VARIANTS[0])


if __name__ == "__main__":
    _time_peer(sys.argv[1])
