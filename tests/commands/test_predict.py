"""`trainer predict`."""

from pathlib import Path

import numpy as np
import pytest
import torch
import user_code
from helpers import read_rows, write_blobs

from trainer_cli import Model


def test_predictions_match_eval_in_every_format(cli, trained_run_args):
    arrays = np.load("test.npz")
    np.save("inputs.npy", arrays["input"])
    for output_name in ("p.csv", "p.npy"):
        cli("predict", *trained_run_args, "--input=inputs.npy", "--output", output_name)
    cli("predict", *trained_run_args, "--input=test.npz", "--output=probabilities.npy", "--probabilities")
    rows = read_rows("p.csv")
    predictions = np.load("p.npy")
    assert list(rows[0]) == ["id", "prediction", "confidence"]
    assert [int(row["prediction"]) for row in rows] == predictions.tolist()
    assert np.load("probabilities.npy").argmax(1).tolist() == predictions.tolist()
    assert np.mean(predictions == arrays["target"]) == cli("eval", *trained_run_args, "--json").json["accuracy"]


def test_predict_does_not_overwrite_input(cli, trained_run_args):
    np.save("inputs.npy", np.ones((2, 5)))
    assert "is the input" in cli("predict", *trained_run_args, "--input=inputs.npy", "--output=inputs.npy", code=2).err


def test_failed_prediction_keeps_previous_output(cli, trained_run_args):
    Path("p.csv").write_text("previous")
    np.save("inputs.npy", np.where(np.arange(5000)[:, None] == 4321, np.nan, np.ones(5)))
    assert "sample 4321" in cli("predict", *trained_run_args, "--input=inputs.npy", "--output=p.csv", code=2).err
    assert Path("p.csv").read_text() == "previous"
    assert not list(Path().glob(".partial*"))


def test_arrays_of_another_shape_are_rejected(cli, stochastic_cnn_config):
    cli("train", "train.max_steps=1")
    write_blobs("large.npz", 4, shape=(1, 12, 12))
    for command in ("eval", "predict"):
        assert "(1, 6, 6), but the input has shape (1, 12, 12)" in cli(command, "--input=large.npz", code=2).err


@pytest.mark.parametrize("argument", ["--prompt=text", "--temperature=0", "--keep=x"])
def test_option_that_does_not_apply_is_rejected(cli, trained_run_args, argument):
    error = cli("predict", *trained_run_args, "--input=test.npz", argument, code=2).err
    assert error.startswith(f"Error: {argument.partition('=')[0]} ")


def test_custom_dataset_is_predicted_as_split(cli, mlp_config):
    sources = [f"data.{split}={{type: user_code.StoredData, path: {split}.npz}}" for split in ("train", "test")]
    arguments = ["--config=trainer.yaml", *sources]
    cli("train", *arguments)
    assert "--split test" in cli("predict", *arguments, "--input=trainer.yaml", code=2).err
    cli("predict", *arguments, "--split=test", "--output=p.npy")
    dataset = user_code.StoredData("test.npz")
    inputs = torch.stack([torch.as_tensor(dataset[index][0]) for index in range(len(dataset))])
    assert np.load("p.npy").tolist() == Model.load("run", trust_code=True).predict(inputs).argmax(1).tolist()


@pytest.mark.parametrize("task", ["regression", "undecoded.Undecoded"])
def test_probabilities_flag_is_rejected_if_task_returns_none(cli, mlp_config, task):
    Path("undecoded.py").write_text(
        "from trainer_cli import Task\n"
        "class Undecoded(Task):\n"
        "    target_kind = 'classes'\n"
        "    def loss(self, outputs, batch): return outputs.square().mean()\n"
    )
    cli("train", "imports=[undecoded.py]", f"task={task}", "--num-passes=1")
    arguments = ["predict", "--init-model-path=run", "--input=test.npz", "--trust-code"]
    assert "--probabilities does not apply" in cli(*arguments, "--probabilities", code=2).err
    cli(*arguments)
