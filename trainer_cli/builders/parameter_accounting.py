"""Comparing the tensors that a loss depends on with the parameters that the optimizers update."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from trainer_cli.distributed.fsdp_errors import NOT_GATHERED_HINT
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.tasks.base import get_all_parameters
from trainer_cli.utils.tensors import is_sharded
from trainer_cli.utils.user_code import is_user_file

_MAX_CONTAINER_DEPTH = 3
_MAX_CONTAINER_SIZE = 10_000
_REENTRANT_CHECKPOINT_NODE = "CheckpointFunctionBackward"  # The graph does not show the parameters behind it.


@dataclass
class GraphLeaves:
    """The leaf tensors of the losses' autograd graphs, by id."""

    tensors: dict[int, Tensor] = field(default_factory=dict)
    is_complete: bool = True

    def add_loss(self, loss: Tensor) -> None:
        """Add the leaves that `loss.backward()` would reach."""
        pending_nodes: list[Any] = [loss.grad_fn]
        visited_nodes = set()
        while pending_nodes:
            node = pending_nodes.pop()
            if node is None or node in visited_nodes:
                continue
            visited_nodes.add(node)
            if isinstance(getattr(node, "variable", None), Tensor):
                self.tensors[id(node.variable)] = node.variable
            self.is_complete &= node.name() != _REENTRANT_CHECKPOINT_NODE
            pending_nodes += [next_node for next_node, _ in node.next_functions]


def has_user_forward(model: nn.Module) -> bool:
    """Return whether user code defines the `forward` of any module of `model`."""
    code_objects = {getattr(type(module).__dict__.get("forward"), "__code__", None) for module in model.modules()}
    return any(code and is_user_file(code.co_filename) for code in code_objects)


class ParameterAccounting:
    """Holds the registered parameters. Construct it before the forward pass, which may register others too late."""

    def __init__(self, forward_pass: ForwardPass, optimizer_wrappers: Iterable[OptimizerWrapper]) -> None:
        self.leaves = GraphLeaves()
        self._forward_pass = forward_pass
        self._parameters = get_all_parameters(forward_pass.model, forward_pass.task)
        groups = [group for wrapper in optimizer_wrappers for group in wrapper.optimizer.param_groups]
        optimized_tensors = [tensor for group in groups for tensor in group["params"]]
        self._known_ids = set(map(id, [*self._parameters.values(), *optimized_tensors]))
        self._is_sharded = any(map(is_sharded, self._parameters.values()))  # The graph then has gathered copies.

    def find_unregistered_tensors(self, takes_derivatives: bool) -> list[str]:
        """Describe the leaves that no optimizer updates. With `takes_derivatives`, a plain tensor is an input."""
        unknown_leaves = {
            key: tensor
            for key, tensor in self.leaves.tensors.items()
            if key not in self._known_ids and (isinstance(tensor, nn.Parameter) or not takes_derivatives)
        }
        if not unknown_leaves:
            return []
        attribute_names = {
            id(tensor): f"{type(owner).__name__}.{name}"
            for owner in (*self._forward_pass.model.modules(), self._forward_pass.task)
            for name, value in vars(owner).items()
            if name not in ("_modules", "_parameters")
            for tensor in _iterate_tensors(value, _MAX_CONTAINER_DEPTH)
        }
        descriptions = []
        for key, tensor in unknown_leaves.items():
            if key in attribute_names:
                descriptions.append(attribute_names[key])
            elif isinstance(tensor, nn.Parameter) and not self._is_sharded:
                descriptions.append("a layer that is created in `forward` or outside the model")
        return sorted(set(descriptions))

    def check_parameters_gathered(self) -> None:
        """Raise `InputError` if a loss uses a sharded parameter directly, since FSDP would not reduce that gradient."""
        names = [
            name for name, value in self._parameters.items() if is_sharded(value) and id(value) in self.leaves.tensors
        ]
        if names:
            raise InputError(f"The loss uses a shard of {format_truncated_list(names)}. {NOT_GATHERED_HINT}")

    def find_unreached_parameters(self) -> list[str]:
        """Return the names of the trainable parameters on which no loss depends."""
        if self._is_sharded or not (self.leaves.tensors and self.leaves.is_complete):
            return []
        return [
            name
            for name, parameter in self._parameters.items()
            if parameter.requires_grad and id(parameter) not in self.leaves.tensors
        ]


def _iterate_tensors(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Mapping | list | tuple | set) and len(value) <= _MAX_CONTAINER_SIZE:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_tensors(item, depth - 1)
