"""Data parallelism: every rank stores a full replica, and gradients are averaged over the ranks.

torch's DistributedDataParallel (DDP) overlaps the reduction with the backward pass. It wraps a container of the
trainable parameters instead of the model, so the user's model stays unwrapped, and the parameters of the task and of
hooks are included. Whatever DDP cannot handle is reduced by an explicit all-reduce after the backward pass.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from trainer_cli.distributed.backends import get_backend_group
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.utils.autograd import is_reentrant_checkpoint_node, iterate_graph_nodes
from trainer_cli.utils.tensors import is_sharded

_ALL_REDUCE_BUCKET_BYTES = 2**26
# Constructing DDP imports the compiler, and each of its steps runs a gloo collective. With gradients smaller than one
# of its buckets, that costs more than the full reduction through shared memory.
_MIN_SHARED_MEMORY_DDP_BYTES = 25 * 2**20


class _GradientLayout(IntEnum):
    """Ordered so that the maximum over the ranks is the layout of the averaged gradient."""

    NONE = 0
    SPARSE = 1
    DENSE = 2


class _ParameterContainer(nn.Module):
    """The module that DDP wraps. Its forward pass is the identity on a loss that has been computed already."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        # DDP starts reducing at the first gradient, so a rank whose loss uses no parameter would never join the others.
        self.anchor = nn.Parameter(parameters[0].new_zeros(()))
        # DDP prints a warning on every rank unless some parameter is missing from the loss's graph.
        self.placeholder = nn.Parameter(parameters[0].new_zeros(()))
        self.trainable_parameters = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        self.anchor.grad = None
        self.placeholder.grad = None
        # This marks `placeholder` as used locally, so DDP does not copy its usage flags from the device.
        self.placeholder.backward()
        return loss + self.anchor


