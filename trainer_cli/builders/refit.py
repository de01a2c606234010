"""`train.refit`: the state that the second phase, which trains on all rows, inherits from the validated phase."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from trainer_cli import registry
from trainer_cli.builders import components
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.model import ModelContext
from trainer_cli.builders.optimizers import get_optimizer_config_path
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.checkpoint.reader import Checkpoint
from trainer_cli.config.schema import SplitMethod, TrainerConfig
from trainer_cli.config.validation import replace_train_settings
from trainer_cli.data.loaders.base import Loader
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.hooks.checkpoint import CheckpointHook
from trainer_cli.hooks.early_stopping import EarlyStopping
from trainer_cli.hooks.monitoring import MonitoringHook
from trainer_cli.optim.optimizer_wrapper import TorchSchedule
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters


@dataclass(frozen=True)
class Refit:
    """The results of the validated model that the refitted one inherits."""

    step: int
    steps_per_epoch: int | None  # None if epochs differ in length, as a stream's may.
    num_passes: int  # With `num_steps`, the span of the learning-rate schedule that the model was trained under.
    num_steps: int | None
    split_method: SplitMethod | None  # A table's group column is not a feature in either phase.
    postprocessing: PostprocessingParameters | None
    source_digest: str | None = None  # Identifies the validated checkpoint, if there is one.

    @classmethod
    def from_runner(
        cls,
        runner: Runner,
        step: int,
        split_method: SplitMethod | None,
        postprocessing: PostprocessingParameters | None,
    ) -> Self:
        """Describe the refit of the model that the finished `runner` validated at `step`."""
        time_split = getattr(runner.val_dataloader, "time_split", None)
        evaluator = runner.task.build_evaluator()
        if time_split and evaluator and postprocessing:
            postprocessing = evaluator.adapt_to_later_rows(postprocessing, time_split)
        train = runner.config.train
        steps_per_epoch = _get_fixed_epoch_length(runner.train_dataloader)
        return cls(step, steps_per_epoch, train.num_passes, train.num_steps, split_method, postprocessing)

    @classmethod
    def from_checkpoint(cls, runner: Runner, validated_checkpoint: Checkpoint) -> Self:
        """Describe the refit of `validated_checkpoint`. The run of `runner` may have been extended since."""
        split_method = Preprocessing.from_saved_model(validated_checkpoint).split
        refit = cls.from_runner(
            runner,
            validated_checkpoint.manifest.step,
            split_method,
            PostprocessingParameters.from_saved(validated_checkpoint),
        )
        settings = validated_checkpoint.read_config_dict()["train"]
        return replace(
            refit,
            num_passes=settings["num_passes"],
            num_steps=settings.get("num_steps"),
            source_digest=validated_checkpoint.manifest.compute_content_digest(),
        )

    def build_data(self, config: TrainerConfig, group: ProcessGroup) -> DataModule:
        """Return the config's data, with every row of `data.train` in the training split."""
        data = DataModule(config, group, is_refit=True)
        data.validation_split.method = self.split_method
        return data

    def limit_length(self, config: TrainerConfig, train_loader: Loader) -> TrainerConfig:
        """Return `config` with a `max_steps` at the same point of the schedule as the validated model's step."""
        steps_per_epoch = _get_fixed_epoch_length(train_loader)
        if self.num_steps:
            step_ratio = 1.0
        elif steps_per_epoch and self.steps_per_epoch:
            step_ratio = steps_per_epoch / self.steps_per_epoch
        else:
            step_ratio = 1 / (1 - (config.data.val_fraction or 0))
        max_steps = max(1, round(self.step * step_ratio))
        return replace_train_settings(config, num_passes=self.num_passes, num_steps=self.num_steps, max_steps=max_steps)


def _get_fixed_epoch_length(loader: Loader) -> int | None:
    """Return the number of steps in each epoch of `loader`, or None if it may vary."""
    return loader.steps_per_epoch if loader.has_fixed_epoch_length else None


def disable_model_selection(hooks: Mapping[str, Hook]) -> dict[str, Hook]:
    """Return `hooks` without early stopping, and make the checkpoint hook select the last checkpoint."""
    for hook in hooks.values():
        if isinstance(hook, CheckpointHook):
            hook.monitor = ""
    return {name: hook for name, hook in hooks.items() if not isinstance(hook, EarlyStopping)}


def check_refit_support(runner: Runner, context: ModelContext, extra_hooks: Mapping[str, Hook]) -> None:
    """Raise `InputError` if the run of `runner` could not be repeated on all rows.

    `extra_hooks` are instances that the caller supplied, which cannot be built again.
    """
    reason = _find_unsupported_setting(runner.config) or _find_unsupported_component(runner, extra_hooks)
    reason = reason or _describe_shared_parameter(context)
    if reason:
        raise InputError(f"train.refit=true {reason}. Resolve that conflict, or set train.refit=false.")


def _find_unsupported_setting(config: TrainerConfig) -> str | None:
    if config.data.val:
        return "trains on the held-out rows of data.train, so it needs data.val_fraction or data.folds, not data.val"
    if not config.data.holds_out:
        return "needs data.val_fraction or data.folds, whose validation rows select the length of training"
    if config.train.start_pass and config.train.init_model_path:
        return (
            f"trains from the first epoch, so it cannot start from train.init_model_path at "
            f"train.start_pass={config.train.start_pass}"
        )
    return None


def _find_unsupported_component(runner: Runner, extra_hooks: Mapping[str, Hook]) -> str | None:
    hooks = runner.hooks.by_name
    if runner.saver and not any(isinstance(hook, CheckpointHook) for hook in hooks.values()):
        return "needs hooks.checkpoint, which selects and saves the validated model"
    monitors = {}
    for name, hook in hooks.items():
        if hook.observes_only or isinstance(hook, EarlyStopping):
            continue
        if name in extra_hooks:
            return f"builds each hook again, so the hook '{name}' must be in the config, or set `observes_only`"
        if isinstance(hook, MonitoringHook):
            monitors[f"hooks.{name}"] = hook.monitor
    for name, wrapper in runner.step.optimizer_wrappers.items():
        if isinstance(wrapper.schedule, TorchSchedule) and wrapper.schedule.monitor:
            monitors[f"{get_optimizer_config_path(runner.config, name)}.schedule"] = wrapper.schedule.monitor
    for config_path, monitor in monitors.items():
        if monitor.startswith("val/"):
            return f"trains without validation, but {config_path} changes training according to {monitor}"
    return None


def _describe_shared_parameter(context: ModelContext) -> str | None:
    """Describe a trainable parameter that all instances of the model share, or return None if there is none."""
    config = context.config
    if registry.is_built_in("model", config.model.type) or context.mesh:
        return None
    second_model = components.build_model(config, context.data.spec, context.architecture)
    parameter_ids = set(map(id, second_model.parameters()))
    for name, parameter in context.forward_pass.model.named_parameters():
        if parameter.requires_grad and id(parameter) in parameter_ids:
            return (
                f"needs a new model, but every call of {config.model.type} returns the same parameter '{name}', "
                "which should be created in the model's constructor"
            )
    return None
