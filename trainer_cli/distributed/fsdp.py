"""Sharding a model over the ranks with FSDP2.

Gradients are reduce-scattered after every micro-batch, so they accumulate as shards.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_leaves, tree_map

from trainer_cli.distributed.backends import get_backend_group
from trainer_cli.distributed.collective_order import CollectiveOrderCheck
from trainer_cli.distributed.parameter_writes import reject_discarded_writes
from trainer_cli.distributed.partial_scalars import reject_partial_scalars
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.utils.modules import is_built_in_module
from trainer_cli.utils.tensors import has_gradient_hooks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the repeated blocks: the outermost items of a `ModuleList` or `Sequential` that contain layers."""
    is_container = isinstance(module, nn.ModuleList | nn.Sequential)
    blocks = []
    for child in module.children():
        has_layers = any(child.children()) and next(child.parameters(), None) is not None
        if is_container and has_layers and not isinstance(child, nn.ModuleList):
            blocks.append(child)
        else:
            blocks.extend(find_blocks(child))
    return blocks


def shard_model(model: nn.Module, group: ProcessGroup, compute_dtype: torch.dtype | None = None) -> "DeviceMesh":
    """Shard `model` in place, moving it to the device one unit at a time, and return the device mesh.

    With a `compute_dtype`, parameters are gathered in that dtype and gradients are reduced in fp32. The forward pass
    must then run under autocast. Scalar and empty parameters cannot be sharded, so they stay replicated.
    """
    from torch.distributed.fsdp import fully_shard

    mesh = _build_mesh(group)
    may_skip_units = not all(map(is_built_in_module, model.modules()))
    replicated_parameters = {
        parameter for parameter in model.parameters() if parameter.ndim == 0 or parameter.numel() == 0
    }
    for parameter in replicated_parameters:
        parameter.data = parameter.data.to(group.device)
    unsharded_parameters = {name: value for name, value in model.named_parameters() if has_gradient_hooks(value)}
    units = _find_units(model)
    unit_modules = {module for unit in units for module in unit.modules()}
    for unit in units:
        policy = _select_precision_policy(list(unit.modules()), compute_dtype)
        fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=replicated_parameters)
    policy = _select_precision_policy(
        [module for module in model.modules() if module not in unit_modules], compute_dtype
    )
    fully_shard(model, mesh=mesh, mp_policy=policy, ignored_params=replicated_parameters, reshard_after_forward=True)
    for name, parameter in unsharded_parameters.items():
        _copy_gradient_hooks(parameter, model.get_parameter(name))
    if hasattr(model, "set_reduce_scatter_unused_params"):  # Within a unit, ranks may take different branches.
        model.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
    if compute_dtype and group.device.type == "cpu":
        for module in model.modules():
            if isinstance(module, nn.LayerNorm | nn.GroupNorm) and module.weight is not None:
                module.register_forward_pre_hook(_cast_input_to_weight_dtype)
    reject_discarded_writes(model, units)
    reject_partial_scalars()
    if may_skip_units:
        CollectiveOrderCheck(group).register_hooks(model, units)
    for module in (*units, model):  # This must precede the hooks above, which register backward hooks on the outputs.
        module.register_forward_hook(_clone_output_views, prepend=True)
    return mesh


def _copy_gradient_hooks(source: Any, target: Any) -> None:
    """Register the tensor hooks of `source` on the sharded parameter `target` that has replaced it."""
    if target is not source:
        for hook in (source._backward_hooks or {}).values():
            target.register_hook(hook)
        for hook in (source._post_accumulate_grad_hooks or {}).values():
            target.register_post_accumulate_grad_hook(hook)


def _build_mesh(group: ProcessGroup) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    backend_group = get_backend_group(group.device)
    if backend_group is None:
        return init_device_mesh(group.device.type, (group.size,))
    return DeviceMesh.from_group(backend_group, group.device.type)


def _find_units(model: nn.Module) -> list[nn.Module]:
    """Return the submodules that are gathered separately. Tied parameters stay in the root unit."""
    candidates = find_blocks(model)
    if not candidates:
        sequential_modules = [module for module in (*model.children(), model) if isinstance(module, nn.Sequential)]
        candidates = [layer for sequential in sequential_modules for layer in sequential]
    use_counts = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [module for module in candidates if {use_counts[id(parameter)] for parameter in module.parameters()} == {1}]


def _select_precision_policy(modules: list[nn.Module], compute_dtype: torch.dtype | None) -> "MixedPrecisionPolicy":
    from torch.distributed.fsdp import MixedPrecisionPolicy

    # Batch norm needs weights in the dtype of its running statistics, and autocast does not apply to float64.
    needs_original_dtype = any(
        isinstance(module, _NormBase) or parameter.dtype == torch.float64
        for module in modules
        for parameter in module.parameters(recurse=False)
    )
    if compute_dtype is None or needs_original_dtype:
        return MixedPrecisionPolicy()
    # Inputs keep their dtype, and autocast chooses the precision of each operation, as it does without FSDP.
    return MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


def _clone_output_views(module: nn.Module, arguments: Any, outputs: Any) -> Any:
    """Return `outputs` with each differentiable view cloned.

    An in-place operation on a view discards its backward hooks, including the one with which FSDP gathers parameters.
    """
    if not any(map(_is_differentiable_view, tree_leaves(outputs))):
        return outputs
    return tree_map(lambda leaf: leaf.clone() if _is_differentiable_view(leaf) else leaf, outputs)


def _is_differentiable_view(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value._base is not None


def _cast_input_to_weight_dtype(module: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return `arguments` cast to the dtype of `module.weight` if that has 16 bits.

    CPU autocast does not cover normalization layers, whose kernels reject fp32 inputs with 16-bit weights.
    """
    if module.weight.itemsize >= 4:
        return arguments
    return tuple(argument.to(module.weight.dtype) for argument in arguments)
