"""Keeping the replicated parameters equal when user code writes different values to them on each rank."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.errors import format_truncated_list
from trainer_cli.utils.log import log
from trainer_cli.utils.tensors import compute_bit_checksum

# A comparison waits for the device, so after the first steps it runs only at an interval.
_ALWAYS_COMPARED_STEP_COUNT = 16
_COMPARISON_INTERVAL = 64


class ReplicaCheck:
    """Compares checksums of the parameters from `get_parameters`, and copies rank 0's values of those that differ.

    Attributes:
        expects_writes: Whether user code runs between steps or in the optimizer, so that every step is compared.
        has_diverged: Whether a comparison has found a difference. Every later step is then compared.
    """

    def __init__(self, get_parameters: Callable[[], Mapping[str, Tensor]], group: ProcessGroup) -> None:
        self._get_parameters = get_parameters
        self._group = group
        self.expects_writes = False
        self.has_diverged = False

    def is_due(self, step: int) -> bool:
        """Return whether to compare the replicas before the step with the index `step`."""
        is_scheduled = step <= _ALWAYS_COMPARED_STEP_COUNT or step % _COMPARISON_INTERVAL == 0
        return is_scheduled or self.expects_writes or self.has_diverged

    def find_diverged_parameters(self) -> dict[str, Tensor]:
        """Return the parameters whose values differ between the ranks, by name. It is a collective."""
        parameters = {
            name: parameter
            for name, parameter in self._get_parameters().items()
            if type(parameter) is nn.Parameter and parameter.layout == torch.strided
        }
        if not parameters:
            return {}
        device = self._group.device
        checksums = torch.stack([compute_bit_checksum(value).to(device, torch.int64) for value in parameters.values()])
        # The maximum of the complements is the complement of the minimum.
        extremes = self._group.all_reduce_max(torch.cat([checksums, ~checksums]).tolist())
        return {
            name: parameter
            for index, (name, parameter) in enumerate(parameters.items())
            if extremes[index] != ~extremes[len(parameters) + index]
        }

    def synchronize_parameters(self) -> None:
        """Overwrite each parameter that differs between the ranks with rank 0's values. It is a collective."""
        parameters = self.find_diverged_parameters()
        if parameters and not self.has_diverged:
            self.has_diverged = True
            log.warning(
                f"The ranks wrote different values to {format_truncated_list(parameters)}. Each step, evaluation "
                "and checkpoint uses rank 0's, so a write that depends on the batch reflects only rank 0's rows."
            )
        self._group.broadcast_from_rank_zero(parameters.values())
