"""Builders for optimizers and their learning-rate schedules."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import lr_scheduler

from trainer_cli import registry
from trainer_cli.config.options import build_component, get_signature, is_torch_scheduler, resolve_constructor
from trainer_cli.config.schema import Component, OptimizerConfig, TrainerConfig
from trainer_cli.engine.modes import match_parameter_names
from trainer_cli.engine.run_length import UNKNOWN_STEP_COUNT, RunLength
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.models.token_rows import find_learning_rate_scales
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper, TorchSchedule
from trainer_cli.optim.schedules import Schedule
from trainer_cli.tasks.base import Task, get_all_parameters
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs

NamedParameters = Mapping[str, nn.Parameter]
_RUN_LENGTH_ARGUMENTS = ("T_max", "total_steps")  # Arguments of torch's schedulers that default to the run's length.


def get_optimizer_config_path(config: TrainerConfig, name: str) -> str:
    return f"optimizers.{name}" if config.optimizers else "optimizer"


def build_optimizer_wrappers(config: TrainerConfig, model: nn.Module, task: Task) -> dict[str, OptimizerWrapper]:
    """Build the config's optimizers by name, without schedules. Raise `InputError` if a trainable parameter has none.

    Frozen parameters are included, so that a hook can unfreeze them.
    """
    parameters = get_all_parameters(model, task)
    learning_rate_scales = find_learning_rate_scales(model)
    wrappers = {}
    for name, optimizer_config in config.get_optimizer_configs().items():
        config_path = get_optimizer_config_path(config, name)
        with fork_global_rngs(derive_seed(config.train.seed, config_path)):
            selected_parameters = _select_parameters(optimizer_config, parameters, config_path)
            groups = _build_parameter_groups(optimizer_config, selected_parameters, learning_rate_scales, config_path)
            optimizer = build_component("optimizer", optimizer_config, config_path, params=groups)
            wrappers[name] = OptimizerWrapper(optimizer, clip_norm=optimizer_config.clip_norm)
    assigned_ids = {id(parameter) for wrapper in wrappers.values() for parameter in wrapper.parameters}
    unassigned_names = [
        name for name, parameter in parameters.items() if parameter.requires_grad and id(parameter) not in assigned_ids
    ]
    if unassigned_names and config.optimizers:
        raise InputError(
            f"optimizers: no `match` pattern selects {format_truncated_list(unassigned_names)}. "
            "Add a pattern, or list these parameters in train.freeze."
        )
    return wrappers


def _select_parameters(config: OptimizerConfig, parameters: NamedParameters, config_path: str) -> NamedParameters:
    patterns = getattr(config, "match", None)
    if patterns is None:
        return parameters
    if isinstance(patterns, str):
        patterns = [patterns]
    matched_names: set[str] = set()
    for pattern in patterns:
        matched_names.update(match_parameter_names(list(parameters), pattern, f"{config_path}.match"))
    return {name: parameter for name, parameter in parameters.items() if name in matched_names}


def _build_parameter_groups(
    config: OptimizerConfig, parameters: NamedParameters, learning_rate_scales: Mapping[int, float], config_path: str
) -> list[dict[str, Any]]:
    """Assign each parameter to the first group that matches it. The unmatched ones form a leading default group.

    If an adaptive optimizer's `lr` is set, an unmatched parameter whose `id` is in `learning_rate_scales` gets a group
    with a multiple of it.
    """
    unassigned_parameters = dict(parameters)
    groups = []
    for index, group_config in enumerate(config.groups):
        group_path = f"{config_path}.groups.{index}"
        try:
            matched_names = match_parameter_names(list(parameters), group_config.match, group_path)
        except InputError as error:
            raise InputError(f"{error} To remove the groups, set '{config_path}.groups=[]'.") from None
        group_parameters = [
            unassigned_parameters.pop(name) for name in list(unassigned_parameters) if name in matched_names
        ]
        if not group_parameters:
            raise InputError(
                f"{group_path}: earlier groups already contain every parameter for match='{group_config.match}'."
            )
        groups.append({"params": group_parameters, **(group_config.model_extra or {})})
    for name, parameter in list(unassigned_parameters.items()):
        if config.lr and id(parameter) in learning_rate_scales and _is_adaptive(config):
            groups.append(
                {"params": [unassigned_parameters.pop(name)], "lr": config.lr * learning_rate_scales[id(parameter)]}
            )
    if unassigned_parameters or not groups:
        groups.insert(0, {"params": list(unassigned_parameters.values())})
    return groups


def _is_adaptive(config: OptimizerConfig) -> bool:
    """Return whether the optimizer normalizes the gradient, as Adam and RMSprop do, judging by its options."""
    options = get_signature("optimizer", registry.resolve_component("optimizer", config.type)).options
    return "betas" in options or "eps" in options


def set_schedules(config: TrainerConfig, wrappers: Mapping[str, OptimizerWrapper], length: RunLength) -> None:
    """Build each optimizer's schedule for a run of `length`, and attach it to its wrapper."""
    for name, optimizer_config in config.get_optimizer_configs().items():
        config_path = f"{get_optimizer_config_path(config, name)}.schedule"
        wrapper = wrappers[name]
        with fork_global_rngs(derive_seed(config.train.seed, config_path)), wrapper.reset_initial_rates():
            wrapper.set_schedule(_build_schedule(optimizer_config.schedule, config_path, wrapper.optimizer, length))


