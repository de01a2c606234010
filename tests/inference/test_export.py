"""Exporting graphs and bundles."""

import json
import os
from pathlib import Path

import onnxruntime
import pytest
import torch
import user_code
from helpers import generate_customer_rows, load_run_weights, read_directory, read_metrics, write_rows

from trainer_cli import InputError, Model


@pytest.mark.parametrize("data_type", ["images", "table", pytest.param("text", marks=pytest.mark.slow)])
def test_exported_graphs_match_eager_model(cli, stochastic_cnn_config, data_type):
    if data_type != "images":
        Path("trainer.yaml").unlink()
        Path("t.txt").write_text("some words " * 50)
        cli("init", write_rows("t.csv", generate_customer_rows()) if data_type == "table" else "t.txt")
    overrides = {"images": [], "table": ["model.hidden=[16]"], "text": ["model.layers=1"]}[data_type]
    cli("train", "--save-dir=run", "train.max_steps=3", *overrides)
    model = Model.load("run")
    inputs = model._data.build_loader("train").get_first_batch(5)["input"]
    for format in ("pt2", "onnx"):
        cli("export", "--init-model-path=run", "--format", format, "--output", f"model.{format}")
    expected = model.predict(inputs)
    (onnx_outputs,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(onnx_outputs), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs), expected, rtol=1e-4, atol=1e-4)
    description = json.loads(Path("model.onnx.json").read_text())
    assert description["inputs"][0]["shape"] == [None, *inputs.shape[1:]]
    assert description["labels"] == model._data.spec.classes
    assert ("rules" in description["preprocessing"]) == (data_type == "table")


def test_graph_that_differs_from_eager_model_is_not_written():
    model = Model(user_code.CountingNet())
    model.resize((None, 5))
    with pytest.raises(RuntimeError, match="differ"):
        model.export("model.pt2", "pt2")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--output=model.zip"], "must be one of pt2, onnx, bundle, mlflow, huggingface, gguf, adapter; got 'zip'"),
        (["--output=model.bundle", "--raw"], "--raw applies to --format onnx; got 'bundle'"),
        (["--output=model.pt2", "--key-file=model.key"], "Only a bundle can be encrypted"),
    ],
)
def test_invalid_export_arguments_are_rejected(cli, trained_run_args, arguments, expected_message):
    Path("model.key").write_bytes(bytes(16))
    assert expected_message in cli("export", *trained_run_args, *arguments, code=2).err


def test_bundle_is_accepted_as_model_path(cli, trained_run_args):
    cli("export", *trained_run_args, "--format=bundle", "--output=model.bin")
    bundle_args = ["--init-model-path", "model.bin"]
    assert cli("eval", *bundle_args, "--split=val", "--json").json["loss"] == read_metrics(split="val")[-1]["loss"]
    expected_predictions = cli("predict", *trained_run_args, "--input=test.npz").out
    assert cli("predict", *bundle_args, "--input=test.npz").out == expected_predictions
    cli("train", *bundle_args, "--save-dir=fine-tuned", "optimizer.lr=0")
    torch.testing.assert_close(load_run_weights("fine-tuned"), load_run_weights())
    torch.testing.assert_close(Model.load(Path("model.bin").read_bytes()).weights(), load_run_weights())


@pytest.fixture(params=[16, 32])
def key(request):
    Path("model.key").write_bytes(os.urandom(request.param))
    return Path("model.key").read_bytes()


def test_encrypted_bundle_exposes_neither_key_nor_weights(cli, trained_run_args, tmp_path, key):
    files_before = read_directory(tmp_path)
    cli("export", *trained_run_args, "--output=model.bundle", "--key-file=model.key")
    content = Path("model.bundle").read_bytes()
    assert [path.name for path in read_directory(tmp_path).keys() - files_before.keys()] == ["model.bundle"]
    assert key not in content
    assert load_run_weights()["head.weight"].numpy().tobytes() not in content
    torch.testing.assert_close(Model.load(content, key).weights(), load_run_weights())
    assert "--key-file" in cli("eval", "--init-model-path=model.bundle", code=2).err
    cli("eval", "--init-model-path=model.bundle", "--key-file=model.key")


def test_encrypted_bundle_rejects_wrong_key_and_corrupt_content(cli, trained_run_args, key):
    cli("export", *trained_run_args, "--output=model.bundle", "--key-file=model.key")
    content = Path("model.bundle").read_bytes()
    attempts = [(content, os.urandom(len(key))), (content, b"short"), (content[:40], key)]
    for index in (0, 30, len(content) // 2, len(content) - 1):
        attempts.append((content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :], key))
    for attempted_content, attempted_key in attempts:
        with pytest.raises(InputError):
            Model.load(attempted_content, attempted_key)
