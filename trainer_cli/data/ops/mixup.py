"""Mixup augmentation (Zhang et al., 2018)."""

import torch

from trainer_cli.config.schema import NonNegative
from trainer_cli.data.batch import Batch, get_field, replace_field
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.ops.base import KeyedOp
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import SampleRng
from trainer_cli.utils.tensors import reshape_for_row_broadcast


@declare_capabilities(Capability.BUILT_IN)
class Mixup(KeyedOp):
    """Interpolate each sample with its neighbour in the batch, with a weight drawn from Beta(alpha, alpha)."""

    random = True
    mixes_samples = True

    def __init__(self, alpha: NonNegative = 0.2, key: str = "input", keys: list[str] | None = None) -> None:
        self.alpha = alpha
        self.set_keys(key, keys)

    def __call__(self, batch: Batch, rng: SampleRng) -> Batch:
        if self.alpha == 0:
            return batch
        beta_values = torch.tensor([generator.beta(self.alpha, self.alpha) for generator in rng.create_generators()])
        weights = beta_values.minimum(1 - beta_values).float()
        for key, values, is_mask in self.iterate_tensors(batch):
            weights = copy_to_device(weights, values.device)
            if not is_mask and key != "target":
                row_weights = reshape_for_row_broadcast(weights, values).to(values)
                batch = replace_field(batch, key, torch.lerp(values, values.roll(1, 0), row_weights))
        # The task interpolates the targets, since their meaning depends on it.
        return batch | {"mix": {"target": get_field(batch, "target").roll(1, 0), "share": weights}}
