"""Compare the embedding model that `trainer init` configures with the untuned one and with sentence-transformers'.

    python -m scripts.retrieval_quality pairs.jsonl [--development] [KEY=VALUE ...]

Each line of the file has `document`, `question` and `answer`, as in MedQuAD (Ben Abacha and Demner-Fushman, 2019;
CC BY 4.0). A fifth of the documents is the test split. `--development` excludes those, and holds out another fifth:
choose defaults with it. sentence-transformers' evaluator ranks all held-out answers for each held-out question.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from scripts.bench.embeddings import MODEL_NAME, build_peer_trainer, write_records

Row = dict[str, str]
_FOLD_COUNT = 5
_METRIC_NAMES = ("ndcg@10", "mrr@10", "recall@1", "recall@10")
# The settings of the training overview in sentence-transformers' documentation.
_PEER_OPTIONS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 16,
    "learning_rate": 2e-5,
    "warmup_steps": 0.1,
    "batch_sampler": "no_duplicates",
}


def split_by_document(rows: list[Row], is_development: bool) -> tuple[list[Row], list[Row]]:
    """Return the training rows and the held-out rows."""
    documents = sorted({row["document"] for row in rows})
    random.Random(0).shuffle(documents)
    folds = {document: index % _FOLD_COUNT for index, document in enumerate(documents)}
    held_out_fold = int(is_development)
    training_rows = [row for row in rows if folds[row["document"]] > held_out_fold]
    return training_rows, [row for row in rows if folds[row["document"]] == held_out_fold]


def train_with_trainer(rows: list[Row], directory: Path, overrides: list[str]) -> SentenceTransformer:
    write_records(rows, directory / "pairs.jsonl")
    commands = (
        ["init", "pairs.jsonl", "--task=embedding"],
        ["train", *overrides],
        ["export", "--format=huggingface", "--output=exported"],
    )
    for arguments in commands:
        subprocess.run([sys.executable, "-m", "trainer_cli", *arguments], cwd=directory, check=True, stdout=sys.stderr)
    return SentenceTransformer(str(directory / "exported"))


def train_with_peer(rows: list[Row], directory: Path, overrides: list[str]) -> SentenceTransformer:
    peer = build_peer_trainer([(row["question"], row["answer"]) for row in rows], str(directory), _PEER_OPTIONS)
    peer.train()
    return peer.model


def build_evaluator(rows: list[Row]) -> Any:
    relevant_answers: dict[str, set[str]] = {}
    for row in rows:
        relevant_answers.setdefault(row["question"], set()).add(row["answer"])
    questions = {question: question for question in relevant_answers}
    return InformationRetrievalEvaluator(questions, {row["answer"]: row["answer"] for row in rows}, relevant_answers)


CONTENDERS = {
    "untuned": lambda *_: SentenceTransformer(MODEL_NAME),
    "trainer": train_with_trainer,
    "sentence-transformers": train_with_peer,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("overrides", nargs="*", help="Passed to `trainer train`.")
    parser.add_argument("--development", action="store_true")
    parser.add_argument("--only", action="append", choices=CONTENDERS)
    options = parser.parse_intermixed_args()
    rows = [json.loads(line) for line in options.path.read_text(encoding="utf-8").splitlines()]
    training_rows, held_out_rows = split_by_document(rows, options.development)
    evaluator = build_evaluator(held_out_rows)
    print(f"{len(training_rows):,} training rows, {len(held_out_rows):,} held-out rows")
    for name in options.only or CONTENDERS:
        with tempfile.TemporaryDirectory() as directory:
            metrics = evaluator(CONTENDERS[name](training_rows, Path(directory), options.overrides))
        print(f"{name:24}", *(f"{key} {metrics[f'cosine_{key}']:.4f} " for key in _METRIC_NAMES), flush=True)


if __name__ == "__main__":
    main()
