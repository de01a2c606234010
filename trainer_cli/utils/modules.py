"""Distinguishing library modules from user code."""

from torch import nn

from trainer_cli.utils.capabilities import Capability, has_capability


def is_built_in_module(module: object) -> bool:
    """Return whether the exact class of `module` is built in or exported by `torch.nn`. Children are not checked."""
    module_class = type(module)
    return has_capability(module_class, Capability.BUILT_IN) or getattr(nn, module_class.__name__, None) is module_class