class DataParallel:
    """Keeps the replicas of `model` equal. Every method is a collective, except `release_ddp`."""

    def __init__(self, model: nn.Module, group: ProcessGroup) -> None:
        self.model = model
        self.group = group
        self.ddp: DistributedDataParallel | None = None
        self.expects_parameter_edits = False  # Whether user code runs between steps.
        self._ddp_signature: list[Any] | None = None  # The parameters for which `ddp` was built or rejected.
        self._is_ddp_reducing = False
        self._broadcast_parameters: dict[int, Tensor] = {}

    def broadcast_state(self, parameters: list[Tensor]) -> None:
        """Copy rank 0's buffers to all ranks, and its values of those `parameters` that are not yet broadcast."""
        new_parameters = [parameter for parameter in parameters if id(parameter) not in self._broadcast_parameters]
        self._broadcast_parameters |= {id(parameter): parameter for parameter in new_parameters}
        self.group.broadcast_from_rank_zero(parameter for parameter in new_parameters if not is_sharded(parameter))
        for module in self.model.modules():
            # Batch norm does not read its statistics in training, so they are broadcast only to evaluate and to save.
            if module._buffers and not isinstance(module, _BatchNorm):
                self.group.broadcast_from_rank_zero(module.buffers(recurse=False))

    def attach_reduction(self, loss: Tensor, parameters: list[Tensor]) -> Tensor:
        """Return `loss` such that its backward pass also averages the gradients of `parameters`, if DDP applies.

        Pass only the last micro-batch's loss: other backward passes accumulate locally, as under DDP's `no_sync`.
        Call `finish_reduction` after the backward pass.
        """
        trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
        signature: list[Any] = [
            (id(parameter), parameter.dtype, parameter.shape, parameter.stride()) for parameter in trainable_parameters
        ]
        if self.expects_parameter_edits:
            # DDP's hooks are on these autograd nodes, which `register_parametrization` and dtype conversions replace.
            signature += [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in trainable_parameters]
        if signature != self._ddp_signature:  # This is the first step, or a hook has added or frozen parameters.
            self.release_ddp()
            self._ddp_signature = signature
            is_unsupported_on_any_rank = self.group.all_reduce_max(
                [int(not self._supports_ddp(loss, trainable_parameters))]
            )[0]
            if not is_unsupported_on_any_rank:
                self.ddp = self._build_ddp(trainable_parameters)
        if self.ddp is None:
            return loss
        self._is_ddp_reducing = True
        return self.ddp(loss)

    def finish_reduction(self, parameters: list[Tensor]) -> None:
        """Average the gradients of `parameters`, unless DDP has done so during the backward pass."""
        if not self._is_ddp_reducing:
            self.all_reduce_gradients(parameters)
        self._is_ddp_reducing = False

    def release_ddp(self) -> None:
        """Remove DDP's autograd hooks and free its buckets. The next `attach_reduction` builds it again."""
        if self.ddp is not None:
            self.ddp._remove_autograd_hooks()
        self.ddp = None
        self._ddp_signature = None
        self._is_ddp_reducing = False

    def _supports_ddp(self, loss: Tensor, parameters: list[Tensor]) -> bool:
        if not parameters or not all(map(self._is_dense_replicated_parameter, parameters)):
            return False
        gradient_bytes = sum(parameter.nbytes for parameter in parameters)
        if self.group.shared_memory and gradient_bytes < _MIN_SHARED_MEMORY_DDP_BYTES:
            return False
        if any(getattr(module, "sparse", False) is True for module in self.model.modules()):
            return False
        # Reentrant checkpointing hides parameters from DDP's search for unused ones.
        nodes = iterate_graph_nodes(loss)
        return not any(is_reentrant_checkpoint_node(node) or _has_sparse_gradient(node) for node in nodes)

    def _is_dense_replicated_parameter(self, parameter: Tensor) -> bool:
        return (
            type(parameter) is nn.Parameter
            and parameter.layout == torch.strided
            and parameter.is_floating_point()
            and parameter.device == self.group.device
        )

    def _build_ddp(self, parameters: list[Tensor]) -> DistributedDataParallel:
        # With `find_unused_parameters`, DDP also never rebuilds its buckets. The order of summation is therefore the
        # same in the first step after a resume as in an uninterrupted run.
        ddp = DistributedDataParallel(
            _ParameterContainer(parameters),
            process_group=get_backend_group(self.group.device),
            find_unused_parameters=True,
            init_sync=False,  # `broadcast_state` has synchronized the parameters.
        )
        if self.group.shared_memory:
            ddp.register_comm_hook(self.group, _average_bucket)
        return ddp

    def all_reduce_gradients(self, parameters: list[Tensor]) -> None:
        """Average the gradients of `parameters` now. Sharded ones are skipped, because FSDP reduces them.

        A parameter that no rank has used keeps a gradient of None, as in a single process.
        """
        trainable_parameters = [
            parameter for parameter in parameters if parameter.requires_grad and not is_sharded(parameter)
        ]
        if not trainable_parameters:
            return
        layouts = self.group.all_reduce_max(
            [_get_gradient_layout(parameter.grad) for parameter in trainable_parameters]
        )
        dense_parameters = []
        for parameter, layout in zip(trainable_parameters, layouts, strict=True):
            if layout == _GradientLayout.SPARSE:
                self._average_sparse_gradient(parameter)
            elif layout == _GradientLayout.DENSE:
                dense_parameters.append(parameter)
        for bucket in _group_into_buckets(dense_parameters):
            self._average_dense_gradients(bucket)

    def _average_sparse_gradient(self, parameter: Tensor) -> None:
        gradients_by_rank = self.group.all_gather_object(None if parameter.grad is None else parameter.grad.cpu())
        gradients = [gradient for gradient in gradients_by_rank if gradient is not None]
        parameter.grad = (sum(gradients[1:], gradients[0]) / self.group.size).to(parameter.device)

    def _average_dense_gradients(self, parameters: list[Tensor]) -> None:
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            for parameter in parameters
        ]
        flat_gradients = torch.cat([gradient.reshape(-1) for gradient in gradients])
        self.group.all_reduce_sum(flat_gradients).div_(self.group.size)
        means = flat_gradients.split([parameter.numel() for parameter in parameters])
        for parameter, gradient, mean in zip(parameters, gradients, means, strict=True):
            parameter.grad = gradient.copy_(mean.view_as(gradient))


def _average_bucket(group: ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Return a completed future of the mean of `bucket` over the ranks.

    It is DDP's communication hook for local CPU processes. DDP checks the name `bucket` and both annotations.
    """
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(group.all_reduce_sum(bucket.buffer()).div_(group.size))
    return future


def _has_sparse_gradient(node: torch.autograd.graph.Node) -> bool:
    """Return whether `node` comes from `embedding(sparse=True)` or `gather(sparse_grad=True)`."""
    return getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False)


def _get_gradient_layout(gradient: Tensor | None) -> int:
    if gradient is None:
        return _GradientLayout.NONE.value
    return (_GradientLayout.SPARSE if gradient.is_sparse else _GradientLayout.DENSE).value


def _group_into_buckets(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield lists of parameters of one dtype, so that there are few collectives and each needs bounded memory."""
    buckets: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    bucket_bytes: dict[torch.dtype, int] = defaultdict(int)
    for parameter in parameters:
        buckets[parameter.dtype].append(parameter)
        bucket_bytes[parameter.dtype] += parameter.nbytes
        if bucket_bytes[parameter.dtype] >= _ALL_REDUCE_BUCKET_BYTES:
            del bucket_bytes[parameter.dtype]
            yield buckets.pop(parameter.dtype)
    yield from buckets.values()
