"""`trainer check`, `trainer time` and `trainer find-lr`."""

import re
from pathlib import Path

from helpers import build_test_runner, read_directory
from PIL import Image


def test_check_prints_hooks_plan_and_batch_shape(cli, stochastic_cnn_config):
    output = cli("check").out
    assert re.search(r"after_train_iter +logger, progress, checkpoint", output)
    assert re.search(r"compile: no, because the run has 12 steps, and compilation needs about", output)
    assert "input (12, 1, 6, 6)" in output


def test_check_merges_the_rows_of_repeated_layers(cli, mlp_config):
    output = cli("check", f"model={{type: mlp, hidden: {[5] * 50}}}").out
    assert re.findall(r"\*\S* +Linear +([\d,]+)", output) == ["1,500"]


def test_check_prints_memory_estimate(cli, mlp_config):
    assert re.search(r"# Memory\n.*\d", cli("check").out)


def test_check_grad_accepts_correct_model_and_writes_nothing(cli, stochastic_cnn_config):
    files_before = read_directory(".")
    output = cli("check", "--grad").out
    assert re.search(r"head.weight .* ok", output)
    assert "WRONG" not in output
    assert read_directory(".") == files_before
    assert not Path("run").exists()


def test_check_grad_accepts_explicit_casts_to_float32(cli, mlp_config):
    output = cli("check", "--grad", "model=research_code.Float32CastNet").out
    assert re.search(r"weight .* ok", output)
    assert "WRONG" not in output


def test_check_grad_names_parameters_with_wrong_gradients(cli, mlp_config):
    error = cli("check", "--grad", "model=user_code.WrongBackwardNet", code=1).err
    assert "incorrect gradient for these parameters: backbone.1.weight, backbone.1.bias." in error


def test_time_reports_slow_dataset_as_bottleneck(cli, mlp_config):
    slow_data = "data={train: {type: user_code.RandomData, seconds: 0.002}, workers: 0}"
    output = cli("time", "--steps=2", slow_data, "model=user_code.Net").out
    for expected in ("forward", "backward", "update", "The bottleneck is data"):
        assert expected in output


def test_find_lr_suggestion_has_lower_loss_than_distant_learning_rates(cli, mlp_config):
    learning_rate = float(re.search(r"optimizer.lr=(\S+)", cli("find-lr", "--output=range.png").out)[1])
    assert Image.open("range.png").width > 300
    assert not Path("run").exists()
    losses = [
        build_test_runner(f"optimizer.lr={learning_rate * factor}", save_dir=f"x{factor}").train()["train/loss"]
        for factor in (1, 0.01, 1000)
    ]
    assert losses[0] == min(losses)
