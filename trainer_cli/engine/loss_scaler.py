"""Dynamic loss scaling for fp16. Unlike torch's GradScaler, it shares its skip decision with `train.on_nan`."""

import torch
from torch import Tensor

from trainer_cli.utils.tensors import get_local_shard

_GROWTH_INTERVAL = 2000


class LossScaler:
    """Halves the scale at each overflow, and doubles it after `_GROWTH_INTERVAL` steps without one."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), 65536.0, device=device)
        self.steps_since_change = torch.zeros((), dtype=torch.int64, device=device)

    def unscale_gradients(self, parameters: list[Tensor]) -> None:
        """Divide the gradients of `parameters` by the scale, in place."""
        gradients = [get_local_shard(parameter.grad) for parameter in parameters if parameter.grad is not None]
        if gradients:
            torch._foreach_div_(gradients, self.value)

    def update_scale(self, has_overflowed: Tensor) -> None:
        """Update the scale on the device. `has_overflowed` is a boolean scalar for the latest step."""
        self.steps_since_change.add_(1).mul_(~has_overflowed)
        should_grow = self.steps_since_change == _GROWTH_INTERVAL
        self.value.mul_(torch.where(has_overflowed, 0.5, 1.0 + should_grow))
        self.steps_since_change.mul_(~should_grow)

    def state_dict(self) -> dict[str, Tensor]:
        return {"value": self.value, "good_steps": self.steps_since_change}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.value.copy_(state["value"])
        self.steps_since_change.copy_(state["good_steps"])
