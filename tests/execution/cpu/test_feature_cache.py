import pytest
import torch
from helpers import assert_same_run, build_test_runner, load_run_weights, read_metrics, run_training
from torch import nn

FROZEN_BACKBONE = ["train.freeze=[backbone]", "data.ops=[normalize]"]


def get_cached_prefix(runner):
    """Return the name of the cached module and its number of cached stages, or None."""
    state = runner.plan.speedups.get("feature_cache")
    return state and (state["module"], state["stages"])


def read_losses(directory):
    return [row["loss"] for row in read_metrics(directory)]


@pytest.mark.parametrize("model", ["{type: cnn}", "{type: user_code.ConvNet}", "{type: user_code.ConvNet, skip: true}"])
def test_frozen_prefix_runs_once_per_sample_and_preserves_results(stochastic_cnn_config, model, monkeypatch):
    settings = [*FROZEN_BACKBONE, f"model={model}"]
    runner = build_test_runner(*settings)
    batch_sizes = []
    run_convolution = nn.Conv2d._conv_forward

    def record_convolution(layer, images, *arguments):
        batch_sizes.append(len(images))
        return run_convolution(layer, images, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(nn.Conv2d, "_conv_forward", record_convolution)
        runner.train()
    assert get_cached_prefix(runner) == ("backbone", len(runner.model.backbone))
    assert sum(batch_sizes) == 50

    uncached_runner = run_training(*settings, "data.ops=[normalize, {type: random_flip, p: 0}]", save_dir="uncached")
    assert not get_cached_prefix(uncached_runner)
    torch.testing.assert_close(load_run_weights(), load_run_weights("uncached"))
    assert read_losses("run") == pytest.approx(read_losses("uncached"), rel=1e-5)

    for max_steps in (5, "null"):
        run_training(*settings, f"train.max_steps={max_steps}", save_dir="resumed")
    assert_same_run("run", "resumed")


@pytest.mark.parametrize(("option", "stage_count"), [("dropout: 0.5", 2), ("statistics: false", 1)])
def test_frozen_prefix_ends_before_a_nondeterministic_layer(stochastic_cnn_config, option, stage_count):
    model_setting = f"model={{type: user_code.ConvNet, {option}}}"
    runner = build_test_runner(*FROZEN_BACKBONE, model_setting, "train.allow=[batch_dependence]")
    assert get_cached_prefix(runner) == ("backbone", stage_count)


def test_frozen_prefix_of_a_resnet_includes_its_residual_blocks(image_array_config):
    runner = build_test_runner("model=resnet", "train.freeze=[conv1, bn1, layer1]")
    assert get_cached_prefix(runner) == ("", 6)


def test_hook_that_modifies_the_prefix_disables_the_cache(stochastic_cnn_config):
    assert not get_cached_prefix(run_training(*FROZEN_BACKBONE, "hooks.modifier=user_code.MutatingHook"))
