"""The `text` source, from files to a trained language model."""

import math
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from helpers import SAMPLE_TEXT, build_test_runner, read_metrics, run_training
from tiny_language import write_jsonl, write_tokenizer
from torch.nn import functional

from trainer_cli import Model
from trainer_cli.domains.language.text_source import TextSource
from trainer_cli.errors import InputError


@pytest.fixture
def trained_gpt(gpt_config, shared_directory):
    def train_gpt():
        Path("story.txt").write_text(SAMPLE_TEXT)
        Path("trainer.yaml").write_text(config_text)
        run_training(num_passes=12)

    config_text = Path(gpt_config).read_text()
    shared_directory("trained_text_gpt", train_gpt)


def test_each_token_is_a_target_once_despite_bom_and_crlf(gpt_config):
    Path("story.txt").write_bytes(b"\xef\xbb\xbf" + SAMPLE_TEXT.replace("\n", "\r\n").encode())
    loader = build_test_runner("data={shuffle: false, val_fraction: null}").train_dataloader
    targets = torch.cat([batch["target"] for batch in loader]).flatten()
    assert bytes(targets[targets >= 0].tolist()) == SAMPLE_TEXT.encode()[1:]


def test_loss_and_perplexity_are_averaged_over_tokens(cli, trained_gpt):
    metrics = cli("eval", "--input", "story.txt", "--json").json
    model = Model.load("run")
    tokens = torch.tensor(list(SAMPLE_TEXT.encode()))
    logits = torch.cat([model.predict(block[None])[0] for block in tokens[:-1].split(16)])
    assert metrics["loss"] == pytest.approx(functional.cross_entropy(logits, tokens[1:]).item(), rel=1e-4)
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]), rel=1e-4)


def test_trained_model_continues_prompt_beyond_block_size(cli, trained_gpt):
    assert cli("predict", "--prompt", "the quick br", "--max-new-tokens=13").out == "the quick brown fox jumps\n"


def test_config_from_init_trains_and_evaluates_best_checkpoint(cli):
    Path("story.txt").write_text(SAMPLE_TEXT)
    cli("init", "story.txt")
    cli("train", "--num-passes=4", "model.layers=1")
    loss = cli("eval", "--json").json["loss"]
    assert loss == min(row["loss"] for row in read_metrics("runs/story", "val"))
    assert loss < math.log(256)


def test_prompt_is_rejected_for_model_without_tokenizer(cli, mlp_config):
    data = "data={train: user_code.RaggedTokens, test: null}"
    cli("train", data, "task=language_model", "model={type: gpt, layers: 1, width: 8}", "--num-passes=1")
    assert "token IDs" in cli("predict", "--init-model-path=run", "--trust-code", "--prompt=a", code=2).err


def read_tokens(path, **options):
    source = TextSource(Path(path), **options)
    return source.load(source.fit(np.arange(0), "tokens")).tokens.tolist()


def test_documents_of_each_format_are_followed_by_eos_token():
    tokenizer = write_tokenizer()
    texts = ['the "sky"\nis blue', "12:30", "é"]
    records = [{"id": index, "text": text, "meta": {"url": "a"}} for index, text in enumerate(texts)]
    write_jsonl(records, "corpus.jsonl")
    pandas.DataFrame(records).to_parquet("corpus.parquet")
    pandas.DataFrame({"body": texts, "id": range(3)}).to_csv("corpus.csv", index=False)
    Path("corpus").mkdir()
    for index, text in enumerate(texts):
        Path(f"corpus/{index}.txt").write_text(text)
    expected = "".join(f"{text}</s>" for text in texts)
    for path in ("corpus.jsonl", "corpus.parquet", "corpus"):
        assert tokenizer.decode(read_tokens(path, tokenizer="tiny")) == expected
    assert tokenizer.decode(read_tokens("corpus.csv", tokenizer="tiny", column="body")) == expected
    assert bytes(read_tokens("corpus.jsonl")).decode() == "".join(texts)


def test_records_without_text_column_are_rejected():
    with pytest.raises(InputError, match=r"only content.*`column: NAME`"):
        read_tokens(write_jsonl([{"content": "some words"}]))


def test_directory_of_records_and_text_files_is_rejected():
    Path("corpus").mkdir()
    Path("corpus/notes.md").write_text("some words")
    write_jsonl([{"text": "some words"}], "corpus/a.jsonl")
    with pytest.raises(InputError, match=r"path: corpus/\*.jsonl"):
        read_tokens("corpus")
