"""Bug fixes that change how a run stored in an earlier format version resumes.

Each function describes the fixes that affect this run. Resuming it then requires `--allow-changes`.
"""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves

from trainer_cli import registry
from trainer_cli.builders.dry_run import DryRunResult
from trainer_cli.checkpoint.reader import FORMAT_VERSION, Checkpoint
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.engine.dispatch import HookDispatcher
from trainer_cli.engine.step import Step
from trainer_cli.errors import format_truncated_list
from trainer_cli.execution.allowlist import is_allowlisted_model
from trainer_cli.hooks.ema import Ema
from trainer_cli.hooks.monitoring import MonitoringHook
from trainer_cli.state.snapshot import digest_contents
from trainer_cli.tasks.base import Task, get_all_parameters, has_manual_step
from trainer_cli.tasks.classification import Classification
from trainer_cli.tasks.metrics.confusion import PER_CLASS_METRIC_NAMES
from trainer_cli.tasks.regression import Regression


@runtime_checkable
class RevisedTask(Protocol):
    """A domain's task whose loss or metrics were fixed after format 2."""

    def list_loss_changes(self, model: nn.Module) -> list[str]:
        """Describe the fixes to the loss that affect `model`."""

    def list_redefined_metrics(self) -> list[str]:
        """Return the names of the configured metrics whose definition has changed."""


def list_task_changes(checkpoint: Checkpoint, step: Step, hooks: HookDispatcher) -> tuple[list[str], bool]:
    """Describe the fixes to the loss since format 2, and return whether they invalidate a monitor's best value."""
    task = step.task
    if checkpoint.manifest.format_version > 2:
        return [], False
    if not isinstance(task, RevisedTask):
        return _describe_momentum_norms(step), False
    loss_changes = task.list_loss_changes(step.model)
    redefined_names = [*task.list_redefined_metrics(), *(["loss"] if loss_changes else [])]
    monitored_names = _filter_monitored(redefined_names, hooks)
    return loss_changes + _describe_redefined_metrics(monitored_names), bool(monitored_names)


def _describe_momentum_norms(step: Step) -> list[str]:
    modes = step.forward_pass.modes
    if has_manual_step(step.task):
        return []
    names = [
        name
        for name, layer in step.model.named_modules()
        if layer in modes.momentum_norms and not modes.is_frozen(layer)
    ]
    change = "the norm layers of a momentum encoder kept their running statistics, and now update them"
    return [f"{format_truncated_list(names, 3)}: {change}"] if names else []


def list_domain_changes(checkpoint: Checkpoint, config: TrainerConfig, process_count: int) -> list[str]:
    """Describe the fixes in domains, whose manifests list functions `(format_version, config, process_count)`."""
    version = checkpoint.manifest.format_version
    if version == FORMAT_VERSION:
        return []
    paths = [path for manifest in registry.MANIFESTS for path in manifest.behavior_changes]
    return [change for path in paths for change in registry.load_attribute(path)(version, config, process_count)]


def list_collation_changes(checkpoint: Checkpoint, loader: Loader) -> list[str]:
    """Describe the fix since format 2 to the Python floats of a float64 model, if it changes the first batch."""
    if checkpoint.manifest.format_version > 2 or not isinstance(loader, IndexedLoader | StreamLoader):
        return []
    if loader.collator.float_dtype != torch.float64:
        return []
    previous_collator = copy.copy(loader.collator)
    previous_collator.float_dtype = torch.float32
    if _digest_first_batch(loader) == _digest_first_batch(replace(loader, collator=previous_collator)):
        return []
    return ["data.train: Python floats were rounded to float32, and now have the model's dtype, float64"]


