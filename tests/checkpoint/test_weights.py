"""Initial weights from files and saved models."""

from pathlib import Path

import numpy as np
import torch
from helpers import load_run_weights, read_metrics, write_blobs

from trainer_cli import Model


def test_weights_load_from_torch_and_safetensors_files(cli, mlp_config, trained_run_args):
    torch.save({"state_dict": {f"module.{name}": value for name, value in load_run_weights().items()}}, "weights.pt")
    for path in ("weights.pt", "run/last/model.safetensors"):
        assert (
            cli("eval", "-c", mlp_config, "--init-model-path", path, "--json").json["loss"]
            == read_metrics(split="test")[0]["loss"]
        )
    assert "--config" in cli("eval", "--init-model-path=weights.pt", code=2).err


def test_fine_tuning_inherits_preprocessing_and_resumes(cli, stochastic_cnn_config):
    cli("train", "--num-passes=1")
    write_blobs("train.npz", 50, shape=(1, 6, 6), classes=4, seed=5)
    command = ["train", "--init-model-path=run", "--save-dir=next"]
    assert "head.weight: has the shape (3, 36)" in cli(*command, code=2).err
    assert "not loaded (random): head.weight" in cli(*command, "train.missing_parameters=rand", "train.max_steps=2").err
    assert "at step 2" in cli(*command, "train.missing_parameters=rand").err
    inputs = np.ones((1, 1, 6, 6))
    assert Model.load("next").preprocess(inputs).equal(Model.load("run").preprocess(inputs))


class MaliciousPickle:
    def __reduce__(self):
        return Path.touch, (Path("side_effect"),)


def test_pickled_object_is_rejected_without_running(cli, mlp_config):
    torch.save({"weight": MaliciousPickle()}, "malicious.pt")
    assert "pickled" in cli("train", "-c", mlp_config, "--init-model-path=malicious.pt", code=2).err
    assert not Path("side_effect").exists()
