from types import SimpleNamespace

import pytest
import torch
import user_code
from helpers import assert_same_run, build_test_runner, load_run_weights, read_metrics, run_training

from trainer_cli import Hook, InputError


class StageRecorder(Hook):
    observes_only = True

    def __init__(self):
        self.calls = []
        for stage in Hook.stages:
            setattr(self, stage, self._build_stage_method(stage))

    def _build_stage_method(self, stage):
        return lambda runner, *arguments: self.calls.append((stage, runner.epoch, runner.iter))


class RandomObserver(Hook):
    observes_only = True

    def before_train(self, runner):
        self.noise = torch.randn(3)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        torch.randn(3)


def list_evaluation_stages(split):
    templates = ["before_{}", "before_{}_epoch", "before_{}_iter", "after_{}_iter", "after_{}_epoch", "after_{}"]
    return [template.format(split) for template in templates]


def build_runner_stub(index):
    return SimpleNamespace(epoch=index, iter=index, max_epochs=6, max_iters=5)


def test_stages_fire_in_order_with_mmengine_counters(mlp_config):
    recorder = StageRecorder()
    run_training("data.batch_size=21", "train.num_passes=1", hooks={"recorder": recorder})
    final_stages = [*list_evaluation_stages("val"), "before_save_checkpoint", "after_train"]
    final_stages += [*list_evaluation_stages("test"), "after_run"]
    assert len(set(Hook.stages)) == 22
    assert recorder.calls == [
        *((stage, 0, 0) for stage in ("before_run", "before_train", "before_train_epoch")),
        *((stage, 0, step) for step in (0, 1) for stage in ("before_train_iter", "after_train_iter")),
        ("after_train_epoch", 0, 2),
        *((stage, 1, 2) for stage in final_stages),
    ]


def test_after_run_fires_after_an_error(mlp_config):
    recorder = StageRecorder()
    with pytest.raises(ZeroDivisionError):
        run_training("hooks.fail={type: user_code.FailAt, step: 2}", hooks={"recorder": recorder})
    assert recorder.calls[-1][0] == "after_run"


def test_stages_fall_back_to_generic_methods_and_accept_keywords(mlp_config):
    class GenericHook(Hook):
        calls = []

        def _after_epoch(self, runner, mode="train"):
            self.calls.append(mode)

        def after_val_iter(self, runner, **keywords):
            self.calls.append(sorted(keywords))

    run_training("train.num_passes=1", hooks={"generic": GenericHook()})
    assert GenericHook.calls == ["train", ["batch_idx", "data_batch", "outputs"], "val", "test"]
    expected_stages = ["after_train_epoch", "after_val_iter", "after_val_epoch", "after_test_epoch"]
    assert GenericHook().get_triggered_stages() == expected_stages


def test_interval_helpers_count_from_one():
    hook = Hook()
    assert [index for index in range(9) if hook.every_n_epochs(build_runner_stub(index), 3)] == [2, 5, 8]
    assert [index for index in range(9) if hook.every_n_train_iters(build_runner_stub(index), 3, start=4)] == [3, 6]


def test_interval_helpers_never_fire_for_non_positive_interval():
    assert not any(Hook().every_n_inner_iters(index, 0) for index in range(9))
    assert not any(Hook().every_n_epochs(build_runner_stub(index), -1) for index in range(9))


def test_last_position_helpers_use_zero_based_indices():
    assert Hook().is_last_train_epoch(build_runner_stub(5))
    assert Hook().is_last_train_iter(build_runner_stub(4))
    assert Hook().end_of_epoch([1, 2], 1)


def test_lower_priority_runs_first_and_ties_keep_config_order(mlp_config):
    runner = build_test_runner(
        "hooks={b: {type: user_code.BatchRecorder}, a: {type: user_code.BatchRecorder}, "
        "late: {type: user_code.BatchRecorder, priority: 95}, checkpoint: {priority: high}}"
    )
    assert list(runner.hooks.by_name) == ["checkpoint", "b", "a", "logger", "progress", "late"]


def test_stage_with_wrong_signature_is_an_error(mlp_config):
    class MissingArguments(Hook):
        def after_train_iter(self, runner): ...

    with pytest.raises(InputError, match="should take"):
        build_test_runner(hooks={"custom": MissingArguments()})


def test_misspelled_stage_logs_a_warning(mlp_config, capsys):
    class MisspelledStage(Hook):
        def after_train_epoc(self, runner): ...

    build_test_runner(hooks={"custom": MisspelledStage()})
    assert "Did you mean after_train_epoch" in capsys.readouterr().err


def test_checkpoint_entries_are_restored_on_resume(mlp_config):
    class CustomEntries(Hook):
        def before_save_checkpoint(self, runner, checkpoint):
            checkpoint["custom"] = {1: (torch.ones(2), {"a"})}

        def after_load_checkpoint(self, runner, checkpoint):
            self.restored = checkpoint["custom"]

    run_training("train.max_steps=2", hooks={"entries": CustomEntries()})
    tensor, letters = run_training(hooks={"entries": CustomEntries()}).hooks.by_name["entries"].restored[1]
    assert tensor.equal(torch.ones(2))
    assert letters == {"a"}


def test_learning_rate_set_by_hook_persists_across_resume(mlp_config):
    class LowerLearningRate(Hook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                for group in runner.optimizer.param_groups:
                    group["lr"] = 0.002

    run_training("train.max_steps=7", hooks={"lower": LowerLearningRate()})
    run_training(hooks={"lower": LowerLearningRate()})
    assert [row["lr"] for row in read_metrics(split="train")] == [0.01, 0.002, 0.002]


def test_parameters_unfrozen_by_hook_stay_trainable_on_resume(mlp_config):
    run_training("train.freeze=[backbone]", save_dir="uninterrupted", hooks={"unfreeze": user_code.UnfreezeHook()})
    for max_steps in (7, "null"):
        run_training(
            "train.freeze=[backbone]", f"train.max_steps={max_steps}", hooks={"unfreeze": user_code.UnfreezeHook()}
        )
    assert_same_run("run", "uninterrupted")
    assert not load_run_weights()["backbone.0.bias"].equal(load_run_weights("run", "pass-00000")["backbone.0.bias"])


def test_warmup_from_initial_lr_does_not_compound(mlp_config):
    class Warmup(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            for group in runner.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * min(1, (runner.iter + 1) / 6)

    run_training(hooks={"warmup": Warmup()})
    assert [row["lr"] for row in read_metrics(split="train")] == [0.005, 0.01, 0.01]


def test_adding_a_parameter_to_the_optimizer_twice_is_an_error(mlp_config):
    runner = build_test_runner("train.freeze=[backbone]")
    with pytest.raises(InputError, match="already"):
        runner.optimizer.add_param_group({"params": list(runner.model.backbone.parameters()), "lr": 0.001})


def test_rng_use_by_an_observer_does_not_affect_training(mlp_config):
    run_training("model.dropout=0.5", save_dir="without_observer")
    run_training("model.dropout=0.5", "train.max_steps=4")
    run_training("model.dropout=0.5", f"hooks.observer={__name__}.RandomObserver")
    assert_same_run("run", "without_observer")