def _digest_first_batch(loader: Loader) -> list[str]:
    leaves = tree_leaves(loader.get_first_batch())
    return [digest_contents(leaf.cpu().double()) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def list_training_changes(state: dict[str, Any], step: Step, hooks: HookDispatcher, dry_run: DryRunResult) -> list[str]:
    """Describe the fixes since format 1 to the training step. `state` is the converted state.json."""
    model = step.model
    task = step.task
    names_by_change = _find_affected_modules(step, state["plan"]["frozen_front"])

    names_by_change["the task's parameters were not trained, and now are"] = [
        name
        for name, parameter in get_all_parameters(model, task).items()
        if name.startswith("task.") and parameter.requires_grad
    ]
    if "task" not in state["saved"]["state_dicts"]:
        mutated_names = (*dry_run.mutated_attributes, *dry_run.written_tensors)
        task_names = [name for name in mutated_names if name.startswith("task.")]
        names_by_change["the task's state was not saved, so it is reset"] = task_names
    if any(isinstance(hook, Ema) for hook in hooks.by_name.values()):
        buffer_names = {f"model.{name}" for name, _ in model.named_buffers()}
        reassigned_names = [name for name in dry_run.mutated_attributes if name in buffer_names]
        names_by_change["the moving average ignored reassigned buffers, and now includes them"] = reassigned_names
    if state["plan"]["pooling_first"] and dry_run.takes_derivatives:
        names_by_change["second-order gradients through pooling were incorrect"] = [type(task).__name__]
    optimizer_class = type(next(iter(step.optimizer_wrappers.values())).optimizer)
    if optimizer_class.state_dict is not torch.optim.Optimizer.state_dict:
        names_by_change["the optimizer's custom state_dict was not saved, so it is reset"] = [optimizer_class.__name__]
    return [f"{format_truncated_list(names, 3)}: {change}" for change, names in names_by_change.items() if names]


def _find_affected_modules(step: Step, cached_names: list[str]) -> dict[str, list[str]]:
    modules = dict(step.model.named_modules())
    modes = step.forward_pass.modes
    incorrectly_cached_names = []
    forced_eval_names = []
    forced_train_names = []
    for name, module in modules.items():
        if name in cached_names and not is_allowlisted_model(module):
            incorrectly_cached_names.append(name)
        is_leaf_with_buffers = module._buffers and not module._modules
        if is_leaf_with_buffers and not isinstance(module, _NormBase) and modes.is_frozen(module):
            forced_eval_names.append(name)
        if module in modes.frozen_eval_modules and _depends_on_mode(module):
            forced_train_names.append(name)
    return {
        "the outputs of custom or hooked layers were cached, and are now recomputed": incorrectly_cached_names,
        "frozen layers with buffers were forced into evaluation mode, and now use training mode": forced_eval_names,
        "frozen modules in evaluation mode were switched to training mode, and now keep their mode": forced_train_names,
    }


def _depends_on_mode(module: nn.Module) -> bool:
    has_dropout = any("Dropout" in type(layer).__name__ or getattr(layer, "dropout", 0) for layer in module.modules())
    return has_dropout or not is_allowlisted_model(module)


def list_metric_changes(task: Task, hooks: HookDispatcher) -> list[str]:
    """Describe the fixes since format 1 to the task's loss and to monitored metrics."""
    changes = _describe_redefined_metrics(find_redefined_metrics(task, hooks))
    if isinstance(task, Regression) and not task.scales_loss and task.target.is_scaled:
        changes.append("task.loss: it received scaled targets, and now receives them in their original units")
    elif isinstance(task, Regression) and task.transform.link != "identity":
        changes.append("task.loss: metrics and predictions ignored its link function, and now apply it")
    return changes


def find_redefined_metrics(task: Task, hooks: HookDispatcher) -> list[str]:
    """Return the monitored metrics whose definition has changed since format 1."""
    if not isinstance(task, Classification):
        return []
    binary_classes = getattr(task.build_evaluator(), "binary_classes", None)
    redefined_names = set(PER_CLASS_METRIC_NAMES) if binary_classes else set()
    configs = task.extra_metric_configs
    for config, metric in zip(configs, task.metrics()[-len(configs) :], strict=False):
        has_new_average = (
            config.type.endswith("Accuracy") and "name" in config.options and "average" not in config.options
        )
        skips_absent_classes = not binary_classes and config.type.endswith(("AUROC", "AveragePrecision", "auroc"))
        has_new_positive_class = binary_classes and binary_classes.positive != 1
        if has_new_average or skips_absent_classes or has_new_positive_class:
            redefined_names |= metric.directions.keys()
    return _filter_monitored(redefined_names, hooks)


def _describe_redefined_metrics(names: list[str]) -> list[str]:
    return [f"{name}: this metric was computed differently, so its best value is reset" for name in names]


def _filter_monitored(redefined_names: Collection[str], hooks: HookDispatcher) -> list[str]:
    monitored_names = dict.fromkeys(hook.monitor for hook in hooks.by_name.values() if isinstance(hook, MonitoringHook))
    return [name for name in monitored_names if name.rpartition("/")[2] in redefined_names]
