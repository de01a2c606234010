"""Builders for the model, the task, hooks and callbacks, each from its section of the config."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli import registry
from trainer_cli.config.options import build_component, get_signature
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.callbacks import DataCallback
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.engine.hook import Hook
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.models.ensemble import Ensemble, ModuleEnsemble
from trainer_cli.tasks.base import Task, iterate_task_modules
from trainer_cli.tasks.supervised import SupervisedTask
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs

_BUILT_IN_TARGET_KINDS = ("classes", "numbers", "tags", "tokens", "raw")


def resolve_task_class(config: TrainerConfig) -> type[Task]:
    """Return the class whose class methods configure the task. For a factory function, that is `Task` itself."""
    factory = registry.resolve_component("task", config.task.type)
    return factory if isinstance(factory, type) and issubclass(factory, Task) else Task


def select_target_kind(config: TrainerConfig, source: Source) -> TargetKind:
    """Return how `source` must encode its targets. Raise `InputError` if a built-in source cannot do that."""
    target_kind = resolve_task_class(config).select_target_kind(config.task, source, requires_data_spec(config))
    if target_kind not in _BUILT_IN_TARGET_KINDS and has_capability(type(source), Capability.BUILT_IN):
        raise InputError(
            f"task: {config.task.type} has target_kind={target_kind!r}, which the built-in sources do not support. "
            f"{format_suggestion(str(target_kind), _BUILT_IN_TARGET_KINDS)}"
        )
    return target_kind


def requires_data_spec(config: TrainerConfig) -> bool:
    """Return whether the model's constructor derives its sizes from the data."""
    return not _get_injected_model_arguments(config).isdisjoint({"data_spec", "head_spec"})


def _get_injected_model_arguments(config: TrainerConfig) -> set[str]:
    return set(get_signature("model", registry.resolve_component("model", config.model.type)).injected_arguments)


def build_model(config: TrainerConfig, spec: DataSpec, architecture: dict[str, Any] | None) -> nn.Module:
    """Build the model, as an ensemble under cross-validation. `architecture` is that of a saved pretrained model.

    The initial weights are those that the constructor creates after `torch.manual_seed(train.seed)`.
    """
    head_spec = None
    if "head_spec" in _get_injected_model_arguments(config):
        with prefix_errors("model"):
            head_spec = resolve_task_class(config).get_head_spec(spec)

    def build_single_model() -> nn.Module:
        model = build_component(
            "model", config.model, "model", data_spec=spec, head_spec=head_spec, saved_architecture=architecture
        )
        if not isinstance(model, nn.Module):
            raise InputError(f"model: {config.model.type} returns a {type(model).__name__}, not an nn.Module.")
        return model

    with fork_global_rngs(config.train.seed):
        first_model = build_single_model()
        if not spec.fold_count or isinstance(first_model, Ensemble):
            return first_model
        return ModuleEnsemble([first_model, *(build_single_model() for _ in range(spec.fold_count - 1))])


def build_task(config: TrainerConfig, spec: DataSpec, model: nn.Module | None = None) -> Task:
    """Build the task. The default task may be replaced by the one that `spec` and `model` imply."""
    task_config = resolve_task_class(config).resolve_config(config.task, spec, _infer_task_type(spec, model))
    with fork_global_rngs(derive_seed(config.train.seed, "task")):
        task = build_component("task", task_config, "task", data_spec=spec)
    if not isinstance(task, Task):
        raise InputError(f"task: {config.task.type} returns a {type(task).__name__}, not a trainer_cli.Task.")
    if isinstance(task, SupervisedTask):
        monitors = [hook_config.options.get("monitor") for hook_config in config.hooks.values() if hook_config]
        task.request_monitored_metrics(monitor for monitor in monitors if isinstance(monitor, str))
    return task


def _infer_task_type(spec: DataSpec, model: nn.Module | None) -> str | None:
    for manifest in registry.MANIFESTS:
        for path in manifest.task_inferrers:
            if task_type := registry.load_attribute(path)(spec, model):
                return task_type
    return None


def move_task_to_device(task: Task, device: torch.device) -> None:
    for _, attribute in iterate_task_modules(task):
        if isinstance(attribute, Tensor):
            attribute.data = attribute.data.to(device)
        else:
            attribute.to(device)


def build_hooks(config: TrainerConfig, is_main: bool, excluded_types: Collection[str] = ()) -> dict[str, Hook]:
    """Build the config's hooks for this rank by name, except those whose `type` is in `excluded_types`."""
    hooks = {}
    with fork_global_rngs(config.train.seed):
        for name, hook_config in config.hooks.items():
            if hook_config is None or hook_config.type in excluded_types:
                continue
            if not _runs_on_rank(registry.resolve_component("hook", hook_config.type), is_main):
                continue
            hooks[name] = build_component("hook", hook_config, f"hooks.{name}")
            if hook_config.priority is not None:
                hooks[name].priority = hook_config.priority
    return hooks


def build_default_hooks(config: TrainerConfig, task: Task, is_main: bool) -> dict[str, Hook]:
    """Return the task's default hooks for this rank, except those that `config.hooks` replaces or sets to null."""
    with fork_global_rngs(config.train.seed):
        hooks = task.build_default_hooks()
    return {name: hook for name, hook in hooks.items() if name not in config.hooks and _runs_on_rank(hook, is_main)}


def _runs_on_rank(hook: object, is_main: bool) -> bool:
    return is_main or not getattr(hook, "main_process_only", False)


def build_callbacks(config: TrainerConfig, ops: Mapping[str, Any]) -> dict[str, DataCallback]:
    """Build `data.callbacks` by name, and validate each against `ops`, the pipeline's ops by name."""
    callbacks = {}
    for name, callback_config in config.data.callbacks.items():
        if not callback_config:
            continue
        config_path = f"data.callbacks.{name}"
        with fork_global_rngs(config.train.seed):
            callbacks[name] = build_component("callback", callback_config, config_path)
        if isinstance(callbacks[name], DataCallback):  # The dispatcher rejects any other object.
            with prefix_errors(config_path):
                callbacks[name].check_ops(ops)
    return callbacks


@contextmanager
def prefix_errors(config_path: str) -> Iterator[None]:
    """Prefix the message of any `InputError` in the block with `config_path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{config_path}: {error}") from None
