"""Standardization by channel or column."""

from collections.abc import Iterable

import torch
from torch import Tensor

from trainer_cli.config.schema import Positive
from trainer_cli.data.batch import Batch, replace_field
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.ops.base import KeyedOp
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.tensors import reshape_for_row_broadcast

_MIN_RELATIVE_STD = 1e-7  # Below this fraction of its mean, a channel is constant and is not scaled.


@declare_capabilities(Capability.BUILT_IN)
class Normalize(KeyedOp):
    """Subtract `mean` and divide by `std`, by channel or column. By default both come from the training split."""

    fitted = ("mean", "std")

    def __init__(
        self,
        mean: float | list[float] | None = None,
        std: Positive | list[Positive] | None = None,
        key: str = "input",
        keys: list[str] | None = None,
    ) -> None:
        self.mean = mean
        self.std = std
        self.set_keys(key, keys)
        self._constants_key: object = None

    def fit(self, batches: Iterable[Batch]) -> None:
        counts = []
        means = []
        variances = []
        for batch in batches:
            _, values, _ = next(self.iterate_tensors(batch))
            values = values.double()
            has_channels = values.ndim == 2 or values.ndim > 3
            channels = values.transpose(0, 1).flatten(1) if has_channels else values.reshape(1, -1)
            counts.append(channels.shape[1])
            means.append(channels.nanmean(1))
            variances.append((channels - means[-1][:, None]).square_().nanmean(1))
        batch_means = torch.stack(means)
        batch_weights = torch.tensor(counts).to(batch_means)[:, None] / sum(counts)
        mean = (batch_means * batch_weights).sum(0)
        std = ((torch.stack(variances) + (batch_means - mean).square()) * batch_weights).sum(0).sqrt()
        if self.mean is None:
            self.mean = mean.tolist()
        if self.std is None:
            self.std = std.where(std > _MIN_RELATIVE_STD * mean.abs(), 1.0).tolist()

    def __call__(self, batch: Batch) -> Batch:
        for key, values, is_mask in self.iterate_tensors(batch):
            if not (is_mask and self.keys):
                batch = replace_field(batch, key, self._normalize_values(values))
        return batch

    def _normalize_values(self, values: Tensor) -> Tensor:
        constants_key = (self.mean, self.std, values.shape[1:], values.device)
        if constants_key != self._constants_key:
            self._constants = (_create_constant("mean", self.mean, values), _create_constant("std", self.std, values))
            self._constants_key = constants_key
        mean, std = self._constants
        return (values - mean).div_(std)


def _create_constant(option_name: str, option_value: float | list[float] | None, values: Tensor) -> Tensor:
    """Return `option_value` as a tensor that broadcasts over the channels of `values`."""
    constant = copy_to_device(torch.tensor(option_value, dtype=torch.float32).flatten(), values.device)
    if len(constant) == 1:
        return constant[0]
    if values.shape[1:2] != constant.shape:
        raise InputError(
            f"`{option_name}` has {len(constant)} values, but the samples have the shape {tuple(values.shape[1:])}. "
            "Specify one value, or one for each channel."
        )
    return reshape_for_row_broadcast(constant, values[0])
