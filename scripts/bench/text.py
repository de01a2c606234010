"""Fine-tuning all layers of a small pretrained encoder to classify sentences, compared with Hugging Face Trainer."""

import csv
import random
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import transformers

from scripts.bench import timers
from scripts.bench.running import (
    TRAINER,
    build_measurement,
    measure_interleaved,
    print_results,
    print_speedup,
    run_command,
    write_elapsed_seconds,
)

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
SAMPLE_COUNT = 1280
BATCH_SIZE = 32
MAX_LENGTH = 128
GOAL = 2


def sample_sentences() -> list[tuple[str, int]]:
    """Return sentences of Python's manual, each with a label that is derived from its page."""
    labels = {
        " ".join(sentence.split()): page_index % 10
        for page_index, page in enumerate(topics.values())
        for sentence in re.split(r"(?<=[a-z]\.)\s", page)
        if 5 <= len(sentence.split()) <= 60
    }
    return random.Random(0).sample(sorted(labels.items()), SAMPLE_COUNT)


def write_sentence_table(directory: str) -> Path:
    path = Path(directory, "t.csv")
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *sample_sentences()])
    return path


def _time_huggingface_trainer() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=10)
    rows = [
        {**tokenizer(text, truncation=True, max_length=MAX_LENGTH), "label": label}
        for text, label in sample_sentences()
    ]
    with tempfile.TemporaryDirectory() as directory:
        options = transformers.TrainingArguments(
            directory, num_train_epochs=1, per_device_train_batch_size=BATCH_SIZE, use_cpu=True, report_to=[]
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows, processing_class=tokenizer)
        start_time = time.perf_counter()
        trainer.train()
        write_elapsed_seconds(start_time)


def measure_fine_tuning(repeat_count: int) -> None:
    settings = [
        "model.fine_tune=true",
        "data.folds=null",
        "data.repeat=1",
        f"data.batch_size={BATCH_SIZE}",
        "hooks.early_stopping=null",
        "hooks.checkpoint.monitor=train/loss",
        f"hooks.timer={timers.__name__}.LastEpochTimer",
    ]
    column_setting = f"columns.text={{kind: text, encoder: {MODEL_NAME}, max_length: {MAX_LENGTH}}}"
    with tempfile.TemporaryDirectory() as directory:
        run_command(*TRAINER, "init", write_sentence_table(directory), column_setting, f"--output={directory}/t.yaml")
        train_command = [
            *TRAINER,
            "train",
            f"--config={directory}/t.yaml",
            "--save-dir={temporary}/run",
            "--num-passes=1",
        ]
        measurements = {
            "trainer": build_measurement(*train_command, *settings),
            "Hugging Face Trainer": build_measurement("-m", __name__),
        }
        results = measure_interleaved(measurements, repeat_count)
    print_results(f"an epoch of fine-tuning on {SAMPLE_COUNT:,} sentences, with its save", results, "seconds")
    print_speedup(results["Hugging Face Trainer"]["seconds"] / results["trainer"]["seconds"], GOAL)


if __name__ == "__main__":
    _time_huggingface_trainer()
