"""The processes of a run, and their collectives. A single process is a group of size 1."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_cli.distributed.backends import get_backend_group, get_storage_group
from trainer_cli.distributed.shared_memory import SharedMemoryCollectives

T = TypeVar("T")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ProcessGroup:
    """The ranks of a run. Every method is a collective: all ranks must call it, in the same order.

    Collectives on Python values run on the host, so they never wait for a GPU.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    shared_memory: SharedMemoryCollectives | None = None  # Set if all ranks run on this machine's CPU.
    is_single_rank_launch: bool = False  # A launcher started one rank, which still uses DDP or FSDP.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Whether `torch.distributed` is initialized for this run, so that `train.strategy` applies."""
        return self.size > 1 or self.is_single_rank_launch

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum a contiguous tensor over the ranks, in place, and return it."""
        if self.shared_memory:
            self.shared_memory.all_reduce_sum(tensor)
        elif self.is_distributed:
            dist.all_reduce(tensor, group=get_backend_group(tensor.device))
        return tensor

    def all_reduce_max(self, values: list[int]) -> list[int]:
        """Return the element-wise maximum of `values` over the ranks."""
        if self.size == 1:
            return values
        return self._all_gather_integers(values).amax(0).tolist()

    def all_gather_integer(self, value: int) -> list[int]:
        """Return every rank's `value`, in rank order."""
        if self.size == 1:
            return [value]
        return self._all_gather_integers([value]).flatten().tolist()

    def _all_gather_integers(self, values: list[int]) -> Tensor:
        local_row = torch.tensor(values, device=_CPU)
        if self.shared_memory:
            return self.shared_memory.all_gather(local_row)
        rows = [torch.empty_like(local_row) for _ in range(self.size)]
        dist.all_gather(rows, local_row, group=get_backend_group(_CPU))  # Half the round trips of an all-reduce.
        return torch.stack(rows)

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=get_backend_group(_CPU))
        return values

    def all_gather_rows(self, tensor: Tensor) -> Tensor:
        """Concatenate all ranks' rows. In the backward pass, the gradient of each row is summed over the ranks."""
        row_counts = self.all_gather_integer(len(tensor))
        leading_zeros = tensor.new_zeros(sum(row_counts[: self.rank]), *tensor.shape[1:])
        trailing_zeros = tensor.new_zeros(sum(row_counts[self.rank + 1 :]), *tensor.shape[1:])
        return _AllReduceSum.apply(torch.cat([leading_zeros, tensor, trailing_zeros]), self)

    def sum_optional_tensor(self, tensor: Tensor | None) -> Tensor:
        """Return the sum, on the CPU, over the ranks that pass a tensor. At least one must."""
        tensors = self.all_gather_object(None if tensor is None else tensor.cpu())
        return torch.stack([rank_tensor for rank_tensor in tensors if rank_tensor is not None]).sum(0)

    def broadcast_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite each tensor with rank 0's values."""
        if not self.is_distributed:
            return
        for tensor in tensors:
            values = tensor.detach().contiguous()
            if self.shared_memory:
                self.shared_memory.broadcast_from_rank_zero(values)
            else:
                dist.broadcast(values, 0, group=get_backend_group(values.device))
            tensor.detach().copy_(values)

    def barrier(self) -> None:
        self.all_reduce_max([0])

    def wait_for_storage(self) -> None:
        """Wait for all ranks without the collective timeout, for use after I/O of unbounded duration on some rank.

        It still fails immediately if a rank has exited.
        """
        if self.shared_memory or self.size == 1:
            self.barrier()
        else:
            dist.all_reduce(torch.zeros(1, device=_CPU), group=get_storage_group())


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        return group.all_reduce_sum(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllReduceSum.apply(gradients[0], context.group), None
