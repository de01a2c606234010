"""Training mode, evaluation mode, and frozen modules."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.utils.tensors import copy_into

_MEMBER_PREFIX = re.compile(r"^members\.\d+\.")  # In cross-validation, a pattern applies to every fold model.


def match_parameter_names(names: list[str], pattern: str, config_path: str) -> set[str]:
    """Return the `names` that the glob `pattern` matches. A module's name matches everything inside the module.

    If there is none, raise an `InputError` that names `config_path`.
    """
    globs = (pattern, f"{pattern}.*")
    matches = {
        name
        for name in names
        if any(fnmatchcase(name, glob) or fnmatchcase(_MEMBER_PREFIX.sub("", name), glob) for glob in globs)
    }
    if matches:
        return matches
    top_level_patterns = dict.fromkeys(f"{name.partition('.')[0]}.*" if "." in name else name for name in names)
    suggestion = format_suggestion(pattern, top_level_patterns)
    raise InputError(f"{config_path}: '{pattern}' matches no parameter. {suggestion}")


class ModeController:
    """Switches a model between training and evaluation mode.

    It differs from `model.train()` in two ways. A frozen normalization layer keeps its running statistics. A frozen
    submodule that was constructed in evaluation mode, such as a teacher, stays in that mode while it is frozen.

    A GAN's step may turn off `requires_grad` for one network while it updates the other. So with
    `step_toggles_requires_grad`, a normalization layer counts as frozen only if `freeze` has matched it. The
    same holds in a momentum encoder, whose weights require no gradients and still change at every step.
    """

    def __init__(self, model: nn.Module, step_toggles_requires_grad: bool = False) -> None:
        self.model = model
        self.disables_dropout = False  # If True, the full model stays in evaluation mode.
        self._step_toggles_requires_grad = step_toggles_requires_grad
        self._explicitly_frozen_modules: set[nn.Module] = set()
        self.momentum_norms = _find_momentum_norms(model)
        self.freeze([])

    def freeze(self, patterns: list[str]) -> None:
        """Freeze the parameters and buffers that the patterns of `train.freeze` match."""
        model = self.model
        tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        names = {name for pattern in patterns for name in match_parameter_names(list(tensors), pattern, "train.freeze")}
        for name in names:
            tensors[name].requires_grad = False
            self._explicitly_frozen_modules.add(model.get_submodule(name.rpartition(".")[0]))
        self.frozen_eval_modules = list(_find_frozen_eval_modules(model)) if model.training else []

    def train(self, training: bool = True) -> None:
        """Set the model's mode, except in frozen modules."""
        frozen_roots = [module for module in self.frozen_eval_modules if _has_only_frozen_parameters(module)]
        eval_modules = [module for root in frozen_roots for module in root.modules()]
        self.model.train(training and not self.disables_dropout)
        for module in eval_modules:
            module.training = False
        for module in self.model.modules():
            if isinstance(module, _NormBase) and module.track_running_stats and self.is_frozen(module):
                module.training = False

    def is_frozen(self, layer: nn.Module) -> bool:
        """Return whether `layer` itself is frozen, regardless of its children."""
        parameters = list(layer.parameters(recurse=False))
        if any(parameter.requires_grad for parameter in parameters):
            return False
        may_change = self._step_toggles_requires_grad or layer in self.momentum_norms
        return layer in self._explicitly_frozen_modules or (bool(parameters) and not may_change)

    def has_active_batch_norm(self) -> bool:
        """Return whether any batch-norm layer computes statistics from the training batch."""
        return any(not (layer.track_running_stats and self.is_frozen(layer)) for layer in find_batch_norms(self.model))


def _has_only_frozen_parameters(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


def _find_frozen_eval_modules(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not child.training and child.state_dict() and _has_only_frozen_parameters(child):
            yield child
        else:
            yield from _find_frozen_eval_modules(child)


def _find_momentum_norms(model: nn.Module) -> set[nn.Module]:
    """Return the norm layers in training mode of each frozen submodule that is a copy of trainable weights."""
    if not any(_is_tracking_norm(layer) and _has_only_frozen_parameters(layer) for layer in model.modules()):
        return set()
    trainable_weights = [weight for weight in _list_weight_matrices(model) if weight.requires_grad]

    def is_frozen_copy(module: nn.Module) -> bool:
        weights = _list_weight_matrices(module) if _has_only_frozen_parameters(module) else []
        return bool(weights) and all(any(map(weight.equal, trainable_weights)) for weight in weights)

    copies = filter(is_frozen_copy, model.modules())
    return {layer for module in copies for layer in module.modules() if _is_tracking_norm(layer)}


def _is_tracking_norm(layer: nn.Module) -> bool:
    return isinstance(layer, _NormBase) and layer.track_running_stats and layer.training


def _list_weight_matrices(module: nn.Module) -> list[Tensor]:
    """Return the parameters of several dimensions. Vectors often start as constants, so they identify no copy."""
    return [weight for weight in module.parameters() if not nn.parameter.is_lazy(weight) and weight.ndim > 1]


def find_batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def use_evaluation_mode(*roots: nn.Module, enable_gradients: bool = False) -> Iterator[None]:
    """Put `roots` in evaluation mode, by default without gradients. Each submodule's mode is restored afterwards."""
    training_modules = [module for root in roots for module in root.modules() if module.training]
    # A custom `train` may do more than set a flag, as in a LoRA layer that merges its weights.
    custom_mode_modules = [module for module in training_modules if type(module).train is not nn.Module.train]
    if training_modules:
        for root in roots:
            root.eval()
    try:
        with torch.set_grad_enabled(enable_gradients):
            yield
    finally:
        for module in custom_mode_modules:
            module.train()
        for module in custom_mode_modules:
            for submodule in module.modules():
                submodule.training = False
        for module in training_modules:
            module.training = True


@contextmanager
def swap_weights(model: nn.Module, weights: Mapping[str, Tensor] | None) -> Iterator[None]:
    """Load `weights` during the block. The copy is in place, since optimizers and graphs alias the tensors."""
    if not weights:
        yield
        return
    model_weights = get_model_weights(model)
    backups = {name: model_weights[name].detach().clone() for name in weights}
    try:
        for name, value in weights.items():
            copy_into(model_weights[name], value)
        yield
    finally:
        model_weights = get_model_weights(model)  # A forward pass may have rebound a buffer.
        for name, value in backups.items():
            copy_into(model_weights[name], value)
