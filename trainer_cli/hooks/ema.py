"""The hook that maintains an exponential moving average of the weights."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.checkpoint.base_weights import find_frozen_base_names
from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.config.schema import BelowOne
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.tensors import copy_into, get_local_shard


@declare_capabilities(Capability.BUILT_IN)
class Ema(Hook):
    """Evaluate, save and export a moving average of the weights. With `warmup`, the decay grows from 0.1 to `decay`."""

    state_keys = ("updates", "averages")

    def __init__(self, decay: BelowOne = 0.999, warmup: bool = True) -> None:
        self.decay = decay
        self.warmup = warmup
        self.update_count = 0
        self.averages: dict[str, Tensor] = {}
        self._non_finite_buffer_names: set[str] = set()

    def before_run(self, runner: Runner) -> None:
        self._device = runner.group.device
        runner.weights_to_score = self.averages
        self._track_weights(runner.model)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        decay = self.decay
        if self.warmup:
            decay = min(decay, (1 + self.update_count) / (10 + self.update_count))
        weights = self._track_weights(runner.model)
        with torch.no_grad():
            local_averages = [get_local_shard(self.averages[name]) for name in weights]
            local_weights = [get_local_shard(weight) for weight in weights.values()]
            torch._foreach_lerp_(local_averages, local_weights, 1 - decay)
        self.update_count += 1

    def _track_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """Add and remove averages to match the model, and return the averaged weights by name.

        The lookup is repeated at each step, since user code may replace a tensor, or add or remove layers.
        """
        # Buffers such as batch norm statistics are averaged too, unless they are non-finite, as attention masks are.
        all_weights = get_model_weights(model)
        base_names = find_frozen_base_names(model, all_weights)
        weights = {
            name: weight
            for name, weight in all_weights.items()
            if weight.is_floating_point() and name not in base_names
        }
        for name, weight in weights.items():
            if _has_same_layout(self.averages.get(name), weight) or name in self._non_finite_buffer_names:
                continue
            if isinstance(weight, nn.Parameter) or weight.isfinite().all():
                self.averages[name] = weight.detach().clone()
            else:
                self._non_finite_buffer_names.add(name)
        for name in self.averages.keys() - weights.keys():
            del self.averages[name]
        return {name: weights[name] for name in self.averages}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.update_count, "averages": self.averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update_count = state["updates"]
        previous_averages = dict(self.averages)
        self.averages.clear()  # The runner stores a reference to this dict.
        for name, average in state["averages"].items():
            if _has_same_layout(previous_averages.get(name), average):
                self.averages[name] = copy_into(previous_averages[name], average)
            else:
                self.averages[name] = average.to(self._device)


def _has_same_layout(average: Tensor | None, tensor: Tensor) -> bool:
    return average is not None and average.shape == tensor.shape and average.dtype == tensor.dtype
