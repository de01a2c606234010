"""The load-balancing loss of a mixture of experts."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.domains.language.models.families import get_text_config, is_transformers_model

_COEFFICIENT_NAMES = ("router_aux_loss_coef", "aux_loss_coef")


def has_router_loss(model: nn.Module) -> bool:
    """Return whether the training loss of `model` includes a load-balancing term.

    Published decoders set `output_router_logits=false` for inference, so a positive coefficient also enables it.
    """
    config = get_text_config(model) if is_transformers_model(model) else None
    if config is None or not hasattr(config, "output_router_logits"):
        return False
    has_coefficient = any(getattr(config, name, None) for name in _COEFFICIENT_NAMES)
    return bool(config.output_router_logits or (has_coefficient and not config.is_encoder_decoder))


def install_router_hooks(model: Any) -> None:
    """Install the hooks that collect router logits, which the first call would otherwise add to every block."""
    with suppress(ImportError):  # Releases of transformers without this module install no hooks.
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        maybe_install_capturing_hooks(model.get_decoder())


def add_padding_mask(inputs: Any, targets: Tensor) -> dict[str, Any]:
    """Return the model's keyword arguments that compute the router loss, with a mask that excludes right padding.

    Padding is every position after a sample's last target. A mask that `inputs` already has is kept.
    """
    precedes_target = (targets != IGNORED_TARGET).flip(1).cumsum(1).flip(1) > 0
    is_first = torch.arange(targets.shape[1], device=targets.device) == 0  # The loss divides by the mask's sum.
    keywords = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
    return {"attention_mask": (precedes_target | is_first).long(), "output_router_logits": True} | keywords


def compute_router_loss(model: nn.Module, outputs: Any) -> Tensor | None:
    """Return the term that `model` adds to its cross-entropy, or None if it adds none."""
    auxiliary_loss = getattr(outputs, "aux_loss", None)
    if not isinstance(auxiliary_loss, Tensor):
        return None
    containers = (model, get_text_config(model))
    coefficients = (
        getattr(parent, name) for parent in containers for name in _COEFFICIENT_NAMES if hasattr(parent, name)
    )
    return next(coefficients, 1.0) * auxiliary_loss