def depends_on_run_length(config: Component) -> bool:
    """Return whether the schedule that `config` names receives the total length of the run."""
    signature = get_signature("schedule", registry.resolve_component("schedule", config.type))
    parameter_names = {*signature.injected_arguments, *signature.options}
    return any(name in parameter_names and config.options.get(name) is None for name in _RUN_LENGTH_ARGUMENTS)


def _build_schedule(
    config: Component, config_path: str, optimizer: torch.optim.Optimizer, length: RunLength
) -> Schedule | TorchSchedule:
    factory = registry.resolve_component("schedule", config.type)
    injected_names = get_signature("schedule", factory).injected_arguments
    if length.scheduled_steps >= UNKNOWN_STEP_COUNT and "total_steps" in injected_names:
        raise _build_unknown_length_error(config, config_path)
    counts_epochs = "steps_per_pass" in injected_names and not config.options.get("every_steps")
    if counts_epochs and not length.is_epoch_length_known:
        raise InputError(f"{config_path}: {config.type} counts epochs, but the training data has no length.")
    if is_torch_scheduler(factory):
        is_plateau = issubclass(factory, lr_scheduler.ReduceLROnPlateau)  # type: ignore[arg-type]
        return _build_torch_schedule(config, config_path, optimizer, length, is_plateau)
    schedule = build_component(
        "schedule",
        config,
        config_path,
        optimizer=optimizer,
        total_steps=length.scheduled_steps,
        steps_per_pass=length.steps_per_epoch,
    )
    if isinstance(schedule, lr_scheduler.LRScheduler):
        return TorchSchedule(schedule, steps_by_epoch=False)
    if not callable(schedule):
        raise InputError(
            f"{config_path}: {config.type} must derive from torch's LRScheduler, "
            "or be callable with a step number and return the learning-rate multiplier."
        )
    return schedule


def _build_torch_schedule(
    config: Component, config_path: str, optimizer: torch.optim.Optimizer, length: RunLength, is_plateau: bool
) -> TorchSchedule:
    interval = config.options.get("interval") or ("pass" if is_plateau else "step")
    steps_by_epoch = interval == "pass"
    if is_plateau and not steps_by_epoch:
        raise InputError(
            f"{config_path}: {config.type} monitors a metric once per epoch, so `interval` must be `pass`, "
            f"not `{interval}`."
        )
    if steps_by_epoch and not length.is_epoch_length_known and math.isinf(length.max_epochs):
        length = replace(length, steps_per_epoch=1, scheduled_steps=UNKNOWN_STEP_COUNT)
    update_count = length.epoch_count if steps_by_epoch else length.scheduled_steps
    scheduler = _build_torch_scheduler(config, config_path, optimizer, update_count)
    is_too_short = getattr(scheduler, "total_steps", update_count) < update_count - 1
    if is_too_short and update_count < UNKNOWN_STEP_COUNT:
        raise InputError(
            f"{config_path}: the schedule ends after {scheduler.total_steps} steps, but the run needs {update_count}."
        )
    monitor = (config.options.get("monitor") or "val/loss") if is_plateau else None
    return TorchSchedule(scheduler, steps_by_epoch, monitor)


def _build_unknown_length_error(config: Component, config_path: str) -> InputError:
    return InputError(
        f"{config_path}: {config.type} requires the total step count, but the training data has no length. "
        "Set train.num_steps."
    )


def _build_torch_scheduler(
    config: Component, config_path: str, optimizer: torch.optim.Optimizer, update_count: int
) -> Any:
    """Build one of torch's schedulers. Its options may name functions or nested schedulers."""
    factory, arguments = resolve_constructor("schedule", config, config_path, optimizer=optimizer)
    options = get_signature("schedule", factory).options

    def build_argument(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [build_argument(name, item) for item in value]
        if not isinstance(value, Component):
            return value
        if options[name].component_type == "schedule":
            return _build_torch_scheduler(value, f"{config_path}.{name}", optimizer, update_count)
        return build_component("function", value, f"{config_path}.{name}")

    arguments = {
        name: build_argument(name, value) for name, value in arguments.items() if name not in ("interval", "monitor")
    }
    for name in _RUN_LENGTH_ARGUMENTS:
        if name in options and arguments.get(name) is None and not arguments.get("epochs"):
            if update_count >= UNKNOWN_STEP_COUNT:
                raise _build_unknown_length_error(config, config_path)
            arguments[name] = update_count
    try:
        return factory(**arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"{config_path} ({config.type}): {error}") from None
