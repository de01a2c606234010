"""Comparing each parameter's gradient with finite differences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.engine.forward import ForwardPass, split_losses
from trainer_cli.errors import InputError
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.tasks.base import get_all_parameters, has_manual_step, iterate_task_modules
from trainer_cli.utils.randomness import fork_global_rngs

_TOLERANCE = 1e-4
_STEP_SIZES = (1e-6, 1e-8, 1e-4)  # A non-differentiable point within the step, or rounding, can invalidate any one.
_MIN_MEASURABLE_SLOPE = 1e-7  # Relative to the loss.


def compare_gradients(forward_pass: ForwardPass, batch: Batch) -> dict[str, tuple[float, bool]]:
    """Return each trainable parameter's relative gradient error in float64, and whether that is within tolerance.

    The model and the task are restored afterwards. Raise `InputError` if the task defines `training_step`.
    """
    model = forward_pass.model
    task = forward_pass.task
    if has_manual_step(task):
        raise InputError(f"--grad checks a single loss, and the task {type(task).__name__} defines `training_step`.")
    roots = {"model": model, "task": task}
    batch = map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, batch)

    def compute_loss(run_backward: bool = False) -> float:
        # Every call gets the same dropout masks and the same model state.
        with (
            rollback_changes(roots, keep_parameters=True),
            fork_global_rngs(0, forward_pass.group.device),
            torch.enable_grad(),
            _Float64Casts(),
        ):
            loss, _ = split_losses(task.loss(task.forward(model, map_tensors(Tensor.clone, batch)), batch))
            if run_backward:
                loss.backward()
            return loss.item()

    default_dtype = torch.get_default_dtype()
    with rollback_changes(roots):
        _convert_to_float64(forward_pass)
        forward_pass.train()
        torch.set_default_dtype(torch.float64)
        try:
            compute_loss(run_backward=True)
            with torch.no_grad(), fork_global_rngs(0, forward_pass.group.device):
                errors = {
                    name: _compute_max_error(parameter, compute_loss)
                    for name, parameter in get_all_parameters(model, task).items()
                    if parameter.requires_grad
                }
        finally:
            torch.set_default_dtype(default_dtype)
    return {name: (error, error < _TOLERANCE) for name, error in errors.items()}


class _Float64Casts(TorchFunctionMode):
    """Replaces each explicit request for float32, such as `tensor.float()`, with float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.float:
            function = Tensor.double
        args = [_promote_dtype(value) for value in args]
        return function(*args, **{name: _promote_dtype(value) for name, value in (kwargs or {}).items()})


def _promote_dtype(value: Any) -> Any:
    return torch.float64 if value is torch.float32 else value


def _convert_to_float64(forward_pass: ForwardPass) -> None:
    forward_pass.model.double()
    for _, attribute in iterate_task_modules(forward_pass.task):
        if isinstance(attribute, nn.Module):
            attribute.double()
        elif attribute.is_floating_point():
            attribute.data = attribute.data.double()


def _compute_max_error(parameter: Tensor, compute_loss: Callable[[], float]) -> float:
    """Return the largest relative error of the directional derivative, along the gradient and two random directions."""
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
    if not gradient.isfinite().all():
        return float("inf")
    original_value = parameter.clone()
    original_loss = compute_loss()
    min_scale = _MIN_MEASURABLE_SLOPE * max(1, abs(original_loss)) / _TOLERANCE

    def measure_slope(direction: Tensor, step_size: float) -> float:
        parameter.add_(direction, alpha=step_size)
        perturbed_loss = compute_loss()
        parameter.copy_(original_value)
        return (perturbed_loss - original_loss) / step_size

    max_error = 0.0
    for vector in (gradient, torch.randn_like(parameter), torch.randn_like(parameter)):
        direction = vector / vector.norm().clamp(min=1e-300)
        analytic_slope = (gradient * direction).sum().item()
        error = float("inf")
        for step_size in _STEP_SIZES:
            # At a non-differentiable point, such as ReLU's at 0, any value between the one-sided slopes is valid.
            min_slope, max_slope = sorted([measure_slope(direction, step_size), measure_slope(direction, -step_size)])
            scale = max(abs(analytic_slope), abs(min_slope + max_slope) / 2, min_scale)
            error = min(error, max(min_slope - analytic_slope, analytic_slope - max_slope, 0) / scale)
            if error < _TOLERANCE:
                break
        max_error = max(max_error, error)
    return max_error
