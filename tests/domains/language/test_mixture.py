"""The `mixture` source, and the split of a corpus by document."""

from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import assert_resumes_exactly, build_test_runner, run_training
from hypothesis import given, strategies
from tiny_language import write_chat_config, write_jsonl, write_model

from trainer_cli.domains.language.mixture import MixtureSampler
from trainer_cli.domains.language.token_cache import compute_offsets
from trainer_cli.errors import InputError

SOURCES = "[{type: text, path: corpus.jsonl, block_size: 16}, {type: chat, path: chats.jsonl}]"


def write_corpus(document_count=20):
    texts = [f"document {index}: {'sky ' * (index % 5)}" for index in range(document_count)]
    write_jsonl(({"text": text} for text in texts), "corpus.jsonl")
    return texts


def write_mixture_data():
    write_corpus()
    write_chat_config(lora={"rank": 2})
    return write_model()


def format_mixture(weights="[1, 3]", sources=SOURCES):
    return f"data={{train: {{type: mixture, sources: {sources}, weights: {weights}}}, val: null, val_fraction: 0.25}}"


def decode_documents(loader, tokenizer):
    batches = list(loader.create_sequential_loader())
    targets = torch.cat([batch["target"].flatten() for batch in batches])
    tokens = [batches[0]["input"][0, 0].item(), *targets[targets >= 0].tolist()]
    return tokenizer.decode(tokens).split("</s>")[:-1]


def test_each_document_is_entirely_in_one_split():
    tokenizer = write_mixture_data()
    runner = build_test_runner(
        "data={train: {type: text, path: corpus.jsonl, block_size: 7}, val: null, val_fraction: 0.25}"
    )
    training_texts = decode_documents(runner.train_dataloader, tokenizer)
    validation_texts = decode_documents(runner.val_dataloader, tokenizer)
    assert sorted(training_texts + validation_texts) == sorted(write_corpus())
    assert len(validation_texts) == 5


def test_corpus_with_a_dominant_document_is_split_by_block(cli, gpt_config):
    Path("notes.txt").write_text("a short note")
    assert (
        "data.split is random, because one document has"
        in cli("train", "data.train.path=*.txt", "train.max_steps=1").err
    )


def test_extended_corpus_keeps_the_split_of_the_initial_model(cli, gpt_config):
    settings = ("data.train.path=*.txt", "train.max_steps=1")
    run_training(*settings, save_dir="first")
    for index in range(5):
        Path(f"tale-{index}.txt").write_text(f"tale {index} " * 400)
    assert "Reassigned" in cli("train", *settings, "--init-model-path=first").err


@given(
    strategies.lists(strategies.tuples(strategies.integers(1, 30), strategies.floats(0.01, 5)), min_size=1, max_size=4)
)
def test_sampler_follows_the_weights_and_uses_the_rows_of_a_source_evenly(sizes_and_weights):
    sizes, weights = map(list, zip(*sizes_and_weights, strict=True))
    offsets = compute_offsets(sizes)
    sampler = MixtureSampler(offsets, weights, [])
    epochs = [sampler.get_epoch_order(torch.arange(sum(sizes)), 0, epoch).indices for epoch in range(5)]
    assert {len(order) for order in epochs} == {sum(sizes)}
    counts = Counter(torch.cat(epochs).tolist())
    for start, size, weight in zip(offsets, sizes, weights, strict=False):
        row_counts = [counts[row] for row in range(start, start + size)]
        assert max(row_counts) - min(row_counts) <= 1
        assert sum(row_counts) / 5 == pytest.approx(sum(sizes) * weight / sum(weights), abs=len(sizes))


def test_mixture_resumes_exactly_and_validates_on_each_source():
    write_mixture_data()
    runner = assert_resumes_exactly(format_mixture(), "train.num_passes=2", stops=(3,))
    is_text_by_sample = [(batch["target"][:, 0] >= 0).tolist() for batch in runner.val_dataloader]
    assert set(sum(is_text_by_sample, [])) == {False, True}  # noqa: RUF017


def test_saved_mixture_reads_input_as_conversations_and_resumes_with_renamed_source(cli):
    write_mixture_data()
    run_training(format_mixture(), "train.max_steps=1")
    assert cli("eval", "--init-model-path=run", "--input=chats.jsonl", "--json").json["loss"] > 0
    Path("corpus.jsonl").rename("moved.jsonl")
    run_training(format_mixture(sources=SOURCES.replace("corpus", "moved")), "train.max_steps=2")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([format_mixture("[1]")], "each of the 2 sources"),
        ([format_mixture(), "data.sampler=by_length"], "data.sampler=by_length"),
        ([format_mixture(sources="[{type: arrays, path: a.npz}, {type: chat, path: chats.jsonl}]")], "cannot be mixed"),
        (
            [
                format_mixture(
                    sources=SOURCES.replace(
                        "text, path: corpus.jsonl, block_size: 16", "chat, path: chats.jsonl, template: plain"
                    )
                )
            ],
            "templates",
        ),
    ],
)
def test_invalid_mixture_is_rejected(settings, expected):
    write_mixture_data()
    with pytest.raises(InputError, match=expected):
        build_test_runner(*settings)
