"""An optimizer together with its learning-rate schedule and gradient clipping."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.optim.fused import FusedOptimizer
from trainer_cli.optim.schedules import Schedule
from trainer_cli.state.settings import get_scalar_settings
from trainer_cli.utils.tensors import copy_into, gather_full_tensor, is_sharded

_PROPORTIONAL_OPTIONS = ("lr", "weight_decay")


@dataclass
class TorchSchedule:
    """A scheduler of `torch.optim.lr_scheduler`, which writes learning rates into the optimizer itself."""

    scheduler: LRScheduler
    steps_by_epoch: bool
    monitor: str | None = None  # The metric that ReduceLROnPlateau monitors.


class OptimizerWrapper:
    """Each group's `lr` is its `base_lr` times the schedule's factor times `lr_scale`.

    Attributes:
        needs_closure: Whether the optimizer's `step` requires a closure, as LBFGS's does.
        takes_closure: Whether `step` receives a closure: with `needs_closure`, or if a custom `step` accepts one.
        has_custom_step: Whether `step` is neither built in nor torch's.
        has_modes: Whether the optimizer has `train` and `eval` methods, as a schedule-free one does.
    """

    state_keys = ("lr_scale", "factor", "scheduler_steps")

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule | TorchSchedule | None = None,
        clip_norm: float | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.schedule = schedule
        self.clip_norm = clip_norm
        self.lr_scale = 1.0
        self.applied_lr_scale = 1.0  # The `lr_scale` that the groups' rates include.
        self._lr_factor = 1.0
        self._scheduler_step_count = 0
        for group in self._get_groups_with_lr():
            group["lr"] = float(group["lr"])
            group["base_lr"] = group["lr"]
            group.setdefault("initial_lr", group["lr"])
        step_function = inspect.unwrap(type(optimizer).step)
        self._has_built_in_step = step_function is inspect.unwrap(FusedOptimizer.step)
        self.has_custom_step = not (self._has_built_in_step or step_function.__module__.startswith("torch.optim."))
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self.takes_closure = self.needs_closure or (closure is not None and self.has_custom_step)
        self.has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        self.set_training_mode(True)

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all groups. The list is not cached, since a hook may add a group."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def set_training_mode(self, is_training: bool) -> None:
        """Call the optimizer's `train` or `eval`, if it has them."""
        if self.has_modes:
            getattr(self.optimizer, "train" if is_training else "eval")()

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[list[Tensor]]:
        """Call the optimizer's `eval`, if it has one, and yield the parameters that this may have changed.

        They are restored exactly afterwards, so that training does not depend on how often it evaluates or saves.
        """
        if not self.has_modes:
            yield []
            return
        optimizer: Any = self.optimizer
        backups = {parameter: parameter.detach().clone() for parameter in self.parameters if parameter.requires_grad}
        settings = self._get_scalar_settings()
        optimizer.eval()
        was_training = settings != self._get_scalar_settings() or not all(map(torch.equal, backups, backups.values()))
        if not was_training:  # A hook has called `eval`, and is responsible for calling `train`.
            backups = {}
        try:
            yield list(backups)
        finally:
            if was_training:
                optimizer.train()
            for parameter, backup in backups.items():
                copy_into(parameter, backup)

    def _get_scalar_settings(self) -> list[dict[str, Any]]:
        return [get_scalar_settings(values) for values in (vars(self.optimizer), *self.optimizer.param_groups)]

    @contextmanager
    def reset_initial_rates(self) -> Iterator[None]:
        """Remove `initial_lr` during the block, since a new torch scheduler would prefer it to the current rate.

        If the schedule is a torch scheduler, `initial_lr` is that scheduler's, and remains.
        """
        groups = [] if isinstance(self.schedule, TorchSchedule) else self._get_groups_with_lr()
        rates = [group["lr"] for group in groups]
        for group in groups:
            group.pop("initial_lr", None)
        try:
            yield
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group.setdefault("initial_lr", rate)

    def set_schedule(self, schedule: Schedule | TorchSchedule | None) -> None:
        self.schedule = schedule
        self._scheduler_step_count = 0

    def remove_schedule(self) -> None:
        """Remove the schedule, and restore the unscheduled learning rates."""
        if isinstance(self.schedule, TorchSchedule):
            for group in self._get_groups_with_lr():
                group["base_lr"] = group.get("initial_lr", group["base_lr"])
                group["lr"] = group["base_lr"] * self._lr_factor
        self.set_schedule(None)
        self.set_learning_rate(0)

    def set_learning_rate(self, step: int, epoch: int = 0, metrics: Mapping[str, float] | None = None) -> None:
        """Set each group's `lr` for this step. `metrics` has the value that a scheduler monitors."""
        self.propagate_first_group_edits()
        self.applied_lr_scale = self.lr_scale
        groups = self._get_groups_with_lr()
        schedule = self.schedule
        for group in groups:
            # If a hook has written a group's `lr`, the schedule continues from that value.
            if "base_lr" not in group:
                group["base_lr"] = group["lr"]
            elif group["lr"] != group["base_lr"] * self._lr_factor and self._lr_factor:
                group["base_lr"] = group["lr"] / self._lr_factor
        if isinstance(schedule, TorchSchedule):
            self._advance_scheduler(schedule, epoch if schedule.steps_by_epoch else step, metrics or {})
        self._lr_factor = self.lr_scale * (schedule(step) if callable(schedule) else 1.0)
        for group in groups:
            group["lr"] = group["base_lr"] * self._lr_factor

    def propagate_first_group_edits(self) -> None:
        """Apply writes to `param_groups[0]` to the groups that a built-in optimizer has split from that one."""
        optimizer = self.optimizer
        if isinstance(optimizer, FusedOptimizer) and optimizer.split_group_count > 1:
            optimizer.propagate_option_edits()
            if self._lr_factor:
                self._propagate_lr_edit(optimizer.param_groups[: optimizer.split_group_count])

    def _propagate_lr_edit(self, groups: list[dict[str, Any]]) -> None:
        previous_lr = groups[0].get("base_lr", groups[0]["lr"]) * self._lr_factor
        new_lr = groups[0]["lr"]
        if new_lr == previous_lr:
            return
        for group in groups:
            if group["lr"] == new_lr or math.isclose(group["lr"], previous_lr, rel_tol=1e-12):
                group["lr"] = new_lr
                group["base_lr"] = new_lr / self._lr_factor

    def _advance_scheduler(self, schedule: TorchSchedule, step_count: int, metrics: Mapping[str, float]) -> None:
        vars(self.optimizer)["_opt_called"] = True  # Otherwise torch warns that `optimizer.step` was not called.
        for group in self._get_groups_with_lr():
            group["lr"] = group["base_lr"]
        # A stream's epoch may be longer than estimated, and OneCycleLR raises an error beyond `total_steps`.
        target_count = min(step_count, getattr(schedule.scheduler, "total_steps", step_count))
        arguments: list[Any] = [metrics.get(schedule.monitor, math.nan)] if schedule.monitor else []
        while self._scheduler_step_count < target_count:
            schedule.scheduler.step(*arguments)
            self._scheduler_step_count += 1
        for group in self._get_groups_with_lr():
            group["base_lr"] = group["lr"]

    def _get_groups_with_lr(self) -> list[dict[str, Any]]:
        return [group for group in self.optimizer.param_groups if group.get("lr") is not None]

    def zero_gradients(self) -> None:
        if not self._has_built_in_step:
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def compute_gradient_norm(self) -> Tensor:
        """Return the L2 norm of all gradients. If any is sharded, every rank must call this together."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        gradients = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        sharded_tensors, unsharded_tensors = _partition_by_sharding(gradients)
        if sharded_tensors:
            unsharded_tensors.append(gather_full_tensor(torch.nn.utils.get_total_norm(sharded_tensors)))
        return torch.nn.utils.get_total_norm(unsharded_tensors)

    def clip_gradients(self, norm: Tensor | None = None) -> None:
        """Clip the gradients to `clip_norm`, if it is set. Pass their `norm` if it is known already."""
        if not self.clip_norm:
            return
        if norm is None:
            norm = self.compute_gradient_norm()
        for parameters in _partition_by_sharding(self.parameters):  # torch cannot scale both in one call.
            torch.nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm)

    def step(self, skip_flag: Tensor | None = None, closure: Callable[[], Tensor] | None = None) -> None:
        """Update the weights, unless `skip_flag` is 1."""
        optimizer: Any = self.optimizer
        if self._has_built_in_step and not self.has_hooks():
            optimizer.update(skip_flag)
        elif skip_flag is None or not skip_flag.item():
            optimizer.step(**({"closure": closure} if closure else {}))

    def has_hooks(self) -> bool:
        """Return whether torch step hooks are registered on the optimizer."""
        return bool(self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks)

    def state_dict(self) -> dict[str, Any]:
        return {"lr_scale": self.lr_scale, "factor": self._lr_factor, "scheduler_steps": self._scheduler_step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lr_scale = state["lr_scale"]
        self._lr_factor = state["factor"]
        self._scheduler_step_count = state["scheduler_steps"]

    def apply_configured_learning_rates(self) -> None:
        """Set each group's `lr` from its `base_lr`.

        Call it after a resume with a changed config, so that the restored `lr` is not treated as a hook's edit.
        """
        for group in self._get_groups_with_lr():
            group["lr"] = group.setdefault("base_lr", group["lr"]) * self._lr_factor

    def align_state_with_parameters(self) -> None:
        """Convert restored state to its parameter's device, memory layout and sharding, which may have changed."""
        keeps_steps_on_device = bool(self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable"))
        for parameter, state in self.optimizer.state.items():
            if isinstance(parameter, Tensor) and isinstance(state, dict):
                for key, value in list(state.items()):
                    if isinstance(value, Tensor):
                        state[key] = _align_state_tensor(parameter, key, value, keeps_steps_on_device)
        self.invalidate_buckets()

    def invalidate_buckets(self) -> None:
        """Invalidate a built-in optimizer's kernel buckets after its state tensors have been replaced."""
        if isinstance(self.optimizer, FusedOptimizer):
            self.optimizer.invalidate_buckets()

    def get_options(self) -> dict[str, Any]:
        """Return the first group's options."""
        first_group = self.optimizer.param_groups[0]
        return {name: value for name, value in first_group.items() if name in self.optimizer.defaults}

    def set_options(self, values: Mapping[str, Any]) -> None:
        """Set options in every group. A group's `lr` and `weight_decay` keep their ratio to the first group's.

        Raise `InputError` for an unknown option or a negative value, before anything is changed.
        """
        current_options = self.get_options()
        for name, value in values.items():
            if name not in current_options:
                raise InputError(f"The optimizer has no option '{name}'. {format_suggestion(name, current_options)}")
            if name in _PROPORTIONAL_OPTIONS and not value >= 0:
                raise InputError(f"The optimizer option {name}={value} is invalid. Set it to 0 or more.")
        for group in self.optimizer.param_groups:
            for name, value in values.items():
                current_value = current_options[name]
                keeps_ratio = name in _PROPORTIONAL_OPTIONS and current_value and group[name] != current_value
                group[name] = value * group[name] / current_value if keeps_ratio else value


def _partition_by_sharding(tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    sharded_tensors = [tensor for tensor in tensors if is_sharded(tensor)]
    unsharded_tensors = [tensor for tensor in tensors if not is_sharded(tensor)]
    return sharded_tensors, unsharded_tensors


def _align_state_tensor(parameter: Tensor, key: str, value: Tensor, keeps_steps_on_device: bool) -> Tensor:
    if value.ndim == 0 and (key == "step" or parameter.ndim):
        return value.to(parameter.device) if keeps_steps_on_device else value
    if value.shape != parameter.shape or value.is_sparse:
        return value.to(parameter.device)
    has_same_layout = value.device == parameter.device and value.stride() == parameter.stride()
    if has_same_layout and is_sharded(value) == is_sharded(parameter):
        return value
    return copy_into(torch.empty_like(parameter, dtype=value.dtype), value)
