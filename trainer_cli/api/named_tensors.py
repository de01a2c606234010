"""Replacing a model's weights or gradients by name, atomically."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.api.inputs import convert_to_tensors
from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper


def replace_weights(
    model: nn.Module,
    values: Mapping[str, Any],
    optimizer_wrappers: Iterable[OptimizerWrapper] = (),
    validate_reshape: Callable[[], object] | None = None,
) -> bool:
    """Replace the weights that `values` names, and return whether any shape has changed.

    Shapes may change only with `validate_reshape`, which must raise `InputError` if the model then fails. On any
    `InputError` the model is unchanged. A reshaped parameter loses its gradient and its optimizer state.
    """
    weights = get_model_weights(model)
    new_tensors = _convert_replacements(values, weights, allow_reshape=validate_reshape is not None)
    original_tensors = {name: weights[name].data for name in new_tensors}
    reshaped_weights = [weights[name] for name, tensor in new_tensors.items() if tensor.shape != weights[name].shape]
    try:
        for name, tensor in new_tensors.items():
            weights[name].data = tensor
        if reshaped_weights and validate_reshape:
            validate_reshape()
    except InputError:
        for name, tensor in original_tensors.items():
            weights[name].data = tensor
        raise
    for weight in reshaped_weights:
        weight.grad = None
        for wrapper in optimizer_wrappers:
            wrapper.optimizer.state.pop(weight, None)
    return bool(reshaped_weights)


def replace_gradients(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Set the gradients of the parameters that `values` names, and clear all others."""
    parameters = dict(model.named_parameters())
    trainable_parameters = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    gradients = _convert_replacements(values, trainable_parameters, allow_reshape=False)
    for name, parameter in parameters.items():
        parameter.grad = gradients.get(name)


def _convert_replacements(
    values: Mapping[str, Any], current_tensors: Mapping[str, Tensor], allow_reshape: bool
) -> dict[str, Tensor]:
    """Return validated copies of `values`, with the device, dtype and memory layout of the tensors they replace."""
    replacements = {}
    for name, value in values.items():
        if name not in current_tensors:
            raise InputError(f"The model has no tensor '{name}' to replace. {format_suggestion(name, current_tensors)}")
        current_tensor = current_tensors[name]
        tensor = convert_to_tensors(value, current_tensor.device).detach().to(current_tensor.dtype)
        if tensor.isnan().any():
            nan_count = int(tensor.isnan().sum())
            raise InputError(f"The values for '{name}' contain NaN in {nan_count:,} of {tensor.numel():,} elements.")
        if tensor.shape == current_tensor.shape:
            replacements[name] = torch.empty_like(current_tensor, requires_grad=False).copy_(tensor)
        elif allow_reshape:
            replacements[name] = tensor.clone()
        else:
            raise InputError(
                f"'{name}' has the shape {tuple(current_tensor.shape)}, but its replacement has {tuple(tensor.shape)}."
            )
    return replacements
