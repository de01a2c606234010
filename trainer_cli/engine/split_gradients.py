"""Keeping user code that reads or writes gradients correct when a batch is split over micro-batches or ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer_cli.errors import InputError
from trainer_cli.utils.tensors import has_gradient_hooks, is_sharded


@contextmanager
def defer_gradient_hooks(parameters: list[Tensor]) -> Iterator[None]:
    """Disable the tensor hooks of `parameters` during the block, and then call each once, on the summed gradient.

    A hook such as a clamp is not linear, so calling it for each part of a batch would change the update. A hook that
    the block itself registers or removes is not deferred.
    """
    hooked_parameters: list[Any] = list(filter(has_gradient_hooks, parameters))
    deferred_hooks = [
        (parameter, table, hook_id, hook)
        for parameter in hooked_parameters
        for table in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
        for hook_id, hook in (table or {}).items()
    ]
    for _, table, hook_id, _ in deferred_hooks:
        table[hook_id] = _ignore_gradient
    try:
        yield
    finally:
        for _, table, hook_id, hook in deferred_hooks:
            if hook_id in table:
                table[hook_id] = hook
    for parameter, table, hook_id, hook in deferred_hooks:
        if hook_id in table and parameter.grad is not None:
            _call_gradient_hook(parameter, hook, takes_gradient=table is parameter._backward_hooks)


def _ignore_gradient(tensor: Tensor) -> None:
    """The placeholder of a deferred hook."""


@torch.no_grad()
def _call_gradient_hook(parameter: Tensor, hook: Callable[[Any], Any], takes_gradient: bool) -> None:
    if not takes_gradient:
        hook(parameter)
    elif (gradient := hook(parameter.grad)) is not None:
        parameter.grad = gradient


@contextmanager
def protect_accumulated_gradients(parameters: list[Tensor], factor: Tensor | float) -> Iterator[None]:
    """Hide the gradients of `parameters` from a forward pass, which may call `backward` or `zero_grad`.

    The gradients that it leaves are multiplied by `factor`, as its loss is, and added. For a sharded parameter they
    are already reduced over the ranks, whose factors differ, so that raises `InputError`.
    """
    accumulated_gradients = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    yield
    for parameter, accumulated_gradient in zip(parameters, accumulated_gradients, strict=True):
        gradient = parameter.grad
        if gradient is None:
            parameter.grad = accumulated_gradient
            continue
        if is_sharded(parameter):
            raise InputError(
                "train.strategy=fsdp does not support a backward pass inside the forward pass or the loss. For a "
                "gradient penalty, or any other use of `torch.autograd.grad`, set train.strategy=ddp. For a "
                "`backward` call, add that term to the returned loss, or call `model.zero_grad()` after it."
            )
        gradient = gradient.detach().mul_(factor)
        parameter.grad = gradient if accumulated_gradient is None else accumulated_gradient + gradient
