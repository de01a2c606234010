"""The mapping between a regression model's outputs and the target's original units."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from trainer_cli.utils.randomness import fork_global_rngs

Link = Literal["identity", "log", "logit"]
_LINKS: dict[Link, Callable[[Tensor], Tensor]] = {"identity": lambda x: x, "log": torch.log, "logit": torch.logit}
_INVERSES: dict[Link, Callable[[Tensor], Tensor]] = {"identity": lambda x: x, "log": torch.exp, "logit": torch.sigmoid}


@dataclass(frozen=True)
class TargetTransform:
    """The model's outputs represent `(link(target + shift) - mean) / std`. Tensors have a column for each target."""

    mean: float | list[float] = 0.0
    std: float | list[float] = 1.0
    link: Link = "identity"
    shift: float = 0.0
    has_log_errors: bool = False  # Whether errors are relative, and therefore compared on a log scale.

    @property
    def is_identity(self) -> bool:
        return self == TargetTransform()

    def unscale_outputs(self, outputs: Tensor) -> Tensor:
        return outputs * _to_operand(self.std, outputs) + _to_operand(self.mean, outputs)

    def convert_to_targets(self, outputs: Tensor) -> Tensor:
        return _INVERSES[self.link](self.unscale_outputs(outputs)) - self.shift

    def convert_to_outputs(self, targets: Tensor) -> Tensor:
        return (_LINKS[self.link](targets + self.shift) - _to_operand(self.mean, targets)) / _to_operand(
            self.std, targets
        )

    def to_error_scale(self, values: Tensor) -> Tensor:
        """Return `values` on the scale on which errors are compared."""
        return (values + self.shift).log() if self.has_log_errors else values

    def from_error_scale(self, scaled_values: Tensor) -> Tensor:
        """Invert `to_error_scale`, and clamp the result to the range of the link's inverse."""
        values = scaled_values.exp() - self.shift if self.has_log_errors else scaled_values
        return values if self.link == "identity" else values.clamp(0, 1 if self.link == "logit" else None)


def _to_operand(statistic: float | list[float], values: Tensor) -> float | Tensor:
    return values.new_tensor(statistic) if isinstance(statistic, list) else statistic


def infer_link(criterion: Callable[..., Tensor], target_size: int) -> Link:
    """Return whether `criterion` compares the target with the output itself, its exponential or its sigmoid.

    A loss is minimal where the prediction equals the target, so this probes for the output at that minimum.
    """
    if isinstance(criterion, nn.BCEWithLogitsLoss):  # Its `pos_weight` would move the minimum.
        return "logit"
    targets = torch.full((2, target_size), 0.3)
    with suppress(Exception), torch.no_grad(), fork_global_rngs(0):  # A loss may reject these synthetic values.
        criterion_copy = copy.deepcopy(criterion)
        for link in ("log", "logit"):
            outputs = _LINKS[link](targets)
            losses = [float(criterion_copy(outputs + offset, targets)) for offset in (-0.05, 0, 0.05)]
            if losses[1] < min(losses[0], losses[2]):
                return link
    return "identity"
