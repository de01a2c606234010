"""Inspecting autograd graphs."""

from collections.abc import Iterator

from torch import Tensor
from torch.autograd.graph import Node


def iterate_graph_nodes(tensor: Tensor) -> Iterator[Node]:
    """Yield each node that a backward pass from `tensor` would run, once."""
    visited_nodes = set()
    pending_nodes = [tensor.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is not None and node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes.extend(next_node for next_node, _ in node.next_functions)
            yield node


def is_reentrant_checkpoint_node(node: Node) -> bool:
    """Return whether `node` comes from `checkpoint(use_reentrant=True)`, which runs a nested backward pass."""
    return node.name() == "CheckpointFunctionBackward"
