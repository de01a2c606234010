"""Collation, padding and field roles."""

import json
from pathlib import Path

import pytest
import research_code
import torch
from helpers import assert_resumes_exactly, build_test_runner, concatenate_batches, load_run_weights
from PIL import Image

from trainer_cli.data.collate import Collator, PaddingCollator
from trainer_cli.data.fields import FieldSpec

SEQUENCES = ["model=research_code.Bag", "data={train: research_code.Sequences, test: null, batch_size: 6}"]
MASKS = [
    "data={train: research_code.Masks, test: null}",
    "model={type: torch.nn.Conv2d, in_channels: 1, out_channels: 8, kernel_size: 1}",
]


class TaggedSequences(research_code.Sequences):
    def __getitem__(self, index):
        tokens, _ = super().__getitem__(index)
        return tokens, tokens % 3


def build_tagger():
    return torch.nn.Embedding(12, 3)


def read_training_batches(*overrides):
    return list(build_test_runner(*overrides).train_dataloader)


@pytest.mark.parametrize("collator", ["research_code.pack_sequences", "pad"])
def test_collated_batches_match_collate_function(mlp_config, collator):
    dataset = research_code.Sequences()
    for batch in read_training_batches(*SEQUENCES, f"data.collate={collator}"):
        expected = research_code.pack_sequences([dataset[index] for index in batch["id"].tolist()])
        torch.testing.assert_close((batch["input"], batch["target"]), expected)


def test_collate_function_with_length_sampler_resumes_exactly(mlp_config):
    assert_resumes_exactly(*SEQUENCES, "data.collate=research_code.pack_sequences", "data.sampler=by_length")


def test_ragged_inputs_without_collator_are_rejected(cli, mlp_config):
    assert "data.collate: pad" in cli("train", *SEQUENCES, code=2).err


def test_length_sampler_yields_each_sample_once_with_less_padding(mlp_config):
    length_grouped_batches = read_training_batches(*SEQUENCES, "data.collate=pad", "data.sampler=by_length")
    shuffled_batches = read_training_batches(*SEQUENCES, "data.collate=pad")
    assert sorted(concatenate_batches(length_grouped_batches, "id").tolist()) == sorted(
        concatenate_batches(shuffled_batches, "id").tolist()
    )
    assert sum(batch["input"].numel() for batch in length_grouped_batches) < sum(
        batch["input"].numel() for batch in shuffled_batches
    )


def test_default_collator_handles_images_strings_and_ragged_fields(mlp_config):
    data = "data={train: research_code.Detections, test: null, shuffle: false, val_fraction: null}"
    batch = read_training_batches(data)[0]
    assert batch["input"].shape == (12, 3, 4, 6)
    assert batch["input"][1, :, 0, 0].tolist() == pytest.approx([20 / 255, 0, 1])
    assert [len(boxes) for boxes in batch["boxes"][:4]] == [1, 2, 3, 1]
    assert batch["caption"][2] == "image 2"
    assert batch["target"].tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    ("key", "declared_specs", "expected_padding"),
    [
        ("tokens", {}, 9),
        ("attention_mask", {}, 0),
        ("target", {}, -100),
        ("masked_tokens", {"masked_tokens": FieldSpec(role="tokens")}, 9),
        ("tokens", {"tokens": FieldSpec(role="tokens", padding_value=-1)}, -1),
        ("regions", {"regions": FieldSpec(role="mask")}, -100),
    ],
)
def test_padding_value_follows_declared_spec_before_field_name(key, declared_specs, expected_padding):
    collator = PaddingCollator(value=9)
    collator.field_specs = declared_specs
    assert collator([{key: [1, 2]}, {key: [3]}])[key].tolist() == [[1, 2], [3, expected_padding]]


def test_image_declared_as_mask_keeps_class_indices():
    image = Image.new("L", (2, 2), 7)
    collator = Collator()
    collator.field_specs = {"regions": FieldSpec(role="mask")}
    batch = collator([{"regions": image, "photo": image}])
    assert batch["regions"].unique().tolist() == [7]
    assert batch["photo"].unique().tolist() == pytest.approx([7 / 255])


@pytest.mark.parametrize("op", ["random_flip", "random_crop, size: 6, padding: 1", "resize, size: 16", "color_jitter"])
def test_op_with_keys_keeps_mask_aligned_and_discrete(mlp_config, op):
    (batch,) = read_training_batches(*MASKS, f"data.ops=[{{type: {op}, keys: [input, target]}}]")
    is_foreground = batch["input"][:, 0] > batch["input"].amax((1, 2, 3))[:, None, None] / 2
    assert batch["target"].unique().tolist() == [0, 7]
    assert is_foreground.equal(batch["target"] == 7)


def test_random_op_on_only_the_mask_is_rejected(cli, mlp_config):
    result = cli("train", *MASKS, "data.ops=[random_flip, {type: random_flip, key: target}]", code=2)
    assert "keys: [input, target]" in result.err


def test_workers_run_without_free_shared_memory(stochastic_cnn_config, monkeypatch):
    overrides = ["data.train=user_code.RandomData", "data.ops=[]", "model=mlp"]
    expected = concatenate_batches(read_training_batches(*overrides, "data.workers=0"))
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 0}))
    batches = read_training_batches(*overrides, "data.workers=2")
    assert concatenate_batches(batches).equal(expected)
    assert not any(batch["input"].is_shared() for batch in batches)


def test_per_token_predictions_exclude_padding(cli, mlp_config):
    data = f"data={{train: {__name__}.TaggedSequences, test: {__name__}.TaggedSequences, collate: pad}}"
    cli("train", f"model={__name__}.build_tagger", "task.class_axis=-1", data, "--num-passes=1")
    predict_command = ["predict", "--init-model-path=run", "--trust-code", "--split=test"]
    cli(*predict_command, "--output=p.jsonl")
    predictions = [json.loads(line)["prediction"] for line in Path("p.jsonl").read_text().splitlines()]
    embeddings = load_run_weights(name="best")["weight"]
    assert predictions == [embeddings[TaggedSequences()[index][0]].argmax(1).tolist() for index in range(22)]
    assert ".jsonl" in cli(*predict_command, "--output=p.npy", code=2).err
