"""Training a token classifier, compared with Hugging Face Trainer on the same batches."""

import re
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers

from scripts.bench import timers
from scripts.bench.language import print_step_times
from scripts.bench.running import (
    TRAINER,
    build_measurement,
    measure_interleaved,
    run_command,
    write_result,
)
from scripts.bench.text import MODEL_NAME, sample_sentences

Sentence = tuple[list[str], list[str]]  # The words, and their IOB2 tags.
IGNORED_LABEL = -100
BATCH_SIZE = 16
STEP_COUNT = 40
LEARNING_RATE = 2e-4
GOAL = 2
PEER_NAME = "Hugging Face Trainer"
PEER_SAMPLERS = {PEER_NAME: "sequential", f"{PEER_NAME}, by length": "group_by_length"}
# The optimizer and the batches of the config that `init` writes, with one learning rate for all layers and no warm-up.
_PEER_OPTIONS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": BATCH_SIZE,
    "learning_rate": LEARNING_RATE,
    "weight_decay": 0.01,
    "use_cpu": True,
}


def build_peer_trainer(
    model_name: str, sentences: Sequence[Sentence], directory: str, options: Mapping[str, Any]
) -> transformers.Trainer:
    """Return a Trainer for a new head, as in transformers' guide to token classification."""
    labels = sorted({tag[2:] for _, tags in sentences for tag in tags if tag != "O"})
    tags = ["O", *(f"{prefix}-{label}" for label in labels for prefix in "BI")]
    transformers.set_seed(options.get("seed", 0))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, add_prefix_space=True)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        model_name, id2label=dict(enumerate(tags)), label2id={tag: index for index, tag in enumerate(tags)}
    )
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(directory, report_to=[], **options),
        transformers.DataCollatorForTokenClassification(tokenizer),
        encode_sentences(sentences, tokenizer, model.config.label2id),
        processing_class=tokenizer,
    )


def encode_sentences(sentences: Sequence[Sentence], tokenizer: Any, tag_ids: Mapping[str, int]) -> list[dict[str, Any]]:
    """Return the model's inputs, with each word's tag as the label of its first subword."""
    rows = []
    for words, tags in sentences:
        encoding = tokenizer(words, is_split_into_words=True, truncation=True)
        labels = [IGNORED_LABEL] * len(encoding["input_ids"])
        for word_index, tag in enumerate(tags):
            if token_range := encoding.word_to_tokens(word_index):
                labels[token_range.start] = tag_ids[tag]
        rows.append({**encoding, "labels": labels})
    return rows


def sample_tagged_sentences() -> list[Sentence]:
    """Return sentences of Python's manual, in which capitalized words and numbers are entities."""

    def tag_word(word: str) -> str:
        return "B-NAME" if word.istitle() else "B-NUMBER" if word.isdigit() else "O"

    word_lists = (re.findall(r"\w+|\S", text) for text, _ in sample_sentences()[: STEP_COUNT * BATCH_SIZE])
    return [(words, list(map(tag_word, words))) for words in word_lists]


def _time_peer(variant: str) -> None:
    options = _PEER_OPTIONS | {"train_sampling_strategy": PEER_SAMPLERS[variant]}
    with tempfile.TemporaryDirectory() as directory:
        peer = build_peer_trainer(MODEL_NAME, sample_tagged_sentences(), directory, options)
        start_time = time.perf_counter()
        loss = peer.train().training_loss
        write_result(seconds=time.perf_counter() - start_time, loss=loss)


def measure_training(repeat_count: int) -> None:
    settings = [
        "train={num_passes: 1, device: cpu, freeze: []}",
        f"data={{val_fraction: null, shuffle: false, batch_size: {BATCH_SIZE}}}",
        f"optimizer={{lr: {LEARNING_RATE:f}, groups: [], schedule: {{warmup_steps: 0}}}}",
        "hooks.checkpoint.monitor=train/loss",
        f"hooks.timer={timers.__name__}.LastEpochTimer",
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.conll")
        blocks = ("".join(map("{}\t{}\n".format, words, tags)) for words, tags in sample_tagged_sentences())
        path.write_text("\n".join(blocks), encoding="utf-8")
        run_command(*TRAINER, "init", path, f"--model={MODEL_NAME}", f"--output={directory}/t.yaml")
        train_command = [*TRAINER, "train", f"--config={directory}/t.yaml", "--save-dir={temporary}/run", *settings]
        measurements = {
            "trainer": build_measurement(*train_command),
            **{variant: build_measurement("-m", __name__, variant) for variant in PEER_SAMPLERS},
        }
        results = measure_interleaved(measurements, repeat_count)
    for result in results.values():
        result["seconds"] /= STEP_COUNT
    print_step_times("token classification", results, GOAL, PEER_NAME)


if __name__ == "__main__":
    _time_peer(sys.argv[1])
