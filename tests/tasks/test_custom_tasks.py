"""Named losses, custom metrics, losses that mix samples, and how batch fields are passed to a model."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import research_code as code
import torch
import torchmetrics
from helpers import load_run_weights, read_metrics, run_training
from reference import build_with_seed, train_with_recorder

from trainer_cli import Metric, Model, Task


def test_named_losses_are_logged_evaluated_and_monitored(cli, mlp_config):
    run_training(
        "task=research_code.AnnealedPenaltyTask", "hooks.early_stopping={monitor: val/size, mode: min, patience: 9}"
    )
    assert [row["step_seen"] for row in read_metrics(split="train")] == pytest.approx(
        [0.8, 3.8, 6.8]
    )  # Batches of 16, 16 and 8.
    outputs = Model.load("run", trust_code=True).predict(np.load("test.npz")["input"])
    metrics = cli("eval", "--init-model-path=run", "--trust-code", "--json").json
    assert metrics["size"] == pytest.approx(outputs.square().mean().item())
    assert metrics["step_seen"] == 9


def test_task_attribute_named_step_is_not_overwritten(mlp_config):
    class TaskWithStepAttribute(code.ClassificationTask):
        def __init__(self):
            self.step = 0.5

    model = Model(torch.nn.Linear(5, 3), task=TaskWithStepAttribute())
    model.train(2, "train.npz")
    assert (model.task.step, model.task.epoch) == (0.5, 2)


class CountingTask(code.ClassificationTask):
    def __init__(self):
        self.count = torch.zeros(())

    def loss(self, outputs, batch):
        return {"loss": super().loss(outputs, batch), "count": self.count.fill_(self.step)}


def test_reported_tensor_is_logged_with_its_value_at_each_step(mlp_config):
    run_training(f"task={__name__}.CountingTask")
    assert [row["count"] for row in read_metrics(split="train")] == pytest.approx([0.8, 3.8, 6.8])


def test_metrics_with_one_name_are_rejected(cli, mlp_config):
    error = cli("train", "task={type: classification, metrics: [Accuracy, {type: Accuracy, top_k: 2}]}", code=2).err
    assert "2 metrics have the name 'accuracy'" in error
    assert not Path("run").exists()


@pytest.mark.parametrize("is_stored", [False, True])
def test_task_metrics_accept_torchmetrics_and_custom_objects(mlp_config, is_stored):
    class SampleCount(Metric):
        count = 0

        def update(self, predictions, targets):
            self.count += len(targets)

        def compute(self, all_reduce_sum):
            return {"count": all_reduce_sum(torch.tensor(self.count)).item()}

    class TaskWithMetrics(code.ClassificationTask):
        accuracy_metric = torchmetrics.Accuracy("multiclass", num_classes=3)
        count_metric = SampleCount()

        def metrics(self):
            return {"accuracy": self.accuracy_metric, "count": self.count_metric if is_stored else SampleCount()}

    model = Model(torch.nn.Linear(5, 3), task=TaskWithMetrics())
    for file in ("train.npz", "test.npz"):
        arrays = np.load(file)
        accuracy = (model.predict(arrays["input"]).argmax(1).numpy() == arrays["target"]).mean()
        assert list(model.evaluate(file, batch_size=8).values())[1:] == pytest.approx([accuracy, len(arrays["target"])])


def test_loss_that_compares_samples_is_not_split_silently(cli, mlp_config):
    assert "mixes_samples" in cli("train", "task=research_code.Contrastive", "train.micro_batch_size=8", code=2).err
    assert not Path("run").exists()


def test_task_that_declares_mixes_samples_ignores_micro_batch_size(mlp_config):
    run_training("task=research_code.Contrastive", save_dir="unsplit")
    run_training("task=research_code.DeclaredContrastive", "train.micro_batch_size=8")
    torch.testing.assert_close(load_run_weights(), load_run_weights("unsplit"), rtol=0, atol=0)
    assert read_metrics() == read_metrics("unsplit")


@pytest.mark.parametrize("seed", range(5))
def test_stochastic_loss_passes_decomposability_check(mlp_config, seed):
    settings = [
        "task=research_code.NoisyLogitsTask",
        "train.micro_batch_size=4",
        "train.max_steps=1",
        f"train.seed={seed}",
    ]
    assert run_training(*settings).iter == 1


def test_tuple_of_float64_arrays_is_unpacked_into_arguments_and_exports(cli, mlp_config):
    run_training("model=research_code.TwoInputs", "data={train: research_code.Pairs, test: null}")
    cli("export", "--init-model-path=run", "--trust-code", "--output=model.onnx")
    first_input = torch.randn(4, 3)
    second_input = torch.randn(4, 2)
    (onnx_outputs,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {"input_0": first_input.numpy(), "input_1": second_input.numpy()}
    )
    torch.testing.assert_close(
        torch.from_numpy(onnx_outputs), Model.load("run", trust_code=True).predict((first_input, second_input))
    )


def test_weight_norm_exports(image_array_config):
    run_training("model=research_code.WeightNormed", "train.num_passes=1")
    model = Model.load("run", trust_code=True)
    inputs = torch.randn(5, 3, 16, 16)
    model.export("model.pt2")
    torch.testing.assert_close(torch.export.load("model.pt2").module()(inputs), model.predict(inputs))


def test_hugging_face_dataset_feeds_model_that_returns_a_loss(mlp_config):
    settings = [
        "model=research_code.LossReturningLinear",
        "data={train: research_code.build_hugging_face_dataset, test: null}",
    ]
    runner, recorder = train_with_recorder(*settings, "hooks.logger.every_steps=1")
    first_batch = recorder.steps[0][2]
    assert read_metrics()[0]["loss"] == pytest.approx(
        build_with_seed(code.LossReturningLinear)(first_batch["features"], first_batch["label"]).loss.item()
    )
    assert "val/accuracy" in runner.metrics


def test_task_can_read_the_models_loss_from_its_outputs():
    class ModelLossTask(Task):
        def loss(self, outputs, batch):
            return outputs.loss + 0 * outputs.logits.sum()

    module = code.LossReturningLinear()
    batch = {"features": torch.ones(3, 2), "labels": torch.tensor([0, 1, 1])}
    expected = module(**batch).loss.item()
    assert Model(module, task=ModelLossTask()).run_step(batch) == expected
