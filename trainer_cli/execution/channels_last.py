"""Running convolutions in the channels-last memory format. The weights keep their layout on every device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import map_tensors
from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu.channels_last import ChannelsLastMode
from trainer_cli.execution.speedup import Speedup
from trainer_cli.models.backbone import Backbone
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.utils.capabilities import Capability, declare_capabilities, has_capability
from trainer_cli.utils.randomness import fork_global_rngs

_CONVOLUTION_TYPES = (nn.Conv2d, nn.ConvTranspose2d)
_CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# These assign random values by memory offset, so another layout would change their results.
_RANDOM_LAYER_TYPES = (nn.Dropout, nn.AlphaDropout, nn.RReLU)


@declare_capabilities(Capability.BUILT_IN)
class ChannelsLast(Speedup):
    """Runs convolutions in channels-last format. On a CPU, it intercepts each operation, so it applies to any model.

    On CUDA that would be a net slowdown. There it converts the input of each convolution, and cuDNN propagates
    the layout. Later layers get other strides, so it applies only to allowlisted models.
    """

    def why_not(self) -> str | None:
        modules = list(self.model.modules())
        if not any(isinstance(module, _CONVOLUTION_TYPES) for module in modules):
            return "the model has no convolution"
        if any(map(_bypasses_python_calls, modules)):
            return "a submodule is compiled, or has a custom fast path"
        if self.plan.checkpoints_activations:
            return "train.activation_checkpointing is enabled"
        return allowlist.check_override_support() or (None if self.plan.device == "cpu" else self._check_cuda_support())

    def create_forward_context(self) -> AbstractContextManager[Any]:
        # Checkpointing may be enabled mid-run, and its recomputation runs outside this context.
        if self.plan.checkpoints_activations:
            return nullcontext()
        if self.plan.device != "cpu":
            return self._convert_layer_inputs() if _accepts_any_layout(self.model) else nullcontext()
        # A backward hook would receive gradients in the other layout.
        has_backward_hooks = any(
            module._backward_hooks or module._backward_pre_hooks for module in self.model.modules()
        )
        return nullcontext() if has_backward_hooks or allowlist.has_global_hooks() else ChannelsLastMode()

    def _check_cuda_support(self) -> str | None:
        if "compile" in self.plan.speedups:
            return "the compiler chooses the memory format"
        if not _accepts_any_layout(self.model):
            return "on CUDA it requires torch's layers or a built-in model, without hooks"
        if any(isinstance(module, Backbone) for module in self.model.modules()) and not self._supports_channels_last():
            return "the pretrained network could not be run on channels-last tensors"
        return None

    def _supports_channels_last(self) -> bool:
        """Return whether one batch runs in channels-last format. A `view` call may require contiguous tensors."""
        forward_pass = self.workload.forward_pass
        if not self.workload.loaders:
            return False
        batch = next(iter(self.workload.loaders.values())).get_first_batch(2)
        with (
            rollback_changes({"model": self.model, "task": forward_pass.task}),
            fork_global_rngs(0),
            forward_pass.use_evaluation_mode(),
            self._convert_layer_inputs(),
        ):
            try:
                forward_pass.compute_outputs(batch)
            except RuntimeError:
                return False
        return True

    def _convert_layer_inputs(self) -> AbstractContextManager[None]:
        calls: dict[nn.Module, Callable[..., Any]] = {}
        for module in self.model.modules():
            if isinstance(module, _CONVOLUTION_TYPES):
                calls[module] = partial(_call_in_format, module, torch.channels_last)
            elif isinstance(module, _RANDOM_LAYER_TYPES):
                calls[module] = partial(_call_in_format, module, torch.contiguous_format)
        calls[self.model] = partial(_call_with_contiguous_outputs, calls.get(self.model, self.model._call_impl))
        return allowlist.override_calls(calls)


def _bypasses_python_calls(module: nn.Module) -> bool:
    is_compiled = (
        isinstance(module, torch.jit.ScriptModule) or allowlist.is_overridden(module) or hasattr(module, "_orig_mod")
    )
    return is_compiled or getattr(module, "use_nested_tensor", False)


def _accepts_any_layout(module: nn.Module) -> bool:
    """Return whether `module` consists of allowlisted modules and pretrained backbones, none of which has hooks."""
    if isinstance(module, Backbone):
        return module.has_only_library_modules() and all(map(allowlist.has_no_hooks, module.modules()))
    if type(module) in _CONTAINER_TYPES or has_capability(type(module), Capability.PURE_FORWARD):
        return allowlist.has_no_hooks(module) and all(map(_accepts_any_layout, module.children()))
    return allowlist.is_allowlisted_model(module)


def _call_in_format(module: nn.Module, memory_format: torch.memory_format, *arguments: Any, **keywords: Any) -> Any:
    if arguments:
        arguments = (_convert_format(memory_format, arguments[0]), *arguments[1:])
    return module._call_impl(*arguments, **keywords)


def _call_with_contiguous_outputs(call_layer: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    outputs = call_layer(*arguments, **keywords)
    if type(outputs) in (Tensor, tuple, list, dict):
        return map_tensors(partial(_convert_format, torch.contiguous_format), outputs)
    return outputs


def _convert_format(memory_format: torch.memory_format, tensor: Tensor) -> Tensor:
    # Unlike `contiguous`, `to` also sets the strides of an image with one channel, by which cuDNN selects its layout.
    return tensor.to(memory_format=memory_format) if tensor.ndim == 4 else tensor
