import shutil

import pytest
import torch
from helpers import assert_resumes_exactly, load_run_weights, run_training, write_image_directory
from tiny_backbones import write_tiny_image_model

from trainer_cli import ClassLabels, DataSpec, Hook, Model
from trainer_cli.data.schema import TensorSpec
from trainer_cli.domains.vision.models.resnet import ResNet

SHORT_RUN = ["train.num_passes=3", "data.batch_size=8"]


@pytest.mark.parametrize(("depth", "parameter_count"), [(18, 11_689_512), (34, 21_797_672), (50, 25_557_032)])
def test_resnet_has_the_published_parameter_count_and_names(depth, parameter_count):
    spec = DataSpec(
        tensors=[TensorSpec(name="input", shape=(None, 3, 32, 32), dtype="float32")],
        targets={"target": ClassLabels(classes=list(range(1000)))},
    )
    with torch.device("meta"):
        model = ResNet(spec, depth)
        assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 1000)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameter_count
    published_names = {"conv1.weight", "layer2.0.downsample.1.running_var", "layer4.1.bn2.bias", "fc.bias"}
    assert published_names <= model.state_dict().keys()


@pytest.fixture(params=["vit", "resnet"])
def pretrained_config(cli, request):
    write_image_directory("photos", 8)
    write_tiny_image_model(request.param)
    cli("init", "photos", "--model=tiny")


def test_backbone_cache_resumes_exactly_and_matches_eager_training(pretrained_config):
    runner = assert_resumes_exactly(*SHORT_RUN, stops=(2, 4))
    assert "backbone_cache" in runner.plan.speedups
    run_training(*SHORT_RUN, "train.speedups=false", save_dir="eager")
    torch.testing.assert_close(load_run_weights("eager"), load_run_weights("resumed"), atol=1e-4, rtol=0)


def test_checkpoint_keeps_the_backbones_size_and_normalization_without_the_hub(cli, pretrained_config):
    runner = run_training("train.num_passes=1", save_dir="run")
    assert runner.task.spec.input_shape == (3, 12, 12)
    shutil.rmtree("tiny")
    module = Model.load("run").module
    network_inputs = []
    module.backbone.network.register_forward_pre_hook(
        lambda _, __, keywords: network_inputs.append(keywords["pixel_values"]), with_kwargs=True
    )
    pixels = torch.rand(2, 3, 12, 12)
    module(pixels)
    torch.testing.assert_close(network_inputs[0][:, 2], (pixels[:, 2] - 0.6) / 0.4)
    cli("export", "--init-model-path=run", "--output=model.onnx")


@pytest.mark.parametrize("pretrained_config", ["resnet"], indirect=True)
def test_backbone_cache_detects_a_modified_backbone(pretrained_config):
    class ModifyBackbone(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if runner.iter == 4:
                next(runner.model.backbone.parameters()).data.mul_(-3)

    run_training(*SHORT_RUN, "train.speedups=true", save_dir="cached", hooks={"modify": ModifyBackbone()})
    run_training(*SHORT_RUN, "train.speedups=false", save_dir="eager", hooks={"modify": ModifyBackbone()})
    torch.testing.assert_close(load_run_weights("cached"), load_run_weights("eager"), atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_published_backbone_trains_a_head(cli, name):
    write_image_directory("photos")
    cli("init", "photos", f"--model={name}")
    assert run_training().metrics["val/accuracy"] == 1
