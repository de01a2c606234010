"""Compare the token classifier that `trainer init` configures with the same encoder under Hugging Face Trainer.

    python -m scripts.entity_quality wnut17/ [--model NAME] [--development] [--seed N] [KEY=VALUE ...]

The directory has the three CoNLL files of WNUT-17 (Derczynski et al., 2017; CC BY 4.0). seqeval scores both models'
predictions on the development and test splits. `--development` excludes the test split: choose defaults with it.
The peer has Trainer's defaults, as transformers' `run_ner.py` does: 3 epochs, batch size 8 and learning rate 5e-5.
A time covers loading, training and saving. For trainer it also covers `init` and the validation after each epoch.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from seqeval.metrics import f1_score, precision_score, recall_score

from scripts.bench.entities import Sentence, build_peer_trainer, encode_sentences
from trainer_cli.domains.language.recipes.entities import DEFAULT_MODEL

FILE_NAMES = {"train": "wnut17train.conll", "development": "emerging.dev.conll", "test": "emerging.test.annotated"}
Tagger = Callable[[Path], list[list[str]]]  # Returns the predicted tags of each sentence of a file.


def read_sentences(path: Path) -> list[Sentence]:
    rows = [line.split("\t") if line.strip() else [] for line in path.read_text(encoding="utf-8").split("\n")]
    sentences = [list(group) for has_word, group in itertools.groupby(rows, bool) if has_word]
    return [([row[0] for row in sentence], [row[-1] for row in sentence]) for sentence in sentences]


def train_with_trainer(options: argparse.Namespace, directory: Path) -> Tagger:
    def run_trainer(*arguments: object) -> None:
        command = [sys.executable, "-m", "trainer_cli", *map(str, arguments)]
        subprocess.run(command, cwd=directory, check=True, stdout=sys.stderr)

    def predict_tags(path: Path) -> list[list[str]]:
        run_trainer("predict", "--input", path, "--output", f"{path.name}.jsonl")
        predictions = [["O"] * len(words) for words, _ in read_sentences(path)]
        with (directory / f"{path.name}.jsonl").open(encoding="utf-8") as file:
            for tags, row in zip(predictions, map(json.loads, file), strict=True):
                for entity in row["entities"]:
                    for index in range(entity["token_start"], entity["token_end"]):
                        tags[index] = f"{'B' if index == entity['token_start'] else 'I'}-{entity['label']}"
        return predictions

    run_trainer("init", options.directory, "--model", options.model)
    run_trainer("train", "data.test=null", f"train.seed={options.seed}", *options.overrides)
    return predict_tags


def train_with_peer(options: argparse.Namespace, directory: Path) -> Tagger:
    training_sentences = read_sentences(options.directory / FILE_NAMES["train"])
    seed_options = {"seed": options.seed} if options.seed else {}
    peer = build_peer_trainer(options.model, training_sentences, str(directory), seed_options)
    with redirect_stdout(sys.stderr):
        peer.train()

    def predict_tags(path: Path) -> list[list[str]]:
        sentences = read_sentences(path)
        config = peer.model.config
        logits = peer.predict(encode_sentences(sentences, peer.processing_class, config.label2id)).predictions
        predictions = []
        for (words, _), tag_ids in zip(sentences, logits.argmax(-1).tolist(), strict=True):
            encoding = peer.processing_class(words, is_split_into_words=True, truncation=True)
            token_ranges = map(encoding.word_to_tokens, range(len(words)))
            predictions.append([config.id2label[tag_ids[tokens.start]] if tokens else "O" for tokens in token_ranges])
        return predictions

    return predict_tags


CONTENDERS = {"trainer": train_with_trainer, "huggingface": train_with_peer}


def measure_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished children."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=lambda path: Path(path).absolute())
    parser.add_argument("overrides", nargs="*", help="Passed to `trainer train`.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="0 selects each contender's default seed.")
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    options = parser.parse_intermixed_args()
    for name in options.only or CONTENDERS:
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            start_cpu_seconds = measure_cpu_seconds()
            predict_tags = CONTENDERS[name](options, Path(directory))
            cpu_seconds = measure_cpu_seconds() - start_cpu_seconds
            print(f"{name}: {time.perf_counter() - start_time:.0f} s, {cpu_seconds:.0f} CPU s")
            for split in ["development"] if options.development else ["development", "test"]:
                path = options.directory / FILE_NAMES[split]
                tags = ([tags for _, tags in read_sentences(path)], predict_tags(path))
                formatted_metrics = (
                    f"{metric.__name__} {metric(*tags):.4f} " for metric in (f1_score, precision_score, recall_score)
                )
                print(f"  {split:12}", *formatted_metrics, flush=True)


if __name__ == "__main__":
    main()
