"""Batch norm, ReLU and max pooling as one operation that pools first.

While its weights are positive, batch norm is monotonic within a channel, and so is ReLU. Pooling first then selects
the same pixels, and reduces the memory traffic of batch norm and ReLU to a quarter.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary


def apply_norm_relu_pool(images: Tensor, norm: Any, pool: Any) -> Tensor:
    """Return `pool(relu(norm(images)))`, for an affine nn.BatchNorm2d with running statistics and an nn.MaxPool2d."""
    if has_torch_function_unary(images):  # This lets ChannelsLastMode treat it as one allowlisted operation.
        return handle_torch_function(apply_norm_relu_pool, (images,), images, norm, pool)
    if not (images.is_contiguous(memory_format=torch.channels_last) and _is_monotonic(norm)):
        return pool(norm(images).relu())
    if not norm.training:
        return apply_relu_saving_input(norm(pool(images)))
    return _NormReluPool.apply(images, norm.weight, norm.bias, norm, pool)


def apply_relu_saving_input(values: Tensor) -> Tensor:
    """Apply ReLU, saving its input for the backward pass, so that the next layer may modify the output in place."""
    return functional.threshold(values, 0.0, 0.0)


def _is_monotonic(norm: Any) -> bool:
    return bool(norm.weight.min() > 0)


class _NormReluPool(torch.autograd.Function):
    """The operation in training mode, where the statistics come from all pixels."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor, norm: Any, pool: Any) -> Tensor:
        norm.num_batches_tracked.add_(1)
        mean, variance = torch.batch_norm_update_stats(images, norm.running_mean, norm.running_var, norm.momentum)
        context.pool_arguments = (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode)
        pooled_images, indices = functional.max_pool2d_with_indices(images, *context.pool_arguments)
        normalized_images = functional.batch_norm(pooled_images, mean, variance, weight, bias, eps=norm.eps)
        context.save_for_backward(images, weight, bias, pooled_images, indices, normalized_images, mean, variance)
        context.eps = norm.eps
        return normalized_images.relu()

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return *_compute_differentiable_gradients(context, output_gradients[0]), None, None
        images, weight, _, pooled_images, indices, normalized_images, mean, variance = context.saved_tensors
        gradient = output_gradients[0].contiguous(memory_format=torch.channels_last)
        gradient = torch.ops.aten.threshold_backward(gradient, normalized_images, 0)
        pooled_gradient, weight_gradient, bias_gradient = torch.ops.aten.native_batch_norm_backward(
            gradient, pooled_images, weight, mean, variance, None, None, False, context.eps, [True] * 3
        )
        # Every pixel gets a gradient through the mean and the variance. The selected ones also get a direct one.
        factor = -weight * (variance + context.eps).rsqrt() * images.shape[1] / images.numel()
        image_gradient = functional.batch_norm(
            images, mean, variance, factor * weight_gradient, factor * bias_gradient, eps=context.eps
        )
        if images.dtype == torch.float32:
            _view_as_pixels(image_gradient).scatter_add_(1, _view_as_pixels(indices), _view_as_pixels(pooled_gradient))
        else:  # scatter_add_ is slow in 16 bits.
            image_gradient += torch.ops.aten.max_pool2d_with_indices_backward(
                pooled_gradient, images, *context.pool_arguments, indices
            )
        return image_gradient, weight_gradient, bias_gradient, None, None


def _compute_differentiable_gradients(context: Any, output_gradient: Tensor) -> list[Tensor | None]:
    """Return differentiable input gradients for double backward, by recomputing the layers in their original order."""
    inputs = context.saved_tensors[:3]
    images, weight, bias = inputs
    normalized_images = functional.batch_norm(images, None, None, weight, bias, training=True, eps=context.eps)
    outputs = functional.max_pool2d(normalized_images.relu(), *context.pool_arguments)
    differentiable_inputs = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = iter(torch.autograd.grad(outputs, differentiable_inputs, output_gradient, create_graph=True))
    return [next(gradients) if tensor.requires_grad else None for tensor in inputs]


def _view_as_pixels(images: Tensor) -> Tensor:
    """View channels-last `images` with the shape (samples, pixels, channels)."""
    return images.permute(0, 2, 3, 1).view(len(images), -1, images.shape[1])
