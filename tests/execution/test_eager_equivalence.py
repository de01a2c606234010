"""With the speed-ups enabled, ordinary research code produces the results of a plain PyTorch loop."""

import pytest
import research_code
import torch
from helpers import build_test_runner, load_run_weights, read_metrics, run_training
from reference import build_with_seed, run_reference_loop, train_with_recorder
from torch.nn.functional import cross_entropy

from trainer_cli import Hook

pytestmark = pytest.mark.usefixtures("image_array_config")


def assert_matches_reference_loop(model_class, *settings, task_class=None, hook_class=None, **sgd_options):
    """Train with the runner and with a plain loop, and compare the weights. Return the runner and the loop's task."""
    classes = {"model": model_class, "task": task_class, "hooks.custom": hook_class}
    class_settings = [f"{key}=research_code.{value.__name__}" for key, value in classes.items() if value]
    runner, recorder = train_with_recorder(*class_settings, *settings)
    model = build_with_seed(model_class)
    task = (task_class or research_code.ClassificationTask)()
    optimizer = torch.optim.SGD([*model.parameters(), *vars(task).values()], 0.02, **sgd_options)
    hook = hook_class() if hook_class else None
    expected = run_reference_loop(
        recorder, model, optimizer, lambda batch: task.loss(task.forward(model, batch), batch), hook
    )
    torch.testing.assert_close(load_run_weights(), expected, rtol=1e-3, atol=1e-4)
    return runner, task


def run_classification_loop(recorder, model, optimizer, hook=None):
    return run_reference_loop(
        recorder, model, optimizer, lambda batch: cross_entropy(model(batch["input"]), batch["target"]), hook
    )


@pytest.mark.parametrize("model_class", [research_code.InnerFeatures, research_code.EmaCodebookNet])
def test_frozen_layers_with_hooks_or_updates_match_the_reference(model_class):
    assert_matches_reference_loop(model_class)


def test_model_that_unfreezes_itself_disables_the_feature_cache_and_matches_the_reference(capsys):
    runner, _ = assert_matches_reference_loop(research_code.SelfUnfreezingNet)
    assert "have changed" in runner.plan.disabled_reasons["feature_cache"]
    assert "feature_cache" in capsys.readouterr().err


def test_gradient_penalty_through_reordered_pooling_matches_the_reference():
    settings = ["train.num_passes=1", "data.val={type: arrays, path: train.npz}"]
    runner, _ = assert_matches_reference_loop(research_code.Cnn, *settings, task_class=research_code.GradientPenalty)
    assert {"channels_last", "pooling_first"} <= runner.plan.speedups.keys()
    assert runner.plan.needs_gradients
    assert len(read_metrics(split="val")) == 1


@pytest.mark.parametrize("hook_class", [research_code.DataAssignmentHook, research_code.ModelInspectionHook])
def test_hook_that_reads_or_modifies_the_model_matches_the_reference(hook_class):
    settings = ["train.num_passes=2", "optimizer.momentum=0.5"]
    runner, _ = assert_matches_reference_loop(research_code.Cnn, *settings, hook_class=hook_class, momentum=0.5)
    assert {"channels_last", "pooling_first", "fused_optimizer"} <= runner.plan.speedups.keys()


def test_parameter_group_added_by_a_hook_has_its_gradients_zeroed():
    runner, recorder = train_with_recorder(
        "model=research_code.Cnn", "hooks.new=research_code.HeadReplacementHook", "train.num_passes=2"
    )

    class SeededNewHead(research_code.HeadReplacementHook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                torch.set_rng_state(recorder.steps[2][3])  # No random number is drawn between that step and the hook.
            super().before_train_epoch(runner)

    model = build_with_seed(research_code.Cnn)
    expected = run_classification_loop(recorder, model, torch.optim.SGD(model.parameters(), 0.02), SeededNewHead())
    torch.testing.assert_close(runner.model.state_dict(), expected, rtol=1e-3, atol=1e-4)


def test_loss_that_requires_a_full_batch_matches_the_reference():
    model_class = research_code.EmaCodebookNet
    assert_matches_reference_loop(model_class, "data.drop_last=true", task_class=research_code.FixedBatch)


def test_task_parameter_is_trained_and_saved(cli):
    runner, reference_task = assert_matches_reference_loop(
        research_code.EmaCodebookNet,
        "data.test={type: arrays, path: train.npz}",
        task_class=research_code.LearnedTemperatureTask,
    )
    assert runner.task.scale.item() == pytest.approx(reference_task.scale.item())
    assert reference_task.scale.item() != pytest.approx(1)
    assert cli("eval", "--init-model-path=run", "--trust-code", "--json").json["loss"] == runner.metrics["test/loss"]


def test_sparse_gradients_with_momentum_match_the_reference():
    optimizer = "optimizer={type: torch.optim.SGD, momentum: 0.9}"
    assert_matches_reference_loop(research_code.SparseBag, optimizer, momentum=0.9)


def test_frozen_teacher_stays_in_evaluation_mode():
    runner = run_training("model=research_code.TeacherStudentNet", "data.val_fraction=0.25", "train.num_passes=2")
    assert runner.model.teachers_modes == {False}


def test_lazy_layer_used_only_in_training_is_seeded_and_trained():
    settings = ["model=research_code.TrainingOnlyLazyNet", "train.num_passes=1"]
    initial_weight = build_test_runner(*settings).model.auxiliary.weight.clone()
    runner = build_test_runner(*settings)
    assert runner.model.auxiliary.weight.equal(initial_weight)
    runner.train()
    assert not runner.model.auxiliary.weight.equal(initial_weight)


@pytest.mark.parametrize(("name", "optimizer_class"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
def test_run_without_speedups_is_bit_identical_to_the_reference(name, optimizer_class):
    runner, recorder = train_with_recorder(
        "model=research_code.Cnn", "train.speedups=false", f"optimizer.type={name}", "optimizer.lr=0.02"
    )
    model = build_with_seed(research_code.Cnn)
    expected = run_classification_loop(recorder, model, optimizer_class(model.parameters(), 0.02))
    torch.testing.assert_close(load_run_weights(), expected, rtol=0, atol=0)
    assert runner.plan.speedups == {}


def test_one_speedup_can_be_disabled_by_name():
    speedups = build_test_runner("model=research_code.Cnn", "train.speedups={pooling_first: false}").plan.speedups
    assert "channels_last" in speedups
    assert "pooling_first" not in speedups


def test_misspelled_speedup_name_gets_a_suggestion(cli):
    assert "Did you mean 'channels_last'" in cli("train", "train.speedups={chanels_last: false}", code=2).err


def test_run_uses_the_configured_thread_count_and_keeps_denormals():
    class RecordProcessSettings(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            self.thread_count = torch.get_num_threads()
            self.denormal = (torch.tensor(1e-30) * 1e-10).item()

    hook = RecordProcessSettings()
    run_training("train.threads=3", "train.max_steps=1", hooks={"record": hook})
    assert hook.thread_count == 3
    assert hook.denormal > 0
