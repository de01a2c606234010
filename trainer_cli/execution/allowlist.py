"""The allowlist of code that speed-ups may transform, and the mechanism that overrides a module's call."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_modules

from trainer_cli.engine.forward import ForwardPass
from trainer_cli.tasks.base import Task
from trainer_cli.utils.capabilities import Capability, has_capability

# A module calls this attribute instead of its hooks and `forward`. Copies and pickles omit it.
CALL_OVERRIDE_ATTRIBUTE = "_compiled_call_impl"
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# The packages of `transformers.models` whose modules are tested to meet `Capability.PURE_FORWARD`.
_PURE_TRANSFORMERS_PACKAGES = (
    *("cohere", "gemma", "gemma3", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "phi3"),
    *("qwen2", "qwen3", "smollm3", "bert", "distilbert", "roberta", "xlm_roberta", "resnet"),
)
_PURE_MODEL_PREFIXES = tuple(f"transformers.models.{package}." for package in _PURE_TRANSFORMERS_PACKAGES)
_PURE_LAYER_PREFIXES = ("transformers.activations", "transformers.pytorch_utils", "peft.tuners.lora.")
_GLOBAL_HOOK_TABLES = [
    table
    for name, table in vars(torch_modules).items()
    if name.startswith("_global_") and name.endswith("_hooks") and "ward" in name
]
_shadowed_calls: dict[nn.Module, Callable[..., Any]] = {}  # The second override of each module that has two.


def has_no_hooks(module: nn.Module) -> bool:
    """Return whether calling `module` runs its class's `forward` and nothing else."""
    has_hooks = (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )
    return not (has_hooks or "forward" in vars(module) or any(_GLOBAL_HOOK_TABLES))


def has_global_hooks() -> bool:
    """Return whether a forward or backward hook is registered for all modules."""
    return any(_GLOBAL_HOOK_TABLES)


def has_gradient_hooks(parameters: Iterable[Tensor]) -> bool:
    """Return whether any of `parameters` has a hook on its gradient."""
    return any(parameter._backward_hooks or parameter._post_accumulate_grad_hooks for parameter in parameters)


class HookDetector:
    """Detects hooks on a model's current modules, cheaply enough for every step."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [vars(module)[name] for module in model.modules() for name in HOOK_TABLES]

    def has_hooks(self) -> bool:
        return any(self._tables) or has_global_hooks()


def is_allowlisted_model(model: nn.Module) -> bool:
    """Return whether `model` has no hooks, and consists of torch's layers and modules declared `PURE_FORWARD`."""
    return all(_is_pure_class(type(module)) and has_no_hooks(module) for module in model.modules())


def is_allowlisted_transformer(model: nn.Module) -> bool:
    """Return whether `model` is of a tested transformers family and has only allowlisted modules without hooks."""
    return type(model).__module__.startswith(_PURE_MODEL_PREFIXES) and has_pure_modules(model)


def has_pure_modules(model: nn.Module) -> bool:
    """Return whether `model` has no hooks, and consists of allowlisted modules, including transformers' and peft's."""
    return all(_is_pure_class(type(module), True) and has_no_hooks(module) for module in model.modules())


def _is_pure_class(module_class: type, includes_transformers: bool = False) -> bool:
    if includes_transformers and module_class.__module__.startswith((*_PURE_MODEL_PREFIXES, *_PURE_LAYER_PREFIXES)):
        return True
    is_torch_layer = module_class.__module__.startswith("torch.nn.modules.")
    return is_torch_layer or has_capability(module_class, Capability.PURE_FORWARD)


def is_pure_task(task: Task) -> bool:
    """Return whether `task` is declared `PURE_FORWARD`, and any criterion of it is one of torch's."""
    criterion = getattr(task, "criterion", None)
    has_custom_criterion = criterion is not None and not type(criterion).__module__.startswith("torch.nn.")
    return has_capability(type(task), Capability.PURE_FORWARD) and not has_custom_criterion


def is_pure_forward_pass(forward_pass: ForwardPass) -> bool:
    """Return whether the model and the task leave all Python state and parameters unchanged, and mix no samples."""
    return is_pure_task(forward_pass.task) and has_pure_modules(forward_pass.model)


def is_default_autograd_mode() -> bool:
    """Return whether none of torch.func, forward-mode gradients, checkpointing and tracing is active."""
    return not (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
        or torch.compiler.is_compiling()
    )


def check_override_support() -> str | None:
    """Return why this torch version does not support `override_calls`, or None if it does."""
    required_attributes = [
        (nn.Module, CALL_OVERRIDE_ATTRIBUTE),
        (torch._C, "_are_functorch_transforms_active"),
        (torch._C, "_is_fwd_grad_enabled"),
        (forward_ad, "_current_level"),
        (torch._C._autograd, "_top_saved_tensors_default_hooks"),
    ]
    for owner, name in required_attributes:
        if not hasattr(owner, name):
            return f"torch {torch.__version__} has no `{name}`"
    return None


def is_overridden(module: nn.Module) -> bool:
    """Return whether a call of `module` is replaced, by `override_calls` or by `Module.compile`."""
    return vars(module).get(CALL_OVERRIDE_ATTRIBUTE) is not None


@contextmanager
def override_calls(calls: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Make each module run its function in `calls` when it is called. Its class, attributes and hooks are unchanged.

    An existing override keeps precedence, and reaches the new one through `get_fallback_call`.
    """
    new_modules = [module for module in calls if not is_overridden(module)]
    shadowed_modules = [module for module in calls if is_overridden(module) and module not in _shadowed_calls]
    for module in new_modules:
        vars(module)[CALL_OVERRIDE_ATTRIBUTE] = calls[module]
    for module in shadowed_modules:
        _shadowed_calls[module] = calls[module]
    try:
        yield
    finally:
        for module in new_modules:
            del vars(module)[CALL_OVERRIDE_ATTRIBUTE]
        for module in shadowed_modules:
            del _shadowed_calls[module]


def get_fallback_call(module: nn.Module) -> Callable[..., Any]:
    """Return what a call of `module` would run without its first override."""
    return _shadowed_calls.get(module, module._call_impl)


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Replace each module's `forward` on the instance. Its hooks, including FSDP's, still run around it."""
    previous_forwards = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous_forward in previous_forwards.items():
            del vars(module)["forward"]
            if previous_forward is not None:
                vars(module)["forward"] = previous_forward
