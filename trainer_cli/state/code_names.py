"""Names of the form `module:qualified_name`, by which a checkpoint refers to classes and functions.

A checkpoint may be untrusted. So a name is resolved only in modules that are already loaded, and only to user code or
to an allowlist of classes and functions that have no side effects.
"""

import argparse
import dataclasses
import enum
import importlib
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trainer_cli.state.value_categories import TORCH_HELPER_MODULES
from trainer_cli.utils.log import log
from trainer_cli.utils.user_code import find_user_imported_packages, is_user_module

_ALLOWED_CLASSES = (
    *(bool, int, float, str, tuple, frozenset, list, set, dict, OrderedDict, defaultdict, Counter, deque),
    *(types.SimpleNamespace, argparse.Namespace, torch.Size, Tensor, nn.Parameter, RemovableHandle),
)
_ACTIVATIONS = ("relu", "sigmoid", "tanh")
_CODE_GENERATING_MODULES = ("torch.fx", "torch.jit", "torch.export", "torch._")  # These execute strings as code.


def get_code_name(code: Any) -> str | None:
    """Return the name of a class or function, or None if `resolve_code_name` would not return it."""
    if code in [getattr(torch, activation) for activation in _ACTIVATIONS]:
        return f"torch:{code.__name__}"
    module_name = "torch.nn.functional" if getattr(code, "__module__", None) == "torch._C._nn" else code.__module__
    name = f"{module_name}:{code.__qualname__}"
    return name if resolve_code_name(name) is code else None


def resolve_code_name(name: str) -> Any:
    """Return the class or function `name`, or None if it is not loaded or not allowed."""
    module_name, _, qualified_name = name.partition(":")
    code: Any = sys.modules.get(module_name)
    for attribute in qualified_name.split("."):
        code = getattr(code, "__dict__", {}).get(attribute)
    return code if code is not None and _is_allowed(code, module_name, qualified_name) else None


def filter_user_code_names(names: Iterable[str]) -> list[str]:
    """Return the sorted `names` that refer to user code, directly or through another module's import."""
    user_code_names = []
    for name in sorted(names):
        defining_module = getattr(resolve_code_name(name), "__module__", None)
        if is_user_module(name.partition(":")[0]) or is_user_module(defining_module):
            user_code_names.append(name)
    return user_code_names


def import_required_modules(names: Iterable[str]) -> None:
    """Import the modules in `names` that user code imports inside a function, which may not have run yet.

    Logs a warning for each module that is still not loaded.
    """
    missing_modules = {name.partition(":")[0] for name in names} - sys.modules.keys()
    if not missing_modules:
        return
    allowed_packages = find_user_imported_packages() - {"torch"}
    for module_name in sorted(missing_modules):
        if module_name.startswith(TORCH_HELPER_MODULES) or module_name.partition(".")[0] in allowed_packages:
            with suppress(ImportError):
                importlib.import_module(module_name)
        if module_name not in sys.modules:
            log.warning(
                f"The checkpoint contains objects from the module `{module_name}`, which is not loaded. "
                "Add it to `imports`."
            )


def _is_allowed(code: Any, module_name: str, qualified_name: str) -> bool:
    defining_module = getattr(code, "__module__", None) or ""
    if not isinstance(code, type):
        is_activation = module_name == "torch" and qualified_name in _ACTIVATIONS
        if is_activation or defining_module in ("torch.nn.functional", "torch._C._nn"):
            return True
        return isinstance(code, types.FunctionType) and is_user_module(defining_module)
    if code in _ALLOWED_CLASSES or is_user_module(defining_module) or defining_module.startswith(TORCH_HELPER_MODULES):
        return True
    if defining_module.startswith(_CODE_GENERATING_MODULES):
        return False
    is_record = issubclass(code, tuple | enum.Enum) or (dataclasses.is_dataclass(code) and issubclass(code, dict))
    return is_record or issubclass(code, nn.Module | torch.optim.Optimizer) or code.__name__.endswith("Config")


def get_closure_name(function: types.FunctionType) -> str | None:
    """Return `module:qualified_name:index` for a lambda or nested function in user code, or else None.

    The index distinguishes functions with the same qualified name.
    """
    module_name = function.__globals__.get("__name__", "")
    code = function.__code__
    candidates = _find_code_objects(module_name, code.co_qualname)
    return f"{module_name}:{code.co_qualname}:{candidates.index(code)}" if code in candidates else None


def create_closure(name: str) -> types.FunctionType | None:
    """Create the function for a name from `get_closure_name`, with empty cells. Returns None if it does not exist."""
    module_name, qualified_name, index = name.split(":")
    candidates = _find_code_objects(module_name, qualified_name)
    if not 0 <= int(index) < len(candidates):
        return None
    code = candidates[int(index)]
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(sys.modules[module_name]), closure=cells)


def _find_code_objects(module_name: str, qualified_name: str) -> list[types.CodeType]:
    if not is_user_module(module_name):
        return []
    top_level_object = vars(sys.modules[module_name]).get(qualified_name.partition(".")[0])
    return list(
        dict.fromkeys(code for code in _iter_code_objects(top_level_object) if code.co_qualname == qualified_name)
    )


def _iter_code_objects(container: Any) -> Iterator[types.CodeType]:
    if isinstance(container, types.CodeType):
        yield container
        children = container.co_consts
    elif isinstance(container, type):
        children = tuple(child for child in vars(container).values() if child is not container)
    else:
        children = (getattr(container, "__wrapped__", None), getattr(container, "__code__", None))
    for child in children:
        if isinstance(child, types.CodeType | types.FunctionType | staticmethod | classmethod):
            yield from _iter_code_objects(child)
